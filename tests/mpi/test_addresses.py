"""`MPI._addressof` gives keys, which nothing can use as pointers."""

import signal

import pytest

KEYS = """
    import ctypes
    from phoenix.mpi import MPI

    named = [x for x in vars(MPI).values() if isinstance(x, MPI.Op | MPI.Datatype | MPI.Comm)]
    made = [MPI.COMM_WORLD.Dup(), MPI.Comm(MPI.COMM_WORLD), MPI.Status(), MPI.Request()]
    objects = list({id(x): x for x in named + made}.values())
    keys = [MPI._addressof(x) for x in objects]
    assert len(set(keys)) == len(objects) > 50 and max(keys) < 2**63
    made[0].Free()
    assert keys == [MPI._addressof(x) for x in objects]

    for read in (ctypes.c_void_p.from_address, ctypes.c_int.from_address, ctypes.string_at):
        for key in (keys[0], keys[-1]):
            try:
                read(key)
                sys.exit("it was read")
            except NotImplementedError as error:
                assert "MPI._addressof" in str(error) and "needs a real MPI" in str(error)
    number = ctypes.c_int(5)
    assert ctypes.c_int.from_address(ctypes.addressof(number)).value == 5

    for other in (1, None, MPI.Comm):
        try:
            MPI._addressof(other)
            sys.exit("it has an address")
        except TypeError:
            pass
    print(MPI._addressof(MPI.SUM))
"""


def test_addresses_are_distinct_keys_that_ctypes_refuses_to_read(jobs):
    assert jobs.python(jobs.program(KEYS)).stdout.strip().isdecimal()


@pytest.mark.slow
def test_a_predefined_object_has_the_same_address_in_every_process(jobs):
    first, second = jobs.run("-n", 2, jobs.program(KEYS)).stdout.split()
    assert first == second


@pytest.mark.slow
def test_compiled_code_that_follows_an_address_gets_no_further(jobs):
    program = jobs.program("""
        import ctypes, resource
        from phoenix.mpi import MPI
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        ctypes.CDLL(None).strlen(ctypes.c_void_p(MPI._addressof(MPI.COMM_WORLD)))
    """)
    assert -jobs.python(program, status=None).status in (signal.SIGSEGV, signal.SIGBUS)
