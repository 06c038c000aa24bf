"""Today's chart takes all that each release's did. See docs/releases.md."""

import json

import pytest

from harness.chart import CHART, Manifests
from pinning import chart, inputs
from pinning.release import releases


@pytest.fixture(params=releases(), ids=lambda release: release.folder.name)
def release(request):
    return request.param


def test_every_value_is_still_there(release):
    assert release.gone("chart-values", chart.values(CHART)) == []


def test_values_files_still_give_a_valid_configuration(release, tmp_path):
    files = sorted(release.inputs.glob("values-*.yaml"))
    assert files
    for values in files:
        assert inputs.check_config(Manifests(values).write_config(tmp_path)) == ""


def test_a_value_taken_from_the_chart_is_missed(tmp_path):
    schema = json.loads((CHART / "values.schema.json").read_text())
    del schema["definitions"]["pool"]["properties"]["minReplicas"]
    schema["properties"]["gateway"]["properties"]["logFormat"]["enum"].remove("text")
    (tmp_path / "values.schema.json").write_text(json.dumps(schema))
    assert releases()[0].gone("chart-values", chart.values(tmp_path)) == [
        "gateway.logFormat=text",
        "poolDefaults.minReplicas",
        "pools.*.minReplicas",
    ]
