"""The variables that a sample gives to the chat template, such as `enable_thinking`."""

import inspect
from functools import cache
from itertools import pairwise
from typing import Any


def takes(tokenizer: Any, name: str) -> bool:
    """Whether the tokenizer's template reads a variable that a sample may set."""
    templates = tokenizer.chat_template
    sources = templates.values() if isinstance(templates, dict) else [templates or ""]
    return any(name in _variables_of(source) for source in sources)


@cache
def _variables_of(source: str) -> frozenset[str]:
    import jinja2
    import transformers

    # The words of its expressions. Parsing it would take the tags that transformers adds.
    words = [(kind, text) for _, kind, text in jinja2.Environment().lex(source) if text.strip()]
    names = {
        text for (_, before), (kind, text) in pairwise(words) if kind == "name" and before != "."
    }
    # These would steer the call, or replace the conversation or the template itself.
    options = inspect.signature(transformers.PreTrainedTokenizerBase.apply_chat_template).parameters
    return frozenset(names - ({"messages", *options} - {"documents"}))
