"""Steps per second of this trainer, of the bare pool and of the peers, on the same work.

python benchmarks/throughput.py                    # both scripts with their defaults: two minutes
python benchmarks/throughput.py --env-id Ant-v4    # another envpool task, with its defaults
python benchmarks/throughput.py --peers            # also every peer that is installed
python benchmarks/throughput.py --peers --full     # also larger batches, HalfCheetah and Pong

It uses a GPU if there is one. "Ours" is a script alone, unless a row's name says otherwise.
"""

import dataclasses
import importlib.util
import math
import statistics
import tempfile
import warnings
from collections.abc import Callable
from contextlib import chdir, closing
from functools import partial
from pathlib import Path
from typing import Any

import tyro
from common import CORES, ROOT, call, import_script, load, machine, save
from contenders import SIZES, Setting, Work, at_once, best_setting, ours, peer
from throughput_report import label, plot, table

import ppo_discrete

DEFAULT_TASKS = ["CartPole-v1", "Pendulum-v1"]
LARGE_WORKS = [
    Work("CartPole-v1", 4096, 16, 16, 2, iterations=12),
    Work("Pendulum-v1", 4096, 16, 16, 2, iterations=12),
    Work("HalfCheetah-v4", 1024, 16, 8, 4, iterations=6),
    Work("Pong-v5", 64, 32, 4, 4, iterations=3),
]
REJAX_TASKS = ["Acrobot-v1", "CartPole-v1", "Pendulum-v1"]


@dataclasses.dataclass
class Options:
    """Measure steps per second. A size that is None is the script's default for the task."""

    env_id: str | None = None  # measure this envpool task, in place of CartPole and Pendulum
    num_envs: int | None = None
    num_steps: int | None = None
    num_minibatches: int | None = None
    update_epochs: int | None = None
    hidden_sizes: tuple[int, ...] | None = None
    iterations: int | None = None  # in each run. None: 600,000 steps of a cheap task, or else 8
    peers: bool = False  # also run the peers that are installed, and ours with their optimiser
    repeats: int | None = None  # runs of each contender. None: 3 with --peers, or else 1
    full: bool = False  # add larger batches, HalfCheetah and Pong
    default_sizes: bool = True  # measure CartPole and Pendulum at the default sizes
    runner: bool = False  # also time the script under ppo_runner, beside the script alone
    processes: int = 1  # above 1, also time the runner under torchrun with that many
    at_once: int = 1  # above 1, also run that many copies of our defaults on this one machine
    against: Path | None = None  # a folder with another version of the scripts, to run beside ours
    settings: Path | None = None  # an earlier --out of this machine, to reuse the peers' settings
    compile: bool = True  # whether this trainer and rl_games may compile
    out: Path = Path("runs/throughput.json")  # other works in it stay; a plot goes beside it

    def given_sizes(self) -> dict[str, Any]:
        sizes = {name: getattr(self, name) for name in [*SIZES, "hidden_sizes"]}
        return {name: x for name, x in sizes.items() if x is not None and name != "env_id"}


def main(options: Options) -> None:
    repeats = (3 if options.peers else 1) if options.repeats is None else options.repeats
    if repeats < 1 or (options.iterations is not None and options.iterations <= 2):
        raise SystemExit("error: --iterations must be above 2, and --repeats at least 1")
    if options.against and not (options.against / "ppo_discrete.py").is_file():
        raise SystemExit(f"error: {options.against} has no ppo_discrete.py: check --against")
    warnings.filterwarnings("ignore", ".*precision lowered")  # Gymnasium's, on envpool's bounds
    tasks = [options.env_id] if options.env_id else DEFAULT_TASKS * options.default_sizes
    works = [work_for(task, options) for task in tasks] + LARGE_WORKS * options.full
    about = machine()
    results: dict[str, Any] = {"tasks": {}} | load(options.out) | {"machine": about}
    print(f"{about['cores']} cores of {about['cpu']}, {about['gpu'] or 'no GPU'}", flush=True)
    for work in works:
        print(f"\n{work.name}: the first run may take a minute to compile", flush=True)
        results["tasks"][work.name] = compare(work, options, repeats, bool(about["gpu"]))
        save(options.out, results)
    print("\n" + table({"tasks": {work.name: results["tasks"][work.name] for work in works}}))
    if options.peers:
        plot(results, options.out.with_suffix(".png"))


