"""The two scripts are one text, but for what truly differs."""

import ast
import re
from pathlib import Path

from helpers import ROOT, python

import ppo_continuous
import ppo_discrete

DIFFERENT = {"SCRIPT", "VECTOR_DEFAULTS", "HIGHEST_RATE", "ACTIVATION", "LARGE_FAMILIES"}
DIFFERENT |= {"Policy", "Actions", "SpaceActions", "describe_actions", "ELU"}


# An `if` on one of these can be reached by one kind of action alone.
ONE_SIDED = {
    ppo_discrete: ["'atari'", "all((one_hot", "'lives'", "'legal_action_mask'"],
    ppo_continuous: ["'mujoco'", "'low'", "'fence_coef'"],
}


def shared_lines(module):
    """The script without its docstring, its own definitions and the defaults in Args."""
    source = Path(module.__file__).read_text()
    lines, tree = source.splitlines(), ast.parse(source)
    own = [tree.body[0]]
    for node in tree.body:
        target = getattr(node, "targets", [getattr(node, "target", node)])[0]
        name = getattr(target, "id", getattr(node, "name", ""))
        if name in DIFFERENT:
            own.append(node)
        elif name == "Args":
            for i in range(node.lineno, node.end_lineno):
                lines[i] = re.sub(r"None: .*|\. Unset: .*", "", re.sub(r" = .*  #", " #", lines[i]))
    for node in ast.walk(tree):
        if isinstance(node, ast.If) and any(w in ast.unparse(node.test) for w in ONE_SIDED[module]):
            own.append(node)
    for node in own:
        lines[node.lineno - 1 : node.end_lineno] = [""] * (node.end_lineno - node.lineno + 1)
    if module is ppo_continuous:  # only a Gaussian has a fence
        lines = [line for line in lines if "fence" not in line]
    return [line.replace("SpaceActions", "Actions") for line in lines if line]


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
