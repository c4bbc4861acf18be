"""Environments beyond a script's: same-step resets, tensors, prebuilt simulators and self-play."""

import copy
import threading
import warnings
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import numpy as np
import optree
import torch
from gymnasium.spaces import Space
from gymnasium.vector import AsyncVectorEnv, VectorEnv
from torch import Tensor

from ppo_runner import machine, masks, spaces
from ppo_runner.extension import Info, ScriptClass
from ppo_runner.spaces import on_host

POOL_SETTINGS = {"seed", "num_envs", "batch_size"}  # envpool's, which only the run may set
HANDLED_INFO = {*masks.INFO_KEYS, "opponent_is_next"}  # the script's `Envs` would refuse these


class Envs(ScriptClass):
    """The script's `Envs`, for any vector environment. It also counts successes and `info`."""

    env: Any = None
    obs: Tensor
    resetting: np.ndarray
    final_value: Callable[[Tensor], Tensor] | None = None  # γV(rows), which only training needs
    rows_device: torch.device | None = None  # where rows that are on a GPU should go
    has_stepped = False

    def __init__(
        self,
        make_envs: Any,
        count: int,
        seed: int,
        task: Any = None,
        *,
        runner: Any,
        logged: Sequence[str] = (),
        summed: Sequence[str] = (),
    ):
        self.runner = runner
        self.logged = logged
        self.summed = summed
        self.is_prebuilt = not callable(make_envs)
        if self.is_prebuilt:
            count = getattr(make_envs, "num_envs", count)
        try:
            super().__init__(
                (lambda *_: make_envs) if self.is_prebuilt else make_envs, count, seed, task
            )
        except BaseException:
            self.close()
            raise

    def reset(self, seed: int) -> tuple[Any, Info]:
        check_env(self.script, self.env, self.config)
        result = super().reset(seed)
        self.script.require(
            isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict),
            "a VectorEnv's reset must return the observations and one info dict",
        )
        obs, info = result
        tensors = [x for x in optree.tree_leaves(obs) if isinstance(x, Tensor)]
        self.device = tensors[0].device if tensors else None  # if it works with tensors
        self.resets_in_same_step = self.script.reset_mode(self.env) == "SameStep"
        for flag, keys in ("--log-info", self.logged), ("--sum-info", self.summed):
            if self.is_envpool and (unknown := set(keys) - info.keys()):
                raise self.script.RunError(f"info has no {unknown}: choose {flag} from {[*info]}")
        return result

    def describe(self, obs: Any, info: Info, saved: Any) -> Any:
        self.mask = masks.OutsideMask(self, info, saved)
        task = spaces.describe(self.runner, self.mask.space, self.env.single_action_space, saved)
        parts = task.parts(self.mask.beside(obs, info, False))
        self.script.require(
            task.is_batch(parts) and len(parts[0]) == self.env.num_envs,
            "reset must give an observation for each environment, along axis 0",
        )
        task.check_values(parts)
        for x, (keys, _) in zip(parts, task.fields, strict=True):
            if task.actions.get("mask") and "action_mask" in keys:
                is_binary = ((x == 0) | (x == 1)).all()
                self.script.require(is_binary, f"obs{keys} must hold whole numbers from 0 to 1")
        task = copy.copy(task)
        task.packs_bytes = True
        return task

    def read(self, obs: Any, info: Info, ended: Any = None) -> Tensor:
        if ended is None:
            ended = False if self.resets_in_same_step else self.resetting
        others = {key: x for key, x in info.items() if key not in HANDLED_INFO}
        rows = super().read(self.mask.beside(obs, info, ended), others)
        if self.device:  # a simulator may reuse its tensors
            rows = rows.clone()
        return rows.to(self.rows_device) if self.rows_device and not rows.is_cpu else rows

    def move_to(self, device: torch.device) -> None:
        """Training copies rows without waiting, which is safe only on the way to a GPU."""
        self.rows_device = device
        self.obs = self.obs if self.obs.is_cpu else self.obs.to(device)

    def send(self, action: Tensor) -> None:
        if self.device:
            self.action = action.to(self.device, copy=True)  # the next step overwrites `action`
        else:
            super().send(action)

    def step(self) -> tuple:
        step = super().step if self.has_stepped else self.first_step
        obs, reward, terminated, truncated, info = step()
        first = info.get("reset_info", {})  # of episodes that begin after a stagger's cut
        for key in HANDLED_INFO & first.keys() & info.keys():
            has_one = first[f"_{key}"]  # Gymnasium marks who gave the entry
            info[key][has_one] = first[key][has_one]
            info[f"_{key}"] |= has_one
        self.info = info
        self.truncated = on_host(truncated)
        return obs, on_host(reward), on_host(terminated), self.truncated, info

    def first_step(self) -> tuple:
        """Step, and check the results' form. A ValueError of a later step is the task's own."""
        fix = "return obs, reward, terminated, truncated and an info dict"
        fix += ", with one reward for each environment"
        with self.script.explained("the first step failed", fix, ValueError):
            obs, reward, terminated, truncated, info = super().step()
            if not isinstance(info, dict):
                raise ValueError(f"its info is a {type(info).__name__}")
        self.has_stepped = True
        return obs, reward, terminated, truncated, info

    def recv(self) -> dict[str, np.ndarray]:
        before = self.obs
        outcome = super().recv()
        if "opponent_is_next" in self.info:  # then V(s') is the opponent's, whose gain is our loss
            sign = np.where(on_host(self.info["opponent_is_next"]), -1, 1)
            outcome["continues"] = sign * outcome["continues"]
        if self.resets_in_same_step:
            self.resetting = np.zeros_like(self.resetting)  # no step is spent on a reset
            self.bootstrap(outcome, before)
        return outcome

    def bootstrap(self, outcome: Info, before: Tensor) -> None:
        """At a time limit the next row is another episode's, so γV(final) joins the reward."""
        timed_out = np.logical_and(self.truncated, outcome["continues"])
        if not (self.final_value and timed_out.any()):
            return
        rows = before  # they must serve if the environment keeps no final observations
        if "final_obs" in self.info:
            final = masks.unboxed(self.info["final_obs"], self.env.single_observation_space)
            rows = self.read(final, self.info | self.info.get("final_info", {}), ended=True)
        value = np.where(timed_out, outcome["continues"] * on_host(self.final_value(rows)), 0)
        outcome["raw_reward"] = outcome["reward"]
        outcome["reward"] = outcome["reward"] + value
        outcome["continues"] = outcome["continues"] * ~timed_out

    def track_episodes(self, amounts: Info, ended: np.ndarray, info: Info) -> None:
        """Count whether an episode has had a success, and its logged and summed entries."""
        succeeded = np.zeros(len(ended), bool)
        for key in {"success", "is_success"} & {*info, *info.get("final_info", ())}:
            with suppress(self.script.RunError):  # the entry means something else
                succeeded |= self.entry(info, key, ended) > 0
                # An episode that ended before the entry first came had no success.
                self.last_episode.setdefault("success", 0 * self.last_episode["length"])
        if "success" in self.last_episode:
            had_one = ~self.ended & (self.current_episode["success"] > 0)
            amounts["success"] = amounts["length"] & succeeded & ~had_one
        for key in self.logged:
            amounts[f"info/{key}"] = np.where(ended, self.entry(info, key, ended), 0)
        for key in self.summed:
            if key in info or key in info.get("final_info", ()):
                self.last_episode.setdefault(f"sum/{key}", 0 * self.last_episode["length"])
            if f"sum/{key}" in self.last_episode:  # a step without the entry adds nothing
                values = self.entry(info, key, ended)
                amounts[f"sum/{key}"] = np.where(amounts["length"] & ~np.isnan(values), values, 0)
        past_stagger = on_host(info.get("past_stagger", True))
        super().track_episodes(amounts, ended, {"past_stagger": past_stagger})

    def entry(self, info: Info, key: str, ended: np.ndarray) -> np.ndarray:
        """info[key] for each environment, with NaN where there is none."""
        values = np.full(len(ended), np.nan)
        with self.script.explained(f"info[{key!r}] cannot be read", "give a number for each env"):
            if key in info:
                given = on_host(info[key]).astype(float).reshape(len(ended))
                gave_one = on_host(info.get(f"_{key}", True))  # Gymnasium marks who did
                values = np.where(gave_one, given, np.nan)
        final = info.get("final_info", {})  # after a same-step reset, `info` is the next episode's
        return np.where(ended, self.entry(final, key, ended), values) if key in final else values

    def time_limit(self) -> int:
        limited = self.script.ask_each(self.env, "has_wrapper_attr", "_max_episode_steps")
        if set(limited) == {True}:  # each has Gymnasium's TimeLimit
            return max(self.script.ask_each(self.env, "_max_episode_steps"))
        return super().time_limit()

    def close(self) -> None:
        """Closing would wait for ever on a worker that is dead or hangs, so each gets 5 seconds."""
        if self.is_prebuilt or self.env is None:
            return
        with suppress(Exception), warnings.catch_warnings(action="ignore"), ExitStack() as cleanup:
            if isinstance(self.env.unwrapped, AsyncVectorEnv):
                for worker in self.env.unwrapped.processes:
                    deadline = threading.Timer(5, worker.kill)
                    deadline.start()
                    cleanup.callback(deadline.cancel)
            super().close()


def check_env(script: Any, env: VectorEnv, envpool_config: Info) -> None:
    script.require(
        envpool_config.get("max_num_players", 1) == 1,
        "this envpool has several players: name its task by env_id, in place of make_envs",
    )
    for name in "single_observation_space", "single_action_space":
        script.require(
            isinstance(getattr(env, name, None), Space),
            f"the VectorEnv's {name} is no Gymnasium space: set it to one",
        )


def check_options(script: Any, args: Any, options: Info) -> None:
    """Refuse options for an envpool task that would fail badly."""
    can_render = machine.load_egl()  # which must come before envpool is imported
    if not script.family_of(args, None):
        return
    taken = ", ".join(options.keys() & POOL_SETTINGS)
    script.require(not taken, f"--env-kwargs cannot set {taken}: use --seed and --num-envs")
    from envpool.registration import registry

    is_mujoco = "mujoco" in registry.specs[args.env_id][0]
    renders = options.keys() & {"render_mode", "from_pixels"}
    script.require(
        can_render or not (renders and is_mujoco),
        "MuJoCo cannot render: install libegl1 and libgl1-mesa-dri, "
        "and do not import envpool before the first run",
    )
