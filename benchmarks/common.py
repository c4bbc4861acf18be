"""What every benchmark needs: the trainers, a record of the machine, intervals and result files."""

import importlib
import importlib.metadata
import json
import platform
import sys
from pathlib import Path
from typing import Any

import numpy as np
from worker import CORES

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


def mean_and_interval(tasks: list[np.ndarray]) -> tuple[float, float, float]:
    """The mean over tasks of their seeds' scores, and a 95% interval from resampling seeds."""
    choose = np.random.default_rng(0).choice
    draws = np.mean([choose(scores, (2000, len(scores))).mean(1) for scores in tasks], 0)
    low, high = np.percentile(draws, [2.5, 97.5])
    return float(np.mean([scores.mean() for scores in tasks])), low, high


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def load_matching(path: Path, **settings: object) -> dict[str, Any]:
    """Earlier results to go on from, which must have been measured with these settings."""
    results = load(path)
    if other := [name for name, value in settings.items() if results.get(name, value) != value]:
        raise SystemExit(f"error: {path} was measured with other {other[0]}: choose a new --out")
    return results | settings


def save(path: Path, results: dict[str, Any]) -> None:
    """Write results so that a benchmark stopped meanwhile keeps its earlier ones."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    partial.replace(path)
