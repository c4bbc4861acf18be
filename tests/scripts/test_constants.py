"""A constant in the rewards does not hold back learning, and stays where it matters."""

from functools import cache

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import curve, edited
from rig import Rig
from toys import toys

import ppo_discrete


class Trader(gym.vector.VectorEnv):
    """Each day a cue tells whether to buy or to sell. The right trade gains 1, and the wrong −1.

    The gain is paid at once or on the last day. The day is not observed.
    """

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}
    single_observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
    single_action_space = gym.spaces.Discrete(2)
    days = 10

    def __init__(self, num_envs, seed, pays_at_once, terminates, salary, balance):
        self.num_envs, self.random = num_envs, np.random.default_rng(seed)
        self.pays_at_once, self.terminates = pays_at_once, terminates
        self.salary, self.balance = salary, balance

    def look(self):
        self.cue = self.random.normal(size=self.num_envs)
        return np.column_stack([self.cue, self.unpaid])

    def reset(self, *, seed=None, options=None):
        self.day, self.unpaid = 0, np.zeros(self.num_envs)
        return self.look(), {}

    def step(self, action):
        nobody = np.zeros(self.num_envs, bool)
        if self.day == self.days:
            return self.reset()[0], np.zeros(self.num_envs), nobody, nobody, {}
        self.day += 1
        self.unpaid += np.where(action == (self.cue > 0), 1, -1)
        ended = nobody | (self.day == self.days)
        paid = self.unpaid * (self.pays_at_once | ended)
        self.unpaid -= paid
        reward = paid + self.salary + self.balance * ended
        return self.look(), reward, ended & self.terminates, ended & (not self.terminates), {}


@cache
def gain(pays_at_once, terminates, salary=0.0, balance=0.0):
    def make_envs(num_envs, seed):
        return Trader(num_envs, seed, pays_at_once, terminates, salary, balance)

    sizes = dict(num_envs=64, num_steps=4, num_minibatches=1, total_timesteps=1.5e4)
    args = ppo_discrete.Args(compile=False, cuda=False, bf16=False, eval_every=1e9, **sizes)
    return ppo_discrete.train(args, make_envs)["eval_return_mean"] - Trader.days * salary - balance


@pytest.mark.parametrize("seed", range(16))
def test_a_constant_of_up_to_ten_thousand_signals_costs_under_a_tenth_of_the_gain(seed):
    random = np.random.default_rng(seed)
    task = bool(seed & 1), bool(seed & 2)
    size = 1e4 if seed & 8 else 10 ** random.uniform(0, 4)
    constant = {"salary" if seed & 4 else "balance": size * random.choice([-1, 1])}
    assert gain(*task) > 8
    assert gain(*task, **constant) >= 0.9 * gain(*task)


def salary(toy, actions):
    return 1000 + torch.randn(toy.num_envs).numpy()


@pytest.mark.parametrize(
    ("toy", "mean"),
    [
        (dict(reward=salary, lengths=(5,), terminates=True), 0),
        (dict(reward=salary, lengths=(999,)), 0),
        (dict(reward=salary, lengths=(5, 6), terminates=True), 1000),
        (dict(reward=salary, lengths=(1, 999), terminates=True), 1000),
        (dict(reward=lambda *_: 1000.0, lengths=(999,)), 1000),
        (dict(reward=lambda *x: salary(*x) - 998, lengths=(999,)), 2),
    ],
    ids=["equal", "endless", "unequal", "some live on", "nothing varies", "a small one"],
)
def test_only_a_large_constant_that_no_policy_can_change_is_removed(ppo, toy, mean):
    run = Rig(ppo, toy).fill()
    with torch.no_grad():
        ppo.remove_constants(run.networks, run.rollout)
    assert run.batch().reward.mean() == pytest.approx(mean, abs=0.3)


def test_an_edit_that_scales_the_rewards_scales_their_constant_too(ppo):
    line = '        outcome["length"] = '
    copy = edited(ppo, (line, '        outcome["reward"] = reward / 100\n' + line))
    run = Rig(copy, dict(reward=salary)).fill()
    with torch.no_grad():
        copy.remove_constants(run.networks, run.rollout)
    assert run.batch().reward.mean() == pytest.approx(0, abs=0.01)


def test_the_logs_keep_the_constant(ppo, small):
    ppo.train(small(ppo, run_dir="run"), toys(ppo, reward=salary))
    assert curve("run", "charts/reward_per_step") == pytest.approx([1000] * 4, abs=1)
    assert curve("run", "charts/episodic_return") == pytest.approx([5000] * 4, abs=5)


def test_the_cuts_that_stagger_episodes_do_not_count_as_ends(ppo, small):
    args = small(ppo, env_id="MountainCar-v0", num_envs=32, num_steps=256, run_dir="run")
    ppo.train(args)
    rewards = ppo.load_agent("run").networks.rewards
    (_, (finals, _, _, steps)) = rewards.sums
    assert not rewards.lengths_differ and finals > 0 and steps == 200 * finals
