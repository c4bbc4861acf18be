"""Which envpool tasks the runner trains: three small updates on tasks from every family.

    python benchmarks/coverage.py          # up to 6 tasks of each family, evenly spread
    python benchmarks/coverage.py --all

A task trains, is refused with a message, or fails. Each family runs in a process of its own. If
that dies, each of its tasks gets one.
"""

import collections
import sys
from contextlib import suppress
from pathlib import Path

import numpy as np
import tyro
from common import WorkerError, call, machine, save

# Parts of the runner's refusals, which tell their causes apart.
NEEDS_CONTINUOUS = "use ppo_continuous.py"
TAKES_TURNS = "take turns"


def families() -> dict[str, list[str]]:
    """The distinct tasks of each family: ids that differ in nothing but the name count once."""
    from envpool.registration import registry

    found: dict[str, dict[str, str]] = collections.defaultdict(dict)
    for name, entry in registry.specs.items():
        found[entry[0].removeprefix("envpool.")].setdefault(repr(entry), name)
    return {family: list(tasks.values()) for family, tasks in found.items()}


def attempt(task: str) -> str:
    import envpool

    from ppo_runner import continuous, discrete

    rows = 2
    with suppress(Exception):  # a task that lacks a file has no spec, and will be refused
        rows = max(2, envpool.make_spec(task).config.max_num_players)
    sizes = {"num_envs": rows, "num_steps": 4, "total_timesteps": 12 * rows, "update_epochs": 1}
    for ppo in [discrete, continuous]:
        try:
            ppo.train(ppo.Args(env_id=task, compile=False, eval_episodes=0, **sizes))
            return "trains"
        except ppo.RunError as error:
            if NEEDS_CONTINUOUS not in str(error):
                return f"refused: {error}".replace(sys.prefix, "…")
    raise AssertionError("each script names the other")


def attempt_each(tasks: list[str]) -> dict[str, str]:
    return {task: attempt(task) for task in tasks}


def attempt_all(tasks: list[str]) -> dict[str, str]:
    try:
        return call(attempt_each, tasks)
    except WorkerError as failure:
        if len(tasks) == 1:
            return {tasks[0]: f"fails: {str(failure).splitlines()[-1]}"}
        return {task: attempt_all([task])[task] for task in tasks}


def main(
    all: bool = False, only: tuple[str, ...] = (), out: Path = Path("runs/coverage.json")
) -> None:
    results = {}
    print("| family | tasks | tried | train | take turns | refused | fail |\n" + "|---" * 7 + "|")
    for family, tasks in families().items():
        if only and family not in only:
            continue
        picks = np.linspace(0, len(tasks) - 1, len(tasks) if all else 6).round().astype(int)
        results[family] = attempt_all([tasks[i] for i in np.unique(picks)])
        kinds = collections.Counter(
            "players" if TAKES_TURNS in outcome else outcome.partition(":")[0]
            for outcome in results[family].values()
        )
        counts = [
            len(tasks),
            kinds.total(),
            *(kinds[k] for k in ["trains", "players", "refused", "fails"]),
        ]
        print(f"| {family} | {' | '.join(map(str, counts))} |", flush=True)
        save(out, {"machine": machine(), "families": results})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
