"""The two scripts are one text, but for a few marked blocks."""

import ast
import re
import shutil
import sys
import tomllib
from pathlib import Path

import carry
import pytest
from helpers import ROOT, python


def pieces(folder):
    return [carry.split(Path(folder, name).read_text()) for name in carry.TWINS]


def test_the_scripts_are_the_same_outside_their_blocks():
    (first, own), (second, _) = pieces(ROOT)
    assert first == second, "carry your change across: python tests/carry.py SCRIPT"
    assert len(own) <= 5
    assert all(block.count("# <<<") <= 1 and len(block.splitlines()) < 100 for block in own)
    assert not any("_loss(" in block for block in own)


def test_one_command_carries_a_change_and_loses_nothing():
    for name in carry.TWINS:
        shutil.copy(ROOT / name, ".")
    source, target = map(Path, carry.TWINS)
    old, new = "total = policy_loss -", "total = 2 * policy_loss -"
    source.write_text(source.read_text().replace(old, new).replace("x.tanh()", "x.relu()"))
    assert pieces(".")[0][0] != pieces(".")[1][0]
    python(carry.__file__, source)
    original = (ROOT / target).read_text()
    assert target.read_text() == original.replace(old, new) != original
    assert Path(f"{target}.orig").read_text() == original
    source.write_text(source.read_text().replace("# <<<", "#", 1))
    for words in ([str(source)], [], ["other.py"]):
        with pytest.raises(SystemExit, match="error: "):
            carry.main(words)


def test_a_script_imports_only_what_requirements_txt_lists():
    """So a copy needs nothing from this repository, and none of the runner's libraries."""
    listed = set(re.findall(r"^\w+", (ROOT / "requirements.txt").read_text(), re.MULTILINE))
    for name in carry.TWINS:
        nodes = list(ast.walk(ast.parse((ROOT / name).read_text())))
        modules = [x.name for node in nodes if isinstance(node, ast.Import) for x in node.names]
        modules += [node.module for node in nodes if isinstance(node, ast.ImportFrom)]
        assert {x.partition(".")[0] for x in modules} - sys.stdlib_module_names <= listed
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    assert set((ROOT / "requirements.txt").read_text().split()) < set(project["dependencies"])


def test_importing_has_no_side_effects():
    code = """
import os, signal, torch
state = lambda: (signal.getsignal(2), torch.get_num_threads(), torch.get_rng_state().tolist())
before = state()
import ppo_continuous, ppo_discrete, ppo_runner.continuous, ppo_runner.discrete
assert state() == before
"""
    assert not python("-c", code, env={"PYTHONPATH": str(ROOT)}).stdout
    assert not list(Path().iterdir())
