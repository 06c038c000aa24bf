"""Modules form layers, with no cycle."""

import re
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
LAYERS = ["base", "upstream", "services", "calls", "front", "app"]


def expand(tree):
    """The paths of a `use` tree such as `a::{b, c::{d}}`."""
    while group := re.search(r"([\w:]*)\{([^{}]*)\}", tree):
        leaves = [leaf.strip() for leaf in group[2].split(",") if leaf.strip()]
        tree = tree.replace(group[0], ", ".join(group[1] + leaf for leaf in leaves), 1)
    return [leaf.split(" as ")[0].strip().split("::") for leaf in tree.split(",")]


def without_tests_and_comments(text):
    return re.sub(r"//.*", "", text.split("#[cfg(test)]\nmod tests {")[0])


def sources(crate):
    """Each module's code, by its path."""
    folder, found = ROOT / crate / "src", {}
    for file in folder.rglob("*.rs"):
        module = file.relative_to(folder).with_suffix("").parts
        if not {"tests", "rig", "fuzz"} & set(module):
            module = module[:-1] if module[-1] in ("mod", "lib") else module
            found[module] = without_tests_and_comments(file.read_text())
    return found


def uses(modules):
    """Pairs of a module and a path in its crate that it names."""
    for module, code in modules.items():
        trees = re.findall(r"\buse ([^;]*);", code) + re.findall(r"\b(?:crate|super)::[\w:]+", code)
        for path in (path for tree in trees for path in expand(tree)):
            if path[0] == "crate":
                yield module, tuple(path[1:])
            elif ups := path.count("super"):
                yield module, (*module[:-ups], *path[ups:])


def cycle(modules, parent=()):
    """A cycle among the modules directly under `parent`, if there is one."""
    depth, graph = len(parent), TopologicalSorter()
    for pair in uses(modules):
        ends = [path[: depth + 1] for path in pair if path[:depth] == parent and path != parent]
        if len(ends) == 2 and ends[0] != ends[1] and ends[1] in modules:
            graph.add(*ends)
    try:
        graph.prepare()
    except CycleError as error:
        return ["::".join(module) for module in error.args[1]]
    return None


def test_each_layer_of_the_gateway_uses_only_those_below_it():
    modules = sources("gateway")
    assert {module[0] for module in modules if module} == {*LAYERS, "main"}
    layers = {(user[0], used[0]) for user, used in uses(modules) if user}
    assert [pair for pair in layers if LAYERS.index(pair[0]) < LAYERS.index(pair[1])] == []
    assert ("calls", "services") in layers
    assert ("front", "upstream") not in layers


@pytest.mark.parametrize("layer", LAYERS)
def test_no_cycle_within_a_layer(layer):
    assert cycle(sources("gateway"), (layer,)) is None


@pytest.mark.parametrize("crate", ["loadgen", "scheduler"])
def test_no_cycle_in_the_other_crates(crate):
    assert cycle(sources(crate)) is None


def test_only_dispatch_sees_the_scheduler():
    modules = sources("gateway")
    seeing = {module[:2] for module, code in modules.items() if re.search(r"\bScheduler\b", code)}
    assert seeing == {("services", "dispatch")}
    naming = {module[0] for module, code in modules.items() if "tidegate_scheduler" in code}
    assert "front" not in naming


@pytest.mark.parametrize(
    "back",
    ["use crate::{c, a::{self, X}};", "use super::super::a::X;", "fn f() { crate::a::g() }"],
)
def test_a_cycle_is_found_however_it_is_spelt(back):
    modules = {("a",): "use crate::b::Y;", ("b",): "", ("c",): ""}
    assert cycle(modules) is None
    assert set(cycle({**modules, ("b", "inner"): back})) == {"a", "b"}
