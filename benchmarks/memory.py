"""Score docs/examples/recurrent.py on tasks that need memory, with it and without.

    python benchmarks/memory.py

Each run gets one core. Stop it at any time: the same command goes on from there.
"""

import itertools
import statistics
from pathlib import Path
from typing import Any

import tyro
from common import ROOT, load_matching, machine, save, scalars
from worker import on_every_core, python

TASKS = {"CartPole-v1": "--hide 1 3", "Pendulum-v1": "--hide 2", "MiniGrid-MemoryS7-v0": ""}
SWITCHES = ["--remember", "--no-remember"]


def train(job: tuple[str, str]) -> float:
    name, flags = job
    task, switch, seed = name.split()
    words = f"--env-id {task} {TASKS[task]} {switch} --seed {seed} {flags} --run-dir run"
    python(ROOT / "docs" / "examples" / "recurrent.py", *words.split())
    return round(scalars("run")["eval/episodic_return"][-1].value, 3)


def main(
    tasks: tuple[str, ...] = tuple(TASKS),
    seeds: tuple[int, ...] = (1, 2, 3),
    flags: str = "",  # added to every command
    out: Path = Path("runs/memory.json"),
) -> None:
    if unknown := set(tasks) - set(TASKS):
        raise SystemExit(f"error: there is no {', '.join(unknown)}: choose from {list(TASKS)}")
    results: dict[str, Any] = {"runs": {}} | load_matching(out, flags=flags, tasks=TASKS)
    results["machine"] = machine()
    names = [
        f"{t} {switch} {seed}" for seed, t, switch in itertools.product(seeds, tasks, SWITCHES)
    ]
    jobs = [(name, flags) for name in names if name not in results["runs"]]
    for (name, _), score in on_every_core(train, jobs):
        results["runs"][name] = score
        save(out, results)
    print("| flags | with memory: mean (seeds) | without |\n" + "|---" * 3 + "|")
    for task in tasks:
        cells = [f"`--env-id {task} {TASKS[task]}".strip() + "`"]
        for switch in SWITCHES:
            scores = [results["runs"][f"{task} {switch} {seed}"] for seed in seeds]
            cells.append(f"{statistics.mean(scores):.4g} ({', '.join(f'{x:.4g}' for x in scores)})")
        print(f"| {' | '.join(cells)} |")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
