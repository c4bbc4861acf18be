"""What every benchmark needs: the trainers, fresh processes, the machine and result files."""

import importlib
import importlib.metadata
import importlib.util
import inspect
import json
import os
import pickle
import platform
import subprocess
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import joblib

CORES = joblib.cpu_count()
ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ["torch", "envpool", "gymnasium", "stable_baselines3", "rl_games", "jax", "rejax"]

sys.path.insert(0, str(ROOT))  # the trainers of this checkout, installed or not


def machine() -> dict[str, Any]:
    import torch

    cpu = torch.cpu.get_capabilities()
    installed = {d.name.replace("-", "_"): d.version for d in importlib.metadata.distributions()}
    return {
        "cpu": cpu.get("cpu_name") or platform.machine(),
        "cores": CORES,
        "cpu_has_bf16": bool(cpu.get("avx512_bf16")),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": {"python": sys.version.split()[0]} | {p: installed.get(p) for p in PACKAGES},
    }


def require(package: str) -> None:
    """Refuse to start without a peer, which would be missed only after our own runs."""
    if not importlib.util.find_spec(package.replace("-", "_")):
        sys.exit(f"error: this benchmark needs {package}: pip install {package}")


def script_for(env_id: str) -> str:
    """The module that trains this envpool task."""
    import envpool

    actions = envpool.make_spec(env_id).action_array_spec["action"]
    return "ppo_continuous" if actions.dtype.kind == "f" else "ppo_discrete"


def trainer(env_id: str) -> Any:
    return importlib.import_module(script_for(env_id))


def scalars(folder: str | Path) -> dict[str, list[Any]]:
    """A run's TensorBoard curves: for each tag, events with `step`, `value` and `wall_time`."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text("utf-8")) if path.exists() else {}


def save(path: Path, results: dict[str, Any]) -> None:
    """Write results so that a benchmark stopped meanwhile keeps its earlier ones."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(as_json(results) + "\n", "utf-8")
    partial.replace(path)


def as_json(value: Any, indent: str = "") -> str:
    """JSON with one line for each run: only what is too long for a line is spread over several."""
    line = json.dumps(value, ensure_ascii=False)
    is_run = isinstance(value, dict) and "seed" in value
    if is_run or len(line) <= 400 or not isinstance(value, dict | list):
        return line
    inner = indent + " "
    if isinstance(value, list):
        items = [as_json(x, inner) for x in value]
    else:
        items = [f"{as_json(str(key))}: {as_json(x, inner)}" for key, x in value.items()]
    return f"{line[0]}\n{inner}" + f",\n{inner}".join(items) + f"\n{indent}{line[-1]}"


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


if __name__ == "__main__":
    target = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    result = target(*pickle.loads(Path("arguments").read_bytes()))
    Path("result").write_text(json.dumps(result))
