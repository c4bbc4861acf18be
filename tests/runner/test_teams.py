"""Agents that act at the same time, in PettingZoo and in envpool."""

import runpy

import envpool
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary
from helpers import ROOT, assert_same, checkpoint, curve, refused
from pettingzoo import ParallelEnv
from pettingzoo.test import parallel_api_test
from pettingzoo.utils import parallel_to_aec

import ppo_runner.continuous
import ppo_runner.discrete
from ppo_runner import ParallelEnvs, Team

Relay = runpy.run_path(str(ROOT / "docs" / "examples" / "relay.py"))["Relay"]


class Shifts(ParallelEnv):
    """A game of three steps. Agent a is paid 1 and 2 and terminates, b is paid 10 a step until the
    time limit, and c joins after the first step and is paid 100 for each of the other two."""

    metadata = {}
    possible_agents = ["a", "b", "c"]
    state_space = Box(0, 99, (2,))
    removes_agents = True

    def observation_space(self, agent):
        return Box(0, 9, (1,))

    def action_space(self, agent):
        return Discrete(2)

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["a", "b"]
        return self.show(self.agents), {}

    def show(self, agents):
        return {agent: np.float32([self.t]) for agent in agents}

    def state(self):
        return np.float32([self.t, 42])

    def step(self, actions):
        assert list(actions) == self.agents
        self.t += 1
        present = self.agents + ["c"] * (self.t == 1)
        rewards = {x: dict(a=self.t, b=10, c=100)[x] for x in present}  # c's first is not earned
        terminated = {x: (x, self.t) in [("a", 2), ("c", 3)] for x in present}
        truncated = {x: (x, self.t) == ("b", 3) for x in present}
        ended = [x for x in present if terminated[x] or truncated[x]]
        self.agents = [x for x in present if x not in ended or not self.removes_agents]
        return self.show(present), rewards, terminated, truncated, {x: {"fuel": 1} for x in present}


@pytest.mark.parametrize("removes_agents", [True, False])
def test_the_advantages_are_those_worked_out_by_hand(ppo, rollouts, monkeypatch, removes_agents):
    monkeypatch.setattr(Shifts, "removes_agents", removes_agents)
    monkeypatch.setattr(
        ppo.Critic, "forward", lambda critic, x: 8 + 0 * critic.head.bias + 0 * x.features[:, 0]
    )
    sizes = dict(num_envs=3, num_steps=5, num_minibatches=1, gamma=0.5, gae_lambda=0.5)
    (rollout,) = rollouts(ppo, Shifts(), norm_adv=False, **sizes)
    # V is 8, so δ is r − 4, or r − 8 at a termination. The fourth step is spent on the reset.
    assert rollout.valid[:-1].T.tolist() == [[1, 1, 0, 0, 1], [1, 1, 1, 0, 1], [0, 1, 1, 0, 0]]
    assert rollout.advantage[:-1].T.tolist() == [
        [-3 + -6 / 4, -6, 0, 0, -3],
        [6 + 6 / 4 + 6 / 16, 6 + 6 / 4, 6, 0, 6],
        [0, 96 + 92 / 4, 92, 0, 0],
    ]


def test_the_return_is_the_mean_over_the_agents_and_each_has_a_curve(ppo, small):
    args = small(ppo, num_envs=6, eval_episodes=5, sum_info=("fuel",), run_dir="run")
    summary = ppo.train(args, ParallelEnvs(Shifts))
    assert summary["eval_agents"] == {"a": 3, "b": 30, "c": 200}
    assert summary["eval_return_mean"] == pytest.approx(233 / 3)
    assert summary["eval_sums"]["fuel"] == pytest.approx(7 / 3)
    assert (summary["eval_episodes"], summary["eval_length_mean"]) == (5, 3)
    assert curve("run", "charts/episodic_return")[-1] == pytest.approx(233 / 3)
    assert set(curve("run", "agent/c")) == set(curve("run", "eval/agent/c")) == {200}


@pytest.mark.parametrize("use_state", [True, False])
def test_each_row_knows_its_number_and_only_the_critic_sees_the_state(ppo, trained, use_state):
    task = trained(ppo, ParallelEnvs(Shifts, use_state), num_envs=6).task
    assert (["agent"], [0, 3]) in task.fields and task.unseen == (0, 2 * use_state)


def test_a_team_learns_compiled_resumes_and_scores_in_pettingzoo_what_its_evaluation_said(ppo):
    parallel_api_test(Relay())
    args = ppo.Args(total_timesteps=4e4, eval_episodes=30, cuda=False, run_dir="run")
    ppo.train(args, Relay())
    summary = ppo.train(ppo.Args(resume="run", total_timesteps=6e4), Relay())
    assert summary["eval_return_mean"] > 7.5 and summary["args"]["num_envs"] == 126
    env, returns = Relay(), []
    team = Team(ppo.load_agent("run"), env)
    for seed in range(30):
        observations, infos = env.reset(seed=seed)
        earned = {}
        while env.agents:
            observations, rewards, _, _, infos = env.step(team(observations, infos))
            earned = {x: earned.get(x, 0) + rewards.get(x, 0) for x in earned | rewards}
        returns.append(np.mean(list(earned.values())))
    assert np.mean(returns) == pytest.approx(summary["eval_return_mean"], abs=0.2)


