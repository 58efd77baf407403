"""Finds the variables that are *live* at the top of an `async for` loop, from its text.

A variable is live there if the function may go on to read it before assigning it. That may be in
the same iteration, or after the loop. The top always begins an iteration, since a jump never skips
the last one.

The analysis follows the function's statements, and keeps the set of names that have surely been
assigned since the top. Filling a whole array, as in `buffer[:] = ...` or `out=buffer`, counts as
assigning it. Naming an inner function counts as reading the variables that it reads.
"""

import ast
import linecache
from collections.abc import Iterable, Iterator
from functools import lru_cache
from types import CodeType
from typing import TypeAlias

from phoenix._api.steps.mentions import Mention, mentions_in

# The names that have surely been assigned since the top. None means that no path leads here from
# the top, so that reads do not matter.
Assigned: TypeAlias = frozenset[str] | None

_Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef
_OVERWRITING_METHODS = "fill", "clear"


@lru_cache(maxsize=256)
def live_at_top(code: CodeType, line: int) -> frozenset[str]:
    """The live variables of the loop of `code` that begins at `line`. Without its text, none."""
    if (found := _find_loop(code, line)) is None:
        return frozenset()
    analysis = _Liveness(*found)
    analysis.block(found[0].body, None)
    return frozenset(analysis.live)


@lru_cache(maxsize=256)
def mentioned_in_loop(code: CodeType, line: int) -> frozenset[Mention]:
    """What that loop's body names, and its iterable, whose items may be functions."""
    if (found := _find_loop(code, line)) is None:
        return frozenset()
    loop = found[1]
    iterable = loop.iter.args[:1] if isinstance(loop.iter, ast.Call) else []
    return mentions_in([*iterable, *loop.body])


@lru_cache(maxsize=256)
def first_call_in_loop(code: CodeType, line: int) -> str:
    """The name of the function that the loop's first statement calls, or an empty string."""
    match _find_loop(code, line):
        case _, ast.AsyncFor(body=[ast.Expr(ast.Call(function)), *_]):
            return ast.unparse(function)
    return ""


@lru_cache(maxsize=1024)
def globals_and_mentions(code: CodeType) -> tuple[frozenset[str], frozenset[Mention]]:
    """The globals through which a function may carry a value between calls, and what it names.

    Those are the globals that it may read before assigning them, and the ones that it rebinds.
    """
    own = {*code.co_varnames, *code.co_cellvars, *code.co_freevars}
    nodes = list(ast.walk(_parse(code.co_filename)))
    if code.co_name == "<lambda>":
        lambdas = (node for node in nodes if isinstance(node, ast.Lambda))
        bodies = [each.body for each in lambdas if each.lineno == code.co_firstlineno]
        return frozenset(set().union(*map(_reads, bodies)) - own), mentions_in(bodies)
    for node in nodes:
        if not isinstance(node, _Function) or node.name != code.co_name:
            continue
        if min(each.lineno for each in [node, *node.decorator_list]) == code.co_firstlineno:
            analysis = _Liveness(node, None)
            analysis.block(node.body, frozenset())
            declared = [each.names for each in ast.walk(node) if isinstance(each, ast.Global)]
            return frozenset(analysis.live.union(*declared) - own), mentions_in(node.body)
    return frozenset(), frozenset()


def _parse(path: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(path)))
    except SyntaxError:  # the file has been edited since
        return ast.parse("")


def _find_loop(code: CodeType, line: int) -> tuple[ast.AsyncFunctionDef, ast.AsyncFor] | None:
    around = [
        node
        for node in ast.walk(_parse(code.co_filename))
        if isinstance(node, ast.AsyncFunctionDef | ast.AsyncFor)
        and node.lineno <= line <= (node.end_lineno or line)
    ]
    functions = [node for node in around if isinstance(node, ast.AsyncFunctionDef)]
    if not functions or not isinstance(loop := around[-1], ast.AsyncFor):
        return None
    return functions[-1], loop


