"""Steps per second of this trainer, its peers and the bare pool, on the same work.

python benchmarks/throughput.py                    # CartPole and Pendulum at the default sizes
python benchmarks/throughput.py --full             # also larger batches, HalfCheetah and Pong
python benchmarks/throughput.py --env-id Ant-v4 --num-envs 512
python benchmarks/throughput.py --runner           # also the same script under ppo_runner

The rows of this trainer time a script alone, unless their name says otherwise.
"""

import dataclasses
import importlib.util
import math
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import tyro
from common import CORES, ROOT, call, load, machine, save
from contenders import Setting, Work, at_once, best_setting, ours, peer
from matplotlib.figure import Figure

DEFAULT_SIZES = [
    Work("CartPole-v1", 1024, 8, 8, 4, iterations=32),
    Work("Pendulum-v1", 1024, 16, 16, 6, iterations=12, hidden_sizes=(128, 64)),
]
OTHER_SIZES = [
    Work("CartPole-v1", 4096, 16, 16, 2, iterations=12),
    Work("Pendulum-v1", 4096, 16, 16, 2, iterations=12),
    Work("HalfCheetah-v4", 1024, 16, 8, 4, iterations=6),
    Work("Pong-v5", 64, 32, 4, 4, iterations=3),
]
REJAX_TASKS = ["Acrobot-v1", "CartPole-v1", "Pendulum-v1"]
LABELS = {
    "defaults": "ours, defaults",
    "shared": "the same, each of --at-once runs",
    "adam": "ours, Adam in float32",
    "torchrun": "the same, by the runner under torchrun",
    "other_torchrun": "that, by the scripts of --against",
    "runner": "the first row, by the runner",
    "other": "the first row, by the scripts of --against",
    "jax": "JAX learner",
    "rejax": "Rejax",
    "rl_games": "rl_games",
    "stable_baselines3": "Stable-Baselines3",
    "pool": "bare pool",
}
NOT_PLOTTED = ["pool", "shared", "runner", "other", "other_torchrun"]
COLOURS = {"defaults": "#1f6fd0", "adam": "#1f6fd0"}


@dataclasses.dataclass
class Options:
    """Measure steps per second. The sizes apply to --env-id."""

    full: bool = False  # add larger batches, HalfCheetah and Pong
    default_sizes: bool = True  # measure CartPole and Pendulum at the default sizes
    env_id: str | None = None  # measure this envpool task instead
    num_envs: int = 1024
    num_steps: int = 16
    num_minibatches: int = 8
    update_epochs: int = 4
    hidden_sizes: tuple[int, ...] = (64, 64)
    iterations: int = 10  # in each run; the first two are left out, and a GPU gets two more
    repeats: int = 3  # runs of each contender
    runner: bool = False  # also time the script under ppo_runner, beside the script alone
    processes: int = 1  # above 1, also time the runner under torchrun with that many
    at_once: int = 1  # above 1, also run that many copies of our defaults on this one machine
    against: Path | None = None  # a folder with another version of the scripts, to run beside ours
    peers: bool = True  # also run the peers and the bare pool
    settings: Path | None = None  # an earlier --out of this machine, to reuse the peers' settings
    compile: bool = True  # whether this trainer and rl_games may compile
    out: Path = Path("runs/throughput.json")  # other works in it stay; the plot goes beside it


def rivals(work: Work, may_compile: bool) -> dict[str, tuple[str, list[Setting]]]:
    """For each that can do this work: its function, and the settings of which it gets its best."""
    import envpool

    pairs = sorted({(1, CORES), (CORES, CORES), (CORES, 1)})
    threads = [{"threads": pool, "torch_threads": torch} for pool, torch in pairs]
    compiles = [each | {"compile": on} for on in sorted({False, may_compile}) for each in threads]
    shapes = sorted({(1, CORES), (min(CORES, 4), math.ceil(CORES / 4)), (CORES, 1)})
    pools = [{"pools": count, "threads": each} for count, each in shapes]
    found: dict[str, tuple[str, list[Setting]]] = {
        "stable_baselines3": ("peers.stable_baselines3", threads),
        "rl_games": ("peers.rl_games", compiles),
    }
    flat = len(envpool.make_spec(work.env_id).gymnasium_observation_space.shape or ()) == 1
    if flat and work.batch % work.num_minibatches == 0:
        found["jax"] = "jax_peers.learner", pools
    if work.env_id in REJAX_TASKS:
        found["rejax"] = "jax_peers.rejax", [{}]
    for name in [name for name in found if not importlib.util.find_spec(name)]:
        print(f"{name} is not installed, so it is skipped")
        del found[name]
    return found | {"pool": ("contenders.bare_pool", pools)}


