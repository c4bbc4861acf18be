"""Tell whether a change helped: train variants of a script on several tasks and seeds.

    python benchmarks/compare.py --tasks Acrobot-v1 --seeds 5 --total-timesteps 1e6 \\
        --out runs/aux --variants "ppo_discrete.py" "mine.py --aux-coef 0.1"

A variant is a script and its flags; `auto` is whichever of ours suits the task. Each is compared
with the first. Stop it at any time: the same command keeps the runs that had finished.

A script, or an edited copy of one, runs under ppo_runner. Any other program runs directly, and so
does a variant that begins with `python`.
"""

import ast
import dataclasses
import hashlib
import itertools
import json
import math
import os
import queue
import re
import shlex
import shutil
import statistics
import subprocess
import sys
import tempfile
import tomllib
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Any

import filelock
import numpy as np
import torch
import tyro
from common import (
    CORES,
    ROOT,
    RUNNERS,
    importing_from,
    machine,
    runner_of,
    save,
    scalars,
    script_for,
)
from compare_report import plot, table
from tqdm import tqdm

from ppo_discrete import parse_number

SUITE = tomllib.loads(Path(__file__).with_name("suite.toml").read_text())
TRAINS_WITH = ["python", "torch", "envpool", "gymnasium"]  # a new version of one means new runs
OUR_FLAGS = {"--env-id", "--seed", "--run-dir", "--resume", "--evaluate"}
Steps = Annotated[  # a number that may be written as the scripts allow, such as 1e6 or 150k
    float,
    tyro.constructors.PrimitiveConstructorSpec(
        nargs=1,
        metavar="STEPS",
        instance_from_str=lambda words: float(parse_number(words[0])),
        is_instance=lambda value: isinstance(value, int | float),
        str_from_instance=lambda value: [str(value)],
    ),
]


@dataclasses.dataclass
class Options:
    tasks: tuple[str, ...] = tuple(SUITE)  # each is an --env-id
    variants: tuple[str, ...] = ("auto",)  # each in quotes: a script, then its flags
    seeds: int = 3  # how many
    first_seed: int = 1  # raise it to confirm a choice on seeds that had no part in it
    total_timesteps: Steps | None = None  # of each run. None: the task's budget in suite.toml
    flags: str = ""  # for every variant, as in --flags="--num-envs 64"
    evaluations: int = 10  # points on each run's curve
    targets: tuple[float, ...] = ()  # a score for each task, to count the steps that reach it
    jobs: int | None = None  # runs at a time. None: one for each GPU, or else for each core
    out: Path = Path("runs/compare")  # gets results.json, curves.png and a folder for each run


@dataclasses.dataclass
class Job:
    """One run. Its code is read at the start, so editing a script meanwhile changes nothing."""

    task: str
    variant: str
    seed: int
    steps: int
    script: Path
    runner: str | None  # the module that drives the script, or None if that runs directly
    words: list[str]  # the command's flags
    code: dict[str, bytes]  # the script, its local modules and any runner, by path in `folder`
    folder: Path

    @property
    def label(self) -> str:
        return f"{self.task}, {self.variant}, seed {self.seed}"


def main(options: Options) -> None:
    about = machine()
    jobs = plan(options, {name: about["versions"][name] for name in TRAINS_WITH})
    try:
        options.out.mkdir(parents=True, exist_ok=True)
        with filelock.FileLock(options.out / ".lock", timeout=0):
            # A resumed run would differ from one that was never stopped, so those start again.
            shutil.rmtree(options.out / "unfinished", ignore_errors=True)
            runs = run_all(jobs, options)
    except filelock.Timeout:
        sys.exit(f"error: another comparison is using {options.out}: choose another --out")
    except OSError as error:
        sys.exit(f"error: cannot write to {options.out} ({error.strerror}): choose another --out")
    targets = {task: SUITE.get(task, {}).get("target") for task in options.tasks}
    targets |= dict(zip(options.tasks, options.targets, strict=False))
    results = {"machine": about, "flags": options.flags, "targets": targets, "runs": runs}
    save(options.out / "results.json", results)
    scores = [{key: run[key] for key in run if key not in ("folder", "curve")} for run in runs]
    save(options.out / "scores.json", results | {"runs": scores})  # the same without the curves
    plot(results, options.out / "curves.png")
    print(f"\n{table(results)}\n\nThe curves are in {options.out / 'curves.png'}")
    if failed := [run for run in runs if "error" in run]:
        sys.exit(f"error: {len(failed)} of the runs failed: see {failed[0]['folder']}/output.txt")


