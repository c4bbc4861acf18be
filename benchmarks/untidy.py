"""Small tasks with a known best score, each untidy in one way that envpool's tasks are not.

    python benchmarks/compare.py --tasks untidy:Glitch-v0 untidy:Fuel-v0

In most of them the agent is shown some cues, and is paid for an action that follows from them.

Some differ between training and evaluation, which they tell apart by the number of environments.
So keep --num-envs above 100, and --eval-episodes at 100 or less.
"""

from typing import Any

import gymnasium as gym
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete


class Task(gym.vector.VectorEnv):
    """Episodes of `length` steps, which all run in step."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
    length = 20
    terminates = False  # if not, an episode's end is a time limit

    def __init__(self, num_envs: int) -> None:
        self.num_envs = num_envs
        self.steps = 0  # since it was built
        self.in_training = num_envs > 100  # an evaluation has fewer

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.random = np.random.default_rng(seed)
        self.t = 0
        return self.show(), {}

    def step(self, action: np.ndarray) -> Any:
        self.steps += 1
        self.t = (self.t + 1) % (self.length + 1)  # the step after the last is the reset
        reward = self.pay(action)
        ended = np.full(self.num_envs, self.t == self.length)
        return self.show(), reward, ended & self.terminates, ended, {}

    def show(self) -> Any:
        """Draw new cues, and return the observation."""
        raise NotImplementedError

    def pay(self, action: np.ndarray) -> np.ndarray:
        raise NotImplementedError


class Quiz(Task):
    """Pays 1 for naming the largest of four cues. The best score is 20, and a guess gets 5."""

    single_observation_space = Box(-np.inf, np.inf, (4,))
    single_action_space = Discrete(4)

    def show(self) -> Any:
        self.cues = self.random.normal(size=(self.num_envs, 4))
        return self.cues.copy()

    def pay(self, action: np.ndarray) -> np.ndarray:
        return 1.0 * (action == self.cues.argmax(1))


class Glitch(Quiz):
    """Every 50 steps, the first environment's simulator blows up and shows 1e6."""

    def show(self) -> Any:
        obs = super().show()
        if self.steps % 50 == 49:
            obs[0] = 1e6
        return obs


class BadStart(Quiz):
    """Training begins with 20 steps that show only 0. In the third, one environment shows 1e12."""

    def show(self) -> Any:
        obs = super().show()
        if self.in_training and self.steps < 20:
            obs[:] = 0
            obs[0] = 1e12 * (self.steps == 3)
        return obs


class Spare(Quiz):
    """Four more inputs are exactly 0 in training. In an evaluation they have a noise of 1e-7."""

    single_observation_space = Box(-np.inf, np.inf, (8,))

    def show(self) -> Any:
        noise = self.random.normal(0, 0 if self.in_training else 1e-7, (self.num_envs, 4))
        return np.hstack([super().show(), noise])


class Salary(Quiz):
    """In training each step also pays 1000, whatever the agent does."""

    def pay(self, action: np.ndarray) -> np.ndarray:
        return super().pay(action) + 1000 * self.in_training


class Lottery(Quiz):
    """Action 0 pays 5000 once in 1000 tries, and the others a sure 1. Playing it is worth 5."""

    length = 1000

    def pay(self, action: np.ndarray) -> np.ndarray:
        prize = 5000.0 * (self.random.random(self.num_envs) < 1e-3)
        return np.where(action == 0, prize, 1)


class Fuel(Quiz):
    """Pays 1 a step while 1000 units of fuel last. A right answer burns 1, and a wrong one 2."""

    single_observation_space = Box(-np.inf, np.inf, (5,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        self.fuel = np.full(self.num_envs, 1000.0)
        return super().reset(seed=seed)

    def show(self) -> Any:
        return np.column_stack([super().show(), self.fuel])

    def step(self, action: np.ndarray) -> Any:
        self.fuel = np.where(self.fuel > 0, self.fuel - 2 + self.pay(action), 1000)
        return self.show(), np.ones(self.num_envs), self.fuel <= 0, np.zeros(self.num_envs), {}


class OutAndBack(Task):
    """Pays 1 for 100 steps and then −1 for 100, less the squared miss of a cue. The best is 0."""

    single_observation_space = Box(-1, 200, (2,))
    single_action_space = Box(-1, 1, (1,))
    length = 200
    terminates = True

    def show(self) -> Any:
        self.cue = self.random.uniform(-0.8, 0.8, self.num_envs)
        return np.column_stack([self.cue, np.full(self.num_envs, self.t)])

    def pay(self, action: np.ndarray) -> np.ndarray:
        return (1 if self.t <= 100 else -1) - (action[:, 0] - self.cue) ** 2


class Throttle(Task):
    """Pays speed × cue, and info["cost"] is the square of the speed. Flat out, that scores 10.

    With a mean cost of at most d an episode, the best speed is in proportion to the cue, whose
    mean square is 1/3. So the best score is √(20 × d / 3), or 5.16 for d = 4.
    """

    single_observation_space = single_action_space = Box(-1, 1, (1,))

    def show(self) -> Any:
        self.cue = self.random.uniform(-1, 1, self.num_envs)
        return self.cue[:, None]

    def pay(self, action: np.ndarray) -> np.ndarray:
        return action[:, 0] * self.cue

    def step(self, action: np.ndarray) -> Any:
        *outcome, _ = super().step(action)
        return *outcome, {"cost": action[:, 0] ** 2}


def picture(places: np.ndarray) -> np.ndarray:
    """For each (x, y) between −1 and 1, a dark frame of 36 × 36 with a bright square there."""
    near = abs(np.linspace(-1.1, 1.1, 36) - places[:, :, None]) < 0.15
    return np.uint8(255) * (near[:, 0, :, None] & near[:, 1, None, :])


class TwoCameras(Task):
    """Steer a hand to a goal. Each has a camera, and a vector tells of the wind that pushes it.

    Each step costs the distance. Standing still scores about −25, and the best policy about −1.5.
    """

    camera = Box(0, 255, (36, 36), np.uint8)
    single_observation_space = Dict(hand=camera, goal=camera, wind=Box(-1, 1, (2,)))
    single_action_space: gym.Space = Box(-1, 1, (2,))

    def show(self) -> Any:
        if self.t == 0:
            self.hand, self.goal = self.random.uniform(-1, 1, (2, self.num_envs, 2))
        self.wind = self.random.uniform(-0.3, 0.3, (self.num_envs, 2))
        return {"hand": picture(self.hand), "goal": picture(self.goal), "wind": self.wind}

    def pay(self, action: np.ndarray) -> np.ndarray:
        self.hand = np.clip(self.hand + 0.3 * (action + self.wind), -1, 1)
        return -np.linalg.norm(self.hand - self.goal, axis=1)


class Joystick(TwoCameras):
    """The same with nine moves in place of any. The best policy scores about −4."""

    single_action_space = Discrete(9)

    def pay(self, action: np.ndarray) -> np.ndarray:
        return super().pay(np.column_stack([action // 3, action % 3]) - 1)


QUIZZES = [Glitch, BadStart, Spare, Salary, Lottery, Fuel]
for task in [*QUIZZES, OutAndBack, Throttle, TwoCameras, Joystick]:
    gym.register(f"{task.__name__}-v0", vector_entry_point=task)
