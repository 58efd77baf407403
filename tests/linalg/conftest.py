import pytest

from phoenix import _limits
from phoenix.linalg._dataflow import Dataflow
from tests.support.simulated import killing_when


@pytest.fixture
def crash_in(monkeypatch):
    """Runs `main`, and kills a peer when `kind` has done most of its tasks."""
    monkeypatch.setattr(_limits, "STRIPE_BYTES", 1)

    def run(kind, main, resumes=True, **settings):
        tasks, starts, run_next, begin = [], [], Dataflow._run_next, Dataflow.begin

        def count(flow):
            tasks.extend([None] * (isinstance(flow, kind)))
            return run_next(flow)

        def note(flow, call, vps):
            starts.extend([call.generation] * (isinstance(flow, kind) and bool(vps)))
            begin(flow, call, vps)

        monkeypatch.setattr(Dataflow, "_run_next", count)
        monkeypatch.setattr(Dataflow, "begin", note)
        settings |= {"flops_per_s": 1e6, "checkpoint_every_s": 1e-3}
        killing_when(lambda: False, **settings).run(main)
        most = 0.8 * len(tasks)
        tasks.clear()
        job = killing_when(lambda: len(tasks) > most, **settings)
        result = job.run(main)
        assert job.recoveries == 1
        assert any(starts) != resumes
        return result

    return run
