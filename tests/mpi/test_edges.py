"""Unusual and wrong uses of the API: as mpi4py answers them, or better where it crashes."""

from pathlib import Path

import pytest

from tests.support import oracle

PROGRAMS = Path(__file__).parent / "programs"

test_as_open_mpi = oracle.comparison(PROGRAMS / "edges.py", every=(1,), quick=(1,))


@pytest.mark.parametrize("case", [*oracle.cases_of(PROGRAMS / "dlpack.py"), "clean_exit"])
def test_dlpack(case):
    assert len(oracle.outcome(PROGRAMS / "dlpack.py", 1, case)) == 1


@pytest.mark.slow
def test_callbacks_that_fail_name_their_cause(jobs):
    program = jobs.program("""
        import numpy as np
        import pytest
        from mpi4py import MPI

        def fail(*_):
            raise ValueError("out of paper")

        for create in (MPI.Op.Create, MPI.Comm.Create_errhandler, MPI.Win.Create_errhandler):
            with pytest.raises(TypeError, match="must be callable, not NoneType"):
                create(None)

        # mpi4py aborts the job for these two.
        with pytest.raises(ValueError, match="out of paper"):
            MPI.Op.Create(fail).Reduce_local(np.zeros(1), np.zeros(1))
        comm = MPI.COMM_SELF.Dup()
        comm.Set_errhandler(MPI.Comm.Create_errhandler(fail))
        with pytest.raises(ValueError, match="out of paper"):
            comm.Send(b"", 7)

        comm, keyval = MPI.COMM_SELF.Dup(), MPI.Comm.Create_keyval(fail, fail)
        comm.Set_attr(keyval, 1)
        with pytest.raises(MPI.Exception, match="copy callback .* raised ValueError") as caught:
            comm.Dup()
        assert isinstance(caught.value.__cause__, ValueError)
        comm.Free()
    """)
    assert "ValueError: out of paper" in jobs.run("--mpi4py", "-n", 1, program).stderr


@pytest.mark.slow
def test_a_text_field_is_sent_whole(jobs):
    program = jobs.program("""
        import numpy as np
        from mpi4py import MPI
        from mpi4py.util import dtlib

        for sent in (np.array([b"hello"]), np.array([(1, "abc")], "i,U3")):
            datatype, received = dtlib.from_numpy_dtype(sent.dtype).Commit(), np.zeros_like(sent)
            MPI.COMM_SELF.Sendrecv([sent, datatype], 0, 0, [received, datatype])
            print(received.tolist())
    """)
    assert jobs.run("--mpi4py", "-n", 1, program).stdout == "[b'hello']\n[(1, 'abc')]\n"


@pytest.mark.slow
def test_settings_from_the_environment(jobs):
    program = jobs.program("""
        from mpi4py import MPI, rc

        print(rc.finalize, rc.recv_mprobe, rc.irecv_bufsz, rc.thread_level, rc.errors)
        print(MPI.Query_thread(), MPI.pickle.PROTOCOL, MPI.Pickle().THRESHOLD)
    """)
    settings = {
        "RC_FINALIZE": "true",
        "RC_RECV_MPROBE": "off",
        "RC_IRECV_BUFSZ": "1",
        "RC_THREAD_LEVEL": "Funneled",
        "RC_THREADS": "perhaps",
        "PICKLE_PROTOCOL": "3",
        "PICKLE_THRESHOLD": "10",
    }
    env = {f"MPI4PY_{name}": value for name, value in settings.items()}
    job = jobs.run("--mpi4py", "-n", 1, program, env=env)
    assert job.stdout == "True False 1 funneled exception\n1 3 10\n"
    assert "mpi4py.rc.threads is 'perhaps'; it should be one of True, False" in job.stderr


@pytest.mark.slow
def test_the_utilities_on_an_intercommunicator(jobs):
    program = jobs.program("""
        import pytest
        from mpi4py import MPI
        from mpi4py.util import pkl5, sync

        world = MPI.COMM_WORLD
        other = 1 - world.rank
        comm = pkl5.Intercomm(MPI.COMM_SELF.Create_intercomm(0, world, other))
        assert comm.is_inter and isinstance(comm, pkl5.Comm) and type(comm.Dup()) is type(comm)
        assert comm.sendrecv([world.rank] * 100, 0, 0, bytearray(32)) == [other] * 100
        assert comm.allgather(world.rank) == [other]
        for use in (sync.Sequential(comm).begin, lambda: sync.Mutex(comm=comm)):
            with pytest.raises(TypeError, match="(?i)intracomm"):
                use()
        if world.rank == 0:
            print(comm.remote_size)
    """)
    assert jobs.run("--mpi4py", "-n", 2, program).stdout == "1\n"


@pytest.mark.slow
def test_a_handles_number_from_an_earlier_releases_checkpoint_is_understood(jobs):
    program = jobs.program("""
        from mpi4py import MPI

        numbers = MPI.COMM_WORLD.py2f(), MPI.INT.py2f()  # which earlier releases made 1 and 2
        assert MPI.Comm.f2py(1) == MPI.COMM_WORLD and MPI.Datatype.f2py(2) == MPI.INT
        assert min(numbers) > 2 and not MPI.Comm.f2py(0)
    """)
    jobs.run("--mpi4py", "-n", 1, program)
