"""Check and time everything that needs a GPU, in about 10 minutes. Please send us its table.

    python benchmarks/gpu_check.py
    python benchmarks/gpu_check.py --device cpu     # the same steps, tiny and without compiling

It needs no network, and skips a peer that is not installed. The exit status is 1 if a check FAILED.
A speed target that is missed is only marked.
"""

import dataclasses
import importlib.util
import json
import math
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
import tyro
from common import CORES, ROOT, call, machine, python, save, script_for, trainer
from contenders import Work, ours, peer

Outcome = tuple[bool, str]  # whether it is as it should be, and what was found
TINY = ["--total-timesteps=1", "--num-envs=2", "--no-compile", "--no-cuda", "--eval-episodes=0"]
LESSONS = {"CartPole-v1": (1e6, 475), "Pendulum-v1": (1.5e6, -200), "Pong-v5": (3e5, 0)}
WORKS = [  # the defaults, and what --num-envs 8192 derives
    Work("CartPole-v1", 1024, 8, 8, 4, 30),
    Work("CartPole-v1", 8192, 4, 16, 4, 12),
    Work("Pendulum-v1", 1024, 16, 16, 6, 12, (128, 64)),
    Work("HalfCheetah-v4", 1024, 16, 16, 6, 12, (128, 64)),
]
UNSCORED = True, "it ran one tiny iteration, which is not scored"
LAST_START = 480  # seconds after which no more timings begin


def cuda_tests(gpu: bool) -> Outcome:
    files = ["tests/test_compiled.py", "tests/test_devices.py", "tests/test_spaces.py"]
    last = python("-m", "pytest", "-q", "-m", "cuda", *files, cwd=ROOT).splitlines()[-1]
    return not gpu or "skipped" not in last, last


def run(env_id: str, *flags: str, launcher: tuple[str, ...] = ()) -> tuple[dict[str, Any], Any]:
    """Train from the command line, and return the summary and the weights as one vector."""
    with tempfile.TemporaryDirectory() as folder:
        script = ROOT / f"{script_for(env_id)}.py"
        python(*launcher, script, f"--env-id={env_id}", *flags, f"--run-dir={folder}")
        weights = trainer(env_id).load_agent(folder).parameters()
        summary = json.loads(Path(folder, "summary.json").read_text())
        return summary, torch.nn.utils.parameters_to_vector(weights)


def learns(env_id: str, gpu: bool) -> Outcome:
    steps, mark = LESSONS[env_id]
    flags = [f"--total-timesteps={steps}", f"--eval-every={steps}", "--eval-episodes=16"]
    score = run(env_id, *(flags if gpu else TINY))[0]["eval_return_mean"]
    return (score >= mark, f"return {score}, of at least {mark}") if gpu else UNSCORED


def graphs_change_nothing(env_id: str, gpu: bool) -> Outcome:
    flags = ["--total-timesteps=1e5", "--eval-episodes=0"] if gpu else TINY
    graphed, plain = (run(env_id, *flags, x)[1] for x in ["--cuda-graphs", "--no-cuda-graphs"])
    gap = float((graphed - plain).norm() / plain.norm())
    return gap < 1e-3, f"the weights differ by {gap:.1e} of their length"


def one_rank(gpu: bool) -> dict[str, Any]:
    """A single process starts no group by itself, but it uses one that is there."""
    ppo = trainer("CartPole-v1")
    dist.init_process_group("nccl" if gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    summary = ppo.train(ppo.parse(["--total-timesteps=1e6"] if gpu else TINY))
    dist.destroy_process_group()
    return summary


def ranks_learn(gpu: bool) -> Outcome:
    count = torch.cuda.device_count() if gpu else 1
    if count > 1:
        launcher = "-m", "torch.distributed.run", f"--nproc-per-node={count}"
        summary, _ = run("CartPole-v1", "--total-timesteps=1e6", launcher=launcher)
    else:
        summary = call(one_rank, gpu)
    score = summary["eval_return_mean"]
    return (score >= 475, f"return {score} on {count} of them") if gpu else UNSCORED


def speed(work: Work, gpu: bool) -> Outcome:
    """The target is twice the faster peer, or else 85% of the bare pool."""
    tiny = dataclasses.replace(work, num_envs=8, num_minibatches=1, iterations=3)
    work = dataclasses.replace(work, device="cuda") if gpu else tiny
    threads = min(CORES, 4) if work.env_id != "HalfCheetah-v4" else CORES
    rivals: dict[str, dict[str, Any]] = {
        "contenders.bare_pool": {"pools": CORES // threads, "threads": threads},
        "peers.stable_baselines3": {"threads": threads},
        "peers.rl_games": {"threads": threads, "compile": False},
    }
    mine = call(ours, work, [] if gpu else ["--no-compile"])["steps_per_second"]
    rates = {}
    for name, setting in rivals.items():
        module, who = name.split(".")
        if module == "contenders" or importlib.util.find_spec(who):
            rates[who] = call(peer, work, name, setting)["steps_per_second"]
    pool, *peers = rates.values()
    found = "; ".join(f"{who} {rate:,.0f}" for who, rate in ({"ours": mine} | rates).items())
    return mine >= min(0.85 * pool, 2 * max(peers, default=math.inf)), f"steps/s: {found}"


def attempt(part: Callable[[], Outcome], otherwise: str = "FAILED") -> dict[str, str]:
    try:
        right, found = part()
    except SystemExit as failure:
        return {"result": "FAILED", "found": str(failure).splitlines()[-1], "output": str(failure)}
    return {"result": "ok" if right else otherwise, "found": found}


def main(device: Literal["cuda", "cpu"] = "cuda", out: Path = Path("runs/gpu_check.json")) -> None:
    started = time.time()
    gpu = device == "cuda"
    about = machine()
    if gpu and not about["gpu"]:
        raise SystemExit("error: torch finds no GPU: run this on one, or pass --device cpu")
    checks = {"the cuda tests": partial(cuda_tests, gpu), "ranks": partial(ranks_learn, gpu)}
    checks |= {f"{task} learns": partial(learns, task, gpu) for task in LESSONS}
    for task in ["CartPole-v1", "Pendulum-v1"][: 1 + gpu]:
        checks[f"{task} with and without graphs"] = partial(graphs_change_nothing, task, gpu)
    with ThreadPoolExecutor(math.ceil(CORES / 2)) as threads:  # these are not timed
        rows = dict(zip(checks, threads.map(attempt, checks.values()), strict=True))
    for work in WORKS if gpu else WORKS[:1]:
        rows[work.name] = {"result": "skipped", "found": "the time was up"}
        if time.time() - started < LAST_START:
            rows[work.name] = attempt(partial(speed, work, gpu), "missed its target")
        save(out, {"machine": about, "seconds": time.time() - started, "checks": rows})
    print(f"{about}\n\n| check | result | found |\n|---|---|---|")
    for name, row in rows.items():
        print(f"| {name} | {row['result']} | {row['found']} |")
    if failed := [name for name, row in rows.items() if row["result"] == "FAILED"]:
        raise SystemExit(f"failed: {', '.join(failed)}. {out} has their output")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
