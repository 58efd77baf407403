"""Lists the names through which a piece of a program's text may run a function.

A name need not be called there. It may be passed to something that calls it, or hold a container of
functions. So every name that is read counts, together with the functions that receive it.
"""

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Mention(NamedTuple):
    name: str  # with its attributes, as in `np.random.rand`
    receivers: tuple[str, ...]  # the functions that get it, or get a function that uses it


def mentions_in(nodes: Iterable[ast.AST]) -> frozenset[Mention]:
    """An inner function's names count only where that function is itself mentioned."""
    nodes = list(nodes)
    inner_functions = {
        each.name: each
        for node in nodes
        for each in ast.walk(node)
        if isinstance(each, ast.FunctionDef | ast.AsyncFunctionDef)
    }
    found: set[Mention] = set()
    waiting = [mention for node in nodes for mention in _mentions(node, (), ())]
    while waiting:
        if (mention := waiting.pop()) not in found:
            found.add(mention)
            if function := inner_functions.get(mention.name):
                for statement in function.body:
                    waiting += _mentions(statement, mention.receivers, ())
    return frozenset(found)


def _mentions(node: ast.AST, outer: tuple[str, ...], direct: tuple[str, ...]) -> Iterator[Mention]:
    """`outer` receive the function that `node` is in, and `direct` receives its value."""
    match node:
        case ast.Name(_, ast.Load()) | ast.Attribute(_, _, ast.Load()) if _is_dotted_name(node):
            yield Mention(ast.unparse(node), tuple(sorted({*outer, *direct})))
        case ast.Call(function, arguments, keywords):
            yield from _mentions(function, outer, ())
            called = ast.unparse(function)
            if isinstance(function, ast.Attribute) and not _is_dotted_name(function):
                yield Mention(f".{function.attr}", outer)  # a method of an unknown object
            # `partial` calls nothing, so its arguments go to whatever receives its result.
            receiver = direct if called.rpartition(".")[2] == "partial" else (called,)
            for argument in [*arguments, *keywords]:
                yield from _mentions(argument, outer, receiver)
        case ast.Lambda(_, body):
            yield from _mentions(body, outer + direct, ())
        case ast.FunctionDef() | ast.AsyncFunctionDef():
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _mentions(child, outer, direct)


def _is_dotted_name(node: ast.AST) -> bool:
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name)
