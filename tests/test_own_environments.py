"""Gymnasium environments in place of envpool's."""

import json
from pathlib import Path

import gymnasium as gym
import pytest
from helpers import SMALL, curve, python

MODULE = """
import gymnasium as gym, numpy as np

class Walk(gym.Env):
    observation_space, action_space = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2)
    def __init__(self, pay): self.pay = pay
    def reset(self, *, seed=None, options=None): return np.zeros(1, np.float32), {}
    def step(self, action): return np.ones(1, np.float32), self.pay, False, False, {}

gym.register("Walk-v0", Walk, max_episode_steps=3)
"""


def test_a_module_in_the_working_folder(ppo):
    Path("mine.py").write_text(MODULE)
    flags = ["--env-id", "mine:Walk-v0", "--env-kwargs", "pay", "2.5", "--total-timesteps", "1_000"]
    python(ppo.__file__, *SMALL, *flags)
    (summary,) = Path("runs").glob(f"mine:Walk-v0__{ppo.SCRIPT}__1__*/summary.json")
    assert json.loads(summary.read_text())["eval_return_mean"] == 7.5


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
def test_gymnasiums_own_vector_environment(ppo, small, mode):
    def make_envs(num_envs, seed):
        options = {"vector_kwargs": {"autoreset_mode": mode}, "max_episode_steps": 4}
        return gym.make_vec("CartPole-v1", num_envs, "sync", **options)

    assert ppo.train(small(ppo, eval_episodes=4, run_dir="run"), make_envs)["eval_length_mean"] == 4
    assert set(curve("run", "charts/episodic_length")) == {4}


def test_a_vector_of_rewards_gets_one_line(ppo):
    Path("mine.py").write_text(MODULE)
    flags = ["--env-id", "mine:Walk-v0", "--env-kwargs", "pay", "[1,2]"]
    done = python(ppo.__file__, *SMALL, *flags, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "one number a reward" in done.stderr.splitlines()[-1]
