"""The rival of a learnt memory: show the script's own policy the last few observations.

    python docs/examples/recurrent_stacking.py --env-id CartPole-v1 --hide 1 3 --stack 4

The flags of ppo-discrete or ppo-continuous work too, and the runner's `load_agent` opens the run.
Its agent takes a stack, oldest first, as Gymnasium's FrameStackObservation gives one.
"""

import sys
from dataclasses import dataclass
from typing import Any

import numpy as np
import optree
from gymnasium.spaces import Box
from gymnasium.vector import VectorEnv, VectorWrapper
from gymnasium.vector.utils import batch_space
from recurrent import Ends, parse

from ppo_runner import continuous, discrete
from ppo_runner.cli import command_line


@dataclass(kw_only=True)
class Options:
    stack: int = 4  # observations that the policy sees at once
    hide: tuple[int, ...] = ()  # columns of a flat observation to blank


@dataclass(kw_only=True)
class DiscreteArgs(Options, discrete.Args):
    """Train on stacked observations. These are the flags for a task with discrete actions."""


@dataclass(kw_only=True)
class ContinuousArgs(Options, continuous.Args):
    """Train on stacked observations. These are the flags for a task with continuous actions."""


class Stack(VectorWrapper):
    """Gives each part of an observation an axis of time. An episode's first fills the stack."""

    def __init__(self, env: VectorEnv, depth: int, hide: tuple[int, ...]) -> None:
        super().__init__(env)
        space = env.single_observation_space
        columns = space.shape[0] if isinstance(space, Box) and len(space.shape) == 1 else 0
        if not set(hide) <= set(range(columns)):
            raise discrete.RunError(f"--hide counts from 0, and there are {columns} columns")
        if Ends(env).same_step:
            raise discrete.RunError("this task resets in the same step: use recurrent.py")
        self.single_observation_space = batch_space(space, depth)
        self.depth = depth
        self.hide = list(hide)

    def reset(self, **options: Any) -> tuple[Any, ...]:
        obs, info = self.env.reset(**options)
        self.ends = Ends(self.env)
        self.stacks = optree.tree_map(self.filled, obs)
        return self.stacks, info

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        obs, reward, terminated, truncated, info = self.env.step(actions)
        first = self.ends.begun(terminated, truncated)

        def pushed(stack: np.ndarray, newest: np.ndarray) -> np.ndarray:
            new = self.filled(newest)
            new[~first, :-1] = stack[~first, 1:]
            return new

        self.stacks = optree.tree_map(pushed, self.stacks, obs)
        return self.stacks, reward, terminated, truncated, info

    def filled(self, part: np.ndarray) -> np.ndarray:
        stack = part[:, None].repeat(self.depth, 1)
        stack[..., self.hide] = 0
        return stack


def train(args: DiscreteArgs | ContinuousArgs) -> dict[str, Any]:
    ppo: Any = continuous if isinstance(args, ContinuousArgs) else discrete
    asked, _ = ppo.recall(args)
    if not asked.env_id:
        raise ppo.RunError("there is no default task: give --env-id")
    if asked.stack < 1:
        raise ppo.RunError(f"--stack is {asked.stack}: it must be at least 1")
    video = {"render_mode": "rgb_array"} if asked.capture_video else {}

    def make_envs(num_envs: int, seed: int) -> Stack:
        return Stack(ppo.build_envs(asked, num_envs, seed, stagger=True), asked.stack, asked.hide)

    def eval_envs(num_envs: int, seed: int) -> Stack:
        return Stack(ppo.build_envs(asked, num_envs, seed, **video), asked.stack, asked.hide)

    return ppo.train(args, make_envs, eval_envs=eval_envs)


if __name__ == "__main__":
    with command_line(discrete.runner, continuous.runner):
        train(parse(sys.argv[1:], DiscreteArgs, ContinuousArgs))
