"""What the suites in compat/ and cluster/ share."""

import os
from collections.abc import Generator, Iterator
from pathlib import Path

import pytest

from harness.components import MissingComponentError
from harness.gateway import Gateway
from harness.lab import Lab


@pytest.fixture
def lab(tmp_path: Path) -> Iterator[Lab]:
    with Lab(tmp_path) as lab:
        yield lab


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory: pytest.TempPathFactory) -> Iterator[Lab]:
    """For what the tests of one file share."""
    with Lab(tmp_path_factory.mktemp("module")) as lab:
        yield lab


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(
    item: pytest.Function, call: pytest.CallInfo[None]
) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    """Outside CI a missing component skips its tests. Other failures show the gateways' logs."""
    report = yield
    if not report.failed:
        return report
    error = call.excinfo and call.excinfo.value
    if isinstance(error, MissingComponentError) and os.environ.get("CI") != "true":
        report.outcome = "skipped"
        report.longrepr = (str(item.path), (item.location[1] or 0) + 1, str(error))
        return report
    for gateway in _gateways(item):
        report.sections.append((f"end of {gateway.folder}/stderr", gateway.log()[-3000:]))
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
