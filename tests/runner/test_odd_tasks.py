"""What a task may legitimately do breaks neither learning nor its score."""

import gymnasium as gym
import numpy as np
import pytest
from helpers import assert_same, both, checkpoint
from toys import Toy, action_space_for, toys


class Guess(Toy):
    """Shows a sign, and pays for an action on that side, at any scale and offset."""

    def __init__(self, num_envs, space, shown, paid):
        super().__init__(num_envs, space, terminates=True, lengths=(2,), reward=Guess.pay)
        self.shown, self.paid, self.rng = shown, paid, np.random.default_rng(0)

    def observe(self):
        self.sign = self.rng.integers(2, size=self.num_envs)
        return np.float32(self.shown[0] * np.stack([self.sign, self.t], 1) + self.shown[1])

    def pay(self, actions):
        right = (actions.reshape(self.num_envs, -1)[:, 0] > 0.5) == self.sign
        return self.paid[0] * right + self.paid[1]


PLAIN, ODD = (1, 0), [(1e-9, 0), (1e20, 0), (1, 1e4)]


@pytest.mark.parametrize(
    ("shown", "paid"), [*((odd, PLAIN) for odd in ODD), *((PLAIN, odd) for odd in ODD[:2])]
)
def test_observations_and_rewards_at_any_scale(ppo, small, shown, paid):
    args = small(ppo, num_envs=64, total_timesteps=512 * 20, learning_rate=0.01, eval_episodes=64)
    summary = ppo.train(args, lambda n, seed: Guess(n, action_space_for(ppo), shown, paid))
    assert summary["eval_return_mean"] / paid[0] > 1.9


@pytest.mark.parametrize("junk", [np.nan, np.inf, 1e30])
@both
def test_junk_in_rows_without_weight_changes_nothing(ppo, small, junk):
    class Junk(Toy):
        def observe(self):
            return np.where((self.t == self.lengths)[:, None], junk, super().observe())

    options = {"terminates": True, "lengths": (3, 5)}
    ppo.train(small(ppo, run_dir="clean"), toys(ppo, **options))
    options |= {"action_space": action_space_for(ppo), "filler_reward": junk}
    args = small(ppo, run_dir="junk", eval_episodes=4)
    assert ppo.train(args, lambda n, seed: Junk(n, **options))["eval_return_mean"] == 4
    assert_same(checkpoint("junk")["agent"], checkpoint("clean")["agent"])


def test_the_step_limit_holds_for_each_episode_of_an_endless_task(ppo, small, monkeypatch):
    monkeypatch.setattr(ppo, "STEP_LIMIT", 50)
    args = small(ppo, num_envs=1, total_timesteps=1, eval_episodes=3)
    scores = ppo.train(args, toys(ppo, lengths=(10**9,)))
    assert (scores["eval_episodes"], scores["eval_length_mean"]) == (3, 50)


@pytest.mark.parametrize("kind", ["envpool", "sync", "async"])
def test_a_longer_limit_of_the_tasks_own_is_played_out(ppo, small, monkeypatch, kind):
    def make_envs(num_envs, seed):
        return gym.make_vec("MountainCar-v0", num_envs, kind)

    monkeypatch.setattr(ppo, "STEP_LIMIT", 50)
    args = small(ppo, env_id="MountainCar-v0", num_envs=1, total_timesteps=1, eval_episodes=1)
    assert ppo.train(args, None if kind == "envpool" else make_envs)["eval_length_mean"] == 200


def test_a_prime_number_of_episodes_uses_every_environment(ppo, small):
    envs = toys(ppo)
    args = small(ppo, num_envs=64, total_timesteps=1, eval_episodes=67)
    assert ppo.train(args, envs)["eval_episodes"] == 67
    assert [(env.num_envs, len(env.actions)) for env in envs.built[-3:]] == [
        (64, 5),
        (3, 5),
        (17, 5),
    ]
