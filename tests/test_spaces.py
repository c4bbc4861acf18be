"""Every kind of observation and action."""

from functools import partial

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same, checkpoint
from toys import action_space_for, toys

import ppo_continuous
import ppo_discrete


class Sampler(gym.Env):
    """Shows random observations, and fails on an action that is out of its space or illegal."""

    def __init__(self, observation_space, action_space, legal=None):
        self.observation_space, self.action_space = observation_space, action_space
        self.legal = legal

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        obs, self.t = self.observation_space.sample(), 0
        if not self.legal:
            return obs, {}
        self.mask = obs["action_mask"]
        self.mask[..., self.observation_space.np_random.integers(self.mask.shape[-1])] = 1
        return obs, {}

    def step(self, action):
        assert self.action_space.contains(np.asarray(action, self.action_space.dtype)), action
        assert not self.legal or self.legal(self.mask, action)
        t = self.t + 1
        obs, self.t = self.reset(seed=int(self.observation_space.np_random.integers(2**30)))[0], t
        return obs, 1.0, False, t == 3, {}


def samplers(*arguments, mode="NextStep"):
    def make_envs(num_envs, seed):
        return gym.vector.SyncVectorEnv(
            [lambda: Sampler(*arguments)] * num_envs, autoreset_mode=mode
        )

    return make_envs


def assert_ratios_are_one(run):
    (rows,) = run.rollout.flat().valid.nonzero(as_tuple=True)
    torch.testing.assert_close(run.learn(rows)[1], torch.ones(len(rows)))


def pixels(*shape):
    return spaces.Box(0, 255, shape, np.uint8)


NESTED = spaces.Dict(a=spaces.Box(-1, 1, ()), b=spaces.Dict(c=spaces.Discrete(3), d=pixels(2, 2)))
OBSERVATIONS = {
    "rank 0": (spaces.Box(-1, 1, ()), 1, False),
    "rank 3": (spaces.Box(-1, 1, (2, 3, 4), np.float64), 24, False),
    "channels first": (pixels(2, 40, 50), 4000, True),
    "channels last": (pixels(50, 36, 3), 5400, True),
    "grey": (pixels(40, 50), 2000, True),
    "stacked colour": (pixels(2, 36, 40, 3), 8640, True),
    "stacked colour, channels first": (pixels(2, 3, 36, 40), 8640, True),
    "empty part": (spaces.Dict(a=spaces.Box(0, 1, (0,)), b=spaces.Box(0, 1, (2,))), 2, False),
    "tiny image": (pixels(7, 7, 3), 147, False),
    "discrete": (spaces.Discrete(5, start=-2), 5, False),
    "binary": (spaces.MultiBinary((2, 3)), 6, False),
    "nested": (NESTED, 8, False),
    "tuple": (spaces.Tuple([spaces.Discrete(2), spaces.Box(0, 1, (3,))]), 5, False),
}


@pytest.mark.parametrize("name", OBSERVATIONS)
def test_observations(ppo, small, name):
    space, size, convolves = OBSERVATIONS[name]
    make_envs = samplers(space, action_space_for(ppo), mode="SameStep")
    args = small(ppo, num_envs=2, total_timesteps=32, eval_episodes=2)
    assert ppo.train(args, make_envs)["eval_return_mean"] == 3
    agent, envs = ppo.load_agent(args.run_dir), make_envs(3, 0)
    assert (agent.task.obs_size, bool(agent.task.image)) == (size, convolves)
    batch = envs.reset()[0]
    assert envs.action_space.contains(agent(batch).numpy())
    assert envs.action_space.contains(agent.sample(batch).numpy())
    one = next(gym.vector.utils.iterate(envs.observation_space, batch))
    torch.testing.assert_close(agent(one), agent(batch)[0])
    torch.testing.assert_close(agent.value(one), agent.value(batch)[0])


@pytest.mark.parametrize("shape", [(), (5,), (2, 5), (3, 2), (4, 3, 2), (4, 1, 2, 3), (12,)])
def test_an_observation_of_another_shape_is_refused(ppo, start, shape):
    agent = start(ppo, samplers(spaces.Box(0, 1, (2, 3)), action_space_for(ppo))).agent
    with pytest.raises(ppo.RunError, match=r"give \[\[2, 3\]\], or a batch"):
        agent(np.zeros(shape))


def random_space(rng, depth=0):
    shape = tuple(rng.integers(1, 4, rng.integers(3)).tolist())
    kinds = [
        lambda: spaces.Box(-2, 2, shape, rng.choice([np.float32, np.float64, np.int32])),
        lambda: pixels(*shape),
        lambda: spaces.Discrete(rng.integers(1, 5), start=rng.integers(-2, 3)),
        lambda: spaces.MultiBinary(shape or 2),
        lambda: spaces.MultiDiscrete(rng.integers(2, 5, shape or 2)),
        lambda: spaces.Dict({key: random_space(rng, depth + 1) for key in "ba"}),
        lambda: spaces.Tuple([random_space(rng, depth + 1) for _ in range(rng.integers(1, 4))]),
    ]
    return kinds[rng.integers(5 * (depth == 0), 7 if depth < 3 else 5)]()


