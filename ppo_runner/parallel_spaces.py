"""One observation space and one action space for all the agents of a PettingZoo `ParallelEnv`."""

from typing import Any

import numpy as np
from gymnasium import spaces
from gymnasium.spaces import Box, Dict, Discrete

from ppo_runner.extension import Info


class SpaceError(ValueError):
    """The agents cannot share a policy. The message names the cause and the fix."""


class SharedSpaces:
    """Translates between each agent's own spaces and the shared ones.

    Where the agents' observations differ, each is flattened and padded with zeros. Where their
    actions differ, the shared action is the widest, and each agent uses the first of its choices
    or numbers.
    """

    def __init__(self, env: Any):
        self.agents = list(env.possible_agents)
        self.own_observations = {x: without_mask(env.observation_space(x)) for x in self.agents}
        self.own_actions = {agent: env.action_space(agent) for agent in self.agents}

        first, *others = self.own_observations.values()
        self.observation_space = first
        self.flattens = any(space != first for space in others)
        if self.flattens:
            size = max(map(spaces.flatdim, self.own_observations.values()))
            self.observation_space = Box(-np.inf, np.inf, (size,))

        first, *others = self.own_actions.values()
        self.has_same_actions = all(space == first for space in others)
        self.action_space = first if self.has_same_actions else widest([first, *others])
        self.numbers = {agent: number for number, agent in enumerate(self.agents)}
        self.choices = {}  # for discrete actions, the mask of those that each agent has
        if isinstance(self.action_space, Discrete):
            for agent, space in self.own_actions.items():
                self.choices[agent] = np.arange(self.action_space.n) < space.n

    def observe(self, agent: Any, obs: Any, info: Info) -> Info:
        """One agent's observation, as the policy takes it."""
        mask = info.get("action_mask")
        if isinstance(obs, dict) and "action_mask" in obs:
            obs = dict(obs)
            mask = obs.pop("action_mask")
        if self.flattens:
            obs = padded(spaces.flatten(self.own_observations[agent], obs), self.observation_space)
        parts = {"observation": obs, "agent": self.numbers[agent]}
        if self.choices:
            own = self.choices[agent]
            parts["action_mask"] = own if mask is None else padded(mask, own)
        elif mask is not None:
            raise SpaceError("a team's action_mask needs Discrete actions: list the moves in one")
        return parts

    def own_action(self, agent: Any, action: np.ndarray) -> Any:
        space = self.own_actions[agent]
        if self.has_same_actions:
            return int(action) if self.choices else action
        if self.choices:
            return int(action + space.start)
        numbers = action[: spaces.flatdim(space)].reshape(space.shape)
        scaled = space.low + (space.high - space.low) * (numbers + 1) / 2
        return scaled.astype(space.dtype).clip(space.low, space.high)


def without_mask(space: Any) -> Any:
    if isinstance(space, Dict) and "action_mask" in space.spaces:
        return Dict([(key, part) for key, part in space.items() if key != "action_mask"])
    return space


def widest(own: list[Any]) -> Any:
    if all(isinstance(space, Discrete) for space in own):
        return Discrete(max(space.n for space in own))
    if all(isinstance(x, Box) and x.dtype.kind == "f" and x.is_bounded() for x in own):
        return Box(-1, 1, (max(map(spaces.flatdim, own)),))
    raise SpaceError(
        "the agents' action spaces differ: make each a Discrete, or each a float Box with bounds"
    )


def padded(numbers: Any, like: Any) -> np.ndarray:
    row = np.zeros(like.shape, like.dtype)
    row[: len(numbers)] = numbers
    return row
