"""The page that `loadgen report` writes, in a real browser, against the result it was made of."""

import json
import subprocess
from contextlib import ExitStack

import pytest
from playwright.sync_api import expect

from harness.browser import chromium, open_tab
from harness.components import binary
from harness.emulator import Emulator
from harness.gateway import one_pool

HOSTILE = "</script><img src=x onerror=\"document.title='hit'\"><!--<script>/*DATA*/&amp;"
SWEEP_CHARTS = {"latency-throughput", "throughput-load"}
LEVEL_CHARTS = {"percentiles", "histogram", "timeline-throughput", "timeline-latency"}
GROUP_CHARTS = {"sites-percentiles", "sites-split", "workloads-percentiles", "workloads-split"}
BRIEFLY = ["--duration=750ms", "--warmup=100ms"]
ECHO = ["-m", "echo", "--shape=INPUT:8"]
SCENARIO = """
[[workload]]
name = "steady"
model = "echo"
shapes = { INPUT = [8] }
rate = 100

[[workload]]
name = "production"
model = "facile_all_v2"
jobs = 2
threads = 2
compute = "20ms"
"""


def loadgen(*arguments):
    command = [binary("loadgen"), *map(str, arguments)]
    run = subprocess.run(command, capture_output=True, text=True, timeout=200)
    assert run.returncode == 0 or "no request succeeded" in run.stderr, run.stdout + run.stderr


def read(path):
    return json.loads(path.read_text())


def shows(text, value):
    """Whether the text is this value, rounded to three digits or more."""
    error = abs(float(text.replace(",", "")) - value)
    decimals = len(text.partition(".")[2])
    return error <= 0.5001 * 10**-decimals and error <= max(0.005 * value, 0.000501)


def assert_row(row, summary):
    rate, _, half = row["Requests/s"].partition(" ± ")
    assert shows(rate, summary["requests_per_second"])
    if summary["requests_per_second_ci95"] is not None:
        assert float(half) == pytest.approx(summary["requests_per_second_ci95"], abs=0.501)
    assert shows(row["p50 ms"], summary["latency_ms"]["p50"])
    assert shows(row["p99 ms"], summary["latency_ms"]["p99"])
    assert shows(row["Failed"], sum(summary["errors"].values()))


def drawn_charts(page):
    """The ids of the charts that show marks. They must have legends and titles on their axes."""
    drawn = set()
    for figure in page.locator("figure:visible:has(.canvas)").all():
        assert figure.locator(".axis").count() > 0
        assert figure.locator(".legend li").count() > 0
        assert "NaN" not in figure.inner_html()
        if figure.locator(".mark:visible").count() > 0:
            drawn.add(figure.get_attribute("id"))
    return drawn


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def report(browser):
    """Opens a result's page. No page may log an error or ask for anything."""
    tabs = []
    with ExitStack() as stack:

        def open_report(result, **options):
            loadgen("report", result)
            page = result.with_suffix(".html")
            tabs.append(stack.enter_context(open_tab(browser, page, **options)))
            assert tabs[-1].errors == []
            return tabs[-1]

        yield open_report
        for tab in tabs:
            text = tab.page.locator("body").inner_text()
            assert [word for word in ("NaN", "undefined", "Infinity") if word in text] == []
            assert (tab.errors, tab.requests) == ([], [])


@pytest.fixture(scope="module")
def measure(browser, module_lab):
    """Runs loadgen through a gateway, and gives the result's path. Without a browser, none runs."""
    emulator = module_lab.enter_context(Emulator(module_lab.path("emulator"), profile="t4"))
    gateway = module_lab.gateway(one_pool(emulator.address))

    def run(*flags):
        result = module_lab.path("result.json")
        loadgen("run", "-i", "grpc", "-u", gateway.address.grpc, *BRIEFLY, *flags, "--json", result)
        return result

    return run


@pytest.fixture(scope="module")
def sweep(measure):
    return measure(*ECHO, "--concurrency-range=1:9:4", f"--seed={2**64 - 1}")


@pytest.fixture(scope="module")
def sites(module_lab, measure):
    """Two sites, each with an open loop and with jobs, at two levels."""
    scenario, merged = module_lab.path("scenario.toml"), module_lab.path("merged.json")
    scenario.write_text(SCENARIO)
    flags = ["--scenario", scenario, "--jobs=2:4:2"]
    runs = [module_lab.background(measure, *flags, "--site", name) for name in ("lab", "campus")]
    loadgen("merge", *(run.result() for run in runs), "--json", merged)
    return merged


