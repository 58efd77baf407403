import json
from dataclasses import asdict

import pytest

from phoenix._cli.commands.bench_report import build, fit
from phoenix._cli.main import main
from phoenix._comm.collectives import ALGORITHMS
from phoenix._comm.collectives.cost_model import CostModel

QUICK = ["--max-bytes", "1K", "--repeat", "1", "--json"]
MODEL = CostModel(
    30e-6, 5e-6, 7e-6, 8e-9, combine=1e-10, swap=3e-6, swap_byte=1e-9, local=2e-6, copy=1e-10
)


def measured():
    """What a network that obeys `MODEL` would give."""
    sizes = [8, 1000, 10**6]
    return {
        "peers": 4,
        "hosts": 4,
        "ranks": 4,
        "auto_prices": "latency=1",
        "messages": [
            {"bytes": n, "latency_s": 40e-6 + n * 8e-9, "swap_s": 43e-6 + n * 9e-9}
            | {"send_s": 5e-6, "gap_s": 7e-6}
            for n in sizes
        ],
        "local": [{"bytes": n, "latency_s": 2e-6 + n * 1e-10} for n in sizes],
        "combine_s_per_byte": MODEL.combine,
        "collectives": [
            {"collective": "allreduce", "algorithm": name, "bytes": 10**6, "measured_s": 0.02}
            for name in ("auto", "ring")
        ],
    }


@pytest.fixture
def saved(tmp_path):
    path = tmp_path / "bench.json"
    path.write_text(json.dumps(build(measured(), [])))
    return str(path)


def test_the_fit_recovers_a_known_network():
    assert asdict(fit(measured())) == pytest.approx(asdict(MODEL), rel=1e-6, abs=0)


def test_predictions_follow_the_formulas():
    report = build(measured(), [1024])
    auto, ring = report["collectives"]
    assert auto["ran"] == "butterfly"
    assert auto["loggp_s"] == pytest.approx(2 * (43e-6 + 10**6 * (9e-9 + MODEL.combine)))
    assert ring["hockney_s"] == pytest.approx(6 * 40e-6 + 1.5e6 * 8e-9, rel=0.02)
    [far] = report["predictions"]
    assert (far["peers"], far["algorithm"]) == (1024, "rabenseifner")


def test_saved_measurements_give_tables_and_prices(saved, capsys):
    assert main(["bench", "--load", saved, "--predict", "77"]) == 0
    text = capsys.readouterr().out
    for part in "a = 40.0 us", "auto: butterfly  20.00 ms", "not measured", " 77 ":
        assert part in text
    assert CostModel.parse(text.partition("PHOENIX_COST_MODEL=")[2]) == MODEL


def test_a_plot_is_drawn(saved, tmp_path):
    pytest.importorskip("matplotlib")
    assert main(["bench", "--load", saved, "--plot", str(tmp_path / "plot.svg")]) == 0
    assert "allreduce" in (tmp_path / "plot.svg").read_text()
    assert main(["bench", "--load", saved, "--plot", str(tmp_path / "plot.doc")]) == 2


@pytest.mark.parametrize("content", [None, "", "[]", '{"messages": []}'])
def test_a_file_that_is_not_a_report_is_named(content, tmp_path, capsys):
    path = tmp_path / "other.json"
    if content is not None:
        path.write_text(content)
    assert main(["bench", "--load", str(path)]) == 2
    assert "other.json" in capsys.readouterr().err


def test_an_unknown_collective_lists_the_known(capsys):
    assert main(["bench", "--collectives", "bcast,shout"]) == 2
    assert "'shout'; use bcast, scatter" in capsys.readouterr().err


@pytest.mark.parametrize("flag", ["--max-bytes=7", "--max-bytes=big", "--predict=4,x", "--ranks=0"])
def test_a_bad_number_is_refused(flag, capsys):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", flag])
    assert flag.partition("=")[0] in capsys.readouterr().err


@pytest.mark.parametrize(
    "collectives", [["allreduce"], pytest.param(list(ALGORITHMS), marks=pytest.mark.slow)]
)
def test_a_local_job_measures_every_algorithm(jobs, collectives):
    flags = ["-n", 2, "--ranks", 3, "--collectives", ",".join(collectives)]
    report = json.loads(jobs.phoenix("bench", *flags, *QUICK).stdout)
    assert (report["peers"], report["ranks"]) == (2, 3)
    assert report["auto_prices"] == report["prices"]
    assert {(row["collective"], row["algorithm"]) for row in report["collectives"]} == {
        (collective, name)
        for collective in collectives
        for name in ("auto", *ALGORITHMS[collective].by_name)
    }
    assert all(row["measured_s"] > 0 and row["loggp_s"] > 0 for row in report["collectives"])


@pytest.mark.slow
def test_another_launcher_can_lend_a_peer(jobs):
    lender = jobs.start("--join", jobs.job_file)
    flags = ["--job-file", jobs.job_file, "--min-peers", 2, "--collectives", "bcast"]
    assert json.loads(jobs.phoenix("bench", *flags, *QUICK).stdout)["peers"] == 2
    assert (lender.wait(), lender.stdout) == (0, "")


@pytest.mark.slow
def test_one_peer_is_too_few(jobs):
    refused = jobs.phoenix("bench", "-n", 1, *QUICK, status=1)
    assert "needs two peers" in refused.stderr
