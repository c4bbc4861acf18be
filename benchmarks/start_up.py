"""Seconds to the first update, and memory then, with an empty compile cache and a filled one.

    python benchmarks/start_up.py

It times a script alone, and the clock starts with the process. A second `train` in that process has
other coefficients and another seed.
"""

import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import psutil
import tyro
from common import ROOT, call, import_script, machine, save, script_for

OTHER = {"gamma": 0.9, "gae_lambda": 0.8, "clip_coef": 0.1, "ent_coef": 0.02, "seed": 2}


def start_up(env_id: str, given: list[dict[str, Any]], scripts: Path) -> list[dict[str, float]]:
    """For each `train` of this process, the seconds to its first update and the memory then."""
    sys.path.insert(0, str(scripts))
    ppo = import_script(env_id)
    ppo.tune_process()
    results = []
    started = psutil.Process().create_time()

    def first_update(numbers: dict[str, float]) -> bool:
        megabytes = psutil.Process().memory_info().rss / 2**20
        results.append({"seconds": time.time() - started, "megabytes": megabytes})
        return True

    for arguments in given:
        ppo.train(ppo.Args(env_id=env_id, eval_episodes=0, **arguments), on_iteration=first_update)
        started = time.time()
    return results


def main(
    tasks: tuple[str, ...] = ("CartPole-v1", "CartpoleSwingup-v1"),
    compile: bool = True,
    scripts: Path = ROOT,  # or a folder with another version of them
    out: Path = Path("runs/start_up.json"),
) -> None:
    for task in tasks:
        name = f"{script_for(task)}.py"
        if not (scripts / name).is_file():  # this checkout's would be imported in its place
            sys.exit(f"error: {scripts} has no {name}: check --scripts")
    results: dict[str, Any] = {}
    print("| task | cold | warm | a second `train` | MB |\n" + "|---" * 5 + "|")
    for task in tasks:
        first = {"compile": compile}
        with tempfile.TemporaryDirectory() as cache:
            env = {"TORCHINDUCTOR_CACHE_DIR": cache}
            (cold,) = call(start_up, task, [first], scripts.resolve(), env=env)
            warm, second = call(start_up, task, [first, first | OTHER], scripts.resolve(), env=env)
        results[task] = {"cold": cold, "warm": warm, "second": second}
        times = " | ".join(f"{run['seconds']:.1f} s" for run in results[task].values())
        print(f"| {task} | {times} | {cold['megabytes']:.0f} |", flush=True)
        save(out, {"machine": machine(), "tasks": results})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
