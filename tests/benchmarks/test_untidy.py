"""Tasks whose best score is known, and the actor's pace."""

import copy
from types import SimpleNamespace

import gymnasium as gym
import pytest
import torch
from helpers import ROOT, curve
from toys import toys

import ppo_continuous
import ppo_discrete
import ppo_runner.continuous


@pytest.fixture
def untidy(monkeypatch, small):
    monkeypatch.syspath_prepend(ROOT / "benchmarks")

    def run(ppo, name, steps, **changes):
        sizes = {"num_envs": 256, "total_timesteps": steps, "eval_every": 1e9, "run_dir": "run"}
        args = small(ppo, env_id=f"untidy:{name}-v0", eval_episodes=32, **sizes | changes)
        return ppo.train(args)["eval_return_mean"]

    return run


@pytest.mark.parametrize("name", ["Glitch", "Salary"])
def test_the_quiz_is_learnt(untidy, name):
    assert untidy(ppo_discrete, name, 1.2e5) > 18


def test_a_rare_large_reward_is_found(untidy):
    untidy(ppo_discrete, "Lottery", 4e5, num_envs=1024, gamma=0, num_minibatches=8)
    assert (ppo_discrete.load_agent("run")(torch.randn(500, 4)) == 0).float().mean() > 0.7


def test_a_task_that_only_pays_for_surviving_is_learnt_before_anyone_dies(untidy):
    assert untidy(ppo_discrete, "Fuel", 6e5, num_steps=32, num_minibatches=8) > 880


def test_a_task_whose_episodes_run_in_step_is_learnt(untidy):
    sizes = {"num_envs": 128, "num_steps": 16, "num_minibatches": 8}
    assert untidy(ppo_continuous, "OutAndBack", 1.5e5, **sizes) > -3
    agent = ppo_runner.continuous.load_agent("run")
    assert abs(agent.value([0, 190]) + 10) < 60  # it is worth −10


def test_a_start_from_a_run_with_larger_rewards_learns_as_well_as_any(ppo, small, untidy):
    def rich(num_envs, seed):
        env = gym.make_vec("untidy:Glitch-v0", num_envs)
        return gym.wrappers.vector.TransformReward(env, lambda reward: 1e4 * reward)

    ppo.train(small(ppo, total_timesteps=2000, run_dir="rich"), rich)
    assert untidy(ppo, "Glitch", 6e4, init_from="rich") > 18


def pace_of(ppo, value, advantage, reward):
    rollout = ppo.Rollout(*[torch.zeros(9, 16) for _ in ppo.Rollout._fields])
    rollout = rollout._replace(valid=rollout.valid.bool())
    rollout.valid[:-1] = True
    rollout.continues.fill_(1)
    rollout.value.fill_(value)
    rollout.target.copy_(value + advantage)
    rollout.raw_reward.copy_(torch.as_tensor(reward))
    rewards = ppo.RewardStatistics()
    rewards.update(rollout)
    optimizer = SimpleNamespace(pace=torch.ones(()))
    ppo.set_pace(optimizer, rollout, rewards)
    return optimizer.pace.item()


SIGNS = torch.tensor([1.0, -1.0] * 8)


@pytest.mark.parametrize(
    ("value", "advantage", "reward", "pace"),
    [
        (200, 0.2 * SIGNS, 1, 0.001),
        (-200, 0.2 * SIGNS, -1, 0.001),
        (200, 0.2 * SIGNS + 2, 1, 0.00097),
        (200, 4 * SIGNS, 1, 1),
        (200, 0.2 * SIGNS, 1 + 0.1 * SIGNS, 1),
        (0, 0 * SIGNS, 0, 1),
    ],
    ids=["noise", "a penalty", "V lags", "large advantages", "rewards vary", "no reward yet"],
)
def test_the_pace(ppo, value, advantage, reward, pace):
    assert pace_of(ppo, value, advantage, reward) == pytest.approx(pace, rel=0.01)


@pytest.mark.parametrize("optimizer", ["adam", "muon"])
def test_the_pace_slows_the_actor_and_the_input_scale_but_nothing_else(
    ppo, small, monkeypatch, optimizer
):
    class WithSharedWeight(ppo.ActorCritic):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            self.gain = torch.nn.Parameter(torch.ones(()))
            torch.nn.init.normal_(self.critic.head.weight)  # zeros would pass on no gradient

        def encode(self, obs):
            return ppo.State(*[x * self.gain for x in super().encode(obs)])

    monkeypatch.setattr(ppo_discrete, "ActorCritic", WithSharedWeight)
    monkeypatch.setattr(ppo_discrete, "set_pace", lambda optimizer, *_: optimizer.pace.zero_())
    with ppo.training(small(ppo, optimizer=optimizer)) as run:
        networks = run.agent.networks
        before = copy.deepcopy(networks.state_dict())
        next(iter(run))
    assert "gain" in before
    for name, x in networks.state_dict().items():
        if name.startswith(("actor", "critic", "gain", "obs_norm.mean")):
            assert x.equal(before[name]) == name.startswith(("actor", "obs_norm")), name


@pytest.mark.parametrize(
    ("given", "slows"),
    [({}, True), ({"learning_rate": 3e-3}, True), ({"actor_pace": False}, False)],
)
def test_the_critic_goes_on_learning_while_the_actor_rests(ppo, small, given, slows):
    args = small(ppo, gamma=0.9, total_timesteps=128 * 60, run_dir="run", **given)
    ppo.train(args, toys(ppo, lengths=(999,), clock=False))
    assert (curve("run", "charts/actor_pace")[-1] < 0.01) == slows
    assert ppo.load_agent("run").value([0, 7]) == pytest.approx(10, rel=0.02)
