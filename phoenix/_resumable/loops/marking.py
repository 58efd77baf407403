"""Rewrites the loops of one module, so that the tracker hears of them. Line numbers are kept.

Each loop is compiled twice. The plain copy runs whenever the tracker has no use for the loop, and
costs one test of a global variable for the whole loop:

    if __phoenix_on__ and __phoenix_on_3__ and __phoenix__.enter(3, lambda: (captured, variables)):
        try:
            for x in __phoenix__.iterate(xs):
                if __phoenix_due__ and __phoenix__.top():
                    break
                BODY
            __phoenix__.finish()
        finally:
            __phoenix__.leave()
    else:
        for x in xs:
            BODY

The lambda is never called. It is the only way to reach the cells of a running function.
"""

import ast
import copy
import io
import re
import tokenize
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from types import CodeType
from typing import Any, Final, TypeAlias

# The global variables that rewritten code uses.
HOOKS: Final = "__phoenix__"
IS_ON: Final = "__phoenix_on__"
IS_DUE: Final = "__phoenix_due__"

Loop: TypeAlias = ast.For | ast.While
Function: TypeAlias = ast.FunctionDef | ast.AsyncFunctionDef

_TRACKER = "phoenix._resumable.loops.tracker"
_DIRECTIVE = re.compile(r"#\s*phoenix:\s*(.*)")
# Compilers read a function's bytecode, and would not understand the rewritten loops.
_COMPILERS = {"numba", "taichi", "triton", "warp", "jax", "cupyx", "pythran", "transonic"}
_COMPILING_DECORATOR = re.compile(r"jit|compile|vectorize|kernel|stencil|cfunc")
_PLAIN_DECORATORS = {"staticmethod", "classmethod", "property", "dataclass"}
# Python allows 20 nested blocks, and each marked loop takes two.
_DEEPEST = 4


@dataclass(eq=False)
class LoopSite:
    """One loop in the program's text."""

    file: str  # the path from the program's folder
    key: str  # names the loop in a checkpoint, and stays the same if lines are added above it
    node: Loop
    scope: ast.Module | ast.FunctionDef
    switch: str  # the global variable that turns this loop alone off
    is_chosen: bool  # it has the comment `# phoenix: checkpoint`
    encloses_chosen: bool
    is_refused: bool = False  # a snapshot in it has failed, so an enclosing loop is to be used
    namespace: dict[str, Any] = field(default_factory=dict)  # its module's globals

    def __str__(self) -> str:
        return f"{self.file}, line {self.node.lineno}" if self.file else "the end of the script"


# A rank may finish long before the others. It is then saved where it finalizes MPI, as if that were
# a loop of one empty iteration.
END_SITE: Final = LoopSite(
    "", "end", ast.While(ast.Constant(True), [], []), ast.Module([], []), "", False, False
)


@dataclass
class MarkedModule:
    """A module's rewritten code, and what its text says."""

    code: CodeType
    tree: ast.Module  # as it was written
    sites: list[LoopSite]
    rebuilt: set[str]  # the names that `# phoenix: rebuild` lists
    warnings: list[str]


def names_given_to_compilers(trees: Sequence[ast.Module]) -> set[str] | None:
    """Return every name that is an argument of a call, or None if the program has no compiler.

    A compiler may be called as `fast = njit(slow)`, under any name and in any module.
    """
    nodes = [node for tree in trees for node in ast.walk(tree)]
    imported = [node.module or "" for node in nodes if isinstance(node, ast.ImportFrom)]
    imported += [node.name for node in nodes if isinstance(node, ast.alias)]
    if not _COMPILERS.intersection(name.partition(".")[0] for name in imported):
        return None
    arguments = (each for node in nodes if isinstance(node, ast.Call) for each in node.args)
    return {getattr(each, "id", None) or getattr(each, "attr", "") for each in arguments}


