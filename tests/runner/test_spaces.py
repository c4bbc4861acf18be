"""Every kind of observation and action."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium import spaces
from helpers import assert_same, both, checkpoint, curve
from rig import encoder
from torch.utils._pytree import tree_map
from toys import Toy, action_space_for, random_space, samplers, toys

import ppo_runner.continuous as ppo_continuous
import ppo_runner.discrete as ppo_discrete
from ppo_runner.spaces import describe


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
    "scaled frames": (spaces.Box(0, 1, (2, 36, 36)), 2592, True),
    "depths": (spaces.Dict(a=pixels(36, 36), b=spaces.Box(0, np.inf, (36, 36, 1))), 2592, True),
    "wide integers": (spaces.Box(0, 5000, (36, 36, 1), np.int16), 1296, True),
    "a matrix of floats": (spaces.Box(0, 1, (36, 36)), 1296, False),
    "tiny image": (pixels(7, 7, 3), 147, False),
    "image and vector": (spaces.Dict(a=spaces.Discrete(3), b=pixels(37, 37)), 1372, True),
    "two images": (spaces.Tuple([pixels(36, 36), pixels(37, 37, 3)]), 5403, True),
    "categories": (spaces.MultiDiscrete([2, 3], start=[1, 1]), 6, False),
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
    assert (agent.task.obs_size, bool(agent.task.images)) == (size, convolves)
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
    first = encoder(ppo, 3, 40, 50)
    last = encoder(ppo, 40, 50, 3)
    last.load_state_dict(first.state_dict())
    image = torch.rand(2, 3, 40, 50) * 255
    torch.testing.assert_close(first(image.flatten(1)), last(image.movedim(1, 3).flatten(1)))


@pytest.mark.parametrize("side", [36, 37, 40, 43, 64, 96])
def test_every_pixel_reaches_the_features(ppo, side):
    image = (torch.rand(8, side * 41) * 255).requires_grad_()
    (gradient,) = torch.autograd.grad(encoder(ppo, side, 41)(image).sum(), image)
    assert gradient.any(0).all()


def test_each_channel_is_scaled_by_its_own_bounds(ppo):
    low = torch.tensor([0, 200, 0]).expand(36, 36, 3)
    span = torch.tensor([1, 50, 255])
    narrow = ppo.NatureCNN(low, low + span)
    full = encoder(ppo, 36, 36, 3)
    narrow.load_state_dict(full.state_dict())
    lit = torch.rand(2, 36, 36, 3).round()
    torch.testing.assert_close(narrow((low + span * lit).flatten(1)), full(255 * lit.flatten(1)))


def test_pixels_stay_bytes_in_the_rollout_and_the_vector_stays_exact(ppo, rollouts):
    space = spaces.Dict(camera=pixels(37, 37), state=spaces.Box(1234.5678, 1234.5678, (3,)))
    (rollout,) = rollouts(ppo, samplers(space, action_space_for(ppo)), num_envs=2)
    assert rollout.obs.dtype == torch.uint8 and rollout.obs.shape[2] == 37 * 37 + 3 * 4
    networks = ppo.load_agent("run").networks
    assert (networks.task.split(rollout.obs)[1] == 1234.5678).all()
    assert networks.obs_norm.mean.tolist() == pytest.approx([1234.5678] * 3)


@pytest.mark.parametrize("cuda", [False, pytest.param(True, marks=pytest.mark.cuda)])
def test_an_image_and_a_vector_are_learnt_together_compiled(ppo, small, cuda):
    """One bit of the right action is the image's bright half, and the other is in the vector."""

    def pay(toy, actions):
        return 1.0 * (actions == 2 * toy.bits[0] + toy.bits[1])

    class Signs(Toy):
        def observe(self):
            self.bits = np.random.randint(2, size=(2, self.num_envs))
            halves = np.arange(36) // 18 == self.bits[0][:, None, None]
            camera = np.repeat(halves, 36, 1).astype(np.uint8)
            return {"camera": camera, "bit": self.bits[1][:, None] * 1e-3}

    def make_envs(num_envs, seed):
        envs = Signs(num_envs, spaces.Discrete(4), lengths=(1,), terminates=True, reward=pay)
        camera = spaces.Box(0, 1, (36, 36), np.uint8)
        envs.single_observation_space = spaces.Dict(camera=camera, bit=spaces.Box(0, 1, (1,)))
        return envs

    rest = {"compile": True, "optimizer": "adam", "learning_rate": 5e-4}
    args = small(ppo, total_timesteps=6144, eval_episodes=64, eval_every=1e9, cuda=cuda, **rest)
    assert ppo.train(args, make_envs)["eval_return_mean"] > 0.95


