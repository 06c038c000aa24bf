"""Tests build the whole workspace, where one crate's features of a library serve all the others.

A release and `cargo install` build each program alone.
"""

import subprocess

import pytest

from harness.components import ROOT


@pytest.mark.parametrize("package", ["tidegate", "loadgen", "tidegate-emulator"])
def test_a_program_built_alone_inflates_with_vector_instructions(package):
    tree = ["cargo", "tree", "--locked", "--edges=normal", "--prefix=none", "--format={lib} {f}"]
    lines = subprocess.check_output([*tree, f"--package={package}"], cwd=ROOT, text=True)
    (features,) = {line.split()[1] for line in lines.splitlines() if line.startswith("zlib_rs ")}
    assert "std" in features.split(",")
