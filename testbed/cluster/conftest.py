import os

import pytest

from harness.components import MissingComponentError
from harness.lab import Lab


@pytest.fixture
def lab(tmp_path):
    with Lab(tmp_path) as lab:
        yield lab


@pytest.fixture(scope="module")
def module_lab(tmp_path_factory):
    """For what the tests of one file share."""
    with Lab(tmp_path_factory.mktemp("module")) as lab:
        yield lab


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    if not report.failed:
        return report
    missing = call.excinfo is not None and call.excinfo.errisinstance(MissingComponentError)
    if missing and os.environ.get("CI") != "true":
        report.outcome = "skipped"
        report.longrepr = (str(item.path), item.location[1] + 1, str(call.excinfo.value))
        return report
    labs = [item.funcargs[name] for name in ("lab", "module_lab") if name in item.funcargs]
    for gateway in (gateway for lab in labs for gateway in lab.gateways):
        report.sections.append((f"end of {gateway.folder}/stderr", gateway.log()[-3000:]))
    return report
