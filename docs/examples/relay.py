"""A small PettingZoo task in which agents join and drop out, and a team that learns it.

    python docs/examples/relay.py --total-timesteps 3e5      # it takes the flags of ppo-discrete

Each agent is shown a few cues, and earns 1 for naming the largest. A wrong answer puts it out of
the game. The three have different numbers of cues, and different shifts. At best they earn 6, 10
and 7, so the best return, which is their mean, is 7.67.
"""

import sys
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete
from pettingzoo import ParallelEnv

import ppo_runner.discrete as ppo
from ppo_runner.cli import command_line

CUES = {"early": 2, "steady": 3, "late": 4}
SHIFTS = {"early": range(0, 6), "steady": range(0, 10), "late": range(3, 10)}


class Relay(ParallelEnv):
    metadata = {"name": "relay"}
    possible_agents = list(CUES)
    observation_spaces = {agent: Box(-1, 1, (count,)) for agent, count in CUES.items()}
    action_spaces = {agent: Discrete(count) for agent, count in CUES.items()}

    def observation_space(self, agent: str) -> Box:
        return self.observation_spaces[agent]

    def action_space(self, agent: str) -> Discrete:
        return self.action_spaces[agent]

    def reset(self, seed: int | None = None, options: Any = None) -> tuple[dict, dict]:
        if seed is not None or not hasattr(self, "random"):
            self.random = np.random.default_rng(seed)
        self.time = 0
        self.agents = [agent for agent in CUES if 0 in SHIFTS[agent]]
        return self.show(self.agents), {agent: {} for agent in self.agents}

    def step(self, actions: dict) -> tuple[dict, dict, dict, dict, dict]:
        self.time += 1
        rewards = {x: float(action == self.cues[x].argmax()) for x, action in actions.items()}
        ended = {x: not rewards[x] or self.time not in SHIFTS[x] for x in actions}
        if not all(ended.values()):  # a game that has ended takes nobody in
            for agent in CUES:
                if self.time == SHIFTS[agent].start:
                    rewards[agent], ended[agent] = 0.0, False
        self.agents = [agent for agent in ended if not ended[agent]]
        truncated = dict.fromkeys(ended, False)
        return self.show(list(ended)), rewards, ended, truncated, {agent: {} for agent in ended}

    def show(self, agents: list[str]) -> dict:
        self.cues = {x: self.random.uniform(-1, 0, CUES[x]).astype(np.float32) for x in agents}
        for cues in self.cues.values():
            cues[self.random.integers(len(cues))] = self.random.uniform(0.2, 1)
        return self.cues


if __name__ == "__main__":
    with command_line(ppo.runner):
        ppo.train(ppo.parse(sys.argv[1:]), Relay())
