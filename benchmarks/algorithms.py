"""Why PPO exists: the three algorithms on the same samples, as the epochs per batch grow.

    python benchmarks/algorithms.py

Every variant gets the best of the same learning rates, held constant. Each core runs one small
training at a time. Stop it at any time: the same command goes on from there.
"""

import contextlib
import importlib
import io
import itertools
import multiprocessing
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import tyro
from algorithms_report import best_rate, plot_epochs, plot_objective, table
from common import CORES, load, machine, save, script_for

TASKS = {"CartPole-v1": 0.99, "Pendulum-v1": 0.95, "LunarLanderContinuous-v3": 0.99}  # with γ
RATES, EPOCHS, SEEDS = [3e-4, 2e-3, 1e-2], [1, 4, 16], [1, 2, 3]
SIZES = {"num_envs": 256, "num_steps": 8, "num_minibatches": 2, "total_timesteps": 131_072}
Job = tuple[str, str, int, float, float, int]  # task, algorithm, epochs, ε, learning rate, seed


def take_a_core(cores: Any) -> None:
    os.sched_setaffinity(0, [cores.get()])


def one_run(job: Job) -> tuple[Job, dict[str, Any]]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    task, algorithm, epochs, clip, rate, seed = job
    ppo = importlib.import_module(script_for(task))
    fixed = {"anneal_lr": False, "ent_coef": 0, "hidden_sizes": (64, 64), "eval_episodes": 0}
    fixed |= SIZES | {"compile": False, "bf16": False, "cuda": False, "gamma": TASKS[task]}
    varied = {"update_epochs": epochs, "clip_coef": clip, "learning_rate": rate, "seed": seed}
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        args, diverged = ppo.Args(env_id=task, algorithm=algorithm, **fixed | varied), False
        try:
            args.run_dir = folder
            ppo.train(args)
        except ppo.RunError:  # NaN: what is scored is its checkpoint, from the first iteration
            diverged = True
        score = ppo.train(ppo.Args(evaluate=folder, eval_episodes=16))["eval_return_mean"]
        log = EventAccumulator(folder, size_guidance={"scalars": 0, "histograms": 0}).Reload()
        kl = statistics.median(event.value for event in log.Scalars("losses/approx_kl"))
        ratio = max(event.histogram_value.max for event in log.Histograms("losses/ratio"))
    numbers = {"return": score, "kl": kl, "largest_ratio": ratio}
    return job, {key: float(f"{x:.4g}") for key, x in numbers.items()} | {"diverged": diverged}


def run_missing(jobs: list[Job], results: dict[str, Any], out: Path) -> None:
    context = multiprocessing.get_context("spawn")  # forking with a live pool hangs
    cores, name = context.Queue(), lambda job: " ".join(map(str, job))
    for core in CORES:
        cores.put(core)
    missing = [job for job in jobs if name(job) not in results["runs"]]
    with context.Pool(len(CORES), take_a_core, (cores,)) as workers:
        for job, result in workers.imap_unordered(one_run, missing):
            results["runs"][name(job)] = result
            save(out, results)


def main(out: Path = Path("runs/algorithms.json")) -> None:
    results: dict[str, Any] = {"runs": {}} | load(out) | {"machine": machine(), "sizes": SIZES}
    variants = [("actor_critic", 1), *itertools.product(["importance_sampling", "ppo"], EPOCHS)]
    grid = itertools.product(TASKS, variants, RATES, SEEDS)
    run_missing(
        [(t, a, epochs, 0.2, rate, seed) for t, (a, epochs), rate, seed in grid], results, out
    )
    # The other ε run at the rate that suits ε = 0.2. A rate of 0 gives the untrained policy.
    rates = {task: best_rate(results, task, "ppo", EPOCHS[-1]) for task in TASKS}
    others = itertools.product(TASKS, [0.1, 0.3], SEEDS)
    jobs = [(task, "ppo", EPOCHS[-1], clip, rates[task], seed) for task, clip, seed in others]
    jobs += [(task, "ppo", 1, 0.2, 0.0, seed) for task in TASKS for seed in SEEDS]
    run_missing(jobs, results, out)
    print(table(results, list(TASKS), EPOCHS))
    plot_epochs(results, list(TASKS), EPOCHS, out.with_suffix(".png"))
    plot_objective(out.with_name("objective.png"))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
