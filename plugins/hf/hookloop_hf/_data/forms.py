"""Recognises the form of a row, and brings it to one of the few that the encoder takes."""

import json
from collections.abc import Collection
from typing import Any, TypeAlias

from hookloop_hf._data import sharegpt
from hookloop_hf._data.token_ids import LOSS_MASKS, tokens_of
from hookloop_hf._tokens.calls import without_nulls
from hookloop_hf._tokens.messages import chat_of, messages_in
from hookloop_hf._tokens.records import Completion, LineError, Record, shown, text_in

Row: TypeAlias = dict[str, Any]

FORMS = (
    ("messages",),
    ("prompt", "completion"),
    ("text",),
    ("conversations",),
    ("conversation",),
    ("instruction", "output"),
    ("input_ids",),
)
"""The one or two keys that make each form. Of several forms in a row, the first counts."""

SYSTEM_KEYS = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
_VARIABLES = ("chat_template_kwargs", "documents")
BESIDE_IDS = ("labels", "attention_mask", *LOSS_MASKS)
FORM_KEYS = frozenset(
    {
        *(key for form in FORMS for key in form),
        "input",
        "history",
        *SYSTEM_KEYS,
        *_TOOLS,
        *_VARIABLES,
        *BESIDE_IDS,
    }
)


class NoFormError(LineError):
    """Says which keys a row would need. Whoever has the row as it was written adds what it has."""


def is_empty(value: object) -> bool:
    """Tables fill the columns that a row does not use with one of these."""
    return value is None or value in ("", [], {}, "[]")


def forms_in(row: Row) -> list[tuple[str, ...]]:
    """The forms of which `row` has every key, less those that are only empty cells."""
    forms: list[tuple[str, ...]] = [f for f in FORMS if f[0] in row and f[-1] in row]
    return [form for form in forms if not all(is_empty(row[key]) for key in form)] or forms


def take_sample(row: Row, preferred: Collection[str] = ()) -> Row:
    """Returns the sample in `row`, and leaves there only the keys that are no part of it.

    The sample has "text", or "prompt" and "completion", or "messages", or "input_ids". If any form
    has a `preferred` key, the others do not count.
    """
    wanted = [form for form in FORMS if form[0] in preferred or form[-1] in preferred] or FORMS
    forms = [form for form in forms_in(row) if form in wanted]
    if ("text",) in forms and "text" not in preferred and not is_empty(row.get("completion")):
        forms.remove(("text",))  # This text is rather a prompt by another name.
    if not forms:
        raise _no_form(wanted)

    match forms[0]:
        case ("text",):
            return {"text": row.pop("text")}
        case ("input_ids",):
            keys = ["input_ids", *(key for key in BESIDE_IDS if not is_empty(row.get(key)))]
            return {key: _take_json(row, key) for key in keys}
        case ("prompt", "completion") if not isinstance(row["prompt"], list):
            return {key: row.pop(key) for key in forms[0]}
        case ("prompt", "completion"):
            sample = {key: _take_messages(row, key) for key in forms[0]}
        case ("instruction", "output"):
            sample = {"messages": _take_alpaca(row)}
        case (key, *_):
            sample = {"messages": _take_messages(row, key)}
    _take_system(row, sample["messages" if "messages" in sample else "prompt"])
    tools = _take_tools(row, wraps=forms[0][0] not in ("messages", "prompt"))
    return sample | tools | _take_variables(row)


def record_of(sample: Row) -> Record:
    if "input_ids" in sample:
        return tokens_of(sample)
    if "text" in sample:
        return Completion("", text_in(sample, "text"))
    if "messages" in sample:
        context, rest = [], messages_in(sample, "messages")
    elif isinstance(sample["prompt"], list):
        context, rest = messages_in(sample, "prompt"), messages_in(sample, "completion")
    else:
        return Completion(text_in(sample, "prompt"), text_in(sample, "completion"))
    return chat_of(context, rest, sample.get("tools"), sample.get("variables"))


