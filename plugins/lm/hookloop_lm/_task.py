"""The task: its options, and the hooks that join the corpus and the model to the loop."""

import logging
import math
from collections.abc import Mapping
from pathlib import Path
from typing import Literal
from unicodedata import normalize

import attrs
import torch
from attrs.validators import ge, lt, optional
from torch import Tensor, nn
from torch.nn import functional

from hookloop import ConfigError, Mean, Run, hookimpl
from hookloop_lm._model import GPT
from hookloop_lm._paths import find_files
from hookloop_lm._sampling import continue_tokens
from hookloop_lm._text import python_reference, read_text
from hookloop_lm._token_files import TokenFiles
from hookloop_lm._vocabulary import (
    ByteVocabulary,
    CharacterVocabulary,
    Ids,
    IdVocabulary,
    Vocabulary,
)
from hookloop_lm._windows import NO_TARGET, Sample, TokenRange, TrainingWindows, ValidationWindows

logger = logging.getLogger("hookloop.lm")

_NO_MATHS = {"maths": False}
_PROMPT_TOKENS = 16


def _check_files(_task: object, _field: object, patterns: list[Path]) -> None:
    find_files(patterns)


def _check_encoding(_task: object, _field: object, name: str) -> None:
    try:
        "".encode(name)
    except LookupError:
        raise ValueError(f"'{name}' is no text encoding. Try utf-8 or cp1252.") from None


