"""The two scripts are one text, but for a few marked blocks."""

import shutil
from pathlib import Path

import carry
import pytest
from helpers import ROOT, python

import ppo_continuous
import ppo_discrete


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
    source.write_text(source.read_text().replace(old, new).replace("= Tanh", "= nn.ReLU"))
    assert pieces(".")[0][0] != pieces(".")[1][0]
    python(carry.__file__, source)
    original = (ROOT / target).read_text()
    assert target.read_text() == original.replace(old, new) != original
    assert Path(f"{target}.orig").read_text() == original
    source.write_text(source.read_text().replace("# <<<", "#", 1))
    for words in ([str(source)], [], ["other.py"]):
        with pytest.raises(SystemExit, match="error: "):
            carry.main(words)


def test_the_public_surface():
    assert ppo_discrete.__all__ == ppo_continuous.__all__
    names = "Args RunError build_envs load_agent parse recall train training"
    assert ppo_discrete.__all__ == names.split()


def test_importing_has_no_side_effects():
    code = """
import os, signal, torch
state = lambda: (signal.getsignal(2), torch.get_num_threads(), torch.get_rng_state().tolist())
before = state()
import ppo_continuous, ppo_discrete
assert state() == before
"""
    assert not python("-c", code, env={"PYTHONPATH": str(ROOT)}).stdout
    assert not list(Path().iterdir())
