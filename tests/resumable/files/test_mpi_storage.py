"""What the undo journal keeps when several ranks write parts of one file, as in MPI-IO."""

import pytest

pytestmark = pytest.mark.slow

OPEN = """
    from phoenix.mpi._io import storage

    def write(offset, data):
        with storage.current.changing(file, offset):
            os.pwrite(file, data, offset)

    file = storage.current.open(os.path.abspath("out"), os.O_RDWR)
"""


def copies(job):
    return list(job.folder.glob(".phoenix-undo-*/epochs/*/*.data"))


@pytest.mark.parametrize("overwrites", [False, True])
def test_a_file_is_copied_only_if_a_checkpoints_bytes_change(overwrites, job):
    (job.folder / "out").write_bytes(b"old ")
    first, second = ranks = job.start(count=2)
    for rank in ranks:
        rank.run(OPEN)
    second.run("write(6, b'bb')")
    first.run("write(4, b'aa')")
    links = [rank.save(1) for rank in ranks]
    second.run("write(10, b'dd')")
    first.run("write(7, b'ccc')" if overwrites else "write(8, b'cc')")
    assert len(copies(job)) == overwrites

    job.start(*links)
    assert (job.folder / "out").read_bytes() == b"old aabb"
    job.start(count=2)
    assert (job.folder / "out").read_bytes() == b"old "


@pytest.mark.parametrize("move", ["os.rename('out', 'moved')", "os.remove('out')"])
def test_a_write_does_not_reach_the_journals_link_to_the_file(move, job):
    (job.folder / "out").write_bytes(b"old")
    rank = job.start()
    rank.run(OPEN)
    link = rank.save(1)
    rank.run(f"{move}\nwrite(0, b'new and longer')")
    job.start(link)
    assert [path.read_bytes() for path in job.folder.glob("[!.]*")] == [b"old"]
