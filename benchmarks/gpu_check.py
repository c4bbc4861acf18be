"""Everything that needs a GPU, with one JSON report.

    python benchmarks/gpu_check.py
    python benchmarks/gpu_check.py --device cpu     # the same steps, tiny and without compiling

It needs no peer and no network. A part that fails or misses its target is recorded, the others
still run, and the exit status is then 1.
"""

import dataclasses
import json
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, Literal

import tyro
from common import CORES, ROOT, call, machine, python, save
from contenders import Work, ours, peer

MODES = {"eager": ["--no-compile"], "compiled": ["--no-cuda-graphs"], "graphs": []}
PASS_MARKS = {"ppo_discrete": 475, "ppo_continuous": -200}


def cuda_tests(gpu: bool) -> dict[str, Any]:
    files = ["tests/test_compiled.py", "tests/test_devices.py"]
    last = python("-m", "pytest", "-q", "-m", "cuda", *files, cwd=ROOT).splitlines()[-1]
    return {"result": last, "passed": not gpu or "skipped" not in last}


def learning(script: str, gpu: bool) -> dict[str, Any]:
    flags = (
        ["--total-timesteps=2e6"] if gpu else ["--total-timesteps=1", "--no-compile", "--no-cuda"]
    )
    with tempfile.TemporaryDirectory() as folder:
        python(ROOT / f"{script}.py", *flags, "--run-dir", folder)
        summary = json.loads(Path(folder, "summary.json").read_text())
    return summary | {"passed": not gpu or summary["eval_return_mean"] >= PASS_MARKS[script]}


def learner(gpu: bool) -> dict[str, Any]:
    """Acting and updating, without the environment's time, in each mode."""
    work = (
        Work("CartPole-v1", 4096, 16, 16, 2, 30, device="cuda")
        if gpu
        else Work("CartPole-v1", 16, 4, 1, 1, 3)
    )
    modes = {
        name: call(ours, work, [*flags, "--optimizer=adam"])
        for name, flags in MODES.items()
        if gpu or name == "eager"
    }
    phases = [mode["seconds_per_iteration"] for mode in modes.values()]
    seconds = [phase["policy"] + phase["update"] for phase in phases]
    speed_up = seconds[0] / seconds[-1]
    return {**modes, "speed_up": speed_up, "target": 3, "passed": not gpu or speed_up >= 3}


def end_to_end(gpu: bool) -> dict[str, Any]:
    """Against the bare pool, on a task whose simulator is the limit."""
    work = Work("HalfCheetah-v4", 1024, 16, 8, 4, 30, device="cuda")
    shapes = sorted({(1, CORES), (min(CORES, 4), max(1, CORES // 4)), (CORES, 1)})
    if not gpu:
        work = dataclasses.replace(work, num_envs=4, iterations=3, device="cpu")
        shapes = shapes[:1]
    trained = call(ours, work, ["--optimizer=adam", *([] if gpu else MODES["eager"])])
    pools = [
        call(peer, work, "contenders.bare_pool", {"pools": p, "threads": t}) for p, t in shapes
    ]
    pool = max(result["steps_per_second"] for result in pools)
    share = trained["steps_per_second"] / pool
    verdict = {"share_of_pool": share, "target": 0.85, "passed": not gpu or share >= 0.85}
    return {"ours": trained, "pool": pool} | verdict


def attempt(part: Callable[..., dict[str, Any]], *arguments: Any) -> dict[str, Any]:
    try:
        return part(*arguments)
    except SystemExit as failure:
        return {"passed": False, "error": str(failure)}


def main(device: Literal["cuda", "cpu"] = "cuda", out: Path = Path("runs/gpu_check.json")) -> None:
    started, gpu, report = time.time(), device == "cuda", dict[str, Any](machine=machine())
    if gpu and not report["machine"]["gpu"]:
        raise SystemExit("error: torch finds no GPU: run this on one, or pass --device cpu")
    with ThreadPoolExecutor() as threads:  # these are not timed, so they compile side by side
        jobs = {script: threads.submit(attempt, learning, script, gpu) for script in PASS_MARKS}
        jobs["cuda_tests"] = threads.submit(attempt, cuda_tests, gpu)
    report |= {name: job.result() for name, job in jobs.items()}
    for part in (learner, end_to_end):
        save(out, report)
        report[part.__name__] = attempt(part, gpu)
    failed = [name for name, part in report.items() if part.get("passed") is False]
    save(out, report | {"device": device, "seconds": time.time() - started})
    print(out.read_text())
    if failed:
        raise SystemExit(f"failed: {', '.join(failed)}")


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