class _Liveness:
    """Walks through a function. Each method takes an `Assigned`, and returns the one after."""

    def __init__(self, function: _Function, loop: ast.AsyncFor | None) -> None:
        self.live: set[str] = set()
        self._loop = loop
        self._inner_functions: dict[str, ast.AST] = {}
        for node in ast.walk(function):
            match node:
                case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) if node is not function:
                    self._inner_functions[name] = node
                case ast.Assign([ast.Name(name)], ast.Lambda() as definition):
                    self._inner_functions[name] = definition
        self._breaks: list[Assigned] = []  # of the innermost loop
        self._continues: list[Assigned] = []

    def block(self, statements: Iterable[ast.AST], assigned: Assigned) -> Assigned:
        for statement in statements:
            assigned = self._statement(statement, assigned)
        return assigned

    def _statement(self, node: ast.AST, assigned: Assigned) -> Assigned:
        match node:
            case ast.If(test, body, orelse):
                assigned = self._simple(test, assigned)
                return _merge([self.block(body, assigned), self.block(orelse, assigned)])
            case ast.For() | ast.AsyncFor() | ast.While():
                return self._any_loop(node, assigned)
            case ast.With(items, body) | ast.AsyncWith(items, body):
                return self.block([*items, *body], assigned)
            case ast.Try() | ast.TryStar():
                ends = [self.block([*node.body, *node.orelse], assigned)]
                for handler in node.handlers:
                    caught = _adding(assigned, [handler.name or ""])
                    ends.append(self.block(handler.body, caught))
                return self.block(node.finalbody, _merge(ends))
            case ast.Match(subject, cases):
                assigned = self._simple(subject, assigned)
                blocks = ([each.pattern, *filter(None, [each.guard]), *each.body] for each in cases)
                return _merge([self.block(each, assigned) for each in blocks])
            case ast.Break() | ast.Continue():
                (self._breaks if isinstance(node, ast.Break) else self._continues).append(assigned)
                return None
            case ast.Return() | ast.Raise():
                self._simple(node, assigned)
                return None
            case ast.FunctionDef(name) | ast.AsyncFunctionDef(name) | ast.ClassDef(name):
                return _adding(assigned, [name])
            case ast.Assign([ast.Name(name)], ast.Lambda()):
                return _adding(assigned, [name])
        return self._simple(node, assigned)

    def _any_loop(self, node: ast.For | ast.AsyncFor | ast.While, assigned: Assigned) -> Assigned:
        outer = self._breaks, self._continues
        self._breaks, self._continues = [], []
        if not isinstance(node, ast.While):
            assigned = self._simple(node.iter, assigned)
        head = node.test if isinstance(node, ast.While) else node.target
        # The second pass follows the way back from the end of the body to its start.
        at_end = None
        for _ in range(2):
            at_start = frozenset[str]() if node is self._loop else _merge([assigned, at_end])
            at_end = _merge([self.block([head, *node.body], at_start), *self._continues])
        breaks, (self._breaks, self._continues) = self._breaks, outer
        # A loop is taken to run at least once, since programs rely on that for its results.
        return _merge([self.block(node.orelse, at_end), *breaks])

    def _simple(self, node: ast.AST, assigned: Assigned) -> Assigned:
        """Follow a statement that holds no other, or an expression."""
        if assigned is None:
            return None
        parts = list(ast.walk(node))
        early = {each.target.id for each in parts if isinstance(each, ast.NamedExpr)}
        self.live |= self._with_inner_reads(_reads(node)) - assigned - early
        return assigned | _bound(parts) | {name.id for name in _overwritten(parts)}

    def _with_inner_reads(self, names: set[str]) -> set[str]:
        waiting = list(names)
        while waiting:
            if function := self._inner_functions.get(waiting.pop()):
                waiting += (more := _reads(function) - names)
                names |= more
        return names


def _merge(paths: list[Assigned]) -> Assigned:
    reached = [each for each in paths if each is not None]
    return frozenset.intersection(*reached) if reached else None


def _adding(assigned: Assigned, names: Iterable[str]) -> Assigned:
    return None if assigned is None else assigned.union(names)


def _reads(node: ast.AST) -> set[str]:
    """The names that `node` reads, other than those of its own functions and comprehensions."""
    parts = list(ast.walk(node))
    overwritten = set(_overwritten(parts))
    mentions = (each for each in parts if isinstance(each, ast.Name) and each not in overwritten)
    read = {each.id for each in mentions if isinstance(each.ctx, ast.Load)}
    targets = (each.target for each in parts if isinstance(each, ast.AugAssign))
    read |= {each.id for each in targets if isinstance(each, ast.Name)}
    own = {each.arg for each in parts if isinstance(each, ast.arg)}
    for each in parts:
        if isinstance(each, _Function):
            own |= _bound(ast.walk(each))
        elif isinstance(each, ast.comprehension):
            own |= _bound(ast.walk(each.target))
    shared = {name for each in parts if isinstance(each, ast.Nonlocal) for name in each.names}
    return read - (own - shared)


def _bound(parts: Iterable[ast.AST]) -> set[str]:
    names = set()
    for part in parts:
        match part:
            case ast.Name(name, ast.Store()) | ast.MatchAs(_, str(name)) | ast.MatchStar(str(name)):
                names.add(name)
    return names


def _overwritten(parts: list[ast.AST]) -> Iterator[ast.Name]:
    """The mentions of variables whose objects are given a whole new content."""
    for part in parts:
        match part:
            case ast.Assign([ast.Subscript(ast.Name() as name, index)]):
                if ast.unparse(index) in (":", "...", "(:, :)"):
                    yield name
            case ast.keyword("out", ast.Name() as name):
                yield name
            case ast.Call(ast.Attribute(ast.Name() as name, method)):
                if method in _OVERWRITING_METHODS:
                    yield name
