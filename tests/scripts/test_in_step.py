"""Episodes that run in step, from the start of a run or after a resume, do not spoil it."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import curve, layers

import ppo_continuous
import ppo_discrete
import ppo_runner.discrete


class Day(gym.Env):
    """Shows the hour, and pays 1 for each of its 64. It has no time limit that could be read."""

    observation_space = gym.spaces.Box(0, 64, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        self.hour = 0
        return np.float32([0]), self.info()

    def step(self, action):
        self.hour += 1
        return np.float32([self.hour]), 1.0, self.hour == 64, False, self.info()

    def info(self):
        return {}


@layers
@pytest.mark.parametrize("vector", [gym.vector.SyncVectorEnv, gym.vector.AsyncVectorEnv])
def test_gymnasiums_episodes_are_staggered_once_they_have_ended_together(ppo, rollouts, vector):
    sizes = dict(num_envs=4, num_steps=50, total_timesteps=4 * 50 * 5)
    kept = rollouts(ppo, lambda count, _: vector([Day] * count), **sizes)
    assert len(set(kept[0].obs[-1].flatten().tolist())) == 1
    assert len(set(kept[-1].obs[-1].flatten().tolist())) == 4
    for rollout in kept:
        hour, valid = rollout.obs[..., 0], rollout.valid[:-1]
        assert (hour[1:] == (hour[:-1] + 1) * valid).all()
        assert ((rollout.continues[:-1] == 0) == (hour[1:] == 64)).all()  # a cut is a truncation
    assert set(curve("run", "charts/episodic_return")) == {64}


def test_a_mask_from_info_is_that_of_the_episode_after_a_cut(small):
    class Masked(Day):
        def step(self, action):
            assert action == (self.hour > 0)
            return super().step(action)

        def info(self):
            return {"action_mask": np.int8([self.hour == 0, self.hour > 0])}

    ppo = ppo_runner.discrete
    args = small(ppo, total_timesteps=16 * 160)
    with ppo.training(args, lambda count, _: gym.vector.SyncVectorEnv([Masked] * count)) as run:
        list(run)
        assert len(set(run.envs[0].get_attr("hour"))) == 16


class Drift(gym.vector.VectorEnv):
    """A target drifts away from 0 for 60 to 180 steps. Each step costs the action's miss."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
    single_observation_space = single_action_space = gym.spaces.Box(-1, 1, (1,))

    def __init__(self, num_envs, seed):
        self.num_envs, self.random = num_envs, np.random.default_rng(seed)
        self.speed = np.resize([0.005, -0.005], num_envs)

    def reset(self, *, seed=None, options=None):
        self.target = np.zeros(self.num_envs)
        self.left = self.random.integers(60, 180, self.num_envs)
        return self.target[:, None], {}

    def step(self, action):
        is_new, reward = self.left == 0, self.pay(action)
        self.target = np.where(is_new, 0, self.target + self.speed)
        self.left = np.where(is_new, self.random.integers(60, 180, self.num_envs), self.left - 1)
        return self.target[:, None], reward, np.zeros_like(is_new), self.left == 0, {}

    def pay(self, action):
        return -abs(action[:, 0] - self.target)


class DriftInSteps(Drift):
    single_action_space = gym.spaces.Discrete(9)

    def pay(self, action):
        return -abs(action / 4 - 1 - self.target)


@pytest.mark.parametrize(("ppo", "task"), [(ppo_continuous, Drift), (ppo_discrete, DriftInSteps)])
def test_a_run_that_is_resumed_at_any_point_ends_about_as_well_as_an_unbroken_one(small, ppo, task):
    def first_part(share):
        sizes = dict(num_envs=128, num_steps=4, total_timesteps=512 * 100, hidden_sizes=(32, 32))
        args = small(ppo, eval_episodes=20, eval_every=1e9, update_epochs=2, **sizes)
        return ppo.train(args, task, lambda x: x["global_step"] >= share * args.total_timesteps)

    unbroken = first_part(1)
    untrained = curve(unbroken["args"]["run_dir"], "eval/episodic_return")[0]
    gain = unbroken["eval_return_mean"] - untrained
    assert gain > 20
    for share in 0.3, 0.7, 0.95:
        resumed = ppo.train(ppo.Args(resume=first_part(share)["args"]["run_dir"]), task)
        assert resumed["eval_return_mean"] - untrained > 0.9 * gain
