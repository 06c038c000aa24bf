"""A coordinator and its agents, and result files that are merged without a link."""

import re
import signal
import socket
import time
from collections import Counter

import pytest

from harness.address import HOST, free_address
from harness.loadgen import RESULT
from harness.pki import Authority
from harness.waiting import wait_until
from measuring import (
    FAILED,
    INCOMPLETE,
    INTERRUPTED,
    NO_WARMUP,
    accounted,
    exported,
    histogram_of,
    launch,
    read_csv,
    run,
    sequences_in,
    start,
    target,
    troubles,
    warnings,
    write,
)
from tenancy import SCAN, operated, requests_by_tenant, with_tokens

TOKEN = {"LOADGEN_TOKEN": "link-token-7c1d9e"}
FLOATS = ["-m", "floats", "--shape=X:4"]
ENDLESS = [*FLOATS, "--request-rate-range=50", "--duration=1h", NO_WARMUP]
SITES = ["cloud", "laboratory", "university"]


class Fleet:
    """A coordinator whose link has TLS, and the means to start its agents."""

    def __init__(self, lab, authority, server, agents, *flags):
        pair = authority.issue("/CN=coordinator")
        link = [f"--listen={HOST}:0", "--certificate", pair.certificate, "--key", pair.key]
        flags = [*link, f"--agents={agents}", *target(server), "--json", RESULT, *flags]
        self.coordinator = start(lab, "coordinate", *flags, env=TOKEN)
        self._address = self.coordinator.await_listening()
        self._lab, self._ca, self._target = lab, authority.certificate, target(server)[1]

    def agent(self, site, *flags, allow=None, ca=None, env=TOKEN):
        link = ["--coordinator", self._address, "--ca", ca or self._ca]
        flags = [*link, "--site", site, "--allow", allow or self._target, *flags]
        return start(self._lab, "agent", *flags, env=env)


def sent_by(journal):
    return Counter(entry["parameters"].get("x-site") for entry in journal.entries())


def test_three_agents_histograms_merge_without_loss(lab, authority, subject):
    flags = [*FLOATS, "--request-rate-range=100", "--duration=1500ms", NO_WARMUP]
    fleet = Fleet(lab, authority, subject, 3, *flags, "--request-distribution=poisson")
    agents = {site: fleet.agent(site, "--profile-export-file=times.json") for site in SITES}
    level = fleet.coordinator.finish().level
    samples = {site: exported(agents[site].finish().folder / "times.json") for site in SITES}

    assert level["histogram_us"] == histogram_of(x for own in samples.values() for x in own)
    for site, own in samples.items():
        summary = level["sites"][site]
        assert summary["histogram_us"] == histogram_of(own)
        assert min(summary["round_trip_ms"], summary["sent_mb_per_second"]) > 0
    assert len({len(own) for own in samples.values()}) > 1, "each site has its own arrivals"
    starts = [min(request["timestamp"] for request in own) for own in samples.values()]
    assert max(starts) - min(starts) < 0.5e9
    assert fleet.coordinator.result["machines"].keys() == set(SITES)
    assert TOKEN["LOADGEN_TOKEN"] not in str(fleet.coordinator.result) + fleet.coordinator.said()


def test_three_sites_give_their_total_load_and_each_ones(lab, authority, subject):
    flags = [*FLOATS, "--concurrency-range=2", "--request-count=5", "--csv=all.csv", "-f", "f.csv"]
    fleet = Fleet(lab, authority, subject, 3, *flags)
    for site in SITES:
        fleet.agent(site)
    process = fleet.coordinator.finish()
    assert (process.level["load"], process.level["total_load"]) == ({"concurrency": 2}, 6)
    assert accounted(process.level) == (15, 0, 0)
    assert "Concurrency: 6, throughput" in process.output()
    for text in (process.output(), process.result["verdict"]["ran"]):
        assert "concurrency 6 in all (2 from each of 3 senders)" in text
    loads = {row["name"]: row["total_load"] for row in read_csv(process.folder / "all.csv")}
    assert loads == {"": "6", "floats": "6", **dict.fromkeys(SITES, "2")}
    assert float(read_csv(process.folder / "f.csv")[0]["Concurrency"]) == 6