class Strict(ParallelEnv):
    """Fails on an action that is illegal, or not in its agent's own space."""

    metadata = {}

    def __init__(self, spaces, mask_in=""):
        self.possible_agents = list(range(len(spaces)))
        self.spaces, self.mask_in = spaces, mask_in

    def action_space(self, agent):
        return self.spaces[agent]

    def observation_space(self, agent):
        seen = Box(0, 1, (agent + 1,))
        if self.mask_in == "obs":
            return Dict(observation=seen, action_mask=MultiBinary(int(self.spaces[agent].n)))
        return seen

    def reset(self, seed=None, options=None):
        self.agents = list(self.possible_agents)
        observations = {x: np.ones(x + 1, np.float32) for x in self.agents}
        infos = {x: {} for x in self.agents}
        for agent in self.agents if self.mask_in else []:
            mask = {"action_mask": np.int8(np.arange(self.spaces[agent].n) > 0)}
            if self.mask_in == "obs":
                observations[agent] = {"observation": observations[agent]} | mask
            else:
                infos[agent] = mask
        return observations, infos

    def step(self, actions):
        for agent, action in actions.items():
            assert self.spaces[agent].contains(action)
            assert not self.mask_in or action != self.spaces[agent].start
        observations, infos = self.reset()
        self.agents = []
        ended = dict.fromkeys(actions, True)
        return observations, dict.fromkeys(actions, 1), ended, dict.fromkeys(actions, False), infos


@pytest.mark.parametrize(
    ("ppo", "env"),
    [
        (ppo_runner.discrete, Strict([Discrete(2, start=5), Discrete(7)])),
        (ppo_runner.discrete, Strict([Discrete(2, start=5), Discrete(7)], "obs")),
        (ppo_runner.discrete, Strict([Discrete(3, start=-1)] * 2, "info")),
        (ppo_runner.continuous, Strict([Box(3, 4, (2, 2)), Box(-9, -8, (1,))])),
        (ppo_runner.continuous, Strict([Box(-np.inf, np.inf, (2,))] * 2)),
    ],
)
def test_each_agent_gets_legal_actions_of_its_own_space(ppo, small, env):
    assert ppo.train(small(ppo, eval_episodes=3, run_dir="run"), env)["eval_return_mean"] == 1
    team = Team(ppo.load_agent("run"), env)
    for sample in False, True:
        env.step(team(*env.reset(), sample=sample))


@pytest.mark.parametrize(("limit", "gamma"), [(None, 0.995), (3, 0.9), (100, 0.975), (9999, 0.995)])
def test_the_default_discount_suits_the_time_limit(ppo, used, monkeypatch, limit, gamma):
    monkeypatch.setattr(Shifts, "max_cycles", limit, raising=False)
    assert used(ppo, Shifts(), num_envs=3)["gamma"] == pytest.approx(gamma)


def test_a_seed_repeats(ppo, small):
    for name in "first", "second":
        ppo.train(small(ppo, num_envs=6, run_dir=name), Relay())
    assert_same(checkpoint("first")["agent"], checkpoint("second")["agent"])


def test_what_a_team_cannot_do_is_refused(ppo, small):
    refused(ppo, small(ppo), "a game has 3: give a multiple of 3", Relay())
    refused(ppo, small(ppo), "action spaces differ", Strict([Discrete(2), Box(0, 1, (1,))]))
    refused(
        ppo, small(ppo), "take turns.*self_play.py", ParallelEnvs(lambda: parallel_to_aec(Shifts()))
    )
    for mistake in Shifts, lambda: Shifts():
        refused(ppo, small(ppo), "pass the ParallelEnv itself", mistake)
    refused(ppo, small(ppo), "takes a function", ParallelEnvs(Shifts()))
    one = Shifts()
    refused(ppo, small(ppo, num_envs=6), "share one object", ParallelEnvs(lambda: one))


def needs(env_id):
    is_missing = env_id not in envpool.list_all_envs() or envpool.__version__ == "1.2.5"
    return pytest.param(env_id, marks=pytest.mark.skipif(is_missing, reason="a later envpool's"))


@pytest.mark.parametrize(
    "env_id", [needs("IntersectionMultiAgent-v0"), needs("MPE2/SimpleSpeakerListener-v4")]
)
def test_envpools_rows_stay_in_order_on_several_threads(ppo, env_id):
    def play(threads):
        args = ppo.Args(env_id=env_id, env_kwargs={"num_threads": threads})
        games = ppo.runner.builder(args)(6, 0)
        games.reset()
        actions = np.random.default_rng(0).integers(3, size=(30, games.num_envs))
        steps = [games.step(x) for x in actions]
        return [(obs["observation"], *outcome) for obs, *outcome, _ in steps]

    torch.testing.assert_close(play(4), play(1), rtol=0, atol=0)


@pytest.mark.parametrize("env_id", [needs("MarlGrid-3AgentEmpty9x9-v0")])
def test_an_envpool_team_trains_resumes_and_is_recorded(ppo, small, env_id):
    sizes = dict(num_envs=6, total_timesteps=48, env_kwargs={"max_episode_steps": 5})
    ppo.train(small(ppo, env_id=env_id, eval_episodes=2, run_dir="run", **sizes))
    summary = ppo.train(ppo.Args(resume="run", total_timesteps=96, capture_video=True))
    assert list(summary["eval_agents"]) == ["0", "1", "2"] and summary["eval_length_mean"] == 5
