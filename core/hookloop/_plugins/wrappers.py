"""Reads a wrapper's source for two mistakes that pluggy would find only in mid-run.

Both checks report only what is certain. The guards catch the rest when it happens.
"""

import ast
import inspect
import textwrap
from collections.abc import Callable, Iterator


def definition_of(function: Callable[..., object]) -> ast.FunctionDef | None:
    try:
        found = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    except (OSError, TypeError, SyntaxError):
        return None
    return found if isinstance(found, ast.FunctionDef) else None


def never_returns(definition: ast.FunctionDef) -> bool:
    return not any(
        isinstance(node, ast.Return) and node.value is not None
        for statement in definition.body
        for node in _walk(statement)
    )


def yields_twice(definition: ast.FunctionDef) -> bool:
    try:
        _follow(definition.body, yielded=False)
    except _SecondYieldError:
        return True
    return False


class _SecondYieldError(Exception):
    """Ends the walk through a wrapper's source at a yield that is certain to be its second."""


def _walk(node: ast.AST) -> Iterator[ast.AST]:
    """Like `ast.walk`, but it stays out of nested functions."""
    if not isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda):
        yield node
        for child in ast.iter_child_nodes(node):
            yield from _walk(child)


def _yields(node: ast.AST) -> bool:
    return any(isinstance(inner, ast.Yield) for inner in _walk(node))


def _follow(block: list[ast.stmt], *, yielded: bool) -> bool | None:
    """Whether every path through `block` has yielded by its end. None if no path gets there."""
    for statement in block:
        after = _follow_one(statement, yielded=yielded)
        if after is None:
            return None
        yielded = after
    return yielded


def _follow_one(statement: ast.stmt, *, yielded: bool) -> bool | None:
    match statement:
        case ast.If(body=body, orelse=orelse):
            return _join(_follow(body, yielded=yielded), _follow(orelse, yielded=yielded))
        case ast.With(body=body):
            return _follow(body, yielded=yielded)
        case ast.For(body=body) | ast.While(body=body):
            return _follow(body, yielded=bool(_follow(body, yielded=yielded))) or yielded
        case ast.Try(body=body, handlers=handlers, orelse=orelse, finalbody=finalbody):
            # A `with` or an `if` may raise before it reaches its yield.
            raised = yielded or (not hasattr(body[0], "body") and _yields(body[0]))
            ends = [_follow(handler.body, yielded=raised) for handler in handlers]
            after = _join(_follow(body + orelse, yielded=yielded), *ends)
            return None if after is None else _follow(finalbody, yielded=after)
        case ast.Match():
            return yielded
    if yielded and _yields(statement):
        raise _SecondYieldError
    if isinstance(statement, ast.Return | ast.Raise | ast.Break | ast.Continue):
        return None
    return yielded or _yields(statement)


def _join(*paths: bool | None) -> bool | None:
    reached = [path for path in paths if path is not None]
    return all(reached) if reached else None
