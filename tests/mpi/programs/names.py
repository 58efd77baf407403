"""The public names, and the parameters of those that are not left out."""

import inspect

from mpi4py import MPI


def public(owner):
    return [name for name in dir(owner) if not name.startswith("_")]


def parameters(function):
    listed = inspect.signature(function).parameters.values()
    return [f"{p.name}{'' if p.default is p.empty else '='}" for p in listed if p.name != "self"]


def case_names():
    owners = {"MPI": MPI} | {name: getattr(MPI, name) for name in public(MPI)}
    found = {}
    for name, owner in owners.items():
        if owner is MPI or isinstance(owner, type):
            holder = owner() if name == "Status" else owner
            for member in public(holder):
                value = getattr(holder, member)
                if getattr(value, "__name__", "") == "refuse":
                    found[f"{name}.{member}"] = "left out"
                elif inspect.isroutine(value) and not inspect.isbuiltin(value):
                    try:
                        found[f"{name}.{member}"] = " ".join(parameters(value))
                    except ValueError:
                        found[f"{name}.{member}"] = "unknown"
                else:
                    found[f"{name}.{member}"] = "unknown"
    return found