def test_input_files_travel_with_the_plan_and_sites_share_no_sequence(
    lab, authority, subject, journal
):
    data = write(lab, "data.json", {"data": [[{"STEP": [7]}] * 3]})
    flags = ["-m", "steps", "--input-data", data, "--concurrency-range=1:2", "--request-count=10"]
    fleet = Fleet(lab, authority, subject, 2, *flags)
    data.unlink()
    for site in SITES[:2]:
        fleet.agent(site)
    assert [level["requests"] for level in fleet.coordinator.finish().result["levels"]] == [20, 20]
    assert sequences_in(journal)
    assert all(value == [[7]] for value in journal.values("STEP"))


def test_an_agent_has_its_own_route_credentials_and_workloads(lab, authority, subject):
    gateway, admin = operated(lab, subject, tenants=with_tokens(scan={}))
    table = '[[workload]]\nmodel = "slow"\nconcurrency = 1\n'
    text = f'{table}name = "near"\nsites = ["cloud"]\n{table}name = "far"\nsites = ["university"]'
    flags = ["--scenario", write(lab, "sites.toml", text), "--request-count=3"]
    fleet = Fleet(lab, authority, subject, 2, *flags)
    fleet.agent("cloud")
    route = f"{subject.address.grpc}={gateway.address.grpc}"
    fleet.agent("university", "-H", f"authorization:Bearer {SCAN.token}", allow=route)
    parts = fleet.coordinator.finish().level["parts"]
    assert {x["site"]: x["workload"] for x in parts} == {"cloud": "near", "university": "far"}
    wait_until(lambda: requests_by_tenant(admin) == {"scan": 3}, "the gateway's count")


def test_only_the_right_token_and_ca_make_a_link(lab, authority, subject):
    fleet = Fleet(lab, authority, subject, 1, *FLOATS, "--request-count=1")
    stranger = Authority(lab.path("ca"), "/CN=Another CA").certificate
    assert "token" in fleet.agent("a", env={"LOADGEN_TOKEN": "wrong"}).finish(FAILED).log()
    assert "LOADGEN_TOKEN" in fleet.agent("b", env={}).finish(FAILED).log()
    assert "certificate" in fleet.agent("c", ca=stranger).finish(FAILED).log()
    token = write(lab, "token", f"\ufeff{TOKEN['LOADGEN_TOKEN']}\r\n")
    fleet.agent("d", "--token-file", token, env={}).finish()
    assert fleet.coordinator.finish().level["sites"].keys() == {"d"}


def test_an_agent_may_start_before_its_coordinator(lab, subject):
    address = free_address().grpc
    flags = ["--coordinator", address, "--no-tls", "--allow", subject.address.grpc]
    agent = start(lab, "agent", *flags, env=TOKEN)
    flags = ["--listen", address, "--agents=2", "--wait=1s", *target(subject), *FLOATS]
    coordinator = start(lab, "coordinate", *flags, "--request-count=1", env=TOKEN)
    assert "only 1 of 2" in coordinator.finish(INCOMPLETE).said()
    agent.finish()


@pytest.mark.parametrize("named_as", ["server", "metrics"])
def test_an_agent_never_dials_what_its_operator_did_not_allow(lab, authority, subject, named_as):
    forbidden = lab.enter_context(socket.create_server((HOST, 0)))
    address = f"{HOST}:{forbidden.getsockname()[1]}"
    flags = (
        ["-u", address] if named_as == "server" else ["--collect-metrics", "--metrics-url", address]
    )
    fleet = Fleet(lab, authority, subject, 1, *FLOATS, "--request-count=1", *flags)
    for process in (fleet.agent("cloud"), fleet.coordinator):
        said = process.finish(FAILED).log()
        assert address in said
        assert "--allow" in said
    forbidden.setblocking(False)
    with pytest.raises(BlockingIOError):
        forbidden.accept()


