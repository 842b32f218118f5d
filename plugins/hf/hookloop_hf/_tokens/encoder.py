"""Turns a record into tokens, and marks those that the loss is on."""

from bisect import bisect_right
from collections.abc import Sequence
from itertools import takewhile
from typing import Any

import attrs

from hookloop import ConfigError
from hookloop_hf._model.options import Pretrained
from hookloop_hf._tokens.chat import ChatTemplate
from hookloop_hf._tokens.records import Chat, Completion, LineError, Record, Tokens
from hookloop_hf._tokens.stops import Stops, base_stop_ids
from hookloop_hf._tokens.turns import common_prefix_length

NO_LABEL = -100
_DEFAULT_LENGTH = 1024


@attrs.frozen
class TokenizedSample:
    """One sample's token ids and labels, cut to the maximum length."""

    ids: list[int]
    labels: list[int]
    """As transformers has them: not shifted, and `NO_LABEL` where there is no loss. A label differs
    from its id where the model is to stop, but the conversation goes on with another token."""
    truncated: bool

    @property
    def targets(self) -> int:
        return len(self.labels) - self.labels.count(NO_LABEL)


class SampleEncoder:
    """Owns the tokenizer's special tokens and the maximum length, and tokenizes records."""

    def __init__(
        self,
        tokenizer: Any,
        max_length: int,
        vocab_size: int,
        base_stops: Sequence[int] = (),
        *,
        is_adapter: bool = False,
    ) -> None:
        """`base_stops` are the ids at which the pretrained model stops generating."""
        self.max_length = max_length
        self.tokenizer = tokenizer
        self._template = ChatTemplate(tokenizer)
        self._vocab_size = vocab_size
        known = [stop for stop in base_stops if stop < min(vocab_size, len(tokenizer))]
        self._stops = Stops(tokenizer, self._template.finder, known, is_adapter=is_adapter)
        # A BOS token comes first only if the tokenizer puts it there. GPT-2's does not.
        probe = tokenizer("a", return_special_tokens_mask=True)
        self._bos = probe.input_ids[: len(list(takewhile(bool, probe.special_tokens_mask)))]
        # Padding is masked by position, so any id will do, and an EOS that pads is still learnt.
        usable = (tokenizer.pad_token_id, tokenizer.eos_token_id, 0)
        self.pad_id: int = next(i for i in usable if i is not None and i < vocab_size)

    def check(self, record: Record) -> list[str]:
        """All that can be checked without the cost of tokenizing.

        It returns a sentence for each kind of thing that would not reach the tokens, with the fix.
        """
        if isinstance(record, Chat):
            return self._template.check(record) + self._stops.losses
        if isinstance(record, Completion):
            return list(self._stops.losses)
        if max(record.ids) >= self._vocab_size:
            raise LineError(
                f'"input_ids" has {max(record.ids)}, but the model has only {self._vocab_size} '
                "embeddings. Tokenize the samples with this model's tokenizer."
            )
        return []

    def encode(self, record: Record) -> TokenizedSample:
        whole, limit = self.encode_uncut(record), self.max_length
        return TokenizedSample(whole.ids[:limit], whole.labels[:limit], len(whole.ids) > limit)

    def encode_uncut(self, record: Record) -> TokenizedSample:
        if isinstance(record, Tokens):
            ids = record.ids
            labels = [i if on else NO_LABEL for i, on in zip(ids, record.learnt, strict=True)]
        elif isinstance(record, Chat):
            ids, labels = self._chat(record)
        else:
            ids, labels = self._completion(record)
        if not ids:
            raise LineError("the tokenizer makes no tokens of this.")
        if max(ids) >= self._vocab_size:
            token = self.tokenizer.convert_ids_to_tokens(max(ids))
            raise LineError(
                f"the token {token!r} has id {max(ids)}, but the model has only "
                f"{self._vocab_size} embeddings. Resize them, and name that model's folder."
            )
        labels[0] = NO_LABEL  # nothing comes before it to predict it from
        return TokenizedSample(ids, labels, truncated=False)

    def _completion(self, record: Completion) -> tuple[list[int], list[int]]:
        text = record.prompt + record.completion
        ids, labels, _ = self._label(text, [(len(record.prompt), len(text))])
        bos = [] if ids[: len(self._bos)] == self._bos else self._bos
        eos = [] if self._stops.eos is None else [self._stops.eos]
        eos = [] if labels[-1:] == eos else eos
        return bos + ids + eos, [NO_LABEL] * len(bos) + labels + eos

    def _chat(self, chat: Chat) -> tuple[list[int], list[int]]:
        written = self._template.write(chat)  # with whatever BOS and EOS the model expects
        ids, labels, places = self._label(written.text, [(t.start, t.end) for t in written.turns])
        for turn, place in zip(written.turns, places, strict=True):
            self._teach_to_stop(ids, labels, place, after_calls=turn.has_calls)
        return ids, labels

    def _teach_to_stop(
        self, ids: list[int], labels: list[int], turn: range, *, after_calls: bool
    ) -> None:
        """Makes a stop token the turn's last target. Later turns keep the template's context."""
        stops, end = self._stops, turn.stop
        if turn:
            labels[end - 1] = stops.as_last(ids[end - 1])
            if labels[end - 1] in stops.ids:
                return
        stop = stops.after_turn(after_calls=after_calls)
        if end < len(ids) and ids[end] in stops.ids:
            labels[end] = ids[end]
        elif stop is not None and end == len(ids):
            ids.append(stop)
            labels.append(stop)
        elif stop is not None and labels[end] == NO_LABEL:  # or else the next turn carries it on
            labels[end] = stop

    def _label(
        self, text: str, spans: list[tuple[int, int]]
    ) -> tuple[list[int], list[int], list[range]]:
        """Labels the tokens that end within `spans`, and says which those of each span are.

        The text is tokenized whole. Its parts alone would give other tokens at the joins, such as
        a stray space or a second word-start mark.
        """
        found = self._tokenize(text, return_offsets_mapping=self.tokenizer.is_fast)
        ids, labels = found.input_ids, [NO_LABEL] * len(found.input_ids)
        ends = [end for _, end in found.get("offset_mapping", ())]

        def tokens_before(cut: int) -> int:
            if ends:
                return bisect_right(ends, cut)
            return common_prefix_length(ids, self._tokenize(text[:cut]).input_ids)

        places = [range(tokens_before(start), tokens_before(end)) for start, end in spans]
        for place in places:
            labels[place.start : place.stop] = ids[place.start : place.stop]
        return ids, labels, places

    def _tokenize(self, text: str, **options: bool) -> Any:
        return self.tokenizer(text, add_special_tokens=False, verbose=False, **options)


def build_encoder(
    options: Pretrained, config: Any, tokenizer: Any, max_length: int | None
) -> SampleEncoder:
    context = getattr(config, "max_position_embeddings", None) or 0
    length = max_length or _DEFAULT_LENGTH
    if max_length and 0 < context < length:
        raise ConfigError(f"task.max_length: the model takes {context} tokens. Lower it.")
    length = context if 0 < context < length else length
    stops, is_adapter = base_stop_ids(options, config), options.lora is not None
    return SampleEncoder(tokenizer, length, config.vocab_size, stops, is_adapter=is_adapter)
