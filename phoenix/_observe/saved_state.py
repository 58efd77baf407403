"""`load_checkpoint`: reads the state in a checkpoint without running a job."""

import os
import warnings
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from phoenix._codec import packed_value, stand_ins
from phoenix._codec.user_classes import FieldNames
from phoenix._ranks import state
from phoenix._storage import checkpoint_io
from phoenix._storage.checkpoint_folder import CheckpointFolder, StoredCheckpoint, locate
from phoenix._tags import stored_as
from phoenix.errors import CheckpointError

# A running job may remove a checkpoint while it is being read. Then a newer one is tried.
_ATTEMPTS = 5


@stored_as("phoenix.checkpoints:Checkpoint")
@dataclass(frozen=True, eq=False, kw_only=True)
class Checkpoint:
    """What `load_checkpoint` read. The values are copies, so changing them changes no file."""

    path: Path
    time: datetime  # when it was written
    program: str
    arguments: tuple[str, ...]
    calls: int  # how many job-wide calls had finished
    call: str  # the job-wide call that the job was in, as text
    # These three are by rank, and are empty unless that call is `run_ranks`.
    ranks: dict[int, SimpleNamespace] = field(repr=False)  # the attributes of the unfinished ranks
    steps: dict[int, int] = field(repr=False)  # how many steps each of those had taken
    results: dict[int, Any] = field(repr=False)  # what the finished ranks had returned
    stores: dict[str, dict[int, Any]] = field(repr=False)  # by name, and then by vp


@stored_as("phoenix.checkpoints:load_checkpoint")
def load_checkpoint(path: str | os.PathLike[str]) -> Checkpoint:
    """Read the ranks' attributes and the stores from a checkpoint, without running its program.

    `path` is one checkpoint, or a folder of them, of which the newest intact one is read. An
    instance of a class that this process lacks comes back as a stand-in with the same attributes.
    Pickles are loaded, so read only checkpoints that you trust. Raises CheckpointError.
    """
    folder, name = locate(path)
    for _ in range(_ATTEMPTS):
        before, damage = folder.committed(), list[str]()
        try:
            stored = folder.verified(name) if name else folder.newest(damage.append, drafts=False)
            if stored is None:
                raise CheckpointError(_nothing_in(folder))
            checkpoint = _read(folder, stored)
        except CheckpointError:
            if folder.committed() == before:
                raise
        else:
            for text in damage:
                warnings.warn(text, stacklevel=2)
            return checkpoint
    raise CheckpointError(
        f"a running job replaces the checkpoints in {folder.folder} faster than they can be read; "
        "try again when it has stopped"
    )


def _nothing_in(folder: CheckpointFolder) -> str:
    advice = "give the folder that was the job's --checkpoint-dir"
    if earlier := folder.set_aside_runs():
        advice = f"those of the run before are in {earlier[-1].folder}"
    return f"{folder.folder} holds no checkpoint; {advice}"


def _read(folder: CheckpointFolder, stored: StoredCheckpoint) -> Checkpoint:
    program, manifest, time = checkpoint_io.read_header(folder, stored)
    fields = stored.summary.get("fields", {})
    decode = partial(stand_ins.decode, field_names=fields)
    has_ranks = manifest.signature.name == "run_ranks"
    ranks, steps, results, stores = {}, {}, {}, dict[str, dict[int, Any]]()
    try:
        for block in checkpoint_io.read_state(folder, stored, manifest):
            match checkpoint_io.kind_of(block):
                case "store":
                    _, name, entries = decode(*block)
                    if not name.startswith(("phoenix.matrix.", "phoenix.files")):
                        stores.setdefault(name, {}).update(entries)
                case "items" if has_ranks:
                    for (rank, *_), _, count, attributes, *_ in decode(*block)[1]:
                        ranks[rank], steps[rank] = _rank_attributes(attributes, fields), count
                case "reports" if has_ranks:
                    for rank, _, packed in decode(*block)[1]:
                        # `run_ranks` is two calls. Only the second has the results of ranks, and
                        # only its reports end with a count of messages.
                        report = decode(*packed_value.split(packed))
                        if type(report[-1]) is int:
                            results[rank] = report[0]
    except (CheckpointError, MemoryError):
        raise
    except Exception as error:  # loading a pickle may raise anything
        raise CheckpointError(
            f"{folder.folder / stored.name} holds a value that cannot be decoded here "
            f"({error!r:.200}); read it where the program's modules and libraries can be imported"
        ) from error
    return Checkpoint(
        path=folder.folder / stored.name,
        time=time,
        program=program.name,
        arguments=program.arguments,
        calls=manifest.call,
        call=str(manifest.signature),
        ranks=_in_order(ranks),
        steps=_in_order(steps),
        results=_in_order(results),
        stores={name: _in_order(entries) for name, entries in sorted(stores.items())},
    )


def _rank_attributes(saved: state.PackedAttributes, fields: FieldNames) -> SimpleNamespace:
    """Decode the attributes of one rank, as `_ranks/state.py` packed them, all but `comm`."""
    rank = stand_ins.StandIn()
    values = {
        name: stand_ins.decode(body, [memoryview(buffer) for buffer in buffers], fields)
        for name, (body, buffers) in saved.items()
    }
    if state.GRAPH in values:
        values = stand_ins.load_graph(values[state.GRAPH], fields, {state.OWN_RANK: rank})
    vars(rank).update((n, v) for n, v in values.items() if n not in ("comm", state.TORCH_MODES))
    return rank


def _in_order(values: dict[int, Any]) -> dict[int, Any]:
    return {key: values[key] for key in sorted(values)}
