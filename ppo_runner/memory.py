"""Refusing a run that would not fit in memory, before the system kills it."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

import optree
import psutil
import torch

from ppo_runner.distributed import local_world_size, world_size
from ppo_runner.extension import Info
from ppo_runner.machine import return_free_memory


def check_fits(runner: Any, args: Any, saved_task: Info, make_envs: Any) -> None:
    """Estimate what the environments, the rollout and the networks take on each rank."""
    script = runner.script
    ranks = world_size()
    script.require(
        args.num_envs >= ranks, f"each of {ranks} processes needs an environment: raise --num-envs"
    )
    with torch.device("meta"):  # its tensors have shapes, but take no memory
        task = runner.Task.from_saved(optree.tree_map(on_meta, saved_task))
        networks = runner.build_networks(args, task)
    on_gpu = script.pick_device(args) == "cuda"
    room = free_gpu_memory() if on_gpu else free_memory()

    # A row of the rollout takes these bytes, with the copies that the normalisers work on.
    has_floats = any(image["low"].dtype != torch.uint8 for image in task.images)
    row_bytes = 20 * task.vector_size + (8 if has_floats else 2) * sum(task.pixels) + 128
    envs = args.num_envs / ranks
    rollout_share = envs * (args.num_steps + 1) * row_bytes / room
    env_share = 0.0 if make_envs else envs * bytes_per_env(runner, args) / free_memory()
    share = max(rollout_share, env_share) if on_gpu else rollout_share + env_share
    fewer = int(0.4 * args.num_envs / share)  # which leaves room for the networks
    fix = f"--num-envs {fewer} --num-steps {args.num_steps} fits"
    if not fewer or args.num_steps > max(args.num_envs, 1024):
        fix = "lower --num-steps"
    script.require(share <= 0.85, f"the environments and their rollout do not fit in memory: {fix}")

    # Training holds about 16 copies of each weight, and 3 of each activation of a minibatch.
    weights = list(networks.parameters())
    activations = sum(len(x) for x in weights if x.ndim == 2) + 2 * sum(task.pixels)
    minibatch = math.ceil(envs * args.num_steps / args.num_minibatches)
    floats = 16 * sum(x.numel() for x in weights) + 3 * activations * minibatch
    script.require(
        (rollout_share if on_gpu else share) + 4 * floats / room <= 1,
        f"the networks, with {task.obs_size:,} inputs and {networks.actor.actions.outputs:,} "
        "outputs, do not fit in memory: "
        "lower --hidden-sizes, raise --num-minibatches, or shrink the spaces",
    )


def on_meta(x: Any) -> Any:
    return x.to("meta") if isinstance(x, torch.Tensor) else x


def bytes_per_env(runner: Any, args: Any) -> float:
    """Build eight environments, to measure one. A few cannot take much, so they count as 0."""
    if args.num_envs <= 64:
        return 0
    return_free_memory()  # so that theirs shows as growth
    before = psutil.Process().memory_info().rss
    build = runner.builder(args)
    with runner.script.seeded(0), closing(build(8, 0)) as envs:
        envs.reset()
        return max(0, psutil.Process().memory_info().rss - before) / envs.num_envs


def free_memory() -> float:
    free = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container may be allowed less
        allowed = int(Path("/sys/fs/cgroup/memory.max").read_text())
        ours = psutil.Process().memory_info()
        free = min(free, allowed - ours.rss + ours.shared)
    return free / local_world_size()


def free_gpu_memory() -> int:
    idle_cache = torch.cuda.memory_reserved() - torch.cuda.memory_allocated()
    return torch.cuda.mem_get_info()[0] + idle_cache


@contextmanager
def explaining_failed_allocations(script: Any) -> Iterator[None]:
    """The estimate cannot know everything, such as a limit that `ulimit` has set."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        is_allocation = isinstance(error, MemoryError | torch.OutOfMemoryError)
        if not (is_allocation or "can't allocate memory" in str(error)):  # as torch says on a CPU
            raise
        raise script.RunError(
            "the run does not fit in memory: lower --num-envs, --num-steps or --hidden-sizes, "
            "raise --num-minibatches, or shrink the spaces"
        ) from error