def test_a_sweeps_figures_are_the_results(report, sweep):
    tab, levels = report(sweep), read(sweep)["levels"]
    expect(tab.page.locator("h1")).to_have_text("echo")
    expect(tab.page.locator("#facts")).to_contain_text(levels[0]["parts"][0]["server"])
    expect(tab.page.locator("#emulated")).to_be_visible()
    assert drawn_charts(tab.page) == {*SWEEP_CHARTS, *LEVEL_CHARTS, "split-chart"}
    rows = tab.table("#levels")
    assert [row["Concurrency"] for row in rows] == ["1", "5", "9"]
    for row, level in zip(rows, levels, strict=True):
        assert_row(row, level)
        assert shows(row["Served"], level["requests"])
    expect(tab.page.locator("#settings")).to_be_hidden()
    assert {"Setting": "seed", "Value": str(2**64 - 1)} in tab.table("#settings")


def test_choosing_a_level_changes_the_page(report, sweep):
    tab, curves = report(sweep), set()
    for index, level in enumerate(read(sweep)["levels"]):
        tab.page.select_option("#level", index=index)
        title = f"At concurrency {level['load']['concurrency']}"
        expect(tab.page.locator("#level-title")).to_have_text(title)
        expect(tab.page.get_by_role("radio").nth(index)).to_be_checked()
        (row,) = tab.table("#latencies")
        for key, value in level["latency_ms"].items():
            assert shows(row[key.replace("999", "99.9")], value)
        pieces = tab.page.locator("#split-chart .legend li").all_inner_texts()
        keys = ["client", "network", "gateway_queue", "server_queue", "compute"]
        for text, key in zip(pieces, keys, strict=True):
            assert shows(text.split()[-2], level["split_ms"][key])
        (pool,) = tab.table("#pools")
        assert (pool["Pool"], pool["Requests"]) == ("main", f"{level['requests']:,}")
        curves.add(tab.page.locator("#percentiles .mark.line").get_attribute("d"))
    assert len(curves) == 3


def test_the_keyboard_chooses_levels_and_reads_charts(report, sweep):
    page, level = report(sweep).page, read(sweep)["levels"][1]
    page.locator("#latency-throughput .canvas").focus()
    for key in ("Home", "Enter"):
        page.keyboard.press(key)
    expect(page.locator("#level-title")).to_have_text("At concurrency 1")
    expect(page.locator("#latency-throughput .canvas")).to_be_focused()
    page.get_by_role("radio", checked=True).press("ArrowDown")
    expect(page.locator("#level-title")).to_have_text("At concurrency 5")

    def values(chart):
        def press(key):
            page.locator(f"#{chart} .canvas").press(key)
            return page.locator(f"#{chart} .tip").inner_text()

        last, texts = press("End"), [press("Home")]
        while texts[-1] != last:
            texts.append(press("ArrowRight"))
        return [text.split(" · ")[1].split()[:2] for text in texts]

    # The page works these two charts out from the histogram, apart from loadgen's own figures.
    curve = dict(values("percentiles"))
    for key in ("p50", "p90", "max"):
        assert shows(curve[key], level["latency_ms"][key])
    assert sum(int(count.replace(",", "")) for count, _ in values("histogram")) == level["requests"]


def test_sites_workloads_and_jobs(report, sites):
    tab, level = report(sites), read(sites)["levels"][0]
    tab.page.select_option("#level", index=0)
    everything = {*SWEEP_CHARTS, *LEVEL_CHARTS, *GROUP_CHARTS, "split-chart", "events-jobs"}
    assert drawn_charts(tab.page) == everything
    assert shows(tab.table("#levels")[0]["Events/s"], level["events_per_second"])
    for group, title in (("sites", "Site"), ("workloads", "Workload")):
        rows = tab.table(f"#{group}")
        assert [row[title] for row in rows] == list(level[group])
        for row, summary in zip(rows, level[group].values(), strict=True):
            assert_row(row, summary)
            assert shows(row["Round trip ms"], summary["round_trip_ms"])
            assert shows(row["Sent MB/s"], summary["sent_mb_per_second"])

    tab.page.select_option("#scope", "workload steady")
    expect(tab.page.locator("#percentiles .legend li")).to_have_text(["Latency", "Service time"])
    service = level["workloads"]["steady"]["service_ms"]
    assert shows(tab.table("#latencies")[1]["p50"], service["p50"])
    tab.page.select_option("#scope", "workload production")
    expect(tab.page.locator("#percentiles .legend li")).to_have_text(["Latency"])