def test_a_plan_cannot_name_an_agents_files(lab, authority, subject):
    flags = [f"--listen={HOST}:0", "--agents=1", *target(subject), *FLOATS]
    flags += ["--ssl-grpc-root-certifications-file", authority.certificate]
    assert "own files" in start(lab, "coordinate", *flags, env=TOKEN).finish(FAILED).log()


def test_a_lost_agent_is_reported_and_the_rest_is_kept(lab, authority, subject, journal):
    flags = [*FLOATS, "--request-rate-range=50", "--request-count=150"]
    fleet = Fleet(lab, authority, subject, 2, *flags)
    kept, lost = (fleet.agent(site, "-H", f"x-site:{site}") for site in ("kept", "lost"))
    lost.wait_for(lambda: sent_by(journal)["lost"] > 85, "its first report")
    lost.kill()
    result = fleet.coordinator.finish(INCOMPLETE).result
    kept.finish()
    sites = fleet.coordinator.level["sites"]
    assert (sites["kept"]["requests"], warnings(sites["kept"])) == (150, set())
    assert 0 < sites["lost"]["requests"] <= sent_by(journal)["lost"]
    assert warnings(sites["lost"]) == {"partial"}
    assert "'lost'" in result["notes"][0]
    assert "site 'lost' dropped out" in troubles(fleet.coordinator)
    assert accounted(fleet.coordinator.level)[1] == 0


def test_a_site_that_is_lost_in_the_warm_up_has_no_figures(lab, authority, subject, journal):
    flags = [*FLOATS, "--request-rate-range=50", "--warmup=2500ms", "--duration=200ms"]
    fleet = Fleet(lab, authority, subject, 2, *flags, "--csv=all.csv")
    _, lost = (fleet.agent(site, "-H", f"x-site:{site}") for site in ("kept", "lost"))
    lost.wait_for(lambda: sent_by(journal)["lost"] > 65, "its first report")
    lost.kill()
    process = fleet.coordinator.finish(INCOMPLETE)
    rows = {row["name"]: row for row in read_csv(process.folder / "all.csv")}
    assert float(rows["kept"]["requests_per_second"]) > 0
    assert rows.get("lost", {}).get("requests_per_second", "") == ""
    assert not re.search(r"^ +lost +0\.0", process.output(), re.M)


def test_a_search_that_loses_an_agent_has_no_answer(lab, authority, subject, journal):
    flags = ["--search=rate", "--request-rate-range=40", "-l", 60_000, "--request-count=20"]
    fleet = Fleet(lab, authority, subject, 2, *FLOATS, *flags)
    _, lost = (fleet.agent(site, "-H", f"x-site:{site}") for site in ("kept", "lost"))
    lost.wait_for(lambda: sent_by(journal)["lost"] > 20, "its second level")
    lost.kill()
    result = fleet.coordinator.finish(INCOMPLETE).result
    assert result["search"]["cut_short"]
    assert "before it had an answer" in result["verdict"]["answer"]


def test_an_agent_that_its_batch_system_ends_makes_the_run_incomplete(
    lab, authority, subject, journal
):
    fleet = Fleet(lab, authority, subject, 1, *ENDLESS)
    agent = fleet.agent("evicted")
    agent.wait_for(lambda: len(journal.entries()) > 2, "some requests")
    agent.signal(signal.SIGTERM)
    assert "'evicted'" in fleet.coordinator.finish(INCOMPLETE).result["notes"][0]
    assert fleet.coordinator.level["requests"] > 0


def test_an_agent_that_loses_its_coordinator_stops(lab, authority, subject, journal):
    fleet = Fleet(lab, authority, subject, 1, *ENDLESS)
    agent = fleet.agent("cloud")
    agent.wait_for(journal.entries, "the first request")
    fleet.coordinator.kill()
    assert "coordinator is lost" in agent.finish(FAILED).log()


