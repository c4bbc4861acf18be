"""Stable-Baselines3's own buffer and update, on the same numbers."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import both
from rig import Rig, noise
from stable_baselines3 import PPO
from stable_baselines3.common.buffers import RolloutBuffer
from stable_baselines3.common.logger import Logger
from toys import action_space_for

SPACE = gym.spaces.Box(-np.inf, np.inf, (2,))


@pytest.mark.parametrize("terminates", [False, True])
def test_advantages(ppo, terminates):
    run = Rig(
        ppo, {"terminates": terminates, "reward": noise}, num_envs=1, num_steps=20, norm_adv=False
    )
    run.fill()
    r, gamma = run.rollout, run.args.gamma
    rows = r.valid[:, 0].nonzero()[:, 0].tolist()  # SB3 has no filler rows
    buffer = RolloutBuffer(
        len(rows), SPACE, action_space_for(ppo), "cpu", run.args.gae_lambda, gamma
    )
    for t in rows:
        cut = t + 1 < 20 and not r.valid[t + 1, 0] and not terminates
        reward = r.reward[t] + cut * gamma * r.value[t + 1]  # its time-limit bootstrap
        begins = np.array([t == 0 or not r.valid[t - 1, 0]])
        buffer.add(
            r.obs[t].numpy(), r.action[t].numpy(), reward.numpy(), begins, r.value[t], r.log_prob[t]
        )
    buffer.compute_returns_and_advantage(r.value[-1], np.array([False]))
    np.testing.assert_allclose(r.advantage[rows], buffer.advantages, atol=1e-5)
    np.testing.assert_allclose(r.target[rows], buffer.returns, atol=1e-5)


@both
def test_loss(ppo):
    run = Rig(ppo, ent_coef=0.02, vf_coef=0.8)
    run.fill()
    run.rollout.log_prob.add_(0.3 * torch.randn(9, 16))
    batch = run.batch()
    n = len(batch.obs)
    total, logged = run.loss(batch)

    env = gym.Env()
    env.observation_space, env.action_space = SPACE, action_space_for(ppo)
    sizes = {"n_steps": n, "batch_size": n, "n_epochs": 1, "device": "cpu"}
    peer = PPO("MlpPolicy", env, ent_coef=0.02, vf_coef=0.8 / 2, normalize_advantage=False, **sizes)
    peer.set_logger(Logger(None, []))

    def evaluate_actions(obs, actions):
        with torch.no_grad():
            policy, value = run.networks(obs)
        actions = actions.reshape(batch.action.shape)
        return value.requires_grad_(), policy.log_prob(actions).detach(), policy.entropy().detach()

    peer.policy.evaluate_actions, buffer = evaluate_actions, peer.rollout_buffer
    buffer.observations[:, 0], buffer.actions[:, 0] = batch.obs, batch.action.view(n, -1)
    buffer.log_probs[:, 0], buffer.advantages[:, 0] = batch.log_prob, batch.advantage
    buffer.returns[:, 0], buffer.full = batch.target, True
    peer.train()
    theirs = peer.logger.name_to_value
    ours = {name: x.float().mean().item() for name, x in logged.items()}
    assert 0.2 < ours["clipfrac"] == pytest.approx(theirs["train/clip_fraction"])
    assert ours["policy_loss"] == pytest.approx(theirs["train/policy_gradient_loss"], abs=1e-5)
    assert 2 * ours["value_loss"] == pytest.approx(theirs["train/value_loss"], abs=1e-5)
    run.learn(torch.arange(9 * 16))  # which notes each row's ratio
    assert run.numbers()["losses/approx_kl"].item() == pytest.approx(
        theirs["train/approx_kl"], abs=1e-5
    )
    assert total.mean().item() == pytest.approx(theirs["train/loss"], abs=1e-5)
