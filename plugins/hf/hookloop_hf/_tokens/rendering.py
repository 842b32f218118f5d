"""Runs a tokenizer's chat template."""

from collections.abc import Mapping
from types import MappingProxyType
from typing import Any

from hookloop_hf._tokens.calls import Message
from hookloop_hf._tokens.reasoning import reveal
from hookloop_hf._tokens.records import LineError

TEMPLATE_FIX = "name another template in task.chat_template"


def render(
    tokenizer: Any,
    messages: list[Message],
    tools: Any,
    variables: Mapping[str, Any] = MappingProxyType({}),
    *,
    ask: bool = False,
) -> str:
    """With `ask`, the text ends in the prompt for the assistant's next turn."""
    if tokenizer.chat_template is None:
        raise LineError(
            "these are messages, but the tokenizer has no chat template. Name a Jinja file in "
            "task.chat_template, or choose a model that has one."
        )
    try:
        text = tokenizer.apply_chat_template(
            messages, tools=tools, tokenize=False, add_generation_prompt=ask, **variables
        )
    except Exception as error:  # a template is a program, and may raise anything
        reason = str(error).rstrip(".")
        raise LineError(
            f"the chat template fails: {reason}. Change the sample, or {TEMPLATE_FIX}."
        ) from None
    return reveal(text)
