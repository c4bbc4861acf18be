"""Training in several processes, or ranks, under torchrun."""

import dataclasses
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
import torch.distributed.nn  # noqa: F401  (if imported later, it would keep a group alive for ever)

from ppo_runner.extension import Info

WAIT = timedelta(days=1)  # for rank 0, while it evaluates
OBJECT_GROUPS: list[Any] = []  # beside NCCL, a Gloo group for Python's objects


def join(script: Any, args: Any, cleanup: ExitStack) -> None:
    """Take this rank's device and cores, and join the other ranks, until `cleanup` ends."""
    threads = torch.get_num_threads()
    on_gpu = script.pick_device(args) == "cuda"
    if on_gpu:
        script.require(
            local_world_size() <= torch.cuda.device_count(),
            "each rank needs a GPU of its own: lower --nproc-per-node",
        )
        device = int(os.getenv("LOCAL_RANK", torch.cuda.current_device()))
        cleanup.enter_context(torch.cuda.device(device))
    if int(os.getenv("WORLD_SIZE", "1")) > 1 and not dist.is_initialized():
        store, number, world = next(dist.rendezvous("env://"))
        # After a restart the store still holds the dead ranks' addresses, so use new keys.
        starts = store.add(f"starts of rank {number}", 1)
        store = dist.PrefixStore(f"start {starts}", store)
        with script.background_workers():
            dist.init_process_group("nccl" if on_gpu else "gloo", None, WAIT, world, number, store)
        # End the group, or Python's exit may crash. But not after an error on NCCL: that can hang.
        cleanup.push(lambda error, *_: None if error and on_gpu else dist.destroy_process_group())
        threads = script.cores()  # torchrun would leave each rank one thread
    # NCCL would send Python objects by way of the GPU, and wait for it. Gloo does not, but it may
    # pick a network interface that other machines cannot reach, unless it is told which to use.
    gloo_connects = local_world_size() == world_size() or "GLOO_SOCKET_IFNAME" in os.environ
    if dist.is_initialized() and dist.get_backend() == "nccl" and gloo_connects:
        with script.background_workers():
            OBJECT_GROUPS.append(dist.new_group(timeout=WAIT, backend="gloo"))
        cleanup.callback(lambda: dist.destroy_process_group(OBJECT_GROUPS.pop()))
    cleanup.enter_context(script.torch_threads(min(script.cores(), threads)))


def resumed_if_restarted(runner: Any, args: Any) -> tuple[Any, list[str]]:
    """After torchrun restarts a job, it goes on from a checkpoint that it has saved itself.

    Also returns what tells this job from others, for its checkpoints.
    """
    launch = os.getenv("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")[0]
    launches = [name for name in gather(launch) if name]
    was_restarted = any(gather(int(os.getenv("TORCHELASTIC_RESTART_COUNT", "0"))))
    if was_restarted and args.run_dir and is_leader():
        with suppress(runner.script.RunError):  # nothing was saved before the restart
            if set(launches) & set(runner.script.read_checkpoint(args.run_dir).get("launches", ())):
                args = dataclasses.replace(args, resume=args.run_dir)
    return args, launches


def by_leader(script: Any, function: Callable[[], Any]) -> Any:
    """Rank 0 calls the function. Every rank then gets its result, or raises its RunError."""
    return together(script, lambda: function() if is_leader() else None)[0]


def together(script: Any, function: Callable[[], Any]) -> list:
    """Every rank's result. If one raises a RunError, all do, so that none is left waiting."""
    outcome: Info
    try:
        outcome = {"result": function()}
    except script.RunError as error:
        gather({"error": str(error)})
        raise
    outcomes = gather(outcome)
    for outcome in outcomes:
        if "error" in outcome:
            raise script.RunError(outcome["error"])
    return [outcome["result"] for outcome in outcomes]


def gather(x: Any) -> list:
    """Every rank's x."""
    everyones = [x] * world_size()
    if dist.is_initialized():
        dist.all_gather_object(everyones, x, OBJECT_GROUPS[-1] if OBJECT_GROUPS else None)
    return everyones


def world_size() -> int:
    """How many processes train together."""
    return dist.get_world_size() if dist.is_initialized() else 1


def local_world_size() -> int:
    """How many of them share this machine."""
    return int(os.getenv("LOCAL_WORLD_SIZE", "1"))


def rank() -> int:
    return dist.get_rank() if dist.is_initialized() else 0


def is_leader() -> bool:
    """Only rank 0 prints, writes files and evaluates."""
    return rank() == 0
