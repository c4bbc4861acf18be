"""What the trainers rely on in envpool, so that an upgrade that changes it fails loudly."""

import importlib
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, SMALL, python
from rig import SETTINGS

import ppo_continuous
import ppo_discrete


def pools(ppo, env_id, num_envs=4, seed=0, **options):
    env = ppo.Pools(env_id, num_envs, seed, options)
    return env, env.reset()[0]


def test_a_time_limit_returns_the_final_observation_and_the_next_step_resets(ppo):
    push = np.ones((4, 1), np.float32)
    (short, _), (long, _) = (pools(ppo, "Pendulum-v1", max_episode_steps=n) for n in (3, 9))
    for _ in range(3):
        obs, _, terminated, truncated, _ = short.step(push)
        np.testing.assert_array_equal(obs, long.step(push)[0])
    assert truncated.all() and not terminated.any()
    obs, _, terminated, truncated, info = short.step(push * np.nan)  # the action is ignored
    assert np.isfinite(obs).all() and not (terminated | truncated).any()
    assert not info["elapsed_step"].any()


@pytest.mark.parametrize("cores", [3, 16])
def test_several_pools_reproduce_one(ppo, monkeypatch, cores):
    played = []
    for count in (1, cores):
        monkeypatch.setattr(ppo, "cores", lambda count=count: count)
        env = ppo.Staggered("CartPole-v1", 1025, 0, {"max_episode_steps": 32})
        env.reset()
        assert (len(env.pools) > 1) == (count > 1)
        actions = np.random.default_rng(0).integers(2, size=(40, 1025))
        played.append([env.step(action)[:4] for action in actions])
    np.testing.assert_equal(*played)


@pytest.mark.parametrize(
    ("env_id", "envs", "cores", "threads"),
    [
        ("CartPole-v1", 512, 2, [1]),
        ("CartPole-v1", 512, 16, [4, 4]),
        ("CartPole-v1", 2048, 16, [1] * 8),
        ("Hopper-v4", 8, 1, [1]),
        ("Hopper-v4", 8, 2, [2]),
        ("Hopper-v4", 8, 32, [8]),
    ],
)
def test_only_slow_simulators_share_a_queue(monkeypatch, env_id, envs, cores, threads):
    ppo = ppo_discrete if env_id == "CartPole-v1" else ppo_continuous
    monkeypatch.setattr(ppo, "cores", lambda: cores)
    env, _ = pools(ppo, env_id, envs)
    assert [pool.config["num_threads"] for pool, _ in env.pools] == threads


def test_pools_served_in_turn_fill_their_own_columns(ppo):
    """Replaying the recorded actions in one pool gives the recorded observations."""
    halves = [ppo.Pools("CartPole-v1", 8, seed, {}) for seed in (0, 8)]
    networks = ppo.ActorCritic(4, ppo.Actions([2]), (8,))
    args = ppo.Args(**SETTINGS | {"num_steps": 30})
    rollout = next(ppo.ppo(args, networks, ppo.Optimizer(networks, muon=False), halves)).rollout
    env, first = pools(ppo, "CartPole-v1", 16)
    steps = [env.step(action[:, 0].numpy())[:3] for action in rollout.action[:-1]]
    obs, reward, terminated = zip(*steps, strict=True)
    np.testing.assert_array_equal(rollout.obs, [first, *obs])
    np.testing.assert_array_equal(rollout.reward[:-1], reward)
    np.testing.assert_array_equal(rollout.terminated[:-1], terminated)


def test_a_pool_that_resets_in_the_same_step_loses_no_step(rollouts):
    env_id = "Craftax-Classic-Symbolic-AutoReset-v1"
    ppo_discrete.load_egl()
    if env_id not in importlib.import_module("envpool").list_all_envs():
        pytest.skip("needs envpool 1.2.7")
    (rollout,) = rollouts(ppo_discrete, env_id=env_id, env_kwargs={"max_episode_steps": 3})
    assert rollout.valid[:-1].all()
    assert rollout.terminated[:-1, 0].nonzero().flatten().tolist() == [2, 5]


def test_training_survives_a_picture_drawn_before_the_first_update():
    """With torch's CUDA build, Triton and Mesa each bring an LLVM of their own."""
    flags = ["--env-id=Hopper-v4", "--env-kwargs", "max_episode_steps", "2", "--capture-video"]
    flags += [*SMALL, "--total-timesteps=1", "--run-dir=run"]
    done = python(ROOT / "ppo_continuous.py", *flags, check=False)
    if "MuJoCo cannot render" in done.stderr or "does not render" in done.stderr:
        pytest.skip("needs libegl1 and libgl1-mesa-dri")
    assert done.returncode == 0 and Path("run/video.gif").exists()


def test_environment_i_has_seed_plus_i(ppo):
    np.testing.assert_array_equal(
        pools(ppo, "CartPole-v1")[1][1:], pools(ppo, "CartPole-v1", 3, 1)[1]
    )


def test_a_cut_touches_only_its_rows(ppo):
    """Environment 1 is cut by the second step, and starts anew with the third."""
    envs = [
        kind("Pendulum-v1", 2, 0, {"max_episode_steps": 32}) for kind in (ppo.Pools, ppo.Staggered)
    ]
    push = np.ones((2, 1), np.float32)
    plain, cut = ([env.reset(), *[env.step(push) for _ in range(3)]] for env in envs)
    assert cut[2][3].tolist() == [False, True] and cut[3][4]["elapsed_step"].tolist() == [3, 0]
    assert (plain[3][0] == cut[3][0]).all(1).tolist() == [True, False]
