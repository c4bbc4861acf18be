"""Train each task with `--env-id` and its budget alone, and score it over 100 episodes.

    python benchmarks/scores.py
    python benchmarks/scores.py --tasks Hopper-v4 --seeds 1
    python benchmarks/scores.py --tasks Taxi-v3 --flags='--optimizer adam'

Each run gets one core. Stop it at any time: the same command goes on from there.
"""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

import tyro
from common import ROOT, load, machine, save, scalars, script_for, trainer
from scores_report import ablation, plot, table
from suite import SUITE
from worker import on_every_core, python

Job = tuple[str, int, str, Path]  # task, seed, flags, folder


@dataclasses.dataclass
class Options:
    """Train and score the benchmark tasks."""

    tasks: tuple[str, ...] = tuple(SUITE)
    seeds: tuple[int, ...] = (1, 2, 3)  # the costliest tasks take only the first
    defaults: bool = True  # no task has flags of its own, so this changes nothing
    eager: bool = False  # train without compiling, in float32
    flags: str = ""  # added to every command
    out: Path = Path("runs/scores.json")  # results already in it are kept; the plot goes beside it
    runs: Path | None = None  # where the run folders go: by default runs/, under the name of --out


def untrained_score(task: str, seed: int, key: str) -> float:
    ppo = trainer(task)
    tiny = {"num_envs": 10, "num_steps": 8, "total_timesteps": 1, "eval_episodes": 10}
    return ppo.train(ppo.Args(env_id=task, seed=seed, learning_rate=0, compile=False, **tiny))[key]


def train(job: Job) -> dict[str, Any]:
    task, seed, flags, folder = job
    command = [f"--env-id={task}", f"--total-timesteps={SUITE[task].steps}", f"--seed={seed}"]
    where = "--resume" if (folder / "checkpoint.pt").exists() else "--run-dir"
    python(ROOT / f"{script_for(task)}.py", *command, *flags.split(), where, folder)
    summary = json.loads((folder / "summary.json").read_text())
    key = "eval_success_rate" if SUITE[task].by_success else "eval_return_mean"
    tag = "eval/success_rate" if SUITE[task].by_success else "eval/episodic_return"
    curve = [[0, untrained_score(task, seed, key)]]
    curve += [[event.step, event.value] for event in scalars(folder)[tag]]
    sizes = {"steps": summary["global_step"], "num_envs": summary["args"]["num_envs"]}
    return sizes | {"score": summary[key], "curve": [[step, round(x, 3)] for step, x in curve]}


def main(options: Options) -> None:
    if unknown := set(options.tasks) - set(SUITE):
        raise SystemExit(f"error: the suite has no {', '.join(unknown)}: choose from {list(SUITE)}")
    here = machine()
    results: dict[str, Any] = {"flags": {}, "machine": here} | load(options.out)
    elsewhere = {} if here == results["machine"] else {"machine": here}  # noted in each new run
    flags = f"{'--no-compile --no-bf16' * options.eager} {options.flags}".strip()
    done = results["flags"].setdefault(flags, {})
    runs = (options.runs or Path("runs", options.out.stem)).resolve()
    jobs = [
        (task, seed, flags, runs / re.sub(r"[ /]+-*", "_", f"{task} {flags} seed {seed}"))
        for place, seed in enumerate(options.seeds)
        for task in options.tasks
        if place < SUITE[task].seeds and str(seed) not in done.get(task, {})
    ]
    for (task, seed, *_), result in on_every_core(train, jobs):
        done.setdefault(task, {})[str(seed)] = result | elsewhere
        save(options.out, results)
        print(f"{task}, seed {seed}: {result['score']:.4g}", flush=True)
    print(table(results))
    if len(results["flags"]) > 1:
        print(ablation(results))
    plot(done, options.out.with_suffix(".png"))


if __name__ == "__main__":
    main(tyro.cli(Options))
