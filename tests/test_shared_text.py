"""The two scripts are one text, but for what truly differs."""

import ast
import re
from pathlib import Path

from helpers import ROOT, python

import ppo_continuous
import ppo_discrete

DIFFERENT = {"SCRIPT", "VECTOR_DEFAULTS", "HIGHEST_RATE", "ACTIVATION"}
DIFFERENT |= {"Policy", "Actions", "describe_actions"}


def shared_lines(module):
    """The script without its docstring, its own definitions and the defaults in Args."""
    source = Path(module.__file__).read_text()
    lines, (docstring, *nodes) = source.splitlines(), ast.parse(source).body
    for node in reversed(nodes):
        name = node.targets[0].id if isinstance(node, ast.Assign) else getattr(node, "name", "")
        span = slice(node.lineno - 1, node.end_lineno)
        if name in DIFFERENT:
            lines[span] = [name]
        elif name == "Args":
            lines[span] = [re.sub(r" = .*  #", " #", line) for line in lines[span]]
    return lines[docstring.end_lineno :]


def test_the_scripts_share_their_text():
    assert shared_lines(ppo_discrete) == shared_lines(ppo_continuous)


def test_the_public_surface(ppo):
    assert ppo.__all__ == ["Args", "RunError", "load_agent", "train"]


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
