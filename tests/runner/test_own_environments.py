"""Gymnasium environments in place of envpool's."""

import json
import runpy
from pathlib import Path
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch
from helpers import ROOT, SMALL, command, curve, python, refused
from toys import Toy

import ppo_runner.continuous as ppo_continuous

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
    python(*command(ppo), *SMALL, *flags)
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
    done = python(*command(ppo), *SMALL, *flags, check=False)
    assert done.returncode == 1 and "Traceback" not in done.stderr
    assert "one reward for each" in done.stderr.splitlines()[-1]


def test_a_prebuilt_environment_is_scored_before_and_after_and_left_open(ppo, small):
    env = Toy(6, gym.spaces.Discrete(3))
    summary = ppo.train(small(ppo, num_envs=None, eval_episodes=8, run_dir="run"), env)
    assert (summary["args"]["num_envs"], summary["eval_return_mean"]) == (6, 5)
    assert curve("run", "eval/episodic_return") == [5, 5]
    assert not env.closed and not Path("run/best").exists()
    more = ppo.train(ppo.Args(resume="run", total_timesteps=600), Toy(3, gym.spaces.Discrete(3)))
    assert more["args"]["num_envs"] == 3
    assert ppo.train(ppo.Args(evaluate="run"), env)["eval_return_mean"] == 5


@pytest.mark.parametrize("asked", [{"num_envs": 16}, {"num_envs": 6, "eval_every": 100}])
def test_what_a_prebuilt_environment_cannot_give_is_refused(ppo, small, asked):
    refused(ppo, small(ppo, **asked), "6 environments are built", Toy(6, gym.spaces.Discrete(3)))


def test_a_prebuilt_environment_must_be_a_vector(ppo, small):
    refused(ppo, small(ppo), "VectorEnv", gym.make("CartPole-v1"))


def test_a_prebuilt_atari_pool_is_scored_on_new_games(ppo, small):
    options = {"max_episode_steps": 30, "img_height": 8, "img_width": 8}
    pool = ppo.build_envs(ppo.Args(env_id="Breakout-v5", env_kwargs=options), 1, 0)
    args = small(ppo, num_envs=None, total_timesteps=16, eval_episodes=2)
    assert ppo.train(args, pool)["eval_length_mean"] >= 29  # not the 14 that were left


class Simulator:
    """Like mjlab's: its own spaces, tensors that it reuses, same-step resets, no final state."""

    num_envs = 128
    max_episode_length = 10
    single_action_space = SimpleNamespace(low=-torch.inf, high=torch.inf, shape=(2,))
    groups = dict.fromkeys(["actor", "critic"], single_action_space)
    single_observation_space = SimpleNamespace(spaces=groups)

    def __init__(self):
        self.x = torch.zeros(self.num_envs, 2)
        self.reward = torch.zeros(self.num_envs)
        self.episode_length_buf = torch.zeros(self.num_envs, dtype=torch.long)
        self.ends = []

    def reset(self, *, seed):
        self.episode_length_buf.zero_()
        return dict.fromkeys(self.groups, self.x.uniform_(-1, 1)), {"log": {}}

    def step(self, action):
        self.reward[:] = -self.x.add_(0.3 * action).norm(dim=1)
        over = self.episode_length_buf.add_(1) >= self.max_episode_length
        self.episode_length_buf[over] = 0
        self.x[over] = torch.rand(int(over.sum()), 2) * 2 - 1
        self.ends.append(int(over.sum()))
        return dict.fromkeys(self.groups, self.x), self.reward, over & False, over, {"log": {}}


def test_the_adapter_for_mjlab_trains_an_imitation():
    example = runpy.run_path(str(ROOT / "docs" / "examples" / "mjlab_adapter.py"))
    simulator = Simulator()
    args = ppo_continuous.Args(total_timesteps=4e4, compile=False, cuda=False, run_dir="run")
    summary = example["train_on"](simulator, args)
    assert summary["eval_return_mean"] > -2 and summary["eval_length_mean"] == 10  # −8 untrained
    assert max(simulator.ends[20:100]) < 40  # the episodes do not end together
    assert ppo_continuous.load_agent("run")({"actor": [0.5, -0.5]}).sign().tolist() == [-1, 1]
