"""The one way in which benchmarks start work: a function call in a fresh process and folder."""

import importlib
import inspect
import json
import os
import pickle
import queue
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path
from typing import Any, TypeVar

import joblib

Job = TypeVar("Job")
CORES = joblib.cpu_count()


class WorkerError(SystemExit):
    """A process failed. Left uncaught, this ends the benchmark with that process's output."""


def python(*words: object, **options: Any) -> str:
    command = [sys.executable, *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True, **options)
    if done.returncode:
        output = f"{done.stdout[-2000:]}{done.stderr[-2000:]}"
        raise WorkerError(f"{' '.join(command)} failed with status {done.returncode}:\n{output}")
    return done.stdout


def call(
    function: Callable[..., Any], *arguments: object, env: dict[str, str] | None = None
) -> Any:
    """`function(*arguments)` in a process of its own, with these environment variables added."""
    module = Path(inspect.getfile(function)).stem
    with tempfile.TemporaryDirectory() as folder:  # some simulators litter the working folder
        Path(folder, "arguments").write_bytes(pickle.dumps(arguments))
        words = Path(__file__).resolve(), module, function.__name__
        python(*words, cwd=folder, env=os.environ | (env or {}))
        return json.loads(Path(folder, "result").read_text())


def on_every_core(function: Callable[[Job], Any], jobs: Iterable[Job]) -> Iterator[tuple[Job, Any]]:
    """Call the function on each job, one to a core, and yield the results as they come."""
    free: queue.Queue[int] = queue.Queue()
    pins = hasattr(os, "sched_getaffinity")
    for core in sorted(os.sched_getaffinity(0)) if pins else range(CORES):
        free.put(core)

    def run(job: Job) -> tuple[Job, Any]:
        core = free.get()
        try:
            if pins:
                os.sched_setaffinity(0, [core])  # of this thread, and so of the process it starts
            return job, call(function, job, env={"LOKY_MAX_CPU_COUNT": "1"})  # what joblib counts
        finally:
            free.put(core)

    threads = ThreadPoolExecutor(CORES)
    try:
        for future in as_completed([threads.submit(run, job) for job in jobs]):
            yield future.result()
    finally:
        threads.shutdown(cancel_futures=True)


if __name__ == "__main__":
    target = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    result = target(*pickle.loads(Path("arguments").read_bytes()))
    Path("result").write_text(json.dumps(result))
