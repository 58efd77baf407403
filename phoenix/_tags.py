"""Stable tags: the names under which checkpoints store Phoenix's own classes and functions.

A checkpoint names the class of every value that it holds, and the digest of a job-wide call covers
the names of the functions and classes among its arguments. Those names must outlive any renaming,
so each such class or function declares its tag with `stored_as`.

A tag looks like `module:name` because it is where the first release defined the thing. It is only a
label and must never change. docs/design/checkpoint-format.md says what needs a tag.
"""

import sys
from collections.abc import Callable
from typing import Any, TypeVar

_Tagged = TypeVar("_Tagged", bound=Callable[..., Any])

# Keyed by (module, qualified name) and not by object, so that a bound method, a wrapper made by
# `functools.wraps` and every new instance of a nested function all find their tag.
_tags: dict[tuple[str, str], str] = {}
# The tagged classes and module-level functions that this process has imported, by tag.
TAGGED: dict[str, Any] = {}


def stored_as(tag: str) -> Callable[[_Tagged], _Tagged]:
    """Give a class or function its permanent tag. Put this above any other decorator."""

    def register(definition: _Tagged) -> _Tagged:
        _tags[definition.__module__, definition.__qualname__] = tag
        if "<locals>" not in definition.__qualname__:  # keeping a closure would keep its variables
            TAGGED[tag] = definition
        return definition

    return register


def tag_of(module: str, qualified_name: str) -> str | None:
    """The tag of a definition, or None if it has none.

    A method needs no tag of its own: it gets the tag of its class, followed by its own name.
    """
    if tag := _tags.get((module, qualified_name)):
        return tag
    owner, _, member = qualified_name.partition(".")
    tag = _tags.get((module, owner))
    return tag and f"{tag}.{member}"


def find_tagged(tag: str) -> Any:
    """The class, function or method with this tag. Raises LookupError if there is none.

    Only pickles use this, since it may import the public module that defines the tag. They refer to
    this function by name, so it must stay `phoenix._tags.find_tagged`.
    """
    module, _, qualified_name = tag.partition(":")
    name, _, member = qualified_name.partition(".")
    owner = f"{module}:{name}"
    if owner not in TAGGED:
        # Public names load on first use. `ANY` is the one value whose class is not public.
        package = sys.modules["phoenix"]
        for public in (module.split(".")[1], "ANY" if name == "Wildcard" else name):
            getattr(package, public, None)
    return getattr(TAGGED[owner], member) if member else TAGGED[owner]
