"""Environments that cost almost nothing to step, so that features.py times only the trainer."""

from collections.abc import Sequence
from typing import Any

import gymnasium as gym
import numpy as np
import optree
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from gymnasium.vector.utils import batch_space


def vector(size: int) -> Box:
    return Box(-1, 1, (size,))


def image(*shape: int) -> Box:
    return Box(0, 255, shape, np.uint8)


class Still(gym.vector.VectorEnv):
    """Always shows the same random observations, and pays at random, in episodes of 50 steps."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}

    def __init__(
        self,
        num_envs: int,
        seed: int,
        *,
        space: Any,
        actions: int = 4,
        mask_in: str = "",  # "obs" or "info"
        tensors: bool = False,
        numbers: Sequence[str] = (),  # keys of `info`
    ) -> None:
        self.num_envs = num_envs
        self.single_observation_space = space
        self.single_action_space = Discrete(actions)
        self.obs = batch_space(space, num_envs).sample()
        self.reward = np.random.default_rng(seed).normal(size=num_envs)
        mask = np.tile(np.arange(actions) % 2 == 0, (num_envs, 1))
        self.info: Any = {"action_mask": mask} if mask_in == "info" else {}
        self.info |= dict.fromkeys(numbers, np.ones(num_envs))
        if mask_in == "obs":
            self.single_observation_space = Dict(state=space, action_mask=MultiBinary(actions))
            self.obs = {"state": self.obs, "action_mask": mask}
        self.convert: Any = torch.as_tensor if tensors else np.asarray
        self.obs = optree.tree_map(self.convert, self.obs)

    def reset(self, **_: Any) -> tuple:
        self.clock = np.arange(self.num_envs) % 50
        return self.obs, dict(self.info)

    def step(self, actions: Any) -> tuple:
        self.clock = (self.clock + 1) % 51
        ended = self.clock == 50
        outcome = map(self.convert, [self.reward, ended, np.zeros_like(ended)])
        return self.obs, *outcome, dict(self.info)


class Single(gym.Env):
    """The same as one Python environment, of the kind that most people write."""

    def __init__(self, size: int, actions: int) -> None:
        self.observation_space = vector(size)
        self.action_space = Discrete(actions)
        self.obs = self.observation_space.sample()
        self.mask = np.arange(actions) % 2 == 0

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple:
        super().reset(seed=seed)
        self.left = int(self.np_random.integers(25, 75))
        return self.obs, {}

    def step(self, action: Any) -> tuple:
        self.left -= 1
        return self.obs, self.left % 3, self.left == 0, False, {}


class SingleWithMask(Single):
    def action_masks(self) -> np.ndarray:
        return self.mask


def singles(num_envs: int, seed: int, *, kind: type = Single, size: int, actions: int) -> Any:
    return gym.vector.SyncVectorEnv([lambda: kind(size, actions)] * num_envs)


class Crowd:
    """Several of `Single` as one game, with the interface of PettingZoo's `ParallelEnv`."""

    def __init__(self, agents: int, size: int, actions: int) -> None:
        self.possible_agents = [f"agent{number}" for number in range(agents)]
        self.single = Single(size, actions)
        self.unwrapped = self

    def observation_space(self, agent: str) -> gym.Space:
        return self.single.observation_space

    def action_space(self, agent: str) -> gym.Space:
        return self.single.action_space

    def reset(self, seed: int | None = None) -> tuple:
        self.agents = self.possible_agents
        return tuple(dict.fromkeys(self.agents, x) for x in self.single.reset(seed=seed))

    def step(self, actions: dict) -> tuple:
        outcome = self.single.step(None)
        self.agents = self.possible_agents if self.single.left else []
        return tuple(dict.fromkeys(actions, x) for x in outcome)

    def close(self) -> None:
        self.single.close()
