"""Steps per second of this trainer, its peers and the bare pool, on the same work.

python benchmarks/throughput.py                    # CartPole and HalfCheetah
python benchmarks/throughput.py --full             # also Pendulum, Pong and the sweep
python benchmarks/throughput.py --env-id Ant-v4 --num-envs 512
"""

import dataclasses
import importlib.util
import math
import os
import statistics
import tempfile
from pathlib import Path
from typing import Any

import tyro
from common import CORES, machine, save
from contenders import WARM_UP, Work, measure
from throughput_report import plot, table

WORKS = [
    Work("CartPole-v1", 4096, 16, 16, 2, iterations=20),
    Work("HalfCheetah-v4", 1024, 16, 8, 4, iterations=8),
    Work("Pendulum-v1", 4096, 16, 16, 2, iterations=20),
    Work("Pong-v5", 64, 32, 4, 4, iterations=4),
]
SWEEP = [64, 512, 4096, 40_960, 65_536]
Setting = dict[str, Any]


@dataclasses.dataclass
class Options:
    """Measure steps per second. The sizes apply to --env-id."""

    full: bool = False  # add Pendulum, Pong and the sweep over the number of environments
    env_id: str | None = None  # measure this envpool task instead
    num_envs: int = 1024
    num_steps: int = 16
    num_minibatches: int = 8
    update_epochs: int = 4
    hidden_sizes: tuple[int, ...] = (64, 64)
    iterations: int = 10  # in each run; the first two are left out of the rate
    repeats: int = 3  # runs of each contender
    processes: int = 1  # above 1, also run this trainer under torchrun with that many
    peers: bool = True  # run the peers, the bare pool and the eager trainer too
    out: Path = Path("runs/throughput.json")  # the plot goes beside it


def contenders(options: Options) -> dict[str, tuple[str, list[Setting]]]:
    """For each name: who runs, and the settings of which it gets its best."""
    found: dict[str, tuple[str, list[Setting]]] = {"compiled": ("ours", [{"flags": []}])}
    if options.processes > 1:
        found["torchrun"] = "ours", [{"flags": [], "processes": options.processes}]
    if not options.peers:
        return found
    found["eager"] = "ours", [{"flags": ["--no-compile", "--no-bf16"]}]
    n = len(CORES)
    pairs = sorted({(1, n), (n, n), (n, 1)})
    threads = [{"threads": pool, "torch_threads": torch} for pool, torch in pairs]
    with_compile = [setting | {"compile": False} for setting in threads]
    with_compile += [threads[0] | {"compile": True}]
    for peer, settings in [("stable_baselines3", threads), ("rl_games", with_compile)]:
        if importlib.util.find_spec(peer):
            found[peer] = peer, settings
        else:
            print(f"{peer} is not installed, so it is skipped")
    shapes = sorted({(1, n), (min(n, 4), math.ceil(n / 4)), (n, 1)})
    return found | {"pool": ("pool", [{"pools": p, "threads": t} for p, t in shapes])}


def best_setting(work: Work, who: str, settings: list[Setting]) -> Setting:
    short = dataclasses.replace(work, iterations=WARM_UP + max(1, work.iterations // 5))
    if len(settings) == 1:
        return settings[0]
    return max(settings, key=lambda setting: measure(short, who, **setting)["steps_per_second"])


def summarise(runs: list[dict[str, Any]]) -> dict[str, Any]:
    rates = [run["steps_per_second"] for run in runs]
    medians = {
        key: statistics.median(run[key] for run in runs)
        for key in ["peak_mb", "first_update_seconds"]
    }
    typical = runs[rates.index(statistics.median_low(rates))]
    return typical | medians | {"steps_per_second": statistics.median(rates), "runs": rates}


def compare(work: Work, options: Options) -> dict[str, Any]:
    entrants = contenders(options)
    chosen = {name: best_setting(work, *entrant) for name, entrant in entrants.items()}
    runs: dict[str, list[Any]] = {name: [] for name in entrants}
    with tempfile.TemporaryDirectory() as cache:
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache}
        cold = measure(dataclasses.replace(work, iterations=WARM_UP + 1), "ours", env, flags=[])
        for _ in range(options.repeats):  # interleaved, so that a noisy minute hits everyone
            for name, (who, _) in entrants.items():
                runs[name].append(
                    measure(work, who, env if who == "ours" else None, **chosen[name])
                )
    results = {name: summarise(runs[name]) | {"setting": chosen[name]} for name in entrants}
    first = {"cold_first_update_seconds": cold["first_update_seconds"]}
    return first | {"work": dataclasses.asdict(work), "contenders": results}


def sweep(device: str, repeats: int) -> dict[int, Any]:
    """CartPole at each size, in minibatches of 4096 rows where a batch has that many."""
    runs: dict[int, list[Any]] = {n: [] for n in SWEEP}
    for _ in range(repeats):
        for n in SWEEP:
            iterations = WARM_UP + min(200, max(3, 65_536 // n))
            work = Work("CartPole-v1", n, 16, max(1, n // 256), 2, iterations, device=device)
            runs[n].append(measure(work, "ours", flags=[]))
    return {n: summarise(runs[n]) for n in SWEEP}


def main(options: Options) -> None:
    if options.iterations <= WARM_UP or options.repeats < 1:
        raise SystemExit(f"error: --iterations must be above {WARM_UP}, and --repeats at least 1")
    results: dict[str, Any] = {"machine": machine(), "tasks": {}}
    device = "cuda" if results["machine"]["gpu"] else "cpu"
    works = WORKS if options.full else WORKS[:2]
    if options.env_id:
        sizes = [field.name for field in dataclasses.fields(Work) if field.name != "device"]
        works = [Work(**{name: getattr(options, name) for name in sizes})]
    for work in works:
        print(f"measuring {work.env_id}", flush=True)
        results["tasks"][work.env_id] = compare(dataclasses.replace(work, device=device), options)
        save(options.out, results)
    if options.full:
        results["sweep"] = sweep(device, options.repeats)
        save(options.out, results)
    print(table(results))
    plot(results, options.out.with_suffix(".png"))


if __name__ == "__main__":
    main(tyro.cli(Options))
