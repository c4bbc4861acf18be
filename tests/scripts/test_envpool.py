"""What the trainers rely on in envpool, so that an upgrade that changes it fails loudly."""

import importlib
from functools import partial
from pathlib import Path

import envpool
import numpy as np
import optree
import pytest
from helpers import SMALL, python, refused
from rig import SETTINGS

import ppo_continuous
import ppo_discrete
import ppo_runner.discrete
from ppo_runner.machine import load_egl


def pools(ppo, env_id, num_envs=4, seed=0, stagger=False, **options):
    env = ppo.build_envs(ppo.Args(env_id=env_id), num_envs, seed, stagger, **options)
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
        env, _ = pools(ppo, "CartPole-v1", 1025, stagger=True, max_episode_steps=32)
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
    assert [pool.config["num_threads"] for pool in env.pools] == threads


def test_pools_served_in_turn_fill_their_own_columns(ppo):
    """Replaying the recorded actions in one pool gives the recorded observations."""
    args = ppo.Args(**SETTINGS | {"num_steps": 30, "env_id": "CartPole-v1"})
    halves = [ppo.Envs(partial(ppo.build_envs, args), 8, seed) for seed in (0, 8)]
    networks = ppo.ActorCritic(args, halves[0].task, ppo.Actions(halves[0].task.actions))
    with ppo.Fast(args, networks) as fast:
        optimizer = ppo.Optimizer(networks, args)
        _, rollout, _ = next(ppo.ppo(args, networks, optimizer, ppo.Schedule(), halves, fast))
    env, first = pools(ppo, "CartPole-v1", 16)
    steps = [env.step(action.numpy())[:3] for action in rollout.action[:-1]]
    obs, reward, terminated = zip(*steps, strict=True)
    np.testing.assert_array_equal(rollout.obs, [first, *obs])
    np.testing.assert_array_equal(rollout.reward[:-1], reward)
    np.testing.assert_array_equal(rollout.continues[:-1] == 0, terminated)


def test_a_pool_that_resets_in_the_same_step_loses_no_step(rollouts):
    env_id = "Craftax-Classic-Symbolic-AutoReset-v1"
    load_egl()
    if env_id not in importlib.import_module("envpool").list_all_envs():
        pytest.skip("needs envpool 1.2.7")
    (rollout,) = rollouts(ppo_runner.discrete, env_id=env_id, env_kwargs={"max_episode_steps": 3})
    assert rollout.valid[:-1].all()
    assert (rollout.continues[:-1, 0] == 0).nonzero().flatten().tolist() == [2, 5]


def test_training_survives_a_picture_drawn_before_the_first_update():
    """With torch's CUDA build, Triton and Mesa each bring an LLVM of their own."""
    flags = ["--env-id=Hopper-v4", "--env-kwargs", "max_episode_steps", "2", "--capture-video"]
    flags += [*SMALL, "--total-timesteps=1", "--run-dir=run"]
    done = python("-m", "ppo_runner.continuous", *flags, check=False)
    if "MuJoCo cannot render" in done.stderr or "does not render" in done.stderr:
        pytest.skip("needs libegl1 and libgl1-mesa-dri")
    assert done.returncode == 0 and Path("run/video.gif").exists()


def test_environment_i_has_seed_plus_i(ppo):
    np.testing.assert_array_equal(
        pools(ppo, "CartPole-v1")[1][1:], pools(ppo, "CartPole-v1", 3, 1)[1]
    )


def test_a_cut_touches_only_its_rows(ppo):
    """Environment 1 is cut by the second step, and starts anew with the third."""
    envs = [pools(ppo, "Pendulum-v1", 2, 0, x, max_episode_steps=32)[0] for x in (False, True)]
    push = np.ones((2, 1), np.float32)
    plain, cut = ([env.reset(), *[env.step(push) for _ in range(3)]] for env in envs)
    assert cut[2][3].tolist() == [False, True] and cut[3][4]["elapsed_step"].tolist() == [3, 0]
    assert (plain[3][0] == cut[3][0]).all(1).tolist() == [True, False]


def test_each_player_of_a_game_gets_its_own_action(ppo):
    import envpool

    task, actions = "IntersectionMultiAgent-v0", np.int32([0, 0, 0, 2])  # two games of two
    theirs = envpool.make_gymnasium(task, num_envs=2, seed=0, num_threads=1)
    theirs.reset()
    ours, _ = pools(ppo, task, 2, num_threads=1)
    np.testing.assert_array_equal(*(x.step(actions)[4]["players"]["speed"] for x in (ours, theirs)))


def test_a_vizdoom_task_whose_reward_misses_its_goal_is_refused(ppo, small):
    refused(ppo, small(ppo, env_id="Basic-v1"), "does not pay for the goal.*reward_config")


@pytest.mark.parametrize("env_id", ["Tetris-v0", "Snake-v1"])
def test_a_task_whose_episodes_all_start_alike_is_refused(ppo, env_id):
    build = partial(ppo.build_envs, ppo.Args(env_id=env_id), 8, 0)
    if envpool.__version__ == "1.2.5" and env_id == "Tetris-v0":
        with pytest.raises(ppo.RunError, match=r"starts alike: install envpool 1\.2\.7"):
            build()
    else:
        assert any((x != x[0]).any() for x in optree.tree_leaves(build().reset()[0]))
