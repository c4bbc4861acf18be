"""Steps per second of the scripts' defaults, beside those of another version, on a noisy machine.

    git worktree add ../older COMMIT && python benchmarks/versions.py ../older

Both versions train at once, but take turns of a second while the other is suspended. So a busy
minute slows both alike, and a few percent can be told apart.
"""

import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import tyro
from common import ROOT, machine, save, scalars, script_for

TASKS = "CartPole-v1", "Pendulum-v1", "Acrobot-v1", "MountainCarContinuous-v0"


def take_turns(task: str, scripts: list[Path], turns: int, home: Path) -> list[float]:
    """Each script's steps per second."""
    folders = [home / str(number) for number in range(len(scripts))]
    flags = [f"--env-id={task}", "--total-timesteps=1e9", "--eval-episodes=0"]
    processes = []
    spans: list[list[tuple[float, float]]] = [[] for _ in scripts]  # when each one had its turns
    try:
        for script, folder in zip(scripts, folders, strict=True):
            command = [sys.executable, str(script), *flags, f"--run-dir={folder}"]
            processes.append(psutil.Popen(command, cwd=home, stdout=subprocess.DEVNULL))
        while not all((folder / "checkpoint.pt").exists() for folder in folders):  # they compile
            if any(process.poll() is not None for process in processes):
                sys.exit(f"error: a script did not start on {task}: see its message above")
            time.sleep(0.2)
        for process in processes:
            process.suspend()
        for _, (process, own) in itertools.product(
            range(turns), zip(processes, spans, strict=True)
        ):
            began = time.time()
            process.resume()
            time.sleep(1)
            process.suspend()
            own.append((began, time.time()))
    finally:
        for process in processes:
            if process.poll() is None:
                process.resume()
                process.terminate()
                process.wait()
    return [rate(folder, own) for folder, own in zip(folders, spans, strict=True)]


def rate(folder: Path, spans: list[tuple[float, float]]) -> float:
    """Over the iterations that began and ended within one turn."""
    events = scalars(folder)["charts/SPS"]
    seconds = [
        last.wall_time - first.wall_time
        for first, last in itertools.pairwise(events)
        if any(began < first.wall_time and last.wall_time < ended for began, ended in spans)
    ]
    if not seconds:
        sys.exit("error: an iteration outlasts a turn: use throughput.py --against for this task")
    return events[0].step / statistics.mean(seconds)


def main(
    other: tyro.conf.Positional[Path],  # a folder with another version of the scripts
    tasks: tuple[str, ...] = TASKS,
    turns: int = 15,  # of each version
    out: Path = Path("runs/versions.json"),
) -> None:
    if not (other / "ppo_discrete.py").is_file():
        sys.exit(f"error: {other} has no ppo_discrete.py: name a folder with the scripts")
    if turns < 1:
        sys.exit("error: --turns must be at least 1")
    results: dict[str, Any] = {}
    print("| task | this version | the other | ratio |\n" + "|---" * 4 + "|")
    for task in tasks:
        try:
            scripts = [folder.resolve() / f"{script_for(task)}.py" for folder in (ROOT, other)]
        except (AssertionError, KeyError):
            sys.exit(f"error: envpool has no task {task!r}: check --tasks")
        with tempfile.TemporaryDirectory() as home:
            ours, theirs = take_turns(task, scripts, turns, Path(home))
        results[task] = {"this": ours, "other": theirs}
        print(f"| {task} | {ours:,.0f} | {theirs:,.0f} | {ours / theirs:.2f} |", flush=True)
        save(out, {"machine": machine(), "tasks": results})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
