"""Writes a conversation by the tokenizer's template, and finds the assistant's turns in it."""

from contextlib import suppress
from typing import Any

import attrs

from hookloop_hf._tokens import variables
from hookloop_hf._tokens.dialect import Dialect
from hookloop_hf._tokens.losses import Tracing, shape_of, unread_variable, words_cut
from hookloop_hf._tokens.records import Chat, LineError
from hookloop_hf._tokens.rendering import render
from hookloop_hf._tokens.translation import translate
from hookloop_hf._tokens.turns import Turn, TurnFinder

_REMEMBERED_SHAPES = 4096


@attrs.frozen
class WrittenChat:
    """A conversation as the model gets it."""

    text: str
    turns: list[Turn]


class ChatTemplate:
    """Owns what is known of a tokenizer's chat template, and writes conversations by it."""

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._dialect = Dialect(tokenizer)
        self._losses: dict[str, list[str]] = {}
        self.finder = TurnFinder(tokenizer, self._dialect)

    def check(self, chat: Chat) -> list[str]:
        """A sentence for each kind of thing that the template leaves out of `chat`."""
        given, text = self._render(chat)
        shape = shape_of(chat)
        if shape not in self._losses:
            if len(self._losses) == _REMEMBERED_SHAPES:
                self._losses.clear()
            self._losses[shape] = self._trace(Tracing(chat))
        # An empty or false value loses nothing where the template has no such variable.
        unread = [k for k, value in chat.variables.items() if value and k not in given.variables]
        return [*(self._losses[shape] or words_cut(chat, text)), *map(unread_variable, unread)]

    def write(self, chat: Chat) -> WrittenChat:
        chat, text = self._render(chat)
        return WrittenChat(text, [self.finder.find(chat, turn, text) for turn in chat.turns])

    def _trace(self, tracing: Tracing) -> list[str]:
        try:
            _, text = self._render(tracing.chat)
        except LineError:  # The template wants particular values, which the sample itself has.
            return []
        return tracing.losses(text)

    def _render(self, chat: Chat) -> tuple[Chat, str]:
        """The conversation as the template was given it, and its text."""
        if chat.variables:
            read = {k: v for k, v in chat.variables.items() if variables.takes(self._tokenizer, k)}
            chat = attrs.evolve(chat, variables=read)
        translated = translate(chat, self._dialect)
        try:
            return translated, self._text_of(translated)
        except LineError:
            # A template may refuse a message that it would pass over in its first form, such as a
            # system message in mid-conversation. That is a loss to report, and no reason to stop.
            with suppress(LineError):
                return chat, self._text_of(chat)
            raise

    def _text_of(self, chat: Chat) -> str:
        return render(self._tokenizer, chat.messages, chat.tools, chat.variables)
