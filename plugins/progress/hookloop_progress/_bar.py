"""Lays out the live bar. rich is slow to import, so only a terminal loads this module."""

import io
from collections.abc import Sequence

from rich.console import Console
from rich.progress_bar import ProgressBar
from rich.text import Text

from hookloop_progress._screen import Screen
from hookloop_progress._text import SEPARATOR, display_line, encodable

_SHORTEST, _LONGEST = 5, 50


class Bar:
    """Owns the rich console that renders the bar, and hands each frame to the screen."""

    def __init__(self, screen: Screen) -> None:
        self._screen = screen
        # rich only renders. It sees the encoding, to choose its characters, and not the terminal.
        self._console = Console(
            file=io.TextIOWrapper(io.BytesIO(), screen.encoding),
            force_terminal=True,
            force_jupyter=False,
        )
        screen.redirect_output()

    def draw(self, share_done: float | None, status: Sequence[str], metrics: Sequence[str]) -> None:
        columns, rows = self._screen.size()
        width = max(1, columns - 1)  # a full line makes some terminals wrap
        lines = self._wrap(status, width)
        room = min(width - lines[0].cell_len - 1, _LONGEST)
        if share_done is not None and room >= _SHORTEST:
            bar = ProgressBar(total=1, completed=share_done, width=room, complete_style="cyan")
            drawn = Text.assemble(*((s.text, s.style or "") for s in self._console.render(bar)))
            drawn.align("left", room)
            lines[0] = Text.assemble(drawn, " ", lines[0])
        lines += self._wrap(metrics, width)

        self._console.size = width, rows
        with self._console.capture() as capture:
            for line in lines[: max(1, rows // 2)]:
                self._console.print(line, no_wrap=True, overflow="crop")
        self._screen.draw(capture.get().splitlines())

    def _wrap(self, fields: Sequence[str], width: int) -> list[Text]:
        """Breaks lines between fields, never within one."""
        lines: list[Text] = []
        for field in fields:
            text = Text(encodable(display_line(field), self._screen.encoding))
            if lines and lines[-1].cell_len + len(SEPARATOR) + text.cell_len <= width:
                lines[-1].append(SEPARATOR, "dim").append(text)
            else:
                lines.append(text)
        return lines