@pytest.mark.parametrize("seed", range(10))
def test_a_random_nested_space_trains_and_survives_a_checkpoint(ppo, small, seed):
    make_envs = samplers(random_space(np.random.default_rng(seed)), action_space_for(ppo))
    ppo.train(small(ppo, num_envs=2, total_timesteps=32, run_dir="run"), make_envs)
    envs = make_envs(3, 0)
    batch = envs.reset(seed=seed)[0]
    assert_same(ppo.load_agent("run").state_dict(), checkpoint("run")["agent"])
    values = ppo.load_agent("run").value(batch)
    singles = gym.vector.utils.iterate(envs.observation_space, batch)
    torch.testing.assert_close(torch.stack([*map(ppo.load_agent("run").value, singles)]), values)
    ppo.train(ppo.Args(resume="run", total_timesteps=48), make_envs)
    assert values.isfinite().all() and not torch.equal(ppo.load_agent("run").value(batch), values)


def test_an_image_is_the_same_with_its_channels_first_or_last(ppo):
    first, last, image = (
        ppo.NatureCNN((3, 40, 50)),
        ppo.NatureCNN((40, 50, 3)),
        torch.rand(2, 3, 40, 50),
    )
    last.load_state_dict(first.state_dict())
    torch.testing.assert_close(first(image.flatten(1)), last(image.movedim(1, 3).flatten(1)))


@pytest.mark.parametrize(("seen", "hidden"), [("state", "privileged_state"), ("actor", "critic")])
def test_the_actor_does_not_see_the_privileged_state(ppo, start, seen, hidden):
    space = spaces.Dict({hidden: spaces.Box(-1, 1, (3,)), seen: spaces.Box(-1, 1, (2,))})
    agent = start(ppo, samplers(space, action_space_for(ppo))).agent
    state = torch.randn(200, 2)
    one, other = ({seen: state, hidden: torch.randn(200, 3)} for _ in range(2))
    assert torch.equal(agent(one), agent(other))
    assert not torch.equal(agent.value(one), agent.value(other))


@pytest.mark.parametrize(
    ("space", "combinations"),
    [
        (spaces.Discrete(3, start=-1), 3),
        (spaces.MultiBinary((2, 2)), 16),
        (spaces.MultiDiscrete([2, 3], start=[5, -1]), 6),
        (spaces.Box(np.array([[1], [0]]), np.array([[2], [1]]), dtype=np.int16), 4),
    ],
)
def test_discrete_actions_cover_their_space(small, space, combinations):
    envs = toys(ppo_discrete, action_space=space)
    ppo_discrete.train(small(ppo_discrete), envs)
    sent = np.unique(np.concatenate(envs.built[-1].actions), axis=0)
    assert len(sent) == combinations
    assert all(space.contains(action.astype(space.dtype)) for action in sent)


def test_the_environment_gets_a_clipped_action_and_the_ratio_the_sample(start):
    ppo, low, high = ppo_continuous, np.array([0, -0.4, -np.inf]), np.array([10, 0.4, np.inf])
    envs = toys(ppo, action_space=spaces.Box(low, high, dtype=np.float64))
    run = start(ppo, envs)
    run.fill()
    sample = run.rollout.action[:-1].numpy()
    assert (abs(sample[..., :2]) > 1).sum() > 10
    expected = np.clip(sample * [5, 0.4, 1] + [5, 0, 0], low, high)
    np.testing.assert_allclose(envs.built[-1].actions, expected, atol=1e-6)
    assert_ratios_are_one(run)


MASKS = {
    "one choice": (spaces.Discrete(4), (4,), lambda mask, a: mask[a]),
    "each part": (spaces.MultiDiscrete([4] * 3), (3, 4), lambda mask, a: mask[range(3), a].all()),
    "combinations": (spaces.MultiDiscrete([3, 4]), (3, 4), lambda mask, a: mask[tuple(a)]),
}


@pytest.mark.parametrize("name", MASKS)
def test_masks_are_obeyed_when_acting_learning_and_evaluating(small, start, name):
    ppo, (actions, shape, legal) = ppo_discrete, MASKS[name]
    space = spaces.Dict(a=spaces.Box(-1, 1, (2,)), action_mask=spaces.MultiBinary(shape))
    make_envs = samplers(space, actions, legal)  # these fail on an illegal move
    assert ppo.train(small(ppo, eval_episodes=8), make_envs)["eval_return_mean"] == 3
    run = start(ppo, make_envs)
    run.fill()
    assert_ratios_are_one(run)


def test_a_mask_in_the_info_is_obeyed(start):
    ppo = ppo_discrete
    run = start(ppo, env_id="Play2048-v1", num_steps=60)
    run.fill()
    mask, action = run.rollout.obs[run.rollout.valid][:, :4], run.rollout.action[run.rollout.valid]
    assert (mask == 0).any() and mask.gather(1, action).all()


def test_unequal_parts_of_an_action_trace_as_one_graph(start):
    run = start(ppo_discrete, toys(ppo_discrete, action_space=spaces.MultiDiscrete([2, 5])))
    traced = partial(torch.compile, backend="aot_eager", fullgraph=True, dynamic=False)
    run.act, run.learn = run.bind(traced(ppo_discrete.act), traced(ppo_discrete.learn))
    run.fill()
    assert run.rollout.action.amax((0, 1)).tolist() == [1, 4]
    assert run.update()[0].entropy.item() == pytest.approx(np.log(10), abs=0.01)


def test_a_value_has_a_gradient_with_respect_to_the_observation(ppo, start):
    agent = start(ppo).agent
    obs = torch.randn(3, agent.task.obs_size, requires_grad=True)
    assert torch.autograd.grad(agent.value(obs).sum(), obs)[0].abs().min() > 0
