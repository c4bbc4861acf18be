"""Every kind of observation and action."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same, both, checkpoint, curve
from toys import action_space_for, random_space, samplers, toys

import ppo_continuous
import ppo_discrete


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
def test_an_observation_of_another_shape_is_refused(ppo, trained, shape):
    agent = trained(
        ppo, samplers(spaces.Box(0, 1, (2, 3)), action_space_for(ppo)), total_timesteps=1
    )
    with pytest.raises(ppo.RunError, match=r"give \[\[2, 3\]\], or a batch"):
        agent(np.zeros(shape))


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
        ppo.NatureCNN((3, 40, 50), (8,)),
        ppo.NatureCNN((40, 50, 3), (8,)),
        torch.rand(2, 3, 40, 50),
    )
    last.load_state_dict(first.state_dict())
    torch.testing.assert_close(first(image.flatten(1)), last(image.movedim(1, 3).flatten(1)))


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
    assert all(action.dtype == space.dtype and space.contains(action) for action in sent)


def test_the_environment_gets_a_clipped_action_and_the_ratio_the_sample(rollouts):
    ppo, low, high = ppo_continuous, np.array([0, -0.4, -np.inf]), np.array([10, 0.4, np.inf])
    envs = toys(ppo, action_space=spaces.Box(low, high, dtype=np.float64))
    (rollout,) = rollouts(ppo, envs, learning_rate=0)
    sample = rollout.action[:-1].numpy()
    assert (abs(sample[..., :2]) > 1).sum() > 10
    expected = np.clip(sample * [5, 0.4, 1] + [5, 0, 0], low, high)
    np.testing.assert_allclose(envs.built[-1].actions, expected, atol=1e-6)
    assert max(curve("run", "losses/approx_kl")) < 1e-6


def test_unequal_parts_of_an_action_trace_as_one_graph(ppo, small, monkeypatch):
    def trace(function, **options):
        return compile(function, backend="aot_eager", fullgraph=options["fullgraph"], dynamic=False)

    compile = torch.compile
    monkeypatch.setattr(torch, "compile", trace)
    envs = toys(ppo, action_space=spaces.MultiDiscrete([2, 5]))
    ppo.train(small(ppo, compile=True, learning_rate=0, optimizer="adam", run_dir="run"), envs)
    assert np.max(envs.built[-1].actions, (0, 1)).tolist() == [1, 4]
    assert curve("run", "losses/entropy")[0] == pytest.approx(np.log(10), abs=0.01)


@both
def test_a_loaded_agent_takes_the_arrays_that_training_takes(ppo, trained):
    agent = trained(ppo, toys(ppo))
    obs = np.array([[1, 7], [4, 7]])
    forms = [obs[::-1].copy()[::-1], obs.astype(np.uint16), obs.astype(object), obs.astype(">f4")]
    forms += [np.broadcast_to(obs, (2, 2)), obs.tolist(), torch.tensor(obs), obs.astype(np.half)]
    for form in forms:
        assert_same(agent(form), agent(np.float32(obs)))


def test_hidden_sizes_are_the_layers_after_the_convolutions(ppo, trained):
    envs = samplers(pixels(36, 36), action_space_for(ppo))
    agent = trained(ppo, envs, num_envs=1, total_timesteps=1, hidden_sizes=(24, 12))
    assert [len(x) for x in agent.parameters() if x.ndim == 2] == [24, 12, 3, 1]
    agent(np.full((36, 36), 3.0))
    with pytest.raises(ppo.RunError, match="fractions, but their space is uint8"):
        agent(np.full((36, 36), 0.5))


def test_a_value_has_a_gradient_with_respect_to_the_observation(ppo, trained):
    agent = trained(ppo)
    obs = (torch.randn(3, agent.task.obs_size) / 50).requires_grad_()
    assert torch.autograd.grad(agent.value(obs).sum(), obs)[0].abs().min() > 0