def test_a_search_opens_at_its_answer(report, measure):
    result = measure(*ECHO, "--concurrency-range=1:3", "--binary-search", "-l", "60000")
    page, goal = report(result).page, read(result)["search"]["goal"]
    expect(page.locator(".search")).to_contain_text(f"Every load up to concurrency 3 has {goal}")
    expect(page.locator("#level-title")).to_have_text("At concurrency 3")


def test_a_lone_level_in_which_every_request_failed(report, measure):
    result = measure("-m", "resnet50_netdef", "-b", "16", "--timeout=5ms")
    tab, (level,) = report(result), read(result)["levels"]
    assert level["requests"] == 0
    assert tab.table("#levels")[0]["p50 ms"] == "\N{EN DASH}"
    errors = {row["Cause"]: int(row["Requests"].replace(",", "")) for row in tab.table("#errors")}
    assert errors == level["errors"]
    assert drawn_charts(tab.page) == {"timeline-throughput"}
    expect(tab.page.locator("#percentiles")).to_contain_text("No request succeeded")


@pytest.mark.parametrize(("scheme", "width"), [("light", 360), ("dark", 1280)])
def test_thirty_sites_with_long_names_fit(report, sweep, tmp_path, scheme, width):
    result = read(sweep)
    names = [f"{number:02}-{'long' * 20}" for number in range(30)]
    for level in result["levels"]:
        level["parts"] = [{**level["parts"][0], "site": name} for name in names]
    (tmp_path / "many.json").write_text(json.dumps(result))
    tab = report(tmp_path / "many.json", width=width, scheme=scheme)
    tab.page.select_option("#scope", f"site {names[7]}")
    assert [row["Site"] for row in tab.table("#sites")] == names
    expect(tab.page.locator("#sites-percentiles .mark.line")).to_have_count(30)
    expect(tab.page.locator("#sites-split .name")).to_have_count(30)
    assert tab.page.evaluate("document.documentElement.scrollWidth") <= width
    background = tab.page.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (int(background.removeprefix("rgb(").split(",")[0]) < 128) == (scheme == "dark")


def test_hostile_names_stay_text(report, sites, tmp_path):
    result = read(sites)
    machine = {"host": HOSTILE, "system": HOSTILE, "processor": HOSTILE, "cores": 1}
    result.update(
        loadgen_version=HOSTILE,
        settings={HOSTILE: HOSTILE},
        machines={HOSTILE: machine},
        notes=[HOSTILE],
        search={"goal": HOSTILE, "passed": None, "failed": None},
    )
    for part in (part for level in result["levels"] for part in level["parts"]):
        part.update({key: HOSTILE + part[key] for key in ("site", "workload", "model", "server")})
        part["warnings"] = [{"kind": "partial", "message": HOSTILE}]
        part["tally"]["errors"] = {HOSTILE: {"example": HOSTILE, "histogram_us": [[900, 1]]}}
        part["tally"]["pools"] = {HOSTILE: {"items": 1, "histogram_us": [[900, 1]]}}
    (tmp_path / "hostile.json").write_text(json.dumps(result))

    page = report(tmp_path / "hostile.json").page
    page.select_option("#scope", index=1)
    page.locator("#sites-split .canvas").press("Home")
    places = ["h1", "#facts", ".search", ".note", "#findings .warning", "#level-title"]
    places += ["#scope", "#errors", "#pools", "#sites-table", "#workloads-table", "#settings"]
    for place in (*places, "#machines", "#sites-percentiles .legend", "#sites-split .tip"):
        assert HOSTILE in "".join(page.locator(place).all_text_contents()), place
    assert page.title().startswith(HOSTILE)
    assert (page.locator("img").count(), page.locator("script").count()) == (0, 2)


def test_the_policy_refuses_markup_from_strings(browser, report, sweep):
    report(sweep)
    with open_tab(browser, sweep.with_suffix(".html")) as tab:
        write = "() => { try { document.body.innerHTML = '<b>' } catch (e) { return e.name } }"
        assert tab.page.evaluate(write) == "TypeError"
