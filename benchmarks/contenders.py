"""Measure one contender on one piece of work, in a process of its own."""

import dataclasses
import itertools
import json
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

from common import CORES, ROOT, run, scalars, script_for

WARM_UP = 2  # iterations left out of every contender's rate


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


def measure(work: Work, contender: str, env: Any = None, **setting: Any) -> dict[str, Any]:
    """`steps_per_second`, `first_update_seconds`, `peak_mb`, and for ours the time by phase."""
    job = json.dumps([dataclasses.asdict(work), contender, setting])
    with tempfile.TemporaryDirectory() as folder:
        return json.loads(run([__file__, job], cwd=folder, env=env).splitlines()[-1])


def rate(work: Work, ends: list[float]) -> float:
    """Steps over wall time, from the end of the warm-up to the end of the last iteration."""
    assert len(ends) == work.iterations, f"{len(ends)} iterations were reported"
    return work.batch * (len(ends) - WARM_UP) / (ends[-1] - ends[WARM_UP - 1])


def ours(work: Work, flags: list[str], processes: int = 1) -> dict[str, Any]:
    """Run the script as a user does, and read its TensorBoard log."""
    sizes = ["env_id", "num_envs", "num_steps", "num_minibatches", "update_epochs"]
    command: list[Any] = [ROOT / f"{script_for(work.env_id)}.py", *flags]
    command += [f"--{name.replace('_', '-')}={getattr(work, name)}" for name in sizes]
    command += ["--hidden-sizes", *work.hidden_sizes, "--eval-episodes=0", "--run-dir=run"]
    command += [f"--total-timesteps={work.batch * work.iterations}"]
    command += ["--no-cuda"] if work.device == "cpu" else []
    launcher = ["-m", "torch.distributed.run", f"--nproc-per-node={processes}"]
    started = time.time()
    run(launcher + command if processes > 1 else command)
    log = scalars("run")
    ends = [event.wall_time for event in log["charts/SPS"]]
    phases = {
        phase: statistics.mean(event.value for event in log[f"time/{phase}"][WARM_UP:])
        for phase in ["env", "policy", "update"]
    }
    first = {"first_update_seconds": ends[0] - started}
    return first | {"steps_per_second": rate(work, ends), "seconds_per_iteration": phases}


def bare_pool(work: Work, pools: int, threads: int) -> list[float]:
    """Random actions and no learning."""
    import envpool
    import numpy as np
    from peers import pool_options

    from ppo_discrete import polite_threads

    options, shares = (
        pool_options(work.env_id, threads),
        np.array_split(range(work.num_envs), pools),
    )
    with polite_threads():  # the ceiling gets whatever helps our pools
        made = [envpool.make_gymnasium(work.env_id, num_envs=len(ids), **options) for ids in shares]
    samples = np.stack([made[0].action_space.sample() for _ in range(work.num_envs + 1009)])
    offsets, ends = itertools.cycle(np.random.default_rng(0).permutation(1009)), []
    for pool in made:
        pool.reset()
    for _ in range(work.iterations):
        for _ in range(work.num_steps):
            for pool, ids, offset in zip(made, shares, offsets, strict=False):
                pool.send(samples[offset : offset + len(ids)])
            for pool in made:
                pool.recv()
        ends.append(time.time())
    return ends


def other(work: Work, name: str, torch_threads: int = len(CORES), **setting: Any) -> dict[str, Any]:
    started = time.time()
    import peers
    import torch

    torch.set_num_threads(torch_threads)
    ends = (bare_pool if name == "pool" else getattr(peers, name))(work, **setting)
    return {"steps_per_second": rate(work, ends), "first_update_seconds": ends[0] - started}


def main() -> None:
    sizes, name, setting = json.loads(sys.argv[1])
    if name == "ours":
        result = ours(Work(**sizes), **setting)
        kilobytes = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss
    else:
        result = other(Work(**sizes), name, **setting)
        kilobytes = int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])
    print("\n" + json.dumps(result | {"peak_mb": kilobytes / 1024}))


if __name__ == "__main__":
    main()
