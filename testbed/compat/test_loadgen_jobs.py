"""Jobs that have a number of events, and die at a failed call."""

import pytest

from harness import models
from harness.browser import chromium, open_tab
from measuring import FAILED, MISSED, NO_WARMUP, read_csv, run, write

JOBS = '[[workload]]\nmodel = "affine"\ncompute = "1ms"\nclient = "cmssw"\n'


def play(lab, server, text, *flags, **options):
    return run(lab, server, "--scenario", write(lab, "scenario.toml", text), *flags, **options)


def failing_at_first(lab, failures):
    samples = [{"INPUT": [-1]}] * failures + [{"INPUT": [1]}] * 5000
    return f'input_data = ["{write(lab, "data.json", {"data": samples})}"]\n'


@pytest.mark.parametrize("flags", [[], ["--duration=1h"]], ids=["no duration", "a long one"])
def test_a_level_ends_with_its_last_job(lab, subject, flags):
    ramp = 'stages = [{ duration = "200ms", from = 0, to = 1 }, { duration = "1s", at = 1 }]\n'
    jobs = "jobs = 5\nthreads = 3\nevents = 7\ncalls_per_event = 2\n"
    level = play(lab, subject, JOBS + jobs + failing_at_first(lab, 0) + ramp, *flags).level
    assert level["jobs"] == {"started": 5, "finished": 5, "died": 0}
    assert (level["requests"], level["errors"]) == (5 * 7 * 2, {})


def test_a_failed_call_kills_its_job_and_every_output_says_so(lab, subject):
    text = JOBS + "jobs = 5\nevents = 4\n" + failing_at_first(lab, 2)
    flags = ["--csv=table.csv", "--html=page.html", "--require=jobs_finished>=98%"]
    process = play(lab, subject, text, *flags, "--require=jobs_died<=2", status=MISSED)
    assert process.level["jobs"] == {"started": 5, "finished": 3, "died": 2}
    assert (process.level["requests"], process.level["errors"]) == (3 * 4, {"INTERNAL": 2})
    assert "3 of 5 finished, 2 died" in process.output()
    assert "'jobs_finished>=98%' fails at jobs 5: it is 60" in process.said()
    assert "jobs_died" not in process.said()
    assert read_csv(process.folder / "table.csv")[0]["jobs_finished"] == "3"
    with chromium() as browser, open_tab(browser, process.folder / "page.html") as tab:
        assert tab.table("#levels")[0]["Jobs finished"] == "3 of 5"


def test_a_job_that_is_told_to_go_on_loses_only_the_event(lab, subject):
    text = JOBS + "jobs = 1\nevents = 4\ndies_at_failure = false\n" + failing_at_first(lab, 2)
    level = play(lab, subject, text).level
    assert (level["jobs"]["finished"], level["requests"]) == (1, 2)


def test_jobs_that_outlast_the_duration_neither_finish_nor_die(lab, subject):
    text = JOBS + "jobs = 2\nevents = 1000000\n" + failing_at_first(lab, 0)
    level = play(lab, subject, text, "--duration=300ms", NO_WARMUP).level
    assert level["jobs"] == {"started": 2, "finished": 0, "died": 0}


def test_jobs_wait_while_a_gateway_holds_them(lab):
    server = lab.triton(models.sleeper(fixed_ms=25, max_batch_size=1))
    gateway = lab.front(server, scheduling={"hold_jobs_above": "200ms"})
    text = JOBS.replace("affine", "sleeper") + 'jobs = 120\nevents = 1\ntimeout = "2s"'
    assert play(lab, gateway, text).level["jobs"] == {"started": 120, "finished": 120, "died": 0}


@pytest.mark.parametrize(
    ("keys", "flags", "words"),
    [
        ("jobs = 1\nevents = 0", [], "`events` must be above zero"),
        ("jobs = 1\nevents = 1", ["--warmup-request-count=3"], "--warmup-request-count"),
    ],
    ids=range(2),
)
def test_a_plan_that_could_count_no_job_is_refused(lab, subject, keys, flags, words):
    assert words in play(lab, subject, JOBS + keys, *flags, status=FAILED).log()
