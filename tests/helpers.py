"""Ways to run the scripts and to read what they leave."""

import os
import subprocess
import sys
import time
from pathlib import Path

import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

ROOT = Path(__file__).parent.parent
SMALL = ["--no-compile", "--no-cuda", "--num-envs", "16", "--num-steps", "8"]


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
