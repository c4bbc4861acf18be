"""Steps per second of this trainer, its peers and the bare pool, on the same work, in float32.

python benchmarks/throughput.py                    # CartPole and HalfCheetah
python benchmarks/throughput.py --full             # also Pendulum, Pong and other shapes
python benchmarks/throughput.py --env-id Ant-v4 --num-envs 512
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
from common import load, machine, save
from contenders import Setting, best_setting, ours, peer
from throughput_report import plot, table
from work import WARM_UP, Work
from worker import CORES, call

WORKS = [
    Work("CartPole-v1", 4096, 16, 16, 2, iterations=14),
    Work("HalfCheetah-v4", 1024, 16, 8, 4, iterations=6),
    Work("Pendulum-v1", 4096, 16, 16, 2, iterations=14),
    Work("Pong-v5", 64, 32, 4, 4, iterations=3),
    Work("Acrobot-v1", 1024, 32, 16, 4, iterations=10),
    Work("CartPole-v1", 40_960, 16, 160, 2, iterations=3),
]
REJAX_TASKS = ["Acrobot-v1", "CartPole-v1", "Pendulum-v1"]


@dataclasses.dataclass
class Options:
    """Measure steps per second. The sizes apply to --env-id."""

    full: bool = False  # add Pendulum, Pong, Acrobot and ten times the environments
    env_id: str | None = None  # measure this envpool task instead
    num_envs: int = 1024
    num_steps: int = 16
    num_minibatches: int = 8
    update_epochs: int = 4
    hidden_sizes: tuple[int, ...] = (64, 64)
    iterations: int = 10  # in each run; the first two are left out of the rate
    repeats: int = 3  # runs of each contender
    processes: int = 1  # above 1, also run this trainer under torchrun with that many
    peers: bool = True  # run the peers, the bare pool, and Muon where that is our default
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


def compare(work: Work, options: Options) -> dict[str, Any]:
    flags = ["--no-bf16", "--optimizer=adam", "--compile" if options.compile else "--no-compile"]
    entrants: dict[str, Callable[[], Any]] = {"adam": partial(call, ours, work, flags)}
    if options.processes > 1:
        entrants["torchrun"] = partial(call, ours, work, flags, options.processes)
    others = rivals(work, options.compile) if options.peers else {}
    if others:
        entrants["muon"] = partial(call, ours, work, [*flags, "--optimizer=muon"])
    chosen: dict[str, Setting] = {}
    for name, (who, settings) in others.items():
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


def main(options: Options) -> None:
    if options.iterations <= WARM_UP or options.repeats < 1:
        raise SystemExit(f"error: --iterations must be above {WARM_UP}, and --repeats at least 1")
    results: dict[str, Any] = {"tasks": {}} | load(options.out) | {"machine": machine()}
    device = "cuda" if results["machine"]["gpu"] else "cpu"
    works = WORKS if options.full else WORKS[:2]
    if options.env_id:
        sizes = [field.name for field in dataclasses.fields(Work) if field.name != "device"]
        works = [Work(**{name: getattr(options, name) for name in sizes})]
    for work in works:
        print(f"measuring {work.name}", flush=True)
        results["tasks"][work.name] = compare(dataclasses.replace(work, device=device), options)
        save(options.out, results)
    print(table(results))
    plot(results, options.out.with_suffix(".png"))


if __name__ == "__main__":
    main(tyro.cli(Options))
