"""Finds out which forms a chat template reads, by giving it small conversations."""

import json
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal

from hookloop_hf._tokens.calls import Call, Message, flat, with_arguments
from hookloop_hf._tokens.messages import INSTRUCTION_ROLES, REASONING_KEYS, REPLY_ROLES
from hookloop_hf._tokens.reasoning import CLOSE, OPEN
from hookloop_hf._tokens.records import LineError
from hookloop_hf._tokens.rendering import render

# Words that no template has, and that none changes by escaping or trimming them.
QUESTION, ANSWER, THOUGHT, NAME, VALUE, REPLY = (f"probe{n}word" for n in range(6))
SHORT_ID = 9  # Mistral's templates take no id of another length.

_ID = "0" * SHORT_ID
_ARGUMENTS = {"key": VALUE}
_CALL: Call = {"id": _ID, "type": "function", "function": {"name": NAME, "arguments": _ARGUMENTS}}


def say(role: str, content: str, **more: Any) -> Message:
    return {"role": role, "content": content, **more}


def in_parts(message: Message) -> Message:
    return {**message, "content": [{"type": "text", "text": message["content"]}]}


def tool_named(name: str) -> dict[str, Any]:
    properties = {"key": {"type": "string", "description": "A key."}}
    parameters = {"type": "object", "properties": properties, "required": ["key"]}
    function = {"name": name, "description": "A tool.", "parameters": parameters}
    return {"type": "function", "function": function}


def is_garbled(text: str, value: str) -> bool:
    """Whether the arguments `{"key": value}` were encoded twice, or written as Python has them."""
    forms = f'\\"{value}', f"{{'key': '{value}'", f"'arguments': '{{\"key\": \"{value}"
    return any(form in text for form in forms)


ASKING, ANSWERING = say("user", QUESTION), say("assistant", ANSWER)


