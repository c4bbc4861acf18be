"""What every benchmark needs: the trainers, fresh processes, the machine and result files."""

import ast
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
from contextlib import suppress
from pathlib import Path
from typing import Any

import joblib
import psutil

CORES = joblib.cpu_count()
ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ["torch", "envpool", "gymnasium", "stable_baselines3", "rl_games", "jax", "rejax"]
RUNNERS = {"ppo_discrete": "ppo_runner.discrete", "ppo_continuous": "ppo_runner.continuous"}
FIRST_RUNNER_FORMAT = 5  # a script that declares a lower FORMAT has all of a run's code in itself

sys.path.insert(0, str(ROOT))  # the scripts and the runner of this checkout, installed or not


def machine() -> dict[str, Any]:
    import torch

    cpu = torch.cpu.get_capabilities()
    versions: dict[str, str | None] = {"python": sys.version.split()[0]}
    for package in PACKAGES:
        try:
            versions[package] = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            versions[package] = None
    return {
        "cpu": cpu.get("cpu_name") or platform.machine(),
        "cores": CORES,
        "cpu_has_bf16": bool(cpu.get("avx512_bf16")),
        "gpu": torch.cuda.get_device_name() if torch.cuda.is_available() else None,
        "versions": versions,
    }


def require(package: str) -> None:
    """Refuse to start without a peer, which would be missed only after our own runs."""
    if not importlib.util.find_spec(package.replace("-", "_")):
        sys.exit(f"error: this benchmark needs {package}: pip install {package}")


def script_for(env_id: str) -> str:
    """The name of the script that trains this envpool task."""
    import envpool

    actions = envpool.make_spec(env_id).action_array_spec["action"]
    return "ppo_continuous" if actions.dtype.kind == "f" else "ppo_discrete"


def import_script(env_id: str) -> Any:
    return importlib.import_module(script_for(env_id))


def import_runner(env_id: str) -> Any:
    return importlib.import_module(RUNNERS[script_for(env_id)])


def runner_of(file: Path) -> str | None:
    """The runner's module that can drive this file, or None if it is a program of its own.

    A script, and so any copy of one, declares its kind in SCRIPT and its checkpoints' in FORMAT.
    """
    declared = constants_in(file)
    version = declared.get("FORMAT")
    if isinstance(version, int) and version >= FIRST_RUNNER_FORMAT:
        return RUNNERS.get(declared.get("SCRIPT", ""))
    return None


def constants_in(file: Path) -> dict[str, Any]:
    """The numbers and strings that a file assigns to names at its top level. It is not run."""
    try:
        statements = ast.parse(file.read_bytes()).body
    except SyntaxError:  # running the file will report it
        return {}
    constants = {}
    for node in statements:
        if isinstance(node, ast.Assign | ast.AnnAssign) and isinstance(node.value, ast.Constant):
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            for target in targets:
                constants[ast.unparse(target)] = node.value.value
    return constants


def importing_from(*folders: Path) -> dict[str, str]:
    """This process's environment variables, with these folders at the front of PYTHONPATH."""
    paths = [str(folder.resolve()) for folder in folders]
    if inherited := os.getenv("PYTHONPATH"):
        paths.append(inherited)
    return dict(os.environ, PYTHONPATH=os.pathsep.join(paths))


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


def python(*words: object, time_limit: float | None = None, **options: Any) -> str:
    """What this command prints. After `time_limit` seconds, all of its processes are killed."""
    command = [sys.executable, *map(str, words)]
    # The output goes to files, since a process that is left over could hold a pipe open for ever.
    with (
        tempfile.TemporaryFile("w+", errors="replace") as stdout,
        tempfile.TemporaryFile("w+", errors="replace") as stderr,
    ):
        process = subprocess.Popen(command, stdout=stdout, stderr=stderr, **options)
        killed: list[str] | None = None
        try:
            process.wait(time_limit)
        except subprocess.TimeoutExpired:
            killed = kill_with_descendants(process)
        except BaseException:
            kill_with_descendants(process)
            raise
        stdout.seek(0)
        stderr.seek(0)
        printed = stdout.read()
        output = printed[-2000:] + stderr.read()[-2000:]
    if killed is not None:
        verdict = f"it did not end within {time_limit:g} s, so its processes were killed"
        raise WorkerError("\n".join([output, "These were still running:", *killed, verdict]))
    if process.returncode:
        raise WorkerError(f"{' '.join(command)} failed with status {process.returncode}:\n{output}")
    return printed


def kill_with_descendants(process: subprocess.Popen) -> list[str]:
    """Returns their commands. Killing the process's group would miss the ranks of torchrun."""
    family = []
    with suppress(psutil.NoSuchProcess):
        parent = psutil.Process(process.pid)
        family = [parent, *parent.children(recursive=True)]
    commands = []
    for member in family:
        with suppress(psutil.Error):
            commands.append(" ".join(member.cmdline()))
        with suppress(psutil.NoSuchProcess):
            member.kill()
    with suppress(subprocess.TimeoutExpired):  # one that is stuck in a GPU's driver may never end
        process.wait(10)
    return commands


def call(
    function: Callable[..., Any],
    *arguments: object,
    env: dict[str, str] | None = None,
    time_limit: float | None = None,
) -> Any:
    """`function(*arguments)` in a process of its own, with these environment variables added."""
    module = Path(inspect.getfile(function)).stem
    with tempfile.TemporaryDirectory() as folder:  # some simulators litter the working folder
        Path(folder, "arguments").write_bytes(pickle.dumps(arguments))
        words = Path(__file__).resolve(), module, function.__name__
        python(*words, cwd=folder, env=os.environ | (env or {}), time_limit=time_limit)
        return json.loads(Path(folder, "result").read_text())


if __name__ == "__main__":
    target = getattr(importlib.import_module(sys.argv[1]), sys.argv[2])
    result = target(*pickle.loads(Path("arguments").read_bytes()))
    Path("result").write_text(json.dumps(result))
