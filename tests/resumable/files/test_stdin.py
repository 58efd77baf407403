import os

import pytest


def pipe_with(data):
    reading, writing = os.pipe()
    os.write(writing, data)
    return os.fdopen(reading, "rb"), os.fdopen(writing, "wb", 0)


def test_stdin_is_read_again_after_any_restart(job):
    reading, writing = pipe_with(b"1\n2\n")
    with reading, writing:
        rank = job.start(stdin=reading)
        rank.run("\nassert input() == '1' and next(sys.stdin) == '2\\n'")
        assert rank.value("files.stdin_place") == "solver.py, line 2"
        link = rank.save(1)
        rank = job.restore(link, "assert [input(), input()] == ['1', '2']")
        with pytest.raises(OSError, match="rank 0 has moved"):
            rank.run("input()")
        writing.write(b"3\n")
        writing.close()
        assert job.start(stdin=reading).value("sys.stdin.buffer.read()") == b"1\n2\n3\n"
    first, second = job.start(count=2)
    assert first.value("[*sys.stdin], sys.stdin.read()") == (["1\n", "2\n", "3\n"], "")
    assert second.value("sys.stdin.read()") == ""


@pytest.mark.slow
@pytest.mark.parametrize("again", [b"1\n2\n", b"2\n"])
def test_a_resumed_job_may_be_given_its_input_again_or_only_the_rest(job, again):
    first, second = pipe_with(b"1\n"), pipe_with(again)
    with first[0], first[1], second[0], second[1]:
        job.start(stdin=first[0]).run("input()")
        second[1].close()
        assert job.start(stdin=second[0]).value("sys.stdin.read()") == "1\n2\n"


def test_every_read_is_counted_even_from_the_buffer(job, tmp_path):
    (tmp_path / "input").write_text("line\n" * 9)
    with open(tmp_path / "input") as given:
        rank = job.start(stdin=given)
    for read in ("input()", "next(sys.stdin)", "sys.stdin.read(1)", "sys.stdin.readlines(1)"):
        before = rank.value("files.stdin_reads")
        assert rank.value(f"{read}, files.stdin_reads")[1] > before


def test_stdin_that_is_opened_as_a_file_is_recorded_too(job, tmp_path):
    (tmp_path / "input").write_text("line\n")
    with open(tmp_path / "input") as given:
        assert job.start(stdin=given).value("open(0).read()") == "line\n"
    assert job.start().value("open('/dev/stdin', 'rb').read()") == b"line\n"
