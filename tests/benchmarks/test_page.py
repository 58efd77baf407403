"""Runs of parts, and what they leave in the page."""

import re
import sys
from types import SimpleNamespace

import bench
import harness
import plots
import pytest
from harness import NotRun, Samples
from page import HEADLINE, Page, Row, Summary, against_mpi4py, at_most, grid, versus

PROSE = """\
# Figures
<!-- targets -->
<!-- end -->
## The `first`, part
<!-- one -->
<!-- end -->
Its method.
## Second
<!-- two -->
<!-- end -->
Its limits.
"""
README = "Before.\n<!-- one -->\n<!-- end -->\nAfter.\n"


@pytest.fixture
def page(tmp_path):
    readme = tmp_path / "README.md"
    readme.write_text(README)
    page = Page(tmp_path / "figures.md", readme)
    page.path.write_text(PROSE)
    return page


@pytest.fixture
def run(page, monkeypatch):
    """Runs parts that yield the given blocks, and raise the given errors."""

    def part(blocks):
        def measure(quick):
            for block in blocks:
                if isinstance(block, BaseException):
                    raise block
                yield block

        return measure

    def run(**parts):
        functions = {name: part(blocks) for name, blocks in parts.items()}
        monkeypatch.setitem(sys.modules, "parts", SimpleNamespace(**functions))
        with monkeypatch.context() as patches:
            patches.setattr(bench.signal, "alarm", lambda _: None)  # pytest-timeout has the timer
            return bench.run([bench.Part(n, f"parts.{n}", has_headline=True) for n in parts], page)

    return run


def headline(ours, theirs=10):
    return Row("time", ours, "rival", theirs, at_most(1.25), headline=True)


def headline_of(page):
    return [line for line in page.path.read_text().splitlines() if line.startswith("| [")]


def test_headline_rows_link_to_their_sections_in_the_order_of_the_page(page, run):
    assert run(two=[headline(20)], one=[headline(Samples([10, 12]))]) == []
    assert headline_of(page) == [
        "| [one](#the-first-part) | time | 11 (10-12) | rival | 10 | 1.10x | at most 1.25 | yes |",
        "| [two](#second) | time | 20 | rival | 10 | 2.00x | at most 1.25 | **no** |",
    ]


def test_a_partial_run_keeps_the_others_and_says_where_each_was_measured(page, run, monkeypatch):
    monkeypatch.setattr(harness, "hardware", lambda: "an old box, Python 3.11.7")
    run(one=[headline(11), "first table"], two=[headline(12), headline(13), "old table"])
    kept = headline_of(page)[0]
    monkeypatch.setattr(harness, "hardware", lambda: "a new box, Python 3.13.1")
    run(two=[headline(14), "new table"])
    text = page.path.read_text()
    assert headline_of(page)[0] == kept
    assert [line.split(" | ")[2] for line in headline_of(page)] == ["11", "14"]
    assert re.search(r"first table\s+<sub>`make bench ARGS=one`, [\d-]+, on an old box", text)
    assert re.search(r"new table\s+<sub>`make bench ARGS=two`, [\d-]+, on a new box", text)
    assert "old table" not in text
    assert "Measured on an old box, Python 3.11.7; and on a new box, Python 3.13.1.\n" in text


def test_a_run_leaves_the_prose_alone(page, run):
    run(one=[headline(1), r"a \1 table"], two=[Row("memory", 5)])
    text = page.path.read_text()
    assert "| Figure | Phoenix |\n| --- | --- |\n| memory | 5 |" in text
    assert re.sub(r"(?s)(<!-- (?!end)\w+ -->\n).*?(?=<!-- end)", r"\1", text) == PROSE


@pytest.mark.parametrize(
    "trouble",
    [NotRun("no luck"), KeyError("no luck"), SystemExit("no luck"), bench.Overdue("no luck")],
)
def test_a_failing_part_says_why_keeps_no_stale_figure_and_spoils_no_other(page, run, trouble):
    run(one=[headline(11), "stale"])
    assert run(one=["fresh", trouble], two=[headline(12)]) == ["one"]
    failed, passed = headline_of(page)
    assert re.search(r"not run: .*no luck.*\| not run \|$", failed)
    assert passed.endswith("| yes |")
    assert "fresh" in page.path.read_text()
    assert "stale" not in page.path.read_text()


def test_a_row_that_cannot_be_computed_fails_only_its_part(page, run):
    assert run(one=[headline(1, 0)], two=[headline(1)]) == ["one"]
    assert "ZeroDivisionError" in headline_of(page)[0]


def test_a_missing_rival_is_shown_with_its_reason_on_one_line(page, run):
    assert run(one=[headline(11, NotRun("a | b\nis absent"))]) == []
    (line,) = headline_of(page)
    assert line.endswith("| 11 | rival | not run: a / b is absent |  | at most 1.25 | not run |")


def test_a_figure_with_several_rivals_is_shown_once(page, run):
    run(one=[headline(11), headline(11, 22)], two=[Row("time", 5, "a", 10), Row("time", 5, "b", 1)])
    assert [line.split(" | ")[1:3] for line in headline_of(page)] == [["time", "11"], ["", ""]]
    assert "| time | 5 | a | 10 | 0.50x |\n|  |  | b | 1 | 5.00x |" in page.path.read_text()


def test_a_grid_leaves_out_what_the_rows_of_its_part_show(page, run):
    results = {"time": {"Phoenix": Samples([7]), "best": Samples([8]), "other": Samples([8])}}
    run(one=[versus(results, "time", "best", headline=True), grid(results)])
    assert "| Other settings | time |\n| --- | --- |\n| other | 8 |\n\n" in page.path.read_text()


def test_a_plot_is_saved_beside_the_page_with_those_that_ran(page, run):
    panels = {"time": {"Phoenix": Samples([17, 19]), "rival": NotRun("absent")}}
    run(one=[plots.bars("times", "Times", panels)])
    assert "![Times](figures/times.svg)" in page.path.read_text()
    texts = re.findall(r">([^<]+)</text>", (page.path.parent / "figures/times.svg").read_text())
    assert sorted(texts) == ["18", "Phoenix", "time"]


def test_a_summary_goes_to_the_readme_and_a_failed_part_leaves_no_stale_one(page, run):
    readme = page.path.with_name("README.md")
    run(one=[Summary("ratios"), "details"], two=[headline(1)])
    assert readme.read_text() == README.replace("<!-- end", "\nratios\n\n<!-- end")
    assert "ratios" not in page.path.read_text()
    run(one=[NotRun("no luck")])
    assert "ratios" not in readme.read_text()


def test_each_transport_is_compared_with_its_like_and_the_defaults_lead():
    names = harness.on_every_transport([], [])
    results = {"time": {name: Samples([1]) for name in names}}
    name_of = {id(samples): name for name, samples in results["time"].items()}
    rows = against_mpi4py(results, {"time": (None, None)}, ["time"])
    assert [(name_of[id(row.ours)], name_of[id(row.theirs)], row.headline) for row in rows] == [
        (harness.PHOENIX, harness.MPI_SHARED, True),
        (harness.PHOENIX_TCP, harness.MPI_TCP, False),
        (harness.PHOENIX_PURE, harness.MPI_SHARED, False),
        (harness.PHOENIX_PURE, harness.MPI_TCP, False),
    ]


def test_the_real_page_has_a_place_for_every_part_and_no_other():
    places = re.findall(r"<!-- (?!end )(\S+) -->", bench.PAGE.read_text())
    assert sorted(places) == sorted([HEADLINE, *(part.name for part in bench.PARTS)])
