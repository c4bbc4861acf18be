"""Why PPO exists: the three algorithms on the same samples, as the epochs per batch grow.

    python benchmarks/algorithms.py

Each variant's constant learning rate is chosen on some seeds, and scored on others. Each core runs
one small training at a time. Stop it at any time: the same command goes on from there.
"""

import itertools
import statistics
import tempfile
from pathlib import Path
from typing import Any

import tyro
from algorithms_report import best_rate, plot_epochs, plot_objective, table
from common import load_matching, machine, save, trainer
from worker import on_every_core

TASKS = {"CartPole-v1": 0.99, "Pendulum-v1": 0.95, "Acrobot-v1": 0.99}  # with γ
RATES = [3e-4, 2e-3, 1e-2]
EPOCHS = [1, 4, 16]
SIZES = {"num_envs": 256, "num_steps": 8, "num_minibatches": 2}
Job = tuple[str, str, int, float, float, int]  # task, algorithm, epochs, ε, learning rate, seed


def one_run(job: Job, steps: int) -> dict[str, Any]:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    task, algorithm, epochs, clip, rate, seed = job
    ppo = trainer(task)
    fixed = {"anneal_lr": False, "ent_coef": 0, "hidden_sizes": (64, 64), "eval_episodes": 0}
    fixed |= SIZES | {"compile": False, "bf16": False, "cuda": False, "gamma": TASKS[task]}
    fixed |= {"optimizer": "adam", "level_values": False, "total_timesteps": steps}
    fixed |= {"fence_coef": 0} if ppo.SCRIPT == "ppo_continuous" else {}
    varied = {"update_epochs": epochs, "clip_coef": clip, "learning_rate": rate, "seed": seed}
    with tempfile.TemporaryDirectory() as folder:
        diverged = False
        try:
            ppo.train(ppo.Args(env_id=task, algorithm=algorithm, run_dir=folder, **fixed | varied))
        except ppo.RunError:  # NaN: what is scored is its last sound iteration
            diverged = True
        score = ppo.train(ppo.Args(evaluate=folder, eval_episodes=16))["eval_return_mean"]
        log = EventAccumulator(folder, size_guidance={"scalars": 0, "histograms": 0}).Reload()
        kl = statistics.median(event.value for event in log.Scalars("losses/approx_kl"))
        ratio = max(event.histogram_value.max for event in log.Histograms("losses/ratio"))
    numbers = {"return": score, "kl": kl, "largest_ratio": ratio}
    return {key: float(f"{x:.4g}") for key, x in numbers.items()} | {"diverged": diverged}


def several_runs(batch: tuple[list[Job], int]) -> dict[str, Any]:
    jobs, steps = batch
    return {" ".join(map(str, job)): one_run(job, steps) for job in jobs}


def run_missing(jobs: list[Job], results: dict[str, Any], out: Path) -> None:
    missing = [job for job in jobs if " ".join(map(str, job)) not in results["runs"]]
    steps = results["sizes"]["total_timesteps"]
    batches = [(missing[i : i + 20], steps) for i in range(0, len(missing), 20)]  # share a start
    for _, done in on_every_core(several_runs, batches):
        results["runs"] |= done
        save(out, results)


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    seeds: tuple[int, ...] = (1, 2, 3, 4, 5, 6, 7, 8),  # that are scored
    search_seeds: tuple[int, ...] = (101, 102),  # that choose the learning rates
    total_timesteps: int = 131_072,
    out: Path = Path("runs/algorithms.json"),
) -> None:
    sizes = SIZES | {"total_timesteps": total_timesteps}
    results: dict[str, Any] = {"runs": {}} | load_matching(out, sizes=sizes)
    results |= {"machine": machine(), "seeds": {"scored": seeds, "search": search_seeds}}
    variants = [("actor_critic", 1), *itertools.product(["importance_sampling", "ppo"], EPOCHS)]
    grid = itertools.product(tasks, variants, RATES, search_seeds)
    run_missing([(t, a, n, 0.2, rate, seed) for t, (a, n), rate, seed in grid], results, out)
    # The other ε run at the rate that suits ε = 0.2. A rate of 0 gives the untrained policy.
    clipped = [(name, epochs, 0.2) for name, epochs in variants]
    clipped += [("ppo", EPOCHS[-1], clip) for clip in (0.1, 0.3)]
    jobs = [(task, "ppo", 1, 0.2, 0.0, seed) for task in tasks for seed in seeds]
    for task, (name, epochs, clip), seed in itertools.product(tasks, clipped, seeds):
        jobs.append((task, name, epochs, clip, best_rate(results, task, name, epochs), seed))
    run_missing(jobs, results, out)
    print(table(results, list(tasks), EPOCHS))
    plot_epochs(results, list(tasks), EPOCHS, out.with_suffix(".png"))
    plot_objective(out.with_name("objective.png"))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