def plan(options: Options, versions: dict[str, str]) -> list[Job]:
    """Every run. A folder is named by a hash of all that its result depends on."""
    if min(options.seeds, options.evaluations, 1 if options.jobs is None else options.jobs) < 1:
        sys.exit("error: --seeds, --evaluations and --jobs must be at least 1")
    if options.total_timesteps is not None and not 1 <= options.total_timesteps < math.inf:
        sys.exit("error: --total-timesteps must be a number of at least 1")
    if len(options.targets) not in (0, len(options.tasks)):
        sys.exit("error: --targets needs one score for each of --tasks")
    if not all(0 < len(set(x)) == len(x) for x in (options.tasks, options.variants)):
        sys.exit("error: --tasks and --variants each need at least one entry, and none twice")
    jobs = []
    for task, variant in itertools.product(options.tasks, options.variants):
        if not (steps := int(options.total_timesteps or SUITE.get(task, {}).get("steps", 0))):
            sys.exit(f"error: the suite has no budget for {task}: give --total-timesteps")
        script, runner, flags = read_variant(variant, options.flags, task)
        code = local_code(script, [task.partition(":")[0]] if ":" in task else [])
        if runner:
            code |= runner_code()
        most = options.seeds if options.total_timesteps else SUITE[task].get("seeds", options.seeds)
        for seed in range(options.first_seed, options.first_seed + min(options.seeds, most)):
            words = [f"--env-id={task}", f"--seed={seed}", f"--total-timesteps={steps}"]
            words += [f"--eval-every={steps / options.evaluations}", *flags]
            depends_on = repr([runner, words, code, versions])
            digest = hashlib.sha256(depends_on.encode()).hexdigest()[:12]
            name = re.sub(r"[^\w-]+", "_", f"{task}_{script.stem}_seed{seed}_{digest}")
            folder = options.out / name
            jobs.append(Job(task, variant, seed, steps, script, runner, words, code, folder))
    return sorted(jobs, key=lambda job: job.seed)  # so a busy minute hits every variant alike


def read_variant(variant: str, shared: str, task: str) -> tuple[Path, str | None, list[str]]:
    """The variant's file, the runner's module if one is to drive that file, and the flags."""
    try:
        name, *flags = shlex.split(variant, posix=os.name != "nt")
        is_direct = name == "python"
        if is_direct:
            name, *flags = flags
        flags = [*shlex.split(shared), *flags]
    except ValueError:
        sys.exit(f"error: the variant {variant!r} must be a script and its flags: check its quotes")
    given = {word.partition("=")[0].replace("_", "-") for word in flags}
    if taken := " and ".join(OUR_FLAGS & given):
        sys.exit(f"error: the comparison sets {taken} itself: drop it from the flags")
    if name == "auto":
        try:
            name = f"{SUITE.get(task, {}).get('script') or script_for(task)}.py"
        except KeyError:
            sys.exit(f"error: envpool has no task {task!r}: check it, or name a script for `auto`")
    if not (found := [x for x in (Path(name).expanduser(), ROOT / name) if x.is_file()]):
        sys.exit(f"error: there is no {name}: begin each variant with a script, or with `auto`")
    script = found[0].resolve()
    runner = None if is_direct else runner_of(script)
    if runner and "--script" in given:
        sys.exit("error: the comparison sets --script itself: begin the variant with that file")
    return script, runner, flags


def local_code(script: Path, modules: list[str]) -> dict[str, bytes]:
    """The script, these modules, and all that they import from beside it, here or this project."""
    code = {}
    files = [script]
    folders = [script.parent, Path.cwd(), ROOT, ROOT / "benchmarks"]
    for file in files:  # which grows as imports are found
        code[file.name] = file.read_bytes()
        modules = modules + imports_in(code[file.name])
        if any(module.partition(".")[0] == "ppo_runner" for module in modules):
            code |= runner_code()
            modules += list(RUNNERS)  # a program may have the runner drive either script
        for module, folder in itertools.product(modules, folders):
            top = folder / module.partition(".")[0]
            if top.with_suffix(".py").is_file() and top.name not in [x.stem for x in files]:
                files.append(top.with_suffix(".py"))
            # Any package but the runner is not copied, but it counts as code.
            if (top / "__init__.py").is_file() and top.name != "ppo_runner":
                text = b"".join(x.read_bytes() for x in sorted(top.rglob("*.py")))
                code[f"{top.name}.sha256"] = hashlib.sha256(text).hexdigest().encode()
    return code


def imports_in(source: bytes) -> list[str]:
    modules = []
    with suppress(SyntaxError):  # the run will report it
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                modules += [alias.name for alias in node.names]
            elif isinstance(node, ast.ImportFrom) and node.module:
                modules.append(node.module)
    return modules


def runner_code() -> dict[str, bytes]:
    files = sorted((ROOT / "ppo_runner").rglob("*.py"))
    return {file.relative_to(ROOT).as_posix(): file.read_bytes() for file in files}


def run_all(jobs: list[Job], options: Options) -> list[dict[str, Any]]:
    """Train what has no result yet. Each run takes a slot: its own cores, and perhaps a GPU."""
    count = min(options.jobs or torch.cuda.device_count() or CORES, len(jobs))
    slots: queue.Queue[int] = queue.Queue()
    for slot in range(count):
        slots.put(slot)

    def run(job: Job) -> dict[str, Any]:
        slot = slots.get()
        try:
            return train(job, slot, count)
        finally:
            slots.put(slot)

    paths = {job.folder: job.folder / "result.json" for job in jobs}
    done = {folder: json.loads(x.read_text()) for folder, x in paths.items() if x.exists()}
    missing = {job.folder: job for job in jobs if job.folder not in done}
    print(f"{len(done)} runs are done, and {len(missing)} are to train, {count} at a time")
    threads = ThreadPoolExecutor(count)
    try:
        futures = {threads.submit(run, job): job for job in missing.values()}
        for future in as_completed(futures):
            job = futures[future]
            done[job.folder] = result = future.result()
            outcome = f"failed: {result['error']}" if "error" in result else result["score"]
            tqdm.write(f"{len(done)}/{len(paths)} {job.label}: {outcome}")
            sys.stdout.flush()
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
    return [
        dict(task=x.task, variant=x.variant, seed=x.seed, folder=str(x.folder), **done[x.folder])
        for x in jobs
    ]


