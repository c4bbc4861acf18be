"""Check and time everything that needs a GPU, in about 10 minutes. Please send us its table.

    python benchmarks/gpu_check.py
    python benchmarks/gpu_check.py --device cpu     # the same steps, tiny and without compiling

It needs no network, and skips a peer that is not installed. The exit status is 1 if a check FAILED.
A speed target that is missed is only marked. Each row is printed as its check ends, and a check
that outlasts --time-limit is killed, and has FAILED.
"""

import dataclasses
import importlib.util
import json
import math
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor, as_completed
from functools import partial
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist
import tyro
from common import (
    CORES,
    ROOT,
    RUNNERS,
    WorkerError,
    call,
    import_runner,
    importing_from,
    machine,
    python,
    save,
    script_for,
)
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
    last = python("-m", "pytest", "-q", "-m", "cuda", "tests", cwd=ROOT).splitlines()[-1]
    return not gpu or "skipped" not in last, last


def run(env_id: str, *flags: str, ranks: int = 1) -> tuple[dict[str, Any], Any]:
    """Train from the command line, and return the summary and the weights as one vector."""
    script = script_for(env_id)
    words = [str(ROOT / f"{script}.py")]
    if ranks > 1:  # only the runner works under torchrun
        words = ["-m", "torch.distributed.run", f"--nproc-per-node={ranks}", "-m", RUNNERS[script]]
    with tempfile.TemporaryDirectory() as folder:
        words += [f"--env-id={env_id}", *flags, f"--run-dir={folder}"]
        python(*words, env=importing_from(ROOT))
        weights = import_runner(env_id).load_agent(folder).parameters()
        summary = json.loads(Path(folder, "summary.json").read_text())
        return summary, torch.nn.utils.parameters_to_vector(weights)


def learns(env_id: str, gpu: bool) -> Outcome:
    steps, mark = LESSONS[env_id]
    flags = [f"--total-timesteps={steps}", f"--eval-every={steps}", "--eval-episodes=16"]
    summary, _ = run(env_id, *(flags if gpu else TINY))
    if not gpu:
        return UNSCORED
    score = summary["eval_return_mean"]
    return score >= mark, f"return {score}, of at least {mark}"


def graphs_change_nothing(env_id: str, gpu: bool) -> Outcome:
    flags = ["--total-timesteps=1e5", "--eval-episodes=0"] if gpu else TINY
    graphed, plain = (run(env_id, *flags, x)[1] for x in ["--cuda-graphs", "--no-cuda-graphs"])
    gap = float((graphed - plain).norm() / plain.norm())
    return gap < 1e-3, f"the weights differ by {gap:.1e} of their length"


def one_rank(gpu: bool) -> dict[str, Any]:
    """In a single process the runner starts no group, but it uses one that is there."""
    ppo = import_runner("CartPole-v1")
    dist.init_process_group("nccl" if gpu else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    summary = ppo.train(ppo.parse(["--total-timesteps=1e6"] if gpu else TINY))
    dist.destroy_process_group()
    return summary


def ranks_learn(gpu: bool) -> Outcome:
    count = torch.cuda.device_count() if gpu else 1
    if count > 1:
        summary, _ = run("CartPole-v1", "--total-timesteps=1e6", ranks=count)
    else:
        summary = one_rank(gpu)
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


def attempt(check: partial, time_limit: float, otherwise: str = "FAILED") -> dict[str, str]:
    """Run a check in a process of its own, which can be killed if it hangs."""
    try:
        right, found = call(check.func, *check.args, time_limit=time_limit)
    except WorkerError as failure:
        return {"result": "FAILED", "found": str(failure).splitlines()[-1], "output": str(failure)}
    return {"result": "ok" if right else otherwise, "found": found}


def main(
    device: Literal["cuda", "cpu"] = "cuda",
    time_limit: float = 600,  # seconds for each check
    out: Path = Path("runs/gpu_check.json"),
) -> None:
    if not 0 < time_limit < math.inf:
        raise SystemExit("error: --time-limit must be a number of seconds above 0")
    started = time.time()
    gpu = device == "cuda"
    about = machine()
    if gpu and not about["gpu"]:
        raise SystemExit("error: torch finds no GPU: run this on one, or pass --device cpu")
    checks = {"the cuda tests": partial(cuda_tests, gpu), "ranks": partial(ranks_learn, gpu)}
    checks |= {f"{task} learns": partial(learns, task, gpu) for task in LESSONS}
    for task in ["CartPole-v1", "Pendulum-v1"][: 1 + gpu]:
        checks[f"{task} with and without graphs"] = partial(graphs_change_nothing, task, gpu)
    rows: dict[str, dict[str, str]] = {}

    def report(name: str, row: dict[str, str]) -> None:
        rows[name] = row
        save(out, {"machine": about, "seconds": time.time() - started, "checks": rows})
        print(f"| {name} | {row['result']} | {row['found']} |", flush=True)

    print(f"{about}\n\n| check | result | found |\n|---|---|---|", flush=True)
    threads = ThreadPoolExecutor(math.ceil(CORES / 2))  # these checks measure no speed
    try:
        names = {threads.submit(attempt, checks[name], time_limit): name for name in checks}
        for future in as_completed(names):
            report(names[future], future.result())
    finally:
        threads.shutdown(cancel_futures=True)
    for work in WORKS if gpu else WORKS[:1]:
        if time.time() - started < LAST_START:
            report(work.name, attempt(partial(speed, work, gpu), time_limit, "missed its target"))
        else:
            report(work.name, {"result": "skipped", "found": "the time was up"})
    if failed := [name for name, row in rows.items() if row["result"] == "FAILED"]:
        raise SystemExit(f"failed: {', '.join(failed)}. {out} has their output")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