def test_an_agent_that_loses_its_coordinator_ends_its_sequences(lab, authority, subject, journal):
    flags = ["-m", "steps", "--sequence-length=100000", "--concurrency-range=4", "--duration=1h"]
    fleet = Fleet(lab, authority, subject, 1, *flags)
    agent = fleet.agent("cloud")
    agent.wait_for(lambda: len(journal.entries()) > 20, "some steps")
    fleet.coordinator.kill()
    agent.finish(FAILED)
    assert len(sequences_in(journal)) == 4


def test_ctrl_c_at_the_coordinator_keeps_every_sites_results(lab, authority, subject, journal):
    fleet = Fleet(lab, authority, subject, 2, *ENDLESS)
    agents = [fleet.agent(site, "-H", f"x-site:{site}") for site in SITES[:2]]
    wait_until(lambda: min(sent_by(journal)[site] for site in SITES[:2]) > 5, "both sites' load")
    fleet.coordinator.signal(signal.SIGINT)
    sites = fleet.coordinator.finish(INTERRUPTED).level["sites"]
    assert all(sites[site]["requests"] > 0 for site in SITES[:2])
    assert accounted(fleet.coordinator.level)[1] == 0
    assert troubles(fleet.coordinator).startswith("Interrupted")
    for agent in agents:
        agent.finish()


def merge(lab, *runs, status=0):
    files = [process.folder / RESULT for process in runs]
    return start(lab, "merge", *files, "--json", RESULT).finish(status)


def test_batch_jobs_start_together_and_merge_without_loss(lab, subject):
    flags = [*FLOATS, "--request-rate-range=80", "--duration=500ms", NO_WARMUP]
    flags += ["--profile-export-file=times.json", f"--start-at={(at := int(time.time()) + 2)}"]
    jobs = [launch(lab, subject, *flags, "--site", site) for site in ("north", "north", "south")]
    samples = [x for job in jobs for x in exported(job.finish().folder / "times.json")]
    assert min(request["timestamp"] for request in samples) > (at - 0.01) * 1e9
    level = merge(lab, *jobs).level
    assert level["histogram_us"] == histogram_of(samples)
    assert (accounted(level), level["total_load"]) == ((120, 0, 0), 240)
    assert {name: x["requests"] for name, x in level["sites"].items()} == {"north": 80, "south": 40}
    assert "repeats" in merge(lab, merge(lab, *jobs[:2]), jobs[0], status=FAILED).log()


def test_jobs_that_ran_in_turn_do_not_add_their_rates(lab, subject):
    flags = [*FLOATS, "--request-rate-range=80", "--duration=250ms", NO_WARMUP]
    level = merge(lab, *(run(lab, subject, *flags, "--site", site) for site in "ab")).level
    assert warnings(level) == {"no_overlap"}
    assert level["requests_per_second"] <= 80


def test_merged_searches_keep_the_lowest_answer_and_do_not_add_it_up(lab, subject):
    flags = [*FLOATS, "--search=rate", "-l", 60_000, "--request-count=1"]
    low, high = (
        run(lab, subject, *flags, f"--request-rate-range=100:{end}", "--site", site)
        for site, end in [("north", 200), ("south", 400)]
    )
    assert merge(lab, high).result["search"] == high.result["search"]
    both = merge(lab, high, low)
    assert both.result["search"]["passed"] == {"rate": 200}
    assert "different answers" in troubles(both)
    for text in (both.output(), both.result["verdict"]["answer"]):
        assert "Every load up to rate 200 has" in text


def test_batch_jobs_at_two_sites_share_no_sequence_id(lab, subject, journal):
    ids = []
    for site in ("north", "south"):
        journal.clear()
        run(lab, subject, "-m", "steps", "--request-count=3", "--site", site)
        ids.append({entry["sequence"] for entry in journal.entries()})
    assert ids[0].isdisjoint(ids[1])


def test_results_of_different_plans_are_not_merged_silently(lab, subject):
    flags = [*FLOATS, "--request-count=2"]
    usual = run(lab, subject, *flags)
    rate = run(lab, subject, *flags, "--request-rate-range=100")
    assert "varies" in merge(lab, usual, rate, status=FAILED).log()
    larger = run(lab, subject, *flags, "-b", 8)
    assert "differ" in merge(lab, usual, larger).said()
