"""Speaks of the keys that would change the meaning of a sample, but are no part of it."""

import re
from collections.abc import Iterator

from hookloop_hf._data.forms import BESIDE_IDS, FORM_KEYS, SYSTEM_KEYS, Row, forms_in, is_empty

_ONLY_TEXT = "only text is trained on"
_REASONS = {
    **dict.fromkeys(("label", "labels", "kto_tag"), "every sample is learnt, whatever its label"),
    **dict.fromkeys(("chosen", "rejected"), "this task learns no preferences"),
    **dict.fromkeys(("weight", "sample_weight", "loss_weight"), "all samples count alike"),
    **dict.fromkeys(("image", "images", "video", "videos", "audio", "audios"), _ONLY_TEXT),
    **dict.fromkeys(("seq_lengths", "position_ids"), "a row's tokens are one sequence"),
    **dict.fromkeys(SYSTEM_KEYS, "only a chat with no system message takes it"),
    **dict.fromkeys(("documents", "chat_template_kwargs"), "only a chat goes through the template"),
}
_CONTENT = {
    "context",
    "question",
    "answer",
    "response",
    "reasoning",
    "reasoning_content",
    "thinking",
}
MEANINGFUL_KEYS = FORM_KEYS | _REASONS.keys() | _CONTENT

_PARTS = {"instruction": ("input",), "input_ids": BESIDE_IDS}
"""The keys that belong to a form, and are spoken of with it."""
_MAY_REPEAT = MEANINGFUL_KEYS - _REASONS.keys() | {"chosen", *SYSTEM_KEYS}
_MESSAGES_AS_TEXT = re.compile(r"""\s*\[\s*\{\s*["'](role|content)["']\s*:""")


def unused_in(rest: Row, sample: Row, *, form_is_chosen: bool) -> list[str]:
    """Returns a sentence for each key in the `rest` of a row that `sample` is the poorer for."""
    sentences = []
    rest = {key: value for key, value in rest.items() if key in MEANINGFUL_KEYS}
    for form in forms_in(rest):
        values = [rest.pop(key) for key in form]
        # Plain text has its loss on the prompt too, so it never stands for another form.
        is_same = "text" not in sample and _repeats(values, sample)
        if not (form_is_chosen or is_same or all(map(is_empty, values))):
            sentences.append(_of_second_form(form, sample))
        for key in _PARTS.get(form[0], ()):
            rest.pop(key, None)
    for key, value in rest.items():
        if is_empty(value) or _changes_nothing(key, value):
            continue
        if not (key in _MAY_REPEAT and _repeats(value, sample)):
            reason = _REASONS.get(key, "this form of sample has no place for it")
            sentences.append(
                f'"{key}" is not used: {reason}. Act on it in a function that the source names '
                f"in `convert`, or if it does not matter, set `columns: {{{key}: null}}`."
            )
    if all(_MESSAGES_AS_TEXT.match(_text(sample.get(key))) for key in ("prompt", "completion")):
        sentences.append(
            '"prompt" and "completion" look like messages, but are text and are learnt as such. '
            "Parse them in a function that the source names in `convert`."
        )
    return sentences


def _of_second_form(form: tuple[str, ...], sample: Row) -> str:
    keys = " and ".join(f'"{key}"' for key in form)
    taken = "plain text" if "text" in sample else "the first"
    choose, drop = (", ".join(f"{k}: {k if keeps else 'null'}" for k in form) for keeps in (1, 0))
    return (
        f"the row has two forms, and {taken} is trained on, not {keys}. In the source, choose the "
        f"latter with `columns: {{{choose}}}`, or drop it with `columns: {{{drop}}}`."
    )


def _changes_nothing(key: str, value: object) -> bool:
    if key == "position_ids":
        return isinstance(value, list) and value == list(range(len(value)))
    if key == "seq_lengths":
        return isinstance(value, list) and len(value) == 1
    return key.endswith("weight") and value in (1, "1", "1.0")


def _repeats(value: object, sample: Row) -> bool:
    """Whether `value` is a part of the sample over again, or the whole of it written out."""
    spare, used = list(_texts_in(value)), list(_texts_in(sample))
    if spare and all(any(text in whole for whole in used) for text in spare):
        return True
    return len(spare) == 1 and len(used) > 1 and all(text in spare[0] for text in used)


def _texts_in(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value.strip()
    elif isinstance(value, list):
        for item in value:
            yield from _texts_in(item)
    elif isinstance(value, dict):
        yield from _texts_in([v for k, v in value.items() if k not in ("role", "from", "type")])


def _text(value: object) -> str:
    return value if isinstance(value, str) else ""