@both
def test_an_agent_acts_and_exports_without_the_critics_parts(ppo, trained):
    part = lambda: spaces.Dict(image=pixels(36, 36), state=spaces.Box(0, 1, (2,)))  # noqa: E731
    make_envs = samplers(spaces.Dict(actor=part(), critic=part()), action_space_for(ppo))
    agent = trained(ppo, make_envs, num_envs=2, total_timesteps=32)
    obs, other = (tree_map(torch.tensor, make_envs(3, 0).reset(seed=x)[0]) for x in (1, 9))
    alone = {"actor": obs["actor"]}
    assert_same(agent(alone), agent(obs))
    assert_same(torch.export.export(agent, (alone,)).module()(alone), agent(obs))
    sample = agent.sample(obs)

    def log_prob(x):
        """By the networks as they train, with the critic's parts in the rows."""
        policy, _ = agent.networks(torch.cat(agent.task.columns(agent.task.parts(x)), 1))
        return agent.networks.actor.actions.log_prob(policy, sample.view(3, -1))

    assert_same(log_prob(obs), agent.log_prob(alone, sample))
    for key in ["image", "state"]:
        for who in ["actor", "critic"]:
            changed = obs | {who: obs[who] | {key: other[who][key]}}
            assert not torch.equal(agent.value(changed), agent.value(obs))
            assert torch.equal(log_prob(changed), log_prob(obs)) == (who == "critic")
    with pytest.raises(ppo.RunError, match="lacks a part"):
        agent.value(alone)


@pytest.mark.parametrize(
    ("low", "high", "centre", "radius"),
    [
        (2.40e9, 2.48e9, 2.44e9, 4e7),
        (0, 2e6, 1e6, 1e6),
        (2400, np.inf, 2400, 2400),
        (-np.inf, -3, -3, 3),
        (0, 3e38, 0, 1),
        (-1e6, 1e6, 0, 1),
        (-np.inf, np.inf, 0, 1),
    ],
)
def test_the_policy_starts_inside_any_range_of_actions(low, high, centre, radius):
    low, high = torch.tensor([[low], [high]], dtype=torch.float64)
    actions = ppo_continuous.Actions(dict(low=low, high=high))
    assert (actions.centre.item(), actions.radius.item()) == pytest.approx((centre, radius))


@pytest.mark.parametrize(
    ("space", "combinations"),
    [
        (spaces.Discrete(3, start=-1), 3),
        (spaces.MultiBinary((2, 2)), 16),
        (spaces.MultiDiscrete([2, 3], start=[5, -1]), 6),
        (spaces.Box(np.array([[1], [0]]), np.array([[2], [1]]), dtype=np.int16), 4),
        (spaces.Box(1, 2, (2,), np.uint64), 4),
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


def test_unequal_parts_of_an_action_trace_as_one_graph(ppo, small, traced):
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
    assert [len(x) for x in agent.parameters() if x.ndim == 2] == [512, 24, 12, 3, 24, 12, 1]
    agent(np.full((36, 36), 3.0))
    with pytest.raises(ppo.RunError, match="fractions, but its space is uint8"):
        agent(np.full((36, 36), 0.5))


def test_a_value_has_a_gradient_with_respect_to_the_observation(ppo, trained):
    agent = trained(ppo)
    obs = (torch.randn(3, agent.task.obs_size) / 50).requires_grad_()
    assert torch.autograd.grad(agent.value(obs).sum(), obs)[0].abs().min() > 0


@pytest.mark.parametrize("count", [1, 3])
def test_strided_tensors_become_rows_that_give_the_same_numbers_back(ppo, count):
    space = spaces.Dict(camera=pixels(37, 37), speed=spaces.Box(0, 1, ()))
    task = describe(ppo.runner, space, action_space_for(ppo), None)
    task.packs_bytes = True
    camera, speed = torch.randint(255, (count, 37, 37)), torch.rand(count, 5)[:, 1]
    rows = torch.cat(task.columns([camera, speed]), 1)
    assert_same(task.split(rows), ([camera.flatten(1).byte()], speed[:, None]))
