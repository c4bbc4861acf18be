"""What every benchmark needs: processes, a record of the machine, and result files."""

import importlib.metadata
import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "benchmarks" / "results"
CORES = sorted(os.sched_getaffinity(0))
PACKAGES = ["torch", "envpool", "gymnasium", "stable_baselines3", "rl_games"]

sys.path.insert(0, str(ROOT))  # the trainers of this checkout, installed or not


def machine() -> dict[str, Any]:
    import torch

    cpuinfo = Path("/proc/cpuinfo").read_text()
    installed = {d.name.replace("-", "_"): d.version for d in importlib.metadata.distributions()}
    return {
        "cpu": cpuinfo.partition("model name")[2].partition("\n")[0].strip("\t: "),
        "cores": len(CORES),
        "cpu_has_bf16": "avx512_bf16" in cpuinfo,
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": {"python": sys.version.split()[0]} | {p: installed.get(p) for p in PACKAGES},
    }


def script_for(env_id: str) -> str:
    """The module that trains this envpool task."""
    import envpool

    actions = envpool.make_spec(env_id).action_array_spec["action"]
    return "ppo_continuous" if actions.dtype.kind == "f" else "ppo_discrete"


def run(command: list[Any], **options: Any) -> str:
    """Run Python with these arguments and return its output, or stop with that output."""
    words = [sys.executable, *map(str, command)]
    done = subprocess.run(words, capture_output=True, text=True, **options)
    if done.returncode:
        raise SystemExit(f"{' '.join(words)} failed:\n{done.stdout[-2000:]}{done.stderr[-2000:]}")
    return done.stdout


def scalars(folder: str | Path) -> dict[str, list[Any]]:
    """A run's TensorBoard curves: for each tag, events with `step`, `value` and `wall_time`."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: events.Scalars(tag) for tag in events.Tags()["scalars"]}


def load(path: Path) -> dict[str, Any]:
    return json.loads(path.read_text()) if path.exists() else {}


def save(path: Path, results: dict[str, Any]) -> None:
    """Write results so that a benchmark stopped meanwhile keeps its earlier ones."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_suffix(".partial")
    partial.write_text(json.dumps(results, indent=1, ensure_ascii=False) + "\n")
    partial.replace(path)