def mark(source: str, path: str, file: str, compiled_names: set[str] | None) -> MarkedModule:
    """Compile a module with its loops marked. Its first statement registers it with the tracker."""
    original = ast.parse(source, path)
    comments = dict(_directives(source))
    lines = source.split("\n")
    chosen = {line for line, text in comments.items() if text == "checkpoint"}
    # A comment on a line of its own belongs to the statement below.
    chosen = {line + lines[line - 1].lstrip().startswith("#") for line in chosen}
    marker = _LoopMarker(file, chosen, compiled_names)
    body = marker.block(original.body, original, "<module>", 0)
    start = sum(1 for _ in _preamble(body))
    body[start:start] = _statements(
        f"__import__({_TRACKER!r}, fromlist=['register']).register(globals(), {file!r})",
        body[start] if start < len(body) else ast.parse("pass").body[0],
    )
    warnings = [
        f"the comment at {file}, line {line}, is on no loop in which a checkpoint can be taken"
        for line in sorted(chosen - marker.found)
    ]
    rebuilt: set[str] = set()
    for line, text in comments.items():
        if names := re.fullmatch(r"rebuild\s+([\w.]+(?:[\s,]+[\w.]+)*)", text):
            rebuilt.update(name.rpartition(".")[2] for name in re.split(r"[\s,]+", names[1]))
        elif text != "checkpoint":
            warnings.append(
                f"the comment at {file}, line {line}, has no effect; write `# phoenix: checkpoint` "
                "on a loop, or `# phoenix: rebuild NAME, NAME`"
            )
    try:
        code = compile(ast.Module(body, []), path, "exec", dont_inherit=True)
    except SyntaxError:
        compile(original, path, "exec", dont_inherit=True)  # raises if the fault is the program's
        warnings.append(f"the loops of {file} are nested too deeply for checkpoints")
        body = [*original.body[:start], body[start], *original.body[start:]]
        code = compile(ast.Module(body, []), path, "exec", dont_inherit=True)
    return MarkedModule(code, original, marker.sites, rebuilt, warnings)


def _directives(source: str) -> Iterator[tuple[int, str]]:
    for token in tokenize.generate_tokens(io.StringIO(source).readline):
        if token.type == tokenize.COMMENT and (found := _DIRECTIVE.search(token.string)):
            yield token.start[0], found[1].partition("#")[0].strip()


def _preamble(body: list[ast.stmt]) -> Iterator[ast.stmt]:
    """Yield the docstring and the imports from `__future__`, which must stay first."""
    for statement in body:
        match statement:
            case ast.Expr(ast.Constant(str())) | ast.ImportFrom("__future__"):
                yield statement
            case _:
                return


def _statements(text: str, place: ast.stmt) -> list[Any]:
    """Parse `text`, and put all of it at the start of the statement `place`."""
    body = ast.parse(text).body
    for node in (node for statement in body for node in ast.walk(statement)):
        vars(node).update(lineno=place.lineno, col_offset=place.col_offset)
        vars(node).update(end_lineno=place.lineno, end_col_offset=place.col_offset)
    return body


