"""Calls a hook's implementations directly, where none of them is a wrapper.

A call through pluggy takes some 15 µs once a step has pushed its code out of the processor's
caches, and a step makes eight calls. pluggy still settles the order, and runs any hook that is
wrapped.
"""

import functools
from collections.abc import Callable
from typing import Any

import pluggy


def dispatcher(caller: pluggy.HookCaller, **filled_in: object) -> Callable[..., Any]:
    """Returns a function that does what calling `caller` does with its present implementations."""
    implementations = caller.get_hookimpls()[::-1]
    calls = [(each.function, each.argnames) for each in implementations]
    if any(each.wrapper for each in implementations):
        return functools.partial(caller, **filled_in)
    if caller.spec is None or not caller.spec.opts["firstresult"]:
        return functools.partial(_call_each, calls, **filled_in) if calls else _nobody_listens
    if len(calls) == 1:
        return functools.partial(_call_one, *calls[0], **filled_in)
    return functools.partial(caller, **filled_in)


def _call_one(function: Callable[..., Any], wanted: tuple[str, ...], /, **offered: object) -> Any:
    return function(*map(offered.__getitem__, wanted))


def _call_each(calls: list[Any], /, **offered: object) -> list[object]:
    results = []
    for function, wanted in calls:
        if (result := function(*map(offered.__getitem__, wanted))) is not None:
            results.append(result)
    return results


def _nobody_listens(**_arguments: object) -> None:
    pass
