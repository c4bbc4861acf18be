import contextlib
import copy
import importlib
import itertools
import subprocess
import sys

import pytest
import torch
from helpers import ROOT


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda") and not torch.cuda.is_available():
        pytest.skip("needs a GPU")


@pytest.fixture
def ppo(request):
    """The discrete script alone in tests/scripts, and elsewhere the runner on it. See `both`."""
    name = getattr(request, "param", "discrete")
    if not name.startswith("ppo_"):
        name = f"ppo_{name}" if request.path.parent.name == "scripts" else f"ppo_runner.{name}"
    return importlib.import_module(name)


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))  # so that commands find this checkout's runner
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
def used(small):
    """The settings that a run of one small batch ends up with."""

    def run(ppo, make_envs=None, **changes):
        sizes = {"num_envs": 1, "total_timesteps": 1}
        return ppo.train(small(ppo, **sizes | changes), make_envs)["args"]

    return run


@pytest.fixture
def rollouts(small, monkeypatch):
    """Trains in the folder `run`, and returns each rollout as it was with its advantages."""

    def run(ppo, make_envs=None, **changes):
        def estimate_and_keep(rollout, args):
            estimate(rollout, args)
            kept.append(copy.deepcopy(rollout))

        kept, estimate = [], ppo.estimate_advantages
        with monkeypatch.context() as patch:
            patch.setattr(ppo, "estimate_advantages", estimate_and_keep)
            ppo.train(small(ppo, **{"run_dir": "run", "total_timesteps": 1} | changes), make_envs)
        return kept

    return run


@pytest.fixture
def trained(small):
    """The agent that a short run leaves."""

    def run(ppo, make_envs=None, **changes):
        args = small(ppo, **{"total_timesteps": 256} | changes)
        ppo.train(args, make_envs)
        return ppo.load_agent(args.run_dir)

    return run


@pytest.fixture
def traced(monkeypatch):
    """Runs what torch.compile traced as it is, which is much quicker to start than C++."""

    def compile(graph, examples, options):
        needs = [x.requires_grad for x in examples]  # generated code would not ask its inputs
        return lambda *inputs: graph.forward(*map(torch.Tensor.requires_grad_, inputs, needs))

    monkeypatch.setattr(torch._inductor, "compile", compile)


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
