import contextlib
import itertools
import subprocess
import sys

import pytest
import torch
from rig import Rig

import ppo_continuous
import ppo_discrete


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture(params=[ppo_discrete, ppo_continuous], ids=["discrete", "continuous"])
def ppo(request):
    return request.param


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("OMP_NUM_THREADS", "1")  # spinning threads would slow the test next door
    monkeypatch.setenv("OMP_WAIT_POLICY", "PASSIVE")  # for commands that set their own count
    torch.set_num_threads(1)
    torch.manual_seed(0)


@pytest.fixture
def small():
    """Arguments for a quick eager run on the CPU, each in a folder of its own."""
    count = itertools.count()

    def build(ppo, **changes):
        sizes = {"num_envs": 16, "num_steps": 8, "num_minibatches": 2, "total_timesteps": 512}
        rest = {"compile": False, "cuda": False, "bf16": False, "eval_episodes": 0}
        return ppo.Args(**sizes | rest | {"run_dir": f"run{next(count)}"} | changes)

    return build


@pytest.fixture
def start(small):
    """A `Rig` with small sizes."""
    with contextlib.ExitStack() as cleanup:
        yield lambda ppo, envs=None, **changes: Rig(ppo, small(ppo, **changes), envs, cleanup)


@pytest.fixture
def spawn():
    """Start Python in the background. Whatever is left of it is stopped after the test."""
    started = []

    def begin(*words):
        command = [sys.executable, *map(str, words)]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
        started.append(subprocess.Popen(command, text=True, **pipes))
        return started[-1]

    yield begin
    for process in started:
        process.terminate()  # torchrun passes this on to its ranks
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(40)
        process.kill()
