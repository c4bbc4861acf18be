"""A piece of work that every contender does alike, and how each is measured on it."""

import dataclasses
import importlib
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
from common import CORES, ROOT, importing_from, python, runner_of, scalars, script_for

SIZES = ["env_id", "num_envs", "num_steps", "num_minibatches", "update_epochs"]
Setting = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Work:
    env_id: str
    num_envs: int
    num_steps: int
    num_minibatches: int
    update_epochs: int
    iterations: int
    hidden_sizes: tuple[int, ...] = (64, 64)
    device: str = "cpu"

    @property
    def batch(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def warm_up(self) -> int:
        """Iterations left out of every contender's rate. A GPU records graphs in its fourth."""
        return 4 if self.device == "cuda" else 2

    @property
    def name(self) -> str:
        return f"{self.env_id}, {self.num_envs} × {self.num_steps}"

    @property
    def has_images(self) -> bool:
        """Then every contender uses the Nature network, and not `hidden_sizes`."""
        import envpool

        return len(envpool.make_spec(self.env_id).gymnasium_observation_space.shape or ()) == 3

    def rate(self, ends: list[float]) -> float:
        """Steps over wall time, from the end of the warm-up to the end of the last iteration."""
        assert len(ends) == self.iterations, f"{len(ends)} iterations were reported"
        return self.batch * (len(ends) - self.warm_up) / (ends[-1] - ends[self.warm_up - 1])


def pool_options(env_id: str, threads: int) -> dict[str, Any]:
    import envpool

    atari = hasattr(envpool.make_spec(env_id).config, "noop_max")
    return {"num_threads": threads} | dict.fromkeys(["episodic_life", "reward_clip"] * atari, True)


def make_pools(env_id: str, num_envs: int, count: int, threads: int, seed: int = 0) -> list[Any]:
    """Pools whose threads are scheduled as the trainer's are."""
    import envpool

    from ppo_discrete import background_workers

    options = pool_options(env_id, threads)
    sizes = [len(range(i, num_envs, count)) for i in range(count)]
    with background_workers():
        return [
            envpool.make_gymnasium(env_id, num_envs=size, seed=seed + i * num_envs, **options)
            for i, size in enumerate(sizes)
        ]


def ours(
    work: Work, flags: list[str], processes: int = 1, scripts: Path = ROOT, runner: bool = False
) -> dict[str, Any]:
    """Run the script as a user does, alone or under the runner, and read its TensorBoard log."""
    words = [*program(work, processes, scripts, runner), *flags, *flags_for(work)]
    started = time.time()
    # The runner imports the script in `scripts`. If that folder has no runner, ours is used.
    python(*words, "--run-dir=run", env=importing_from(scripts, ROOT))
    log = scalars("run")
    ends = [event.wall_time for event in log["charts/SPS"]]
    phases = {
        phase: statistics.mean(event.value for event in log[f"time/{phase}"][work.warm_up :])
        for phase in ["env", "policy", "update"]
    }
    first = {"first_update_seconds": ends[0] - started}
    return first | {"steps_per_second": work.rate(ends), "seconds_per_iteration": phases}


def program(
    work: Work, processes: int = 1, scripts: Path = ROOT, runner: bool = False
) -> list[object]:
    """The words after `python` that start the trainer. Several processes need the runner."""
    script = scripts / f"{script_for(work.env_id)}.py"
    module = runner_of(script)  # a script that no runner drives works under torchrun by itself
    words: list[object] = [script]
    if module and (runner or processes > 1):
        words = ["-m", module]
    if processes > 1:
        return ["-m", "torch.distributed.run", f"--nproc-per-node={processes}", *words]
    return words


def flags_for(work: Work) -> list[object]:
    words: list[object] = [f"--{name.replace('_', '-')}={getattr(work, name)}" for name in SIZES]
    words += [] if work.has_images else ["--hidden-sizes", *work.hidden_sizes]
    words += ["--eval-episodes=0", f"--total-timesteps={work.batch * work.iterations}"]
    return words + (["--no-cuda"] if work.device == "cpu" else [])


def at_once(work: Work, flags: list[str], count: int) -> dict[str, Any]:
    """The rate of each of several runs that share the machine, while all of them are training."""
    longer = dataclasses.replace(work, iterations=2 * work.iterations)
    words = [*program(work), *flags, *flags_for(longer)]
    folders = [f"run{i}" for i in range(count)]
    with ThreadPoolExecutor(count) as threads:
        list(threads.map(lambda folder: python(*words, f"--run-dir={folder}"), folders))
    runs = [[event.wall_time for event in scalars(x)["charts/SPS"]] for x in folders]
    start = max(ends[work.warm_up - 1] for ends in runs)
    stop = min(ends[-1] for ends in runs)
    if stop <= start:
        raise SystemExit("error: the runs did not overlap: raise --iterations")
    # How many iterations each run had done at the two times.
    done = [np.interp([start, stop], ends, range(len(ends))) for ends in runs]
    return {"steps_per_second": work.batch * float(np.diff(done).mean()) / (stop - start)}


def bare_pool(work: Work, pools: int, threads: int) -> list[float]:
    """Random actions and no learning. Returns the time at which each iteration ended."""
    made = make_pools(work.env_id, work.num_envs, pools, threads)
    sizes = [len(pool.reset()[1]["env_id"]) for pool in made]
    samples = np.stack([made[0].action_space.sample() for _ in range(work.num_envs + 1009)])
    offsets = itertools.cycle(np.random.default_rng(0).permutation(1009))
    ends = []
    for _ in range(work.iterations):
        for _ in range(work.num_steps):
            for pool, size, offset in zip(made, sizes, offsets, strict=False):
                pool.send(samples[offset : offset + size])
            for pool in made:
                pool.recv()
        ends.append(time.time())
    return ends


def peer(work: Work, name: str, setting: Setting) -> dict[str, Any]:
    """Run `module.function` with the tuning of the process that the trainer gives itself."""
    import torch

    from ppo_discrete import tune_process

    tune_process()
    setting = dict(setting)
    torch.set_num_threads(setting.pop("torch_threads", CORES))
    precision = "bf16" if setting.pop("onednn", False) else "ieee"  # float32 either way: see below
    torch.backends.mkldnn.matmul.fp32_precision = precision  # type: ignore[attr-defined]
    module, function = name.split(".")
    ends = getattr(importlib.import_module(module), function)(work, **setting)
    return {"steps_per_second": work.rate(ends)}


def best_setting(work: Work, name: str, settings: list[Setting]) -> Setting:
    """The fastest in a short trial. A torch peer is then also offered the trainer's products."""
    import torch

    short = dataclasses.replace(work, iterations=work.warm_up + max(1, work.iterations // 4))

    def speed(setting: Setting) -> float:
        torch.compiler.reset()
        return peer(short, name, setting)["steps_per_second"]

    speeds = [speed(setting) for setting in settings]
    best = settings[speeds.index(max(speeds))]
    cpu = torch.cpu.get_capabilities()  # without AMX, that switch changes the library, not the type
    if "torch_threads" in best and cpu.get("avx512_bf16") and not cpu.get("amx_bf16"):
        other = best | {"onednn": True}
        return other if speed(other) > max(speeds) else best
    return best