def work_for(env_id: str, options: Options) -> Work:
    """The sizes that the task's script would choose, around those that were given."""
    script: Any = ppo_discrete
    try:
        family = script.family_of(script.Args(env_id=env_id), None)
        script.require(family, "only envpool's tasks can be timed here: see features.py")
        script = import_script(env_id)
        args = script.checked(script.Args(env_id=env_id, **options.given_sizes()))
        with closing(script.Envs(partial(script.build_envs, args), 1, 0)) as envs:
            args = script.with_defaults(args, envs.task, family)
    except script.RunError as error:
        raise SystemExit(f"error: {error}") from None
    is_cheap = family in ("classic_control", "toy_text")
    iterations = max(8, is_cheap * 600_000 // (args.num_envs * args.num_steps))
    sizes = {name: getattr(args, name) for name in [*SIZES, "hidden_sizes"]}
    return Work(**sizes, iterations=options.iterations or iterations)


def compare(listed: Work, options: Options, repeats: int, gpu: bool) -> dict[str, Any]:
    on_gpu = dataclasses.replace(listed, device="cuda", iterations=listed.iterations + 2)
    work = on_gpu if gpu else listed
    entrants = our_runs(work, options, is_large=listed in LARGE_WORKS)
    others = rivals(work, options.compile) if options.peers else {}
    chosen: dict[str, Setting] = {}
    earlier = load(options.settings).get("tasks", {}).get(work.name, {}) if options.settings else {}
    for name, (who, settings) in others.items():
        chosen[name] = earlier.get("contenders", {}).get(name, {}).get("setting") or {}
        if not chosen[name] and settings != [{}]:
            print(f"  choosing settings for {name}", flush=True)
            chosen[name] = call(best_setting, work, who, settings)
        entrants[name] = partial(call, peer, work, who, chosen[name])
    entrants["pool"] = partial(bare_pool, work)

    runs: dict[str, list] = {name: [] for name in entrants}
    for _ in range(repeats):  # they take turns, so that a noisy minute hits everyone
        for name, run in entrants.items():
            runs[name].append(run())
            rate = runs[name][-1]["steps_per_second"]
            print(f"  {rate:>10,.0f} steps/s  {label(name, options.compile)}", flush=True)
    results = {}
    for name in entrants:
        rates = [run["steps_per_second"] for run in runs[name]]
        typical = runs[name][rates.index(statistics.median_low(rates))]
        summary = {"steps_per_second": statistics.median(rates), "runs": rates}
        results[name] = {"setting": chosen.get(name)} | typical | summary
    return {"work": dataclasses.asdict(work), "compiled": options.compile, "contenders": results}


def our_runs(work: Work, options: Options, is_large: bool) -> dict[str, Callable[[], Any]]:
    """The rows of this trainer. A large workload is run only with the peers' optimiser."""
    usual = ["--compile" if options.compile else "--no-compile"]
    as_peers = [*usual, "--no-bf16", "--optimizer=adam"]
    runs: dict[str, Callable[[], Any]] = {}
    if is_large:
        usual = as_peers
    else:
        runs["given" if options.given_sizes() else "defaults"] = partial(call, ours, work, usual)
    if options.against:
        runs["other"] = partial(call, ours, work, usual, 1, options.against.resolve())
    if options.runner:
        runs["runner"] = partial(call, ours, work, usual, 1, ROOT, True)
    if options.at_once > 1 and not is_large:
        runs["shared"] = partial(call, at_once, work, usual, options.at_once)
    if is_large or options.peers or options.processes > 1:
        runs["adam"] = partial(call, ours, work, as_peers)
    if options.processes > 1:
        runs["torchrun"] = partial(call, ours, work, as_peers, options.processes)
        if options.against:
            other = options.against.resolve()
            runs["other_torchrun"] = partial(call, ours, work, as_peers, options.processes, other)
    return runs


def rivals(work: Work, may_compile: bool) -> dict[str, tuple[str, list[Setting]]]:
    """For each peer that can do this work: its function, and the settings to choose from."""
    import envpool

    pairs = sorted({(1, CORES), (CORES, CORES), (CORES, 1)})
    threads = [{"threads": pool, "torch_threads": torch} for pool, torch in pairs]
    compiles = [each | {"compile": on} for on in sorted({False, may_compile}) for each in threads]
    found: dict[str, tuple[str, list[Setting]]] = {
        "stable_baselines3": ("peers.stable_baselines3", threads),
        "rl_games": ("peers.rl_games", compiles),
    }
    flat = len(envpool.make_spec(work.env_id).gymnasium_observation_space.shape or ()) == 1
    if flat and work.batch % work.num_minibatches == 0 and may_compile:
        found["jax"] = "jax_peers.learner", pool_settings()
    if work.env_id in REJAX_TASKS and may_compile:
        found["rejax"] = "jax_peers.rejax", [{}]
    for name in [name for name in found if not importlib.util.find_spec(name)]:
        print(f"  {name} is not installed, so it is skipped")
        del found[name]
    return found


def pool_settings() -> list[Setting]:
    shapes = sorted({(1, CORES), (min(CORES, 4), math.ceil(CORES / 4)), (CORES, 1)})
    return [{"pools": count, "threads": each} for count, each in shapes]


def bare_pool(work: Work) -> dict[str, Any]:
    """It runs in this process, since starting another would take longer than the work."""
    with tempfile.TemporaryDirectory() as folder, chdir(folder):  # some simulators leave files
        runs = [(peer(work, "contenders.bare_pool", x), x) for x in pool_settings()]
    best, setting = max(runs, key=lambda run: run[0]["steps_per_second"])
    return best | {"setting": setting}


if __name__ == "__main__":
    main(tyro.cli(Options))
