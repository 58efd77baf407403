"""Public objects that a program can pass to a job-wide call, or leave in a checkpoint.

first_release.json holds what the first release made of each: its digest, and its encoding or
pickle. Never remake that file. This module uses only public names, so any release can import it.
"""

import dataclasses
import inspect

import phoenix
from phoenix import linalg, testing


@dataclasses.dataclass
class Holder:
    layout: linalg.Layout
    vps: phoenix.VpSet


def sendable():
    layout, vps = linalg.Layout("cyclic-2d", (8, 6), 2), phoenix.VpSet.of([1, 5])
    return {"ANY": phoenix.ANY, "a VpSet": vps, "a Layout": layout, "nested": [Holder(layout, vps)]}


def only_picklable():
    store = phoenix.Store("counts")
    return {
        "a Store": store,
        "a bound method": store.items,
        "a Reduction": phoenix.Reduction(max, commutative=True),
        "some definitions": [phoenix.log, phoenix.Rank, phoenix.VpSet.of, linalg.Matrix.random],
    }


def definitions():
    """Every public class and function, and every public method that Phoenix defines."""
    found = {}
    for module in (phoenix, linalg, testing):
        for name in module.__all__:
            if callable(value := getattr(module, name)):
                found[f"{module.__name__}.{name}"] = value
            if inspect.isclass(value):
                for member, method in inspect.getmembers(value, inspect.isroutine):
                    home = getattr(method, "__module__", None) or ""
                    if home.startswith("phoenix") and not member.startswith("_"):
                        found[f"{module.__name__}.{name}.{member}"] = method
    return found


def errors():
    return {name: getattr(phoenix, name)("why") for name in phoenix.errors.__all__}