class Dialect:
    """Owns what has been found out about one template. Each thing is tried when first needed.

    Where a template takes none of the forms that are tried, the answer leaves a sample as it is.
    """

    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def probe(self, *messages: Message, ask: bool = False) -> str:
        """What the template writes, or nothing if it fails."""
        given = [in_parts(message) if self.wants_parts else message for message in messages]
        return self._attempt(given, ask=ask)

    @cached_property
    def wants_parts(self) -> bool:
        """Whether content must be a list of parts, as for most models that see images."""
        plain = [ASKING, ANSWERING]
        texts = self._attempt(plain), self._attempt([in_parts(message) for message in plain])
        takes_text, takes_parts = (QUESTION in text and ANSWER in text for text in texts)
        return takes_parts and not takes_text

    @cached_property
    def roles(self) -> dict[str, str]:
        """For each role that the template leaves out or refuses, a synonym that it writes."""
        exchange = [ASKING, self.calling() if self.writes_calls else ANSWERING]
        instructions = [
            role
            for role in INSTRUCTION_ROLES
            if THOUGHT in self.probe(say(role, THOUGHT), ASKING, ANSWERING)
            or (role == "system" and self.system_joint is not None)
        ]
        replies = [role for role in REPLY_ROLES if REPLY in self.probe(*exchange, self.reply(role))]
        return {
            role: written[0]
            for synonyms, written in ((INSTRUCTION_ROLES, instructions), (REPLY_ROLES, replies))
            for role in synonyms
            if written and role not in written
        }

    @cached_property
    def system_joint(self) -> str | None:
        """What joins the system message to the last question, if only a prompt has it there.

        Some of Mistral's templates leave it out of a conversation that ends in an answer.
        """
        system = say("system", THOUGHT)
        asked = self.probe(system, ASKING)
        if THOUGHT not in asked or THOUGHT in self.probe(system, ASKING, ANSWERING):
            return None
        joint = asked.partition(THOUGHT)[2].partition(QUESTION)[0]
        return joint if asked == self.probe(say("user", THOUGHT + joint + QUESTION)) else None

    @cached_property
    def takes_several_instructions(self) -> bool:
        role = self.roles.get("system", "system")
        text = self.probe(say(role, THOUGHT), say(role, REPLY), ASKING, ANSWERING)
        return THOUGHT in text and REPLY in text

    # Reasoning

    @cached_property
    def reasoning_key(self) -> str | None:
        """The key under which the template reads the reasoning before an answer."""
        return self._reasoning_key(ANSWERING)

    @cached_property
    def reasoning_key_of_calls(self) -> str | None:
        return self._reasoning_key(self.calling())

    @cached_property
    def think_tags(self) -> Literal["kept", "cut", "doubled"]:
        """What becomes of reasoning in the last message's content.

        It is doubled where the template does not see it, and adds empty reasoning of its own.
        """
        text = self.probe(ASKING, say("assistant", f"{OPEN}{THOUGHT}{CLOSE}{ANSWER}"))
        if ANSWER in text and THOUGHT not in text:
            return "cut"
        return "doubled" if text.partition(QUESTION)[2].count(CLOSE) > 1 else "kept"

    # Tool calls

    @property
    def writes_calls(self) -> bool:
        return bool(self._good_calls)

    @property
    def reads_nested_calls(self) -> bool:
        return any("function" in call for call in self._good_calls)

    @property
    def reads_flat_calls(self) -> bool:
        return any("function" not in call for call in self._good_calls)

    @cached_property
    def arguments(self) -> Literal["object", "text", "either"]:
        """The form that a call's arguments must have."""
        if not self.writes_calls:
            return "either"
        call = self._good_calls[0]
        as_object, as_text = (
            self._written_call(with_arguments(call, arguments))
            for arguments in (_ARGUMENTS, json.dumps(_ARGUMENTS))
        )
        # Where both are written, but differently, the object gets the model's own notation.
        if as_object == as_text:
            return "either"
        return "object" if as_object else "text"

    @cached_property
    def needs_type(self) -> bool:
        return self._fails_with(type=None)

    @cached_property
    def needs_id(self) -> bool:
        if not self.writes_calls:
            return False
        call = {key: value for key, value in self._good_calls[0].items() if key != "id"}
        without = say("assistant", "", tool_calls=[call]), say("tool", REPLY)
        works = REPLY in self.probe(ASKING, self.calling(), self.reply())
        return self._fails_with(id=None) or (works and REPLY not in self.probe(ASKING, *without))

    @cached_property
    def needs_short_id(self) -> bool:
        return self._fails_with(id=_ID * 3)

    @cached_property
    def takes_several_calls(self) -> bool:
        return not self.writes_calls or self.probe(ASKING, self.calling(2)).count(VALUE) > 1

    @cached_property
    def writes_text_after_calls(self) -> bool:
        text = self.probe(ASKING, self.calling() | {"content": ANSWER})
        return ANSWER in text.partition(VALUE)[2]

    @cached_property
    def reads_function_call(self) -> bool:
        call = {"name": NAME, "arguments": json.dumps(_ARGUMENTS)}
        text = self.probe(ASKING, say("assistant", "", function_call=call))
        return VALUE in text and not is_garbled(text, VALUE)

    @cached_property
    def tools_key(self) -> str | None:
        """The system message's key for the tools, if the template reads them only from there."""
        if self._writes_tool(tool_named(THOUGHT)):
            return None
        for key in ("tools", "functions"):
            if THOUGHT in self.probe(say("system", REPLY, **{key: THOUGHT}), ASKING, ANSWERING):
                return key
        return None

    @cached_property
    def needs_nested_tools(self) -> bool:
        tool = tool_named(THOUGHT)
        return self._writes_tool(tool) and not self._writes_tool(tool["function"])

    def calling(self, count: int = 1) -> Message:
        """A message with calls in a form that the template reads, if it reads any."""
        return say("assistant", "", tool_calls=[[*self._good_calls, _CALL][0]] * count)

    @staticmethod
    def reply(role: str = "tool") -> Message:
        return say(role, REPLY, name=NAME, tool_call_id=_ID)

    @cached_property
    def _good_calls(self) -> list[Call]:
        with_text = with_arguments(_CALL, json.dumps(_ARGUMENTS))
        forms = [_CALL, with_text, flat(_CALL), flat(with_text)]
        return [call for call in forms if self._written_call(call)]

    def _written_call(self, call: Call) -> str:
        """The conversation, or nothing unless the call is in it as it should be."""
        text = self.probe(ASKING, say("assistant", "", tool_calls=[call]))
        return text if VALUE in text and not is_garbled(text, VALUE) else ""

    def _fails_with(self, **changes: str | None) -> bool:
        if not self.writes_calls:
            return False
        changed = self._good_calls[0] | changes
        return not self._written_call({k: v for k, v in changed.items() if v is not None})

    def _reasoning_key(self, message: Message) -> str | None:
        found = (k for k in REASONING_KEYS if THOUGHT in self.probe(ASKING, message | {k: THOUGHT}))
        return next(found, None)

    def _writes_tool(self, tool: dict[str, Any]) -> bool:
        messages = [in_parts(m) if self.wants_parts else m for m in (ASKING, ANSWERING)]
        with suppress(LineError):
            return THOUGHT in render(self._tokenizer, messages, [tool])
        return False

    def _attempt(self, messages: list[Message], *, ask: bool = False) -> str:
        # A tokenizer may have a second template, which it uses where there are tools.
        tools = [tool_named(NAME)]
        has_calls = any("tool_calls" in m or "function_call" in m for m in messages)
        for given in (tools, None) if has_calls else (None, tools):
            with suppress(LineError):
                return render(self._tokenizer, messages, given, ask=ask)
        return ""
