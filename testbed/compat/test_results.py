"""Saved benchmark results, and the pages and plots that are made from them."""

import json
from xml.etree import ElementTree

import pytest

from bench import report, saved
from harness.components import ROOT

RESULTS = ROOT / "results"
# As it was written before results declared their plots.
WITHOUT_PLOTS = {
    "format_version": 1,
    "name": "early",
    "command": "scripts/bench early --save",
    "hardware": "2 cores",
    "method": "Three repeats.",
    "servers": "emulated",
    "versions": {"nginx": "1.22"},
    "notes": [],
    "columns": {"cpu": "CPU per request"},
    "samples": [
        {"case": "1kB", "subject": subject, "repeat": repeat, "values": {"cpu": cpu}, "raw": None}
        for subject, repeats in {"Tidegate": (41, 47, 59), "nginx": (83, 71, 73)}.items()
        for repeat, cpu in enumerate(repeats)
    ],
    "figures": [
        {
            "case": "1kB",
            "name": "Tidegate / nginx",
            "values": [0.49, 0.66, 0.81],
            "target": {"relation": "at most", "bound": 0.7, "every_repeat": True},
        }
    ],
}


def texts_in(plot):
    return {element.text for element in ElementTree.parse(plot).iterfind(".//{*}text")}


def test_a_result_without_plots_is_redrawn_the_same_every_time(tmp_path):
    data, page, plot = (tmp_path / f"early.{suffix}" for suffix in ("json", "md", "svg"))
    data.write_text(json.dumps(WITHOUT_PLOTS))
    report.redraw(data)
    assert "47 (41 to 59)" in page.read_text()
    assert "MISSED" in page.read_text()
    assert {"CPU per request", "Tidegate", "47", "nginx", "73"} <= texts_in(plot)

    first = plot.read_bytes()
    report.redraw(data)
    assert plot.read_bytes() == first


def test_a_newer_format_is_refused(tmp_path):
    data = tmp_path / "later.json"
    data.write_text(json.dumps({**WITHOUT_PLOTS, "format_version": 2}))
    with pytest.raises(ValueError, match="format version 2"):
        saved.read(data)


def test_every_result_has_its_data_page_and_plot():
    data, pages, plots = (
        {path.stem for path in RESULTS.glob(f"*.{suffix}")} for suffix in ("json", "md", "svg")
    )
    assert data
    # These two are written about the others, and not generated.
    assert pages - {"README", "tuning"} == data
    assert plots == data
    for name in data:
        _, context = saved.read(RESULTS / f"{name}.json")
        page = (RESULTS / f"{name}.md").read_text()
        for part in (f"({name}.json)", f"({name}.svg)", context["command"], context["hardware"]):
            assert part in page
