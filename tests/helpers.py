"""Ways to run the scripts and to read what they leave."""

import importlib.util
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo_runner

ROOT = Path(__file__).parent.parent
SMALL = ["--no-compile", "--no-cuda", "--num-envs", "16", "--num-steps", "8"]

# Most of the two scripts' text is the same, so most tests run on the discrete one. `both` asks for
# each kind of action, and `layers` for the script alone and for the runner on it.
both = pytest.mark.parametrize("ppo", ["discrete", "continuous"], indirect=True)
layers = pytest.mark.parametrize("ppo", ["ppo_discrete", "ppo_runner.discrete"], indirect=True)


def script_of(ppo):
    return ppo.runner.script if hasattr(ppo, "runner") else ppo


def command(ppo):
    """The words after `python` that run this script, or this runner."""
    return ["-m", ppo.__name__] if hasattr(ppo, "runner") else [ppo.__file__]


def edited(ppo, *edits):
    """A copy of the script in mine.py, with each (old, new) text replaced, in `ppo`'s layer."""
    text = Path(script_of(ppo).__file__).read_text()
    for old, new in edits:
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    Path("mine.py").write_text(text)
    spec = importlib.util.spec_from_file_location("mine", Path("mine.py").resolve())
    module = sys.modules["mine"] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return ppo_runner.load(module) if hasattr(ppo, "runner") else module


def refused(ppo, args, message, make_envs=None):
    """The run ends with one line, and leaves nothing behind."""
    before = sorted(Path().rglob("*"))
    with pytest.raises(ppo.RunError, match=message) as raised:
        ppo.train(args, make_envs)
    assert "\n" not in str(raised.value) and sorted(Path().rglob("*")) == before


def events(folder):
    return EventAccumulator(str(folder), size_guidance={"scalars": 0, "histograms": 0}).Reload()


def curve(folder, tag):
    return [event.value for event in events(folder).Scalars(tag)]


def checkpoint(folder):
    return torch.load(Path(folder, "checkpoint.pt"), weights_only=True)


def assert_same(first, second):
    torch.testing.assert_close(first, second, rtol=0, atol=0)


def python(*words, cwd=None, env=None, check=True):
    command, env = [sys.executable, *map(str, words)], os.environ | (env or {})
    done = subprocess.run(command, cwd=cwd, env=env, capture_output=True, text=True, timeout=500)
    assert not check or done.returncode == 0, done.stdout + done.stderr
    return done


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(0.02)
