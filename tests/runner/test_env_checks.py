"""What `make_envs` gives is checked before it is trusted."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.vector import AutoresetMode
from helpers import assert_same, checkpoint, curve, refused
from toys import Toy

from ppo_runner.machine import load_egl

load_egl()  # which must come first in a process that records MuJoCo
import envpool  # noqa: E402


def toy_with(**attributes):
    def make_envs(num_envs, seed):
        env = Toy(num_envs, Discrete(2))
        vars(env).update(attributes)
        return env

    return make_envs


def showing(space, observe):
    def make_envs(num_envs, seed):
        return toy_with(single_observation_space=space, observe=lambda: observe(num_envs))(
            num_envs, 0
        )

    return make_envs


def one_object(num_envs, seed):
    env = gym.make("CartPole-v1")
    return gym.vector.SyncVectorEnv([lambda: gym.Wrapper(env)] * num_envs)


def wrapped(kind, wrapper):
    return lambda num_envs, seed: gym.make_vec("CartPole-v1", num_envs, kind, wrappers=[wrapper])


def normalised(num_envs, seed):
    return gym.wrappers.vector.NormalizeReward(gym.make_vec("CartPole-v1", num_envs))


def asynchronous(num_envs, seed):
    return envpool.make_gymnasium("CartPole-v1", num_envs=2 * num_envs, batch_size=num_envs)


class Foreign:
    shape = (2,)


IMAGE = Box(0, 255, (36, 36), np.uint8)
AT_ONCE = {
    "one environment": (lambda n, seed: gym.make("CartPole-v1"), "return a gymnasium.vector"),
    "another count": (lambda n, seed: Toy(8, Discrete(2)), "gave 8 environments"),
    "no mode": (toy_with(metadata={}), 'add metadata = {"autoreset_mode"'),
    "no autoreset": (toy_with(metadata={"autoreset_mode": AutoresetMode.DISABLED}), "SAME_STEP"),
    "foreign space": (toy_with(single_action_space=Foreign()), "single_action_space is no Gym"),
    "text": (toy_with(single_observation_space=gym.spaces.Text(3)), "obs is a Text"),
    "text in a part": (
        toy_with(single_observation_space=gym.spaces.Dict(mission=gym.spaces.Text(3))),
        r"obs\['mission'\] is a Text",
    ),
    "no info": (toy_with(reset=lambda seed: np.zeros((1, 2))), "one info dict"),
    "a list of infos": (toy_with(reset=lambda seed: (np.zeros((1, 2)), [{}])), "one info dict"),
    "asynchronous envpool": (asynchronous, "drop batch_size"),
    "normalised outside": (normalised, "NormalizeReward would falsify"),
    "normalised inside": (wrapped("sync", gym.wrappers.NormalizeReward), "NormalizeReward"),
    "in workers": (wrapped("async", gym.wrappers.NormalizeObservation), "NormalizeObservation"),
    "scaled frames": (showing(IMAGE, lambda n: np.full((n, 36, 36), 0.5)), "space is uint8"),
    "too narrow": (showing(Box(0, 1, (3,)), lambda n: np.ones((n, 1))), r"give \[\[3\]\]"),
    "too wide": (showing(Box(0, 1, (3,)), lambda n: np.ones((n, 6))), r"give \[\[3\]\]"),
    "no batch": (showing(Box(0, 1, (3,)), lambda n: np.ones(3)), "for each environment"),
    "transposed": (showing(Box(0, 1, (2, 3)), lambda n: np.ones((n, 3, 2))), "has shapes"),
    "no such state": (showing(Discrete(4), lambda n: np.full(n, 4)), "from 0 to 3"),
}


@pytest.mark.parametrize("name", AT_ONCE)
def test_an_unsound_environment_is_refused_before_the_run_begins(ppo, small, name):
    make_envs, message = AT_ONCE[name]
    refused(ppo, small(ppo), message, make_envs)


def stepping(change):
    class Changed(Toy):
        def step(self, actions):
            return change(*super().step(actions))

    return lambda num_envs, seed: Changed(num_envs, Discrete(2))


LATER = {
    "one object": (one_object, "share one object"),
    "four results": (stepping(lambda o, r, a, b, i: (o, r, a | b, i)), "terminated, truncated"),
    "a list of infos": (stepping(lambda o, r, a, b, i: (o, r, a, b, [i])), "an info dict"),
    "two rewards": (stepping(lambda o, r, *x: (o, np.stack([r, r], 1), *x)), "one reward for each"),
    "NaN when scored": (
        showing(Box(0, 1, (3,)), lambda n: np.full((n, 3), np.nan if n == 5 else 1)),
        "an evaluation got NaN",
    ),
}


@pytest.mark.parametrize("name", LATER)
def test_what_shows_only_later_is_refused_then(ppo, small, name):
    make_envs, message = LATER[name]
    with pytest.raises(ppo.RunError, match=message):
        ppo.train(small(ppo, eval_episodes=5), make_envs)


def test_two_vectors_of_one_class_keep_their_own_reset_modes(ppo, small):
    """Before Gymnasium 1.4 they share one `metadata`, as this one pretends."""

    def make_envs(num_envs, seed):
        single = lambda: gym.make("CartPole-v1", max_episode_steps=4)  # noqa: E731
        env = gym.vector.SyncVectorEnv([single] * num_envs, autoreset_mode="SameStep")
        env.metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
        return env

    ppo.train(small(ppo, run_dir="run"), make_envs)
    assert set(curve("run", "charts/episodic_length")) == {4}


def test_only_envpool_goes_without_a_seed_in_reset(ppo, small):
    class Arcade(gym.vector.SyncVectorEnv):  # has envpool's methods, as ale-py's vector does
        send = recv = None

    def make_envs(num_envs, seed):
        return Arcade([lambda: gym.make("CartPole-v1")] * num_envs)

    for name in "ab":
        ppo.train(small(ppo, num_envs=2, total_timesteps=64, run_dir=name), make_envs)
    assert_same(checkpoint("a")["agent"], checkpoint("b")["agent"])


def test_ale_pys_vector_environment_repeats_with_a_seed(ppo, small):
    pytest.importorskip("ale_py")
    options = {"img_height": 16, "img_width": 16, "repeat_action_probability": 0.25}
    options["reward_clipping"] = False
    for name in "ab":
        args = small(ppo, num_envs=2, num_steps=32, total_timesteps=128, run_dir=name)
        ppo.train(args, lambda n, seed: gym.make_vec("ALE/Pong-v5", n, **options))
    assert_same(checkpoint("a")["agent"], checkpoint("b")["agent"])


@pytest.mark.filterwarnings("error:EnvPool seeds")
def test_ones_own_envpool_trains(ppo, small):
    def make_envs(num_envs, seed):
        return envpool.make_gymnasium("CartPole-v1", num_envs=num_envs, seed=seed)

    assert ppo.train(small(ppo, eval_episodes=2), make_envs)["eval_return_mean"] > 7
