"""Lists the names through which a piece of a program's text may run a function.

A name need not be called there. It may be passed to something that calls it, or hold a container of
functions. So every name that is read counts, together with the functions that receive it.
"""

import ast
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple


class Mention(NamedTuple):
    name: str  # with its attributes, as in `np.random.rand`; `.step` if the object has no name
    receivers: tuple[str, ...]  # the functions that get it, or get a function that uses it


def mentions_in(nodes: Iterable[ast.AST]) -> frozenset[Mention]:
    """An inner function's names count only where that function is itself mentioned."""
    nodes = list(nodes)
    definitions: defaultdict[str, list[ast.AST]] = defaultdict(list)
    for node in nodes:
        for each in ast.walk(node):
            if definition := _as_definition(each):
                definitions[definition[0]] += definition[1]
    found: set[Mention] = set()
    waiting = [mention for node in nodes for mention in _mentions(node, (), ())]
    while waiting:
        if (mention := waiting.pop()) not in found:
            found.add(mention)
            for part in definitions.get(mention.name, ()):
                waiting += _mentions(part, mention.receivers, ())
    return frozenset(found)


def _as_definition(node: ast.AST) -> tuple[str, Sequence[ast.AST]] | None:
    """If `node` gives a new function a name, return that name and what the function runs."""
    match node:
        case ast.FunctionDef(name, _, body) | ast.AsyncFunctionDef(name, _, body):
            return name, body
        case ast.Assign([ast.Name(name)], ast.Lambda(_, result)):
            return name, [result]
        case ast.Assign([ast.Name(name)], ast.Call(called, [function, *_])) if _is_partial(called):
            return name, [function]
    return None


def _mentions(node: ast.AST, outer: tuple[str, ...], direct: tuple[str, ...]) -> Iterator[Mention]:
    """`outer` receive the function that `node` is in, and `direct` receives its value."""
    match node:
        case ast.Name(_, ast.Load()) | ast.Attribute() if _is_dotted_name(node):
            yield Mention(ast.unparse(node), tuple(sorted({*outer, *direct})))
        case ast.Attribute(owner, attribute):
            yield Mention(f".{attribute}", tuple(sorted({*outer, *direct})))
            yield from _mentions(owner, outer, direct)
        case ast.Call(function, arguments, keywords):
            yield from _mentions(function, outer, ())
            # `partial` calls nothing, so its arguments go to whatever receives its result.
            receiver = direct if _is_partial(function) else (ast.unparse(function),)
            for argument in [*arguments, *keywords]:
                yield from _mentions(argument, outer, receiver)
        case ast.Lambda(_, body):
            yield from _mentions(body, outer + direct, ())
        case ast.Assign(_, ast.Call(_, [_, *arguments], keywords)) if _as_definition(node):
            for argument in [*arguments, *keywords]:
                yield from _mentions(argument, outer, ())
        case _ if _as_definition(node):
            pass
        case _:
            for child in ast.iter_child_nodes(node):
                yield from _mentions(child, outer, direct)


def _is_dotted_name(node: ast.AST) -> bool:
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(node, ast.Name)


def _is_partial(function: ast.AST) -> bool:
    return ast.unparse(function).rpartition(".")[2] == "partial"
