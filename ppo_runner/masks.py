"""Masks of legal moves that an environment gives outside its observation."""

from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, MultiBinary
from gymnasium.vector import VectorWrapper
from gymnasium.vector.utils import concatenate, create_empty_array

from ppo_runner import spaces
from ppo_runner.extension import Info

INFO_KEYS = "legal_action_mask", "action_mask"
METHOD = "action_masks"  # the one that sb3-contrib asks each environment for


class OutsideMask:
    """Finds a mask in `info` or behind a method, and puts it beside the observation."""

    def __init__(self, envs: Any, first_info: Info, saved: Any):
        self.script = envs.script
        env = envs.env
        self.space = env.single_observation_space  # of the observations with their mask
        # In envpool only legal_action_mask counts: its Taxi has action_mask, but allows every move.
        keys: tuple[str, ...] = INFO_KEYS[:1] if envs.is_envpool else INFO_KEYS
        has_mask_inside = spaces.masks_in(spaces.leaves(self.script, self.space, []))
        if has_mask_inside or env.single_action_space.dtype in (np.float32, np.float64):
            keys = ()
        sources = [key for key in keys if key in first_info]
        self.method = method_of(self.script, env) if keys else None
        if self.method:
            sources.append(METHOD)
        self.too_late = () if sources else keys  # `reset` should have given these
        # A saved network that had no mask goes on without.
        self.source = sources[0] if sources and (not saved or saved.actions.get("mask")) else ""
        if self.source:
            self.latest = first_info.get(self.source)
            self.mask_space = MultiBinary(np.shape(self.read(first_info, False)[0]))
            self.space = Dict(observation=self.space, action_mask=self.mask_space)

    def beside(self, obs: Any, info: Info, ended: Any) -> Any:
        for key in self.too_late:
            self.script.require(
                key not in info, f"step gives a mask in info[{key!r}], but reset does not: add it"
            )
        if not self.source:
            return obs
        return dict(observation=obs, action_mask=unboxed(self.read(info, ended), self.mask_space))

    def read(self, info: Info, ended: Any) -> Any:
        """Only an episode that has ended may go without a mask, since it has no move to make."""
        key = self.source
        if key == METHOD and self.method:
            return self.method()
        gave_one = spaces.on_host(info.get(f"_{key}", key in info))  # Gymnasium marks who did
        self.script.require(
            np.all(ended | gave_one), f"info[{key!r}] is missing at a step: give it with each move"
        )
        self.latest = info.get(key, self.latest)
        return self.latest


def method_of(script: Any, env: Any) -> Callable[[], Any] | None:
    """What gives all of the masks: each single environment's method, or else the vector's own."""
    if set(script.ask_each(env, "has_wrapper_attr", METHOD)) == {True}:
        return lambda: np.stack(script.ask_each(env, METHOD))
    while not hasattr(env, METHOD) and isinstance(env, VectorWrapper):
        env = env.env
    if not hasattr(env, METHOD):
        return None
    method = getattr(env, METHOD)
    shape: tuple[int, ...] = np.shape(method()) if callable(method) else ()
    script.require(
        len(shape) > 1 and shape[0] == env.num_envs,
        f"the vector's {METHOD} must be a method that returns a row for each environment",
    )
    return method


def unboxed(items: Any, space: Any) -> Any:
    """A batch of the space. Gymnasium may give an array of objects, with None where it has none."""
    if getattr(items, "dtype", None) != np.object_:
        return items
    some = next(x for x in items if x is not None)
    filled = [some if x is None else x for x in items]
    return concatenate(space, filled, create_empty_array(space, len(filled)))