def compare(listed: Work, options: Options, gpu: bool) -> dict[str, Any]:
    on_gpu = dataclasses.replace(listed, device="cuda", iterations=listed.iterations + 2)
    work = on_gpu if gpu else listed
    flags = ["--no-bf16", "--optimizer=adam", "--compile" if options.compile else "--no-compile"]
    entrants: dict[str, Callable[[], Any]] = {"adam": partial(call, ours, work, flags)}
    if options.processes > 1:
        entrants["torchrun"] = partial(call, ours, work, flags, options.processes)
    others = rivals(work, options.compile) if options.peers else {}
    usual = flags  # the larger workloads are run with Adam only
    if listed not in OTHER_SIZES:
        usual = flags[2:]
        entrants["defaults"] = partial(call, ours, work, usual)
        if options.at_once > 1:
            entrants["shared"] = partial(call, at_once, work, usual, options.at_once)
    if options.runner:
        entrants["runner"] = partial(call, ours, work, usual, 1, ROOT, True)
    if options.against:
        entrants["other"] = partial(call, ours, work, usual, 1, options.against.resolve())
        if options.processes > 1:
            entrants["other_torchrun"] = partial(
                call, ours, work, flags, options.processes, options.against.resolve()
            )
    chosen: dict[str, Setting] = {}
    earlier = load(options.settings).get("tasks", {}).get(work.name, {}) if options.settings else {}
    for name, (who, settings) in others.items():
        if setting := earlier.get("contenders", {}).get(name, {}).get("setting"):
            chosen[name] = setting
            continue
        print(f"  choosing settings for {name}", flush=True)
        chosen[name] = call(best_setting, work, who, settings) if settings != [{}] else {}
    entrants |= {name: partial(call, peer, work, others[name][0], chosen[name]) for name in others}
    rounds = []
    for number in range(1, options.repeats + 1):  # they take turns, so a noisy minute hits everyone
        print(f"  round {number} of {options.repeats}", flush=True)
        rounds.append({name: run() for name, run in entrants.items()})
    results = {}
    for name in entrants:
        rates = [turn[name]["steps_per_second"] for turn in rounds]
        typical = rounds[rates.index(statistics.median_low(rates))][name]
        summary = {"steps_per_second": statistics.median(rates), "runs": rates}
        results[name] = typical | summary | {"setting": chosen.get(name)}
    return {"work": dataclasses.asdict(work), "contenders": results}


def table(results: dict[str, Any]) -> str:
    speeds = [
        "| workload | contender | steps/s: median (range) | first row ÷ it |",
        "|---" * 4 + "|",
    ]
    shares = ["| workload | waiting for the pools | acting | updating |", "|---" * 4 + "|"]
    for name, task in results["tasks"].items():
        names = [who for who in LABELS if who in task["contenders"]]
        ours = task["contenders"][names[0]]
        for who in names:
            rate = task["contenders"][who]["steps_per_second"]
            runs = task["contenders"][who]["runs"]
            spread = f"{rate:,.0f} ({min(runs):,.0f} to {max(runs):,.0f})"
            cells = [name * (who == names[0]), LABELS[who], spread]
            speeds.append(f"| {' | '.join(cells)} | {ours['steps_per_second'] / rate:.2f} |")
        phases = ours["seconds_per_iteration"].values()
        shares.append(f"| {name} | {' | '.join(f'{x / sum(phases):.0%}' for x in phases)} |")
    return "\n".join([*speeds, "", *shares])


def plot(results: dict[str, Any], path: Path) -> None:
    tasks = results["tasks"]
    rows = math.ceil(len(tasks) / 3)
    figure = Figure(figsize=(2 + 2.8 * min(3, len(tasks)), 0.4 + 2.2 * rows), layout="constrained")
    names = [who for who in LABELS if any(who in task["contenders"] for task in tasks.values())]
    names = [who for who in names if who not in NOT_PLOTTED]
    for place, (name, task) in enumerate(tasks.items()):
        axes = figure.add_subplot(rows, min(3, len(tasks)), place + 1)
        for row, who in enumerate(names):
            if result := task["contenders"].get(who):
                rate = result["steps_per_second"] / 1000
                runs = [run / 1000 for run in result["runs"]]
                axes.barh(row, rate, color=COLOURS.get(who, "#999999"))
                axes.plot([min(runs), max(runs)], [row, row], color="black", linewidth=1)
                axes.text(max(runs), row, f" {rate:.3g}", va="center")
        pool = task["contenders"].get("pool")
        caption = f"\nbare pool: {pool['steps_per_second'] / 1000:,.1f}" if pool else ""
        axes.set_title(name + caption, fontsize=10)
        axes.set_yticks(range(len(names)), [LABELS[who] * (place % 3 == 0) for who in names])
        axes.set(xmargin=0.25, ylim=(len(names) - 0.5, -0.5))
        axes.spines[["top", "right"]].set_visible(False)
    about = results["machine"]
    hardware = f"{about['cores']} cores of {about['cpu']}, {about['gpu'] or 'no GPU'}"
    figure.supxlabel(f"thousand steps per second: median and range, on {hardware}", fontsize=10)
    figure.savefig(path, dpi=100)


def main(options: Options) -> None:
    if options.iterations <= 2 or options.repeats < 1:
        raise SystemExit("error: --iterations must be above 2, and --repeats at least 1")
    if options.against and not (options.against / "ppo_discrete.py").is_file():
        raise SystemExit(f"error: {options.against} has no ppo_discrete.py: check --against")
    results: dict[str, Any] = {"tasks": {}} | load(options.out) | {"machine": machine()}
    works = DEFAULT_SIZES * options.default_sizes + OTHER_SIZES * options.full
    if options.env_id:
        sizes = [field.name for field in dataclasses.fields(Work) if field.name != "device"]
        works = [Work(**{name: getattr(options, name) for name in sizes})]
    for work in works:
        print(f"measuring {work.name}", flush=True)
        results["tasks"][work.name] = compare(work, options, bool(results["machine"]["gpu"]))
        save(options.out, results)
    print(table(results))
    plot(results, options.out.with_suffix(".png"))


if __name__ == "__main__":
    main(tyro.cli(Options))
