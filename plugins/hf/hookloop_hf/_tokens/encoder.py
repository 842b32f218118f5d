"""Turns a record into tokens, and marks those that the loss is on."""

from bisect import bisect_right
from itertools import takewhile
from typing import Any

import attrs

from hookloop import ConfigError
from hookloop_hf._model.options import Pretrained
from hookloop_hf._tokens.chat import ChatTemplate, common_prefix_length
from hookloop_hf._tokens.records import Chat, Completion, LineError, Record

NO_LABEL = -100
_DEFAULT_LENGTH = 1024


@attrs.frozen
class TokenizedSample:
    """One sample's token ids and labels, cut to the maximum length."""

    ids: list[int]
    labels: list[int]
    """As transformers has them: not shifted, and `NO_LABEL` where there is no loss."""
    truncated: bool

    @property
    def targets(self) -> int:
        return len(self.labels) - self.labels.count(NO_LABEL)


class SampleEncoder:
    """Owns the tokenizer's special tokens and the maximum length, and tokenizes records."""

    def __init__(self, tokenizer: Any, max_length: int, vocab_size: int) -> None:
        self.max_length = max_length
        self._tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer)
        self._vocab_size = vocab_size
        self._eos = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
        # A BOS token comes first only if the tokenizer puts it there. GPT-2's does not.
        probe = tokenizer("a", return_special_tokens_mask=True)
        self._bos = probe.input_ids[: len(list(takewhile(bool, probe.special_tokens_mask)))]
        # Padding is masked by position, so any id will do, and an EOS that pads is still learnt.
        usable = (tokenizer.pad_token_id, *self._eos, 0)
        self.pad_id: int = next(i for i in usable if i is not None and i < vocab_size)

    def check(self, record: Record) -> list[str]:
        """All that can be checked without the cost of tokenizing.

        It returns a sentence for each kind of thing that would not reach the tokens, with the fix.
        """
        if isinstance(record, Chat):
            self._template.check(record)
        return []

    def encode(self, record: Record) -> TokenizedSample:
        ids, labels = self._chat(record) if isinstance(record, Chat) else self._completion(record)
        if not ids:
            raise LineError("the tokenizer makes no tokens of this.")
        if max(ids) >= self._vocab_size:
            token = self._tokenizer.convert_ids_to_tokens(max(ids))
            raise LineError(
                f"the token {token!r} has id {max(ids)}, but the model has only "
                f"{self._vocab_size} embeddings. Resize them, and name that model's folder."
            )
        labels[0] = NO_LABEL  # nothing comes before it to predict it from
        limit = self.max_length
        return TokenizedSample(ids[:limit], labels[:limit], truncated=len(ids) > limit)

    def _completion(self, record: Completion) -> tuple[list[int], list[int]]:
        text = record.prompt + record.completion
        ids, labels = self._label(text, [(len(record.prompt), len(text))])
        bos = [] if ids[: len(self._bos)] == self._bos else self._bos
        eos = [] if labels[-1:] == self._eos else self._eos
        return bos + ids + eos, [NO_LABEL] * len(bos) + labels + eos

    def _chat(self, chat: Chat) -> tuple[list[int], list[int]]:
        text = self._template.write(chat)  # with whatever BOS and EOS the model expects
        return self._label(text, [self._template.find(chat, turn, text) for turn in chat.turns])

    def _label(self, text: str, spans: list[tuple[int, int]]) -> tuple[list[int], list[int]]:
        """Labels the tokens that end within `spans`.

        The text is tokenized whole. Its parts alone would give other tokens at the joins, such as
        a stray space or a second word-start mark.
        """
        found = self._tokenize(text, return_offsets_mapping=self._tokenizer.is_fast)
        ids, labels = found.input_ids, [NO_LABEL] * len(found.input_ids)
        ends = [end for _, end in found.get("offset_mapping", ())]

        def tokens_before(cut: int) -> int:
            if ends:
                return bisect_right(ends, cut)
            return common_prefix_length(ids, self._tokenize(text[:cut]).input_ids)

        for span in spans:
            start, stop = map(tokens_before, span)
            labels[start:stop] = ids[start:stop]
        return ids, labels

    def _tokenize(self, text: str, **options: bool) -> Any:
        return self._tokenizer(text, add_special_tokens=False, verbose=False, **options)


def build_encoder(
    options: Pretrained, config: Any, tokenizer: Any, max_length: int | None
) -> SampleEncoder:
    context = getattr(config, "max_position_embeddings", None) or 0
    length = max_length or _DEFAULT_LENGTH
    if max_length and 0 < context < length:
        raise ConfigError(f"task.max_length: the model takes {context} tokens. Lower it.")
    length = context if 0 < context < length else length
    return SampleEncoder(tokenizer, length, config.vocab_size)
