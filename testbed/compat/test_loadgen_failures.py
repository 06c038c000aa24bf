"""Failures count from a level's start, though only its last windows give latency and throughput."""

from harness.browser import chromium, open_tab
from measuring import MISSED, NO_WARMUP, read_csv, run, write


def fails_at_first(lab, failures):
    """Flags for a run whose first requests are refused, and no later one."""
    samples = [{"INPUT": [-1]}] * failures + [{"INPUT": [1]}] * 50_000
    return ["-m", "affine", "--input-data", write(lab, "data.json", {"data": samples})]


def test_failures_in_dropped_windows_are_in_every_output(lab, subject):
    never_stable = ["--measurement-interval=200", "--max-trials=6", "--stability-percentage=1e-6"]
    outputs = ["--csv=table.csv", "--html=page.html", "--require=errors<=0"]
    flags = [*fails_at_first(lab, 7), NO_WARMUP, *never_stable, *outputs]
    process = run(lab, subject, *flags, status=MISSED)
    assert process.level["errors"] == {"INTERNAL": 7}
    assert process.level["unmeasured"]["failed"] > 0
    assert "7 failed" in process.output()
    assert "'errors<=0' fails at concurrency 1: it is 7" in process.said()
    assert read_csv(process.folder / "table.csv")[0]["errors"] == "7"
    with chromium() as browser, open_tab(browser, process.folder / "page.html") as tab:
        assert tab.table("#levels")[0]["Failed"] == "7"


def test_failures_in_the_warm_up_count_against_all_that_was_sent(lab, subject):
    flags = [*fails_at_first(lab, 5), "--warmup-request-count=20", "--request-count=30"]
    rules = ["--require=errors<10.1%", "--require=errors>9.9%"]
    level = run(lab, subject, *flags, *rules).level
    assert (level["requests"], level["errors"]) == (30, {"INTERNAL": 5})
    assert level["unmeasured"] == {"served": 15, "failed": 5}