def own_nodes(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the nodes under `node`, with nested functions and classes but not their contents."""
    for child in ast.iter_child_nodes(node):
        yield child
        if not isinstance(child, Function | ast.Lambda | ast.ClassDef):
            yield from own_nodes(child)


class _LoopMarker:
    """Builds the rewritten tree. It copies what it changes, so the original stays as written."""

    def __init__(self, file: str, chosen: set[int], compiled_names: set[str] | None) -> None:
        self.sites: list[LoopSite] = []
        self.found: set[int] = set()  # the lines of `chosen` that are on a marked loop
        self._file, self._chosen, self._compiled_names = file, chosen, compiled_names

    def block(self, body: list[Any], scope: Any, name: str, depth: int) -> list[Any]:
        """Rewrite statements. `scope` is None where loops stay plain, as in a class's body."""
        return [self._statement(statement, scope, name, depth) for statement in body]

    def _statement(self, node: Any, scope: Any, name: str, depth: int) -> Any:
        if isinstance(node, Function | ast.ClassDef):
            if self._may_be_compiled(node):
                return node
            # The frame of a generator or a coroutine is not always on the stack.
            is_plain = isinstance(node, ast.FunctionDef) and not any(
                isinstance(each, ast.Yield | ast.YieldFrom) for each in own_nodes(node)
            )
            name = node.name if name == "<module>" else f"{name}.{node.name}"
            scope, depth = node if is_plain else None, 0
        elif isinstance(node, Loop) and scope is not None and depth < _DEEPEST:
            return self._loop(node, scope, name, depth)
        changed = copy.copy(node)
        match node:
            case ast.Assign(value=ast.Call(ast.Name("locals" | "vars"), [], [])) if isinstance(
                scope, ast.FunctionDef
            ):
                # Before Python 3.13, reading the frame's variables would overwrite this dict.
                changed.value = _statements(f"{ast.unparse(node.value)}.copy()", node)[0].value
        for part in ("body", "orelse", "finalbody", "handlers", "cases"):
            if isinstance(getattr(node, part, None), list):
                setattr(changed, part, self.block(getattr(node, part), scope, name, depth))
        return changed

    def _may_be_compiled(self, node: Function | ast.ClassDef) -> bool:
        if any(node.lineno <= line <= (node.end_lineno or 0) for line in self._chosen):
            return False
        decorators = {ast.unparse(each).partition("(")[0] for each in node.decorator_list}
        if self._compiled_names is None:
            return any(map(_COMPILING_DECORATOR.search, decorators))
        is_given = isinstance(node, Function) and node.name in self._compiled_names
        return is_given or not decorators <= _PLAIN_DECORATORS

    def _loop(self, node: Loop, scope: Any, name: str, depth: int) -> ast.stmt:
        number, prefix = len(self.sites), f"{self._file}:{name}:"
        header = self._chosen.intersection(range(node.lineno, node.body[0].lineno)) or (
            self._chosen & {node.lineno}
        )
        self.found |= header
        inner = set(range(node.body[0].lineno, (node.end_lineno or 0) + 1)) - header
        key = f"{prefix}{sum(site.key.startswith(prefix) for site in self.sites)}"
        switch = f"__phoenix_on_{number}__"
        encloses_chosen = not header and bool(inner & self._chosen)
        self.sites.append(
            LoopSite(self._file, key, node, scope, switch, bool(header), encloses_chosen)
        )
        captured = _captured_variables(scope)
        cells = f", lambda: ({', '.join(captured)})" if captured else ""
        [choice] = _statements(
            f"if {IS_ON} and {switch} and {HOOKS}.enter({number}{cells}):\n"
            f"    try:\n        {HOOKS}.finish()\n    finally:\n        {HOOKS}.leave()",
            node,
        )
        marked = copy.copy(node)
        marked.body = _statements(f"if {IS_DUE} and {HOOKS}.top(): break", node)
        marked.body += self.block(node.body, scope, name, depth + 1)
        if isinstance(marked, ast.For):
            [call] = _statements(f"{HOOKS}.iterate()", node)
            call.value.args, marked.iter = [marked.iter], call.value
        choice.body[0].body.insert(0, marked)
        choice.orelse = [_WithoutDeclarations().visit(copy.deepcopy(node))]
        return choice  # type: ignore[no-any-return]


class _WithoutDeclarations(ast.NodeTransformer):
    """Removes `global` and `nonlocal` from a loop's second copy, where they would come too late."""

    def visit(self, node: ast.AST) -> Any:
        if isinstance(node, ast.Global | ast.Nonlocal):
            return ast.copy_location(ast.Pass(), node)
        return node if isinstance(node, Function | ast.ClassDef) else super().visit(node)


def _captured_variables(scope: ast.AST) -> list[str]:
    """The variables of a function that its nested functions use."""
    if isinstance(scope, ast.Module):
        return []
    nested = [each for each in own_nodes(scope) if isinstance(each, Function | ast.Lambda)]
    used = {
        node.id
        for each in nested
        for node in ast.walk(each)
        if isinstance(node, ast.Name) and node.id not in local_names(each)
    }
    return sorted(used & local_names(scope))


def local_names(function: ast.AST) -> set[str]:
    """The names of a function's parameters, and of the variables that it assigns."""
    if (known := vars(function).get("_local_names")) is not None:
        return known  # type: ignore[no-any-return]
    names: set[str] = set()
    outer: set[str] = set()
    for node in own_nodes(function):
        match node:
            case ast.Name(name, ast.Store()) | ast.arg(name) | ast.FunctionDef(name):
                names.add(name)
            case ast.Global(declared) | ast.Nonlocal(declared):
                outer.update(declared)
    vars(function)["_local_names"] = names - outer
    return names - outer