def _no_form(wanted: Collection[tuple[str, ...]]) -> NoFormError:
    usual = [form for form in wanted if form != ("conversation",)] or wanted
    needs = ", or ".join(" and ".join(map(shown, form)) for form in usual)
    return NoFormError(f"a sample needs {needs},")


def _take_json(row: Row, key: str, opening: str = "[") -> Any:
    """A table often holds a list or an object as JSON text, and CSV can do no other."""
    value = row.pop(key)
    if not (isinstance(value, str) and value.lstrip().startswith(opening)):
        return value
    try:
        found = json.loads(value)
        json.dumps(found, ensure_ascii=False).encode()  # No tokenizer takes half of a character.
    except (ValueError, RecursionError) as error:
        raise LineError(
            f'"{key}" is text, but no JSON ({error}). Write it with json.dumps, not with str.'
        ) from None
    return found


def _take_messages(row: Row, key: str) -> list[Row]:
    turns = _take_json(row, key)
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        form = '[{"role": ..., "content": ...}, ...]'
        raise LineError(f'"{key}" must be like {form}, not {shown(turns)}.')
    # Many ShareGPT files mix in OpenAI's keys, as in {"role": "human", "value": ...}.
    is_sharegpt = key.startswith("conversation")
    return [
        sharegpt.message_of(turn)
        if is_sharegpt or ("from" in turn and "role" not in turn)
        else turn
        for turn in map(without_nulls, turns)
    ]


def _take_alpaca(row: Row) -> list[Row]:
    parts = [text_in(row, key) for key in ("instruction", "input") if not is_empty(row.get(key))]
    last = ["\n\n".join(filter(str.strip, parts)), text_in(row, "output")]
    history = [] if is_empty(row.get("history")) else _take_json(row, "history")
    if not isinstance(history, list) or not all(_is_pair(pair) for pair in history):
        raise LineError(f'"history" must be like [[QUESTION, ANSWER], ...], not {shown(history)}.')
    for key in ("instruction", "input", "output"):
        row.pop(key, None)
    return [
        {"role": role, "content": content}
        for pair in (*history, last)
        for role, content in zip(("user", "assistant"), pair, strict=True)
    ]


def _is_pair(value: object) -> bool:
    return isinstance(value, list) and [*map(type, value)] == [str, str]


def _take_system(row: Row, messages: list[Row]) -> None:
    """Puts the row's system prompt first, unless the messages have one of their own."""
    for key in SYSTEM_KEYS:
        has_one = any(str(m.get("role")).lower() in ("system", "developer") for m in messages)
        if isinstance(text := row.get(key), str) and text.strip() and not has_one:
            messages.insert(0, {"role": "system", "content": row.pop(key)})


def _take_tools(row: Row, *, wraps: bool) -> Row:
    """ShareGPT and OpenAI's older "functions" give bare schemas, which templates expect wrapped."""
    for key in _TOOLS:
        if not is_empty(row.get(key)):
            tools = _take_json(row, key)
            if isinstance(tools, list) and (wraps or key == "functions"):
                tools = [_wrapped(tool) for tool in tools]
            return {"tools": tools}
    return {}


def _take_variables(row: Row) -> Row:
    variables = {}
    if not is_empty(row.get("chat_template_kwargs")):
        variables = _take_json(row, "chat_template_kwargs", "{")
        if not isinstance(variables, dict):
            raise LineError(f'"chat_template_kwargs" must be an object, not {shown(variables)}.')
    if not is_empty(row.get("documents")):
        variables = variables | {"documents": _take_json(row, "documents")}
    return {"variables": without_nulls(variables)} if variables else {}


def _wrapped(tool: object) -> object:
    is_bare = isinstance(tool, dict) and "name" in tool and "type" not in tool
    return {"type": "function", "function": tool} if is_bare else tool