@attrs.define(kw_only=True, eq=False)
class LanguageModel:
    """Trains a GPT to predict the next token of text files or token files."""

    files: list[Path] = attrs.field(factory=list, validator=_check_files)
    """The corpus, joined in this order. A file's name may have wildcards, as in `shards/*.bin`.
    Default: the language reference that comes with Python."""
    val_files: list[Path] = attrs.field(factory=list, validator=_check_files)
    """The validation corpus. Default: the end of `files`."""
    val_fraction: float = attrs.field(default=0.1, validator=[ge(0), lt(1)])
    """The share of `files` that validates, where there are no `val_files`. With 0, none does."""
    tokens: Literal["bytes", "characters", "uint16", "uint32", "npy"] = "bytes"
    """`bytes` and `characters` read text. The others map files of token ids into memory."""
    encoding: str = attrs.field(default="utf-8", validator=_check_encoding)
    """The encoding of text files that have no byte-order mark."""
    vocab_size: int | None = attrs.field(default=None, validator=optional(ge(1)))
    """The number of token ids. Token files need it; text sets its own."""
    context: int = attrs.field(default=64, validator=ge(1))
    """The tokens of one sample, and the most that the model can look back on."""
    layers: int = attrs.field(default=4, validator=ge(1))
    """The number of transformer blocks."""
    heads: int = attrs.field(default=4, validator=ge(1))
    """The attention heads of a block. They must divide `width`."""
    width: int = attrs.field(default=128, validator=ge(1))
    """The size of a token's vector. The feed-forward layers are four times as wide."""
    dropout: float = attrs.field(default=0.0, validator=[ge(0), lt(1)])
    """The rate for the embeddings, the attention weights and each residual branch."""
    bias: bool = False
    """Give the linear layers and the norms biases."""
    sample_tokens: int = attrs.field(default=200, validator=ge(0), metadata=_NO_MATHS)
    """The tokens to generate after each validation. With 0 there is no sample."""
    prompt: str = attrs.field(default="", metadata=_NO_MATHS)
    """What the sample continues; for token files, ids with spaces between. Default: the first
    16 tokens of the validation corpus."""
    temperature: float = attrs.field(
        default=0.8, validator=[ge(0), lt(math.inf)], metadata=_NO_MATHS
    )
    """Divides the sample's logits. With 0, the likeliest token is always taken."""

    _vocabulary: Vocabulary = attrs.field(init=False, repr=False)
    _train: TokenRange = attrs.field(init=False, repr=False)
    _val: TokenRange = attrs.field(init=False, repr=False)
    _prompt: Tensor = attrs.field(init=False, repr=False)

    def __attrs_post_init__(self) -> None:
        is_text = self.tokens in ("bytes", "characters")
        if self.width % self.heads:
            raise ValueError(f"heads ({self.heads}) must divide width ({self.width}). Change one.")
        if is_text and self.vocab_size is not None:
            raise ValueError(
                f"vocab_size is for token files, but tokens is '{self.tokens}'. Leave it out, or "
                "set tokens to uint16, uint32 or npy."
            )
        if not is_text and not (self.files and self.vocab_size):
            raise ValueError(f"'tokens: {self.tokens}' needs files and vocab_size. Set both.")

    @hookimpl
    def build_dataset(self, run: Run, split: str) -> TrainingWindows | ValidationWindows | None:
        if split == "train":  # which is asked for first
            self._load(is_rank_zero=run.rank == 0)
            return TrainingWindows(self._train, self.context)
        return ValidationWindows(self._val, self.context) if split == "val" and self._val else None

    @hookimpl
    def build_model(self) -> GPT:
        return GPT(
            vocab_size=self._vocabulary.size,
            context=self.context,
            layers=self.layers,
            heads=self.heads,
            width=self.width,
            dropout=self.dropout,
            bias=self.bias,
        )

    @hookimpl
    def compute_loss(self, run: Run, model: nn.Module, batch: Sample) -> Mean:
        inputs, targets = batch
        logits = model(inputs).flatten(0, 1)
        loss = functional.cross_entropy(logits, targets.flatten(), ignore_index=NO_TARGET)
        if run.split != "train":
            return Mean(loss, (targets != NO_TARGET).sum())
        tokens = targets.numel()  # training has no padding, so the host knows the count
        run.count("tokens", tokens)
        run.count("flops", tokens * self._flops_per_token())
        return Mean(loss, tokens)

    @hookimpl
    def derive_metrics(self, run: Run, metrics: Mapping[str, float]) -> dict[str, float]:
        if (loss := metrics.get(f"{run.split}/loss")) is None:
            return {}
        try:
            perplexity = math.exp(loss)
        except OverflowError:
            perplexity = math.inf
        return {f"{run.split}/perplexity": perplexity}

    @hookimpl
    def on_eval_end(self, run: Run, split: str) -> None:
        if not self.sample_tokens:
            return
        tokens = continue_tokens(
            run.model,  # which is not compiled, so a growing input costs no recompile
            self._prompt.to(run.device),
            self.sample_tokens,
            context=self.context,
            temperature=self.temperature,
            seed=run.config.run.seed,
        )
        text = self._vocabulary.decode(tokens.tolist())
        run.hook.on_media(name=f"{split}/sample", kind="text", value=text)

    @hookimpl(optionalhook=True)
    def decode_sample(self, batch: Sample, index: int) -> str:
        """For the debug plugin."""
        return self._vocabulary.decode(batch[0][index].tolist())

    def state_dict(self) -> dict[str, str]:
        """Weights over characters mean nothing without their alphabet."""
        vocabulary = self._vocabulary
        return {
            "alphabet": vocabulary.alphabet if isinstance(vocabulary, CharacterVocabulary) else ""
        }

    def load_state_dict(self, state: Mapping[str, str]) -> None:
        if changed := set(state["alphabet"]) ^ set(self.state_dict()["alphabet"]):
            raise ConfigError(
                f"the text's alphabet differs from the checkpoint's, as in {min(changed)!r}, so "
                "token ids have changed their meaning. Restore the text, or choose another run.dir."
            )

    def _load(self, *, is_rank_zero: bool) -> None:
        files, val_files = find_files(self.files), find_files(self.val_files)
        self._split(*self._read(files, val_files))
        self._prompt = self._encode_prompt()
        if is_rank_zero:
            logger.info(
                "lm has %s tokens to train on and %s to validate on, in a vocabulary of %s",
                *(f"{n:,}" for n in (len(self._train), len(self._val), self._vocabulary.size)),
            )
            for path in sorted({*files} & {*val_files}):
                logger.warning("%s is in task.val_files, but task.files trains on it too", path)

    def _read(self, *corpora: list[Path]) -> list[Ids] | list[TokenFiles]:
        """Sets the vocabulary, and returns the tokens of each corpus."""
        if self.vocab_size is not None:
            self._vocabulary = IdVocabulary(self.vocab_size)
            return [TokenFiles(paths, self.tokens, self.vocab_size) for paths in corpora]
        train, val = ("".join(read_text(p, self.encoding) for p in paths) for paths in corpora)
        train = train or python_reference()
        if self.tokens == "bytes":
            self._vocabulary = ByteVocabulary()
        else:
            self._vocabulary = CharacterVocabulary("".join(sorted({*train, *val})))
        return [self._vocabulary.encode(text) for text in (train, val)]

    def _split(self, tokens: Ids | TokenFiles, val_tokens: Ids | TokenFiles) -> None:
        if self.val_files:
            cut, self._val = len(tokens), TokenRange(val_tokens, 0, len(val_tokens))
        else:
            cut = int(len(tokens) * (1 - self.val_fraction))
            self._val = TokenRange(tokens, cut, len(tokens))
        self._train = TokenRange(tokens, 0, cut)
        if cut <= self.context:
            raise ConfigError(
                f"one sample takes {self.context + 1} tokens, but the corpus has only {cut} to "
                "train on. Give task.files more data, or lower task.context."
            )
        if len(self._val) == 1:
            raise ConfigError(
                "the validation corpus is a single token, which leaves nothing to predict. Raise "
                "task.val_fraction, or give task.val_files more data."
            )

    def _encode_prompt(self) -> Tensor:
        if not self.prompt:
            return (self._val or self._train).read(0, _PROMPT_TOKENS)
        try:
            return torch.tensor(self._vocabulary.encode(normalize("NFC", self.prompt)).tolist())
        except ValueError as error:
            raise ConfigError(f"task.prompt: {error}. Choose another prompt.") from None

    def _flops_per_token(self) -> int:
        # A block's matrices have 12 * width^2 weights, and attention takes `context` products
        # with the keys and as many with the values, masked ones included.
        block = 12 * self.width**2 + 2 * self.context * self.width
        # A multiply-add is 2 operations, and the backward pass takes twice the forward's.
        return 6 * (self.layers * block + self._vocabulary.size * self.width)