def train(job: Job, slot: int, slots: int) -> dict[str, Any]:
    """Run a copy of the job's code in a new folder, which gets its name once the run has ended."""
    (job.folder.parent / "unfinished").mkdir(exist_ok=True)
    draft = Path(tempfile.mkdtemp(prefix=job.folder.name, dir=job.folder.parent / "unfinished"))
    for name, text in job.code.items():
        (draft / name).parent.mkdir(parents=True, exist_ok=True)
        (draft / name).write_bytes(text)
    program = [str(draft / job.script.name)]
    if job.runner:  # without -P, modules in the working folder would come before the copies
        program = ["-P", "-m", job.runner, "--script", *program]
    command = [sys.executable, *program, *job.words, f"--run-dir={draft}"]
    env = importing_from(draft, ROOT, job.script.parent) | share_of(slot, slots)
    env["PYTHONUTF8"] = "1"
    pipes: dict[str, Any] = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    process = subprocess.Popen(command, env=env, encoding="utf-8", **pipes)
    bar = tqdm(desc=job.label, total=job.steps, position=slot, leave=False, disable=None)
    with process, bar, (draft / "output.txt").open("w", encoding="utf-8", buffering=1) as output:
        for line in process.stdout or ():
            output.write(line)
            if step := re.match(r"(?:evaluation at )?step ([\d,]+)", line):
                bar.update(min(int(step[1].replace(",", "")), job.steps) - bar.n)
    if process.returncode:
        result: dict[str, Any] = {"error": f"status {process.returncode}, {cause(draft)}"}
    elif "error" not in (result := read_run(draft, job.task)):
        save(draft / "result.json", result)  # a failure has none, so it is tried again next time
    shutil.rmtree(job.folder, ignore_errors=True)
    draft.rename(job.folder)
    return result


def cause(folder: Path) -> str:
    """The last line of words that a failed run printed, but for tyro's pointer to --help."""
    lines = re.findall(r"\w.*\w", (folder / "output.txt").read_text("utf-8"))
    return next((line for line in reversed(lines) if "help" not in line), "with no output")


def share_of(slot: int, slots: int) -> dict[str, str]:
    """The environment variables that keep a run to its slot's cores and GPU."""
    cores = str(max(1, CORES // slots))
    env = {"LOKY_MAX_CPU_COUNT": cores, "OMP_NUM_THREADS": os.getenv("OMP_NUM_THREADS") or cores}
    if gpus := torch.cuda.device_count():
        visible = os.getenv("CUDA_VISIBLE_DEVICES") or ",".join(map(str, range(gpus)))
        env["CUDA_VISIBLE_DEVICES"] = visible.split(",")[slot % gpus]
    return env


def read_run(folder: Path, task: str) -> dict[str, Any]:
    """The closing scores, and each short evaluation as [step, seconds of training, score]."""
    log = scalars(folder)
    name = "success_rate" if SUITE.get(task, {}).get("success") else "episodic_return"
    tag = f"eval/{name}"
    if tag not in log:
        return {"error": "it logged no evaluation: leave --eval-episodes above 0"}
    if "charts/SPS" not in log:
        return {"error": "it logged no speed: log charts/SPS after each iteration"}
    speeds = [event.value for event in log["charts/SPS"]]
    speeds[0] = statistics.median(speeds[1:] or speeds)  # the first iteration includes compiling
    steps = [0, *(event.step for event in log["charts/SPS"])]
    elapsed = [0, *np.cumsum(np.diff(steps) / speeds)]
    curve = []
    for event in log[tag]:
        seconds = float(np.interp(event.step, steps, elapsed))
        curve.append([event.step, round(seconds, 2), float(f"{event.value:.5g}")])
    closing = log.get(f"final/{name}", log[tag])  # another program may log only the curve
    result = {"score": float(f"{closing[-1].value:.5g}"), "curve": curve}
    # Sums of `info`, the scores on further sets of environments, and each agent's return.
    others = {tag.removeprefix("final/"): x for tag, x in log.items() if re.match("final/.+/", tag)}
    if others:
        result["others"] = {tag: float(f"{x[-1].value:.5g}") for tag, x in others.items()}
    if sampled := log.get("final/sampled_return"):
        result["sampled_return"] = float(f"{sampled[-1].value:.5g}")
    return result


if __name__ == "__main__":
    try:
        main(tyro.cli(Options, description=__doc__))
    except KeyboardInterrupt:
        sys.exit("stopped: the same command goes on from here")
