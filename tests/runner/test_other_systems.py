"""macOS, Windows, gVisor and containers, simulated by taking away what they lack."""

import builtins
import io
import os

import pytest
import torch
from helpers import ROOT, SMALL, checkpoint, command, layers, python

WITHOUT_LINUX = """
import builtins, ctypes, io, os, signal, sys, envpool, psutil, torch._dynamo, {script} as ppo
from ppo_runner import machine
for module, prefix in [(os, "sched_"), (signal, ("SIGHUP", "SIGUSR")), (signal, "pthread_")]:
    for name in [name for name in dir(module) if name.startswith(prefix)]:
        delattr(module, name)
del psutil.Process.cpu_affinity
def load(name, *rest, **options):
    raise {error}
ctypes.CDLL, real_open = load, open
def open_but_for_linux(path, *rest, **options):
    if str(path).startswith(("/sys", "/proc/cpuinfo", "/proc/self/status")):
        raise FileNotFoundError(path)
    return real_open(path, *rest, **options)
builtins.open = io.open = open_but_for_linux
exists = os.path.exists
os.path.exists = lambda path: not str(path).startswith("/sys") and exists(path)
ppo.sys = machine.sys = type("sys", (), vars(sys) | {{"platform": "{platform}"}})
ppo.main()
"""


@layers
@pytest.mark.parametrize(("platform", "error"), [("darwin", "OSError"), ("win32", "TypeError")])
def test_a_run_needs_nothing_of_linux(ppo, platform, error):
    error = "OSError if name else " + error  # what ctypes raises for a library, and for None
    code = WITHOUT_LINUX.format(script=ppo.__name__, platform=platform, error=error)
    env = {"PYTHONPATH": str(ROOT), "PYTHONIOENCODING": "ascii"}
    flags = ["--num-envs=128", "--total-timesteps=1", "--eval-episodes=1", "--run-dir=run"]
    python("-c", code, *SMALL, *flags, env=env)
    assert checkpoint("run")["global_step"] == 1024


@layers
def test_help_prints_where_there_is_no_greek(ppo):
    assert "--gamma" in python(*command(ppo), "--help", env={"PYTHONIOENCODING": "ascii"}).stdout


def test_a_containers_quota_limits_the_cores(ppo, monkeypatch):
    quota, real_open, exists = "/sys/fs/cgroup/cpu.max", open, os.path.exists

    def open_with_quota(path, *rest, **options):
        return io.StringIO("300000 100000") if path == quota else real_open(path, *rest, **options)

    monkeypatch.setattr(builtins, "open", open_with_quota)
    monkeypatch.setattr(os.path, "exists", lambda path: path == quota or exists(path))
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: set(range(64)), raising=False)
    assert ppo.cores() == 3


def test_torch_takes_no_more_threads_than_there_are_cores(ppo, small, monkeypatch):
    monkeypatch.setattr(ppo, "cores", lambda: 1)
    torch.set_num_threads(8)
    threads = set()
    ppo.train(small(ppo), on_iteration=lambda numbers: threads.add(torch.get_num_threads()))
    assert threads == {1} and torch.get_num_threads() == 8
