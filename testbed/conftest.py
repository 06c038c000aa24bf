"""What the suites in compat/, cluster/ and batch/ share."""

import fcntl
import os
from collections.abc import Generator, Iterator
from fnmatch import fnmatch
from pathlib import Path

import pytest

from harness.components import MissingComponentError
from harness.depot import Depot
from harness.gateway import Gateway
from harness.lab import Lab
from harness.triton import Triton

# Files that take long, longest first. They start first, so that no worker is left with one at the
# end. `--durations=0` shows the times.
LONGEST = [
    "test_batch_systems",
    "test_withdrawal",
    "test_on_demand",
    "test_faults",
    "test_sick_servers",
    "test_pods",
    "test_chart",
    "test_report",
    "test_retries",
    "test_replicas",
    "test_page",
    "test_replica_loading",
    "test_releases",
    "test_events",
    "test_history_file",
    "test_gpu_bench",
    "test_placement",
    "test_caps",
    "test_science_clients",
    "test_sequences",
    "test_loadgen_protocols",
    "test_repository",
    "test_timeout_parameter",
    "test_tutorial",
    "test_demand",
    "test_loadgen_flags",
    "test_sources",
    "test_identity",
    "test_dashboards",
    "test_telemetry",
    "test_tls",
    "test_statistics",
]

# Tests that get the marker `alone`, as patterns on `FILE::TEST`.
ALONE = [
    "test_shares::*",
    "test_secrets::test_a_stream_ends_when_its_jwt_expires",
    "test_generators::test_perf_analyzers_server_side_columns_are_right*",
    "test_loadgen_flags::test_an_open_range_climbs_*",
    "test_loadgen_flags::test_a_binary_search_*",
    "test_loadgen_numbers::test_a_timeout_fails_no_other_*",
    "test_loadgen_numbers::test_a_frozen_server_*",
    "test_loadgen_numbers::test_a_queue_that_never_stops_*",
    "test_loadgen_numbers::test_a_light_load_*",
    "test_loadgen_numbers::test_a_backlog_is_not_blamed_*",
    "test_loadgen_numbers::test_a_generator_that_was_held_up_*",
    "test_loadgen_numbers::test_the_latency_split_*",
    "test_loadgen_scenarios::test_a_search_finds_*",
    "test_loadgen_scenarios::test_a_jobs_search_*",
    "test_loadgen_sites::test_batch_jobs_start_together_*",
    "test_short_deadlines::test_large_requests_*",
    "test_replicas::test_a_cap_*",
    "test_replicas::test_weights_hold_*",
    "test_replicas::test_a_guarantee_holds_*",
    "test_replicas::test_the_servers_queues_*",
]

# Those that get the marker `quick`: every way through the gateway, mostly on servers that tests
# share. Together they may take about a minute on two cores.
QUICK = [
    "test_layers::*",
    "test_tritonclient::*",
    "test_wire::*",
    "test_metadata::*",
    "test_streams::*",
    "test_sequences::test_concurrent_*",
    "test_sequences::test_a_sequence_whose_server_is_lost_*grpc*",
    "test_tenant_sequences::*",
    "test_deadlines::*",
    "test_short_deadlines::test_a_request_that_was_sent_*deadline-unary*",
    "test_retries::test_a_full_queue_*",
    "test_faults::test_sigkill_and_a_restart",
    "test_discovery::test_follows_a_load_and_an_unload",
    "test_hosts_file::*",
    "test_statistics::test_statistics_are_the_fresh_sum_*",
    "test_summed_metrics::test_the_first_scrape_*",
    "test_control::*",
    "test_startup::*",
    "test_lifecycle::test_sigterm_*",
    "test_lifecycle::test_reloads_move_the_load_*",
    "test_identity::*",
    "test_jwt::test_claims*",
    "test_tls::test_a_new_certificate_*",
    "test_withdrawal::test_a_harmed_token_file_*",
    "test_confinement::*",
    "test_caps::test_a_cap_of_zero_*",
    "test_caps::test_a_capped_tenant_leaves_memory_*",
    "test_admin::*",
    "test_warnings::*",
    "test_state_file::*",
    "test_usage::*",
    "test_events::test_by_default_*sigterm*",
    "test_events::test_a_servers_error*",
    "test_tokens::test_revoking_*",
]


def pytest_xdist_auto_num_workers() -> int:
    """Tests wait about as long as they compute. More workers would mostly repeat the fixtures."""
    return min(2 * (os.cpu_count() or 1), 8)


def pytest_itemcollected(item: pytest.Item) -> None:
    """A worker gets a whole file, so that its fixtures start once. `alone` is a group too."""
    for marker, patterns in {"alone": ALONE, "quick": QUICK}.items():
        if any(fnmatch(f"{item.path.stem}::{item.name}", pattern) for pattern in patterns):
            item.add_marker(marker)
    group = "alone" if item.get_closest_marker("alone") else item.path.stem
    item.add_marker(pytest.mark.xdist_group(group))


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items: list[pytest.Item]) -> None:
    def rank(item: pytest.Item) -> tuple[int, bool, int]:
        marks = {mark.name for mark in item.iter_markers()}
        length = LONGEST.index(item.path.stem) if item.path.stem in LONGEST else len(LONGEST)
        return ("last" in marks) - ("first" in marks), "alone" in marks, length

    items.sort(key=rank)


@pytest.hookimpl(wrapper=True, tryfirst=True)
def pytest_runtest_protocol(item: pytest.Item) -> Generator[None, object, object]:
    """Workers share the machine, except with a test that is `alone`. Waiting is not timed."""
    if not hasattr(item.config, "workerinput"):
        return (yield)
    # Each worker's temporary folder lies in that of the whole run.
    run = Path(item.config.option.basetemp).parent
    with (run / "door.lock").open("w") as door, (run / "machine.lock").open("w") as machine:
        # Holding the door keeps new tests from overtaking one that waits to be alone.
        fcntl.flock(door, fcntl.LOCK_EX)
        fcntl.flock(machine, fcntl.LOCK_EX if item.get_closest_marker("alone") else fcntl.LOCK_SH)
        fcntl.flock(door, fcntl.LOCK_UN)
        return (yield)


@pytest.fixture
def lab(tmp_path: Path) -> Iterator[Lab]:
    with Lab(tmp_path) as lab:
        yield lab


@pytest.fixture
def depot(lab: Lab) -> Depot:
    return Depot(lab)


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Lab]:
    """For what the tests of one file share."""
    with Lab(tmp_path_factory.mktemp("module")) as lab:
        yield lab


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Function, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Outside CI a missing component skips its tests. Other failures show the likely logs."""
    report = yield
    if not report.failed:
        return report
    error = call.excinfo and call.excinfo.value
    if isinstance(error, MissingComponentError) and os.environ.get("CI") != "true":
        report.outcome = "skipped"
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, str(error))
        return report
    servers = [fixture for fixture in item.funcargs.values() if isinstance(fixture, Triton)]
    for process in [*_gateways(item), *(server for server in servers if not server.running)]:
        report.sections.append((f"end of {process.folder}/stderr", process.log()[-3000:]))
    return report


def _gateways(item: pytest.Function) -> list[Gateway]:
    """Those of the test's labs, and those that its fixtures hold as `gateway`."""
    found = []
    for fixture in item.funcargs.values():
        if isinstance(fixture, Lab):
            found += fixture.gateways
        elif isinstance(gateway := getattr(fixture, "gateway", None), Gateway):
            found.append(gateway)
    return list(dict.fromkeys(found))
