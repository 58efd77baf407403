"""Reads the program's text, to tell what a loop may do with a variable that cannot be saved.

Such a variable does no harm in two cases. If the loop never uses it, the copy that a replay makes
is as good. If it is *dead* at the top of the loop, which means that it is assigned before it is
read again, no copy is needed. Both answers err towards "used" and "live".
"""

import ast
from collections.abc import Iterable, Iterator, Sequence

from phoenix._resumable.loops.marking import Function, Loop, LoopSite, local_names


def names_used_by(site: LoopSite, trees: Sequence[ast.Module]) -> set[str]:
    """The variables and attributes that an iteration may read, in any function that it may call."""
    nodes = [node for tree in trees for node in ast.walk(tree)]
    callees = {id(node.func) for node in nodes if isinstance(node, ast.Call)}
    # A function that is passed around, decorated or special can be called without being named.
    passed = {name for node in nodes if id(node) not in callees for name in _read_by(node)}
    passed |= {node.name for node in nodes if isinstance(node, ast.alias) and node.asname}
    waiting = [node for node in nodes if isinstance(node, Function)]
    loop = site.node
    roots: list[ast.AST] = [*loop.body, *([loop.test] if isinstance(loop, ast.While) else [])]
    used = {name for root in roots for node in ast.walk(root) for name in _read_by(node)}
    used.update(*(_outer_reads(node) for node in nodes if isinstance(node, ast.Lambda)))
    classes = {
        id(method): node.name
        for node in nodes
        if isinstance(node, ast.ClassDef)
        for method in node.body
    }

    def may_be_called(function: Function) -> bool:
        if function.name == "__init__":
            # A class is also called through a subclass, another name, or `cls`.
            owner = classes.get(id(function))
            return owner in passed or not used.isdisjoint({owner, "__init__", "cls", "__class__"})
        is_indirect = function.decorator_list or function.name.startswith("__")
        # A library calls the methods of its subclasses, and the program never names those.
        is_indirect = is_indirect or function.name in passed or function.name not in called
        return function.name in used or (bool(is_indirect) and function is not site.scope)

    called = {name for node in nodes if id(node) in callees for name in _read_by(node)}
    while reached := [function for function in waiting if may_be_called(function)]:
        waiting = [function for function in waiting if function not in reached]
        used.update(*map(_outer_reads, reached))
    return used


def _read_by(node: ast.AST) -> Iterator[str]:
    match node:
        case ast.Name(name, ast.Load()) | ast.Attribute(_, name, ast.Load()):
            yield name
        case ast.AugAssign(ast.Name(name) | ast.Attribute(_, name)):
            yield name
        case ast.Call(ast.Name("getattr"), [_, ast.Constant(str(name)), *_]):
            yield name


def _outer_reads(function: ast.AST) -> set[str]:
    """The attributes that a function reads, and the variables that are not its own.

    A parameter with a default value counts as the variable that gave the default.
    """
    own = local_names(function)
    arguments = getattr(function, "args")  # noqa: B009
    with_defaults = arguments.args[len(arguments.args) - len(arguments.defaults) :]
    own = own - {each.arg for each in (*with_defaults, *arguments.kwonlyargs)}
    return {
        name
        for node in ast.walk(function)
        for name in _read_by(node)
        if name not in own or isinstance(getattr(node, "target", node), ast.Attribute)
    }


def is_dead(name: str, site: LoopSite, trees: Sequence[ast.Module]) -> bool:
    """Whether a variable of the loop's own scope is never read again before it is assigned."""
    is_global = isinstance(site.scope, ast.Module)
    for root in trees if is_global else [site.scope]:
        for node in ast.walk(root):
            if isinstance(node, ast.Attribute) and node.attr == name and root is not site.scope:
                return False  # another module may read it
            is_nested = isinstance(node, Function | ast.Lambda) and node is not site.scope
            if is_nested and name not in local_names(node) and _is_read_in(name, [node]):
                return False
    return not any(_may_read_first(name, block) for block in _blocks_after_top(site))


def _blocks_after_top(site: LoopSite) -> Iterator[Sequence[ast.AST]]:
    """Yield each run of statements at which the scope may go on, from the top of the loop."""
    parents = {child: node for node in ast.walk(site.scope) for child in ast.iter_child_nodes(node)}
    node: ast.AST = site.node
    while node is not site.scope:
        if isinstance(node, Loop):
            is_target = isinstance(node, ast.For) and node is not site.node
            yield [node] if is_target else node.body
            yield [node.test, *node.orelse] if isinstance(node, ast.While) else node.orelse
        elif isinstance(node, ast.Try | ast.TryStar):
            yield from (node.orelse, node.finalbody, *(each.body for each in node.handlers))
        for _, block in ast.iter_fields(parents[node]):
            if isinstance(block, list) and node in block:
                yield block[block.index(node) + 1 :]
        node = parents[node]


def _may_read_first(name: str, block: Sequence[ast.AST]) -> bool:
    """Whether the block may read the variable before it has assigned it."""
    parts: list[Sequence[ast.AST]]
    for node in block:
        match node:
            case ast.If(test, body, orelse) | ast.While(test, body, orelse):
                parts = [[test], body, orelse]
            case ast.For(target, iterable, body, orelse):
                parts = [[iterable], [target, *body], orelse]
            case ast.With(items, body):
                heads = [(each.context_expr, each.optional_vars) for each in items]
                parts = [[*filter(None, sum(heads, ())), *body]]
            case ast.Try(body, handlers, orelse, finalbody):
                parts = [[*body, *orelse], finalbody, *(each.body for each in handlers)]
            case ast.FunctionDef() if name in local_names(node):
                parts = [[node.args]]
            case _ if _is_read_in(name, [node]):
                return True
            case _:
                parts = []
        if any(_may_read_first(name, part) for part in parts):
            return True
        if _surely_assigns(name, node):
            return False
    return False


def _is_read_in(name: str, roots: Iterable[ast.AST]) -> bool:
    return any(
        name in _read_by(node) and not isinstance(getattr(node, "target", node), ast.Attribute)
        for root in roots
        for node in ast.walk(root)
    )


def _surely_assigns(name: str, node: ast.AST | None) -> bool:
    match node:
        case ast.Name(found, ast.Store()) | ast.FunctionDef(found) | ast.ClassDef(found):
            return found == name
        case ast.Assign(parts) | ast.Tuple(parts, ast.Store()) | ast.List(parts, ast.Store()):
            return any(_surely_assigns(name, part) for part in parts)
        case ast.AnnAssign(target, _, value):
            return value is not None and _surely_assigns(name, target)
        case ast.With(items, body):
            return any(
                _surely_assigns(name, each) for each in (*(i.optional_vars for i in items), *body)
            )
        case ast.If(_, body, orelse):
            return all(any(_surely_assigns(name, each) for each in part) for part in (body, orelse))
    return False
