"""PyYAML's parser, taught the legal YAML and JSON that it would refuse or misread.

libyaml reads some of these too, but it refuses `{progress:}`, a line of nothing but a tab, and the
escapes in which `json.dump` writes an emoji.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import yaml

_OLD_LINE_ENDS = "\x85\u2028\u2029"
"""These end a line in YAML 1.1. In quotes, YAML 1.2 and JSON keep them as text."""


def parse(text: str) -> Iterator[yaml.Event]:
    """The events of `text`, one at a time, so that the caller can stop at a limit."""
    return yaml.parse(text, _Parser)


def _seeing(disguises: Mapping[str, str], scan: Callable[..., Any]) -> Callable[..., Any]:
    """The scanner's method `scan`, which sees each key of `disguises` as its value."""

    def method(self: "_Parser", *arguments: object) -> Any:
        before, self.disguises = self.disguises, disguises
        try:
            return scan(self, *arguments)
        finally:
            self.disguises = before

    return method


class _Parser(yaml.SafeLoader):
    """Owns the reading position in one text.

    PyYAML's scanner decides what a character is by `peek`, and copies text by other means. So a
    character can be shown to it as another one, and still reach the value as it was written.
    """

    disguises: Mapping[str, str] = {"\t": " "}

    def __init__(self, text: str) -> None:
        super().__init__(text)
        self._text = text

    def peek(self, index: int = 0) -> str:
        character: str = self.buffer[self.pointer + index]
        return self.disguises.get(character, character)

    scan_anchor = _seeing({"\t": " ", ".": "a"}, yaml.SafeLoader.scan_anchor)
    # In a block of text, a tab that follows the indentation is part of the text.
    scan_block_scalar_indentation = _seeing({}, yaml.SafeLoader.scan_block_scalar_indentation)
    scan_block_scalar_breaks = _seeing({}, yaml.SafeLoader.scan_block_scalar_breaks)
    _scan_plain = _seeing({"\t": " ", "?": "a"}, yaml.SafeLoader.scan_plain)
    _scan_quoted = _seeing(dict.fromkeys(_OLD_LINE_ENDS, "a"), yaml.SafeLoader.scan_flow_scalar)

    def scan_flow_scalar(self, style: str) -> yaml.ScalarToken:
        start = self.index
        token: yaml.ScalarToken = self._scan_quoted(style)
        written = self._text[start : self.index]
        self.line -= sum(map(written.count, _OLD_LINE_ENDS))
        # JSON escapes a character beyond U+FFFF as two surrogates, which this joins.
        token.value = token.value.encode("utf-16", "surrogatepass").decode(
            "utf-16", "surrogatepass"
        )
        return token

    def scan_plain(self) -> yaml.ScalarToken:
        start, line_number = self.index, self.line
        token: yaml.ScalarToken = self._scan_plain()
        assert token.end_mark is not None
        written = self._text[start : token.end_mark.index]
        if "\t" in written and not self.flow_level:
            for number, line in enumerate(written.splitlines()[1:], line_number + 1):
                if line.strip() and "\t" in re.split(r"\S", line[: self.indent + 1])[0]:
                    raise IndentedByTabError(number)
        return token

    def add_indent(self, column: int) -> Any:
        """The scanner calls this at each key and each item of a block."""
        start = self.index - self.column
        if "\t" in self._text[start : start + column]:
            raise IndentedByTabError(self.line)
        return super().add_indent(column)

    def check_key(self) -> bool:
        """In brackets too, a `?` with no space after it starts a word, such as `??.bin`."""
        return self.peek(1) in f"\0 \r\n{_OLD_LINE_ENDS}"

    def check_plain(self) -> Any:
        return self.peek() == "?" or super().check_plain()


class IndentedByTabError(yaml.YAMLError):
    """Owns the number, counted from 0, of a line whose level would depend on a tab's width."""

    def __init__(self, line: int) -> None:
        self.line = line
