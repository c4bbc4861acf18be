"""Train each task on several seeds, and score each policy over 100 episodes.

    python benchmarks/scores.py
    python benchmarks/scores.py --tasks Hopper-v4 --seeds 1
    python benchmarks/scores.py --defaults          # without any task's own flags
    python benchmarks/scores.py --flags='--num-envs 8'

Each run gets one core. Stop it at any time: the same command goes on from there.
"""

import dataclasses
import json
import math
import os
import queue
import statistics
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tyro
from common import CORES, ROOT, load, machine, run, save, scalars, script_for
from matplotlib.figure import Figure


class Recipe(NamedTuple):
    target: float
    steps: float
    flags: str = ""


RECIPES = {
    "CartPole-v1": Recipe(495, 3e6),
    "Acrobot-v1": Recipe(-72, 4e6),
    "MountainCar-v0": Recipe(-102, 5e6),
    "LunarLander-v3": Recipe(280, 4e6),
    "Pendulum-v1": Recipe(-155, 3e6),
    "MountainCarContinuous-v0": Recipe(90, 2e6, "--no-norm-adv --ent-coef 0.1 --gamma 0.999"),
    "HalfCheetah-v4": Recipe(
        8000, 5e6, "--gamma 0.98 --gae-lambda 0.9 --ent-coef 0.01 --adaptive-kl 0.05"
    ),
    "Hopper-v4": Recipe(3400, 4e6, "--num-steps 32 --gamma 0.995"),
    "Walker2d-v4": Recipe(5500, 10e6, "--ent-coef 0.01 --adaptive-kl 0.05"),
    "Pong-v5": Recipe(-15, 9e5, "--eval-episodes 10"),  # only a start, and run only when named
}


@dataclasses.dataclass
class Options:
    """Train and score the benchmark tasks."""

    tasks: tuple[str, ...] = tuple(task for task in RECIPES if task != "Pong-v5")
    seeds: tuple[int, ...] = (1, 2, 3)
    defaults: bool = False  # leave out each task's own flags
    eager: bool = False  # train without compiling, in float32
    flags: str = ""  # added to every command
    out: Path = Path("runs/scores.json")  # results already in it are kept; the plot goes beside it
    runs: Path | None = None  # where the run folders go: by default runs/, under the name of --out


def command_for(task: str, defaults: bool) -> str:
    steps = int(RECIPES[task].steps) // 32768 * 32768  # whole batches, within the budget
    flags = "" if defaults else RECIPES[task].flags
    return f"{script_for(task)}.py --env-id {task} --total-timesteps {steps} {flags}".strip()


def train(command: str, seed: int, runs: Path, free_cores: queue.Queue[int]) -> dict[str, Any]:
    (script, *flags), core = command.split(), free_cores.get()
    folder = runs / "_".join([*(flag.lstrip("-") for flag in flags[1:]), "seed", str(seed)])
    begun = (folder / "checkpoint.pt").exists()
    os.sched_setaffinity(0, [core])  # of this thread, and so of the process it starts
    try:
        run([ROOT / script, *flags, f"--seed={seed}", "--resume" if begun else "--run-dir", folder])
    finally:
        free_cores.put(core)
    summary, log = json.loads((folder / "summary.json").read_text()), scalars(folder)
    events = log.get("charts/episodic_return", [])  # a short run of many environments has none
    points = np.array([(event.step, event.value) for event in events])
    curve = [part.mean(0).round(1).tolist() for part in np.array_split(points, 25) if len(part)]
    kept = ["eval_return_mean", "eval_return_std", "eval_episodes", "global_step"]
    return {key: summary[key] for key in kept} | {"curve": curve}


def table(results: dict[str, Any]) -> str:
    lines = ["| command | target | mean | seeds |", "|---" * 4 + "|"]
    for task, recipe in RECIPES.items():
        for command, seeds in results["tasks"].get(task, {}).items():
            scores = [seeds[seed]["eval_return_mean"] for seed in sorted(seeds)]
            each, mean = ", ".join(f"{score:.1f}" for score in scores), statistics.mean(scores)
            lines.append(f"| `{command}` | {recipe.target} | {mean:.1f} | {each} |")
    return "\n".join(lines)


def plot(results: dict[str, Any], path: Path) -> None:
    tasks = [task for task in RECIPES if task in results["tasks"]]
    rows, columns = math.ceil(len(tasks) / 3), min(3, len(tasks))
    figure = Figure(figsize=(11, 0.5 + 2.4 * rows), layout="constrained")
    for place, task in enumerate(tasks, 1):
        axes = figure.add_subplot(rows, columns, place)
        for command, seeds in results["tasks"][task].items():
            colour = "#1f6fd0" if command.count("--") == 2 else "#e07b00"  # the task and its steps
            for result in seeds.values():
                steps, returns = np.reshape(result["curve"], (-1, 2)).T
                axes.plot(steps / 1e6, returns, color=colour, linewidth=1)
                axes.plot(
                    result["global_step"] / 1e6, result["eval_return_mean"], "o", color=colour
                )
        axes.axhline(RECIPES[task].target, color="grey", linestyle=":")
        axes.set_title(task)
    key = "lines: training, dots: evaluation, dotted: target. Blue: defaults, orange: with flags"
    figure.supxlabel(f"million steps ({key})", fontsize=10)
    figure.savefig(path, dpi=90)


def main(options: Options) -> None:
    if unknown := set(options.tasks) - set(RECIPES):
        raise SystemExit(f"error: no recipe for {', '.join(unknown)}: choose from {list(RECIPES)}")
    results: dict[str, Any] = {"tasks": {}} | load(options.out) | {"machine": machine()}
    free_cores = queue.Queue[int]()
    for core in CORES:
        free_cores.put(core)
    threads, jobs = ThreadPoolExecutor(len(CORES)), {}
    runs = options.runs or Path("runs", options.out.stem)
    for seed in options.seeds:
        for task in options.tasks:
            command = command_for(task, options.defaults)
            command += " --no-compile --no-bf16" if options.eager else ""
            command = f"{command} {options.flags}".strip()
            if str(seed) not in results["tasks"].get(task, {}).get(command, {}):
                job = threads.submit(train, command, seed, runs, free_cores)
                jobs[job] = task, command, str(seed)
    try:
        for job in as_completed(jobs):
            task, command, name = jobs[job]
            results["tasks"].setdefault(task, {}).setdefault(command, {})[name] = job.result()
            save(options.out, results)
            print(f"{task}, seed {name}: {job.result()['eval_return_mean']:.1f}", flush=True)
    finally:
        threads.shutdown(cancel_futures=True)
    print(table(results))
    plot(results, options.out.with_suffix(".png"))


if __name__ == "__main__":
    main(tyro.cli(Options))
