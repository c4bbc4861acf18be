"""What the trainers rely on in envpool, so that an upgrade that changes it fails loudly."""

import numpy as np
import pytest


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


@pytest.mark.parametrize("cores", [2, 3, 16])
@pytest.mark.parametrize(("env_id", "shape"), [("CartPole-v1", ()), ("Hopper-v4", (3,))])
def test_several_pools_reproduce_one(ppo, monkeypatch, env_id, shape, cores):
    played = []
    for count in (1, cores):
        monkeypatch.setattr(ppo, "cores", lambda count=count: count)
        env, _ = pools(ppo, env_id, 7)
        actions = np.random.default_rng(0).integers(2, size=(40, 7, *shape))
        rows = np.array([1, 5, 6])
        played.append([env.step(action)[:4] for action in actions] + [env.restart(rows)[0]])
    np.testing.assert_equal(*played)


@pytest.mark.parametrize(
    ("env_id", "cores", "threads"),
    [
        ("CartPole-v1", 2, [1, 1]),
        ("CartPole-v1", 16, [4, 4, 4, 4]),
        ("Hopper-v4", 1, [1]),
        ("Hopper-v4", 2, [2]),
        ("Hopper-v4", 8, [4, 4]),
        ("Hopper-v4", 32, [8, 8, 8, 8]),
    ],
)
def test_only_slow_simulators_share_a_queue_on_few_cores(ppo, monkeypatch, env_id, cores, threads):
    monkeypatch.setattr(ppo, "cores", lambda: cores)
    env, _ = pools(ppo, env_id, 8)
    assert [pool.config["num_threads"] for pool in env.pools] == threads


def test_environment_i_has_seed_plus_i(ppo):
    np.testing.assert_array_equal(
        pools(ppo, "CartPole-v1")[1][1:], pools(ppo, "CartPole-v1", 3, 1)[1]
    )


def test_a_restart_touches_only_its_rows(ppo):
    env, _ = pools(ppo, "Pendulum-v1")
    env.step(np.zeros((4, 1)))
    env.restart(np.array([0, 3]))
    assert env.step(np.zeros((4, 1)))[4]["elapsed_step"].tolist() == [1, 2, 2, 1]
