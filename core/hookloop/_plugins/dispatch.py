"""Calls a hook's implementations directly, in the order that pluggy has settled.

A call through pluggy takes some 15 µs once a step has pushed its code out of the processor's
caches, and a step makes eight calls. Its checks are not missed here: core always passes the right
arguments, and the guards see to it that a wrapper yields once.
"""

import functools
from collections.abc import Callable
from typing import Any

import pluggy

from hookloop._plugins.guards import advance

_Calls = list[tuple[Callable[..., Any], tuple[str, ...]]]
"""Implementations, each with the names of the arguments that it wants."""


def dispatcher(caller: pluggy.HookCaller, **filled_in: object) -> Callable[..., Any]:
    """Returns a function that does what calling `caller` does with its present implementations."""
    innermost_first = caller.get_hookimpls()
    if not innermost_first:
        return _nobody_listens
    calls = [(each.function, each.argnames) for each in innermost_first[::-1] if not each.wrapper]
    wants_first = caller.spec is not None and caller.spec.opts["firstresult"]
    call = functools.partial(_call_until_result if wants_first else _call_each, calls)
    for each in innermost_first:
        if each.wrapper:
            call = functools.partial(_call_around, call, each.function, each.argnames)
    return functools.partial(call, **filled_in)


def _call_each(calls: _Calls, /, **offered: object) -> list[object]:
    results = []
    for function, wanted in calls:
        if (result := function(*map(offered.__getitem__, wanted))) is not None:
            results.append(result)
    return results


def _call_until_result(calls: _Calls, /, **offered: object) -> Any:
    for function, wanted in calls:
        if (result := function(*map(offered.__getitem__, wanted))) is not None:
            return result
    return None


def _call_around(
    inner: Callable[..., Any],
    function: Callable[..., Any],
    wanted: tuple[str, ...],
    /,
    **offered: object,
) -> Any:
    wrapper = function(*map(offered.__getitem__, wanted))
    next(wrapper)
    try:
        result = inner(**offered)
    except BaseException as error:
        return advance(wrapper.throw, error)
    return advance(wrapper.send, result)


def _nobody_listens(**_arguments: object) -> None:
    pass
