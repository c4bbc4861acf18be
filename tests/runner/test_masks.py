"""Legal moves are obeyed, and the critic's part is hidden, wherever they stand."""

import gymnasium as gym
import numpy as np
import pytest
import torch
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from helpers import checkpoint, curve, refused
from toys import Toy, random_space, samplers

BOX = Box(-1, 1, (2,))


class Board(gym.Env):
    """Shows random observations with one legal move, and fails on any other."""

    def __init__(self, observation_space, counts, path, form):
        self.observation_space, self.action_space = observation_space, MultiDiscrete(counts)
        self.counts, self.path, self.form = counts, path, form

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.observation_space.seed(int(self.np_random.integers(2**30)))
        obs = place = self.observation_space.sample()
        self.legal = self.np_random.integers(self.counts)
        parts = [np.int8(np.arange(n) == i) for n, i in zip(self.counts, self.legal, strict=True)]
        joint = np.zeros(self.counts, np.int8)
        joint[*self.legal] = 1
        if self.form == "info":
            return obs, {"legal_action_mask": np.concatenate(parts)}
        for key in self.path:
            place = place[key]
        forms = {"tuple": tuple(parts), "flat": np.concatenate(parts), "joint": joint}
        place["action_mask"] = forms[self.form]
        return obs, {}

    def step(self, action):
        assert (action == self.legal).all(), "an illegal move"
        obs, info = self.reset()
        return obs, 1.0, self.np_random.random() < 0.3, False, info


def rows_of(agent, obs):
    return torch.cat(agent.task.columns(agent.task.parts(obs)), 1)


def shuffled_dict(rng, **parts):
    return Dict([(key, parts[key]) for key in rng.permutation(list(parts)).tolist()])


def random_layout(rng):
    """A space, the keys that lead to the critic's part, and the rest of a Board's arguments."""
    counts = [[4], [2, 3], [3, 3], [2, 3, 4]][rng.integers(4)]
    form = rng.choice(["tuple", "flat", "joint", "info"])
    masks = {"tuple": Tuple(map(MultiBinary, counts)), "flat": MultiBinary(sum(counts))}
    masks["joint"] = MultiBinary(counts)
    seen, hidden = [("state", "privileged_state"), ("actor", "critic"), ("policy", "critic")][
        rng.integers(3)
    ]
    secret = shuffled_dict(rng, x=BOX, y=random_space(rng, 1))
    parts = {seen: shuffled_dict(rng, a=BOX, b=random_space(rng, 1)), hidden: secret}
    space = shuffled_dict(rng, goal=random_space(rng, 1), **parts)
    keys, path = [hidden], [[], [seen]][rng.integers(2)]
    if form != "info":
        (space[seen] if path else space)["action_mask"] = masks[form]
    for key in ["inner", 1][: rng.integers(3)]:
        space = Tuple([BOX, space]) if key == 1 else shuffled_dict(rng, inner=space, more=BOX)
        keys, path = [key, *keys], [key, *path]
    return space, keys, (counts, path, form)


@pytest.mark.parametrize("seed", range(30))
def test_no_illegal_move_and_no_leak_in_a_random_layout(ppo, small, seed):
    def make_envs(num_envs, seed):
        return gym.vector.SyncVectorEnv([lambda: Board(space, *rest)] * num_envs)

    space, keys, rest = random_layout(np.random.default_rng(seed))
    args = small(ppo, num_envs=2, total_timesteps=32, eval_episodes=1, hidden_sizes=(8,))
    ppo.train(args, make_envs)
    assert max(curve(args.run_dir, "losses/entropy")) < 1e-6  # learning sees one legal move too

    agent, envs = ppo.load_agent(args.run_dir), make_envs(5, 0)
    obs, info = envs.reset(seed=seed)
    secret = obs
    for key in keys:
        secret = secret[key]
    if info:
        obs = {"observation": obs, "action_mask": info["legal_action_mask"]}
    assert agent(obs).tolist() == [env.legal.tolist() for env in envs.envs]
    seen = []
    agent.networks.actor.layers.register_forward_hook(
        lambda module, x, features: seen.append(features)
    )
    before = agent.value(obs)
    agent.networks(rows_of(agent, obs))  # as in training, with the critic's part
    secret["x"] *= -1
    agent.networks(rows_of(agent, obs))
    assert not torch.equal(agent.value(obs), before) and torch.equal(*seen)


def masked(mask):
    return Dict(a=BOX, action_mask=mask)


AMBIGUOUS = [
    (masked(MultiBinary(4)), [2, 2], "two ways"),
    (masked(MultiBinary((2, 2))), [2, 2], "two ways"),
    (masked(MultiBinary((4, 3))), [3, 4], "does not fit"),
    (masked(MultiBinary(5)), [4], "does not fit"),
    (masked(Dict(move=MultiBinary(3), fire=MultiBinary(3))), [3, 3], "does not fit"),
    (Dict(a=masked(MultiBinary(2)), b=masked(MultiBinary(3))), [2, 3], "does not fit"),
    (masked(Box(-9, -1, (4,))), [4], "action_mask.* whole numbers from 0 to 1"),
    (Dict(obs=BOX, critic=BOX), [2], "no `actor` or `policy`"),
    (Dict(privileged_state=BOX), [2], "the actor needs an observation"),
    (Dict(a=BOX, privileged_state=masked(MultiBinary(2))), [2], "any action_mask"),
]


@pytest.mark.parametrize(("space", "counts", "message"), AMBIGUOUS)
def test_what_could_mean_two_things_is_refused(ppo, small, space, counts, message):
    refused(ppo, small(ppo), message, samplers(space, MultiDiscrete(counts)))


def test_a_mask_with_a_row_for_each_part_is_obeyed(ppo, small):
    legal = lambda mask, action: mask[range(3), action].all()  # noqa: E731
    envs = samplers(masked(MultiBinary((3, 4))), MultiDiscrete([4] * 3), legal)
    assert ppo.train(small(ppo, eval_episodes=8), envs)["eval_return_mean"] == 3


def test_envpools_mask_in_the_info_is_obeyed_and_a_loaded_agent_asks_for_it(ppo, rollouts):
    (rollout,) = rollouts(ppo, env_id="Play2048-v1", num_steps=60)
    mask, action = rollout.obs[rollout.valid][:, :4], rollout.action[rollout.valid]
    assert (mask == 0).any() and mask.gather(1, action[:, None]).all()
    board = np.zeros((4, 4, 31))
    for obs in board, board.tolist(), {"observation": board}:
        with pytest.raises(ppo.RunError, match="lacks a part.*action_mask"):
            ppo.load_agent("run")(obs)


def test_gymnasiums_mask_in_the_info_is_obeyed(ppo, rollouts):
    taxi = next(name for name in gym.registry if name.startswith("Taxi"))
    (rollout,) = rollouts(ppo, env_id=f"gymnasium:{taxi}")
    mask, action = rollout.obs[rollout.valid][:, :6], rollout.action[rollout.valid]
    assert (mask == 0).any() and mask.gather(1, action[:, None]).all()
    assert checkpoint("run")["args"]["ent_coef"] == 0.1  # its states are discrete all the same


class Shelf(gym.Env):
    """Each of six items may be taken once, and it fails on any other move."""

    observation_space, action_space = MultiBinary(6), Discrete(6)

    def __init__(self, info):
        self.info = info

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.left = np.ones(6, np.int8)
        self.length = self.np_random.integers(2, 5)
        return self.left.copy(), self.info(self)

    def step(self, action):
        assert self.left[action]
        self.left[action] = 0
        return self.left.copy(), 1.0, self.over, False, self.info(self)

    @property
    def over(self):
        return 6 - self.left.sum() == self.length


class ShelfWithMethod(Shelf):
    def action_masks(self):
        return self.left.astype(bool)


def shelves(info, kind=Shelf, mode="NextStep"):
    def make_envs(num_envs, seed):
        singles = [lambda: gym.Wrapper(kind(info))] * num_envs
        return gym.vector.SyncVectorEnv(singles, autoreset_mode=mode)

    return make_envs


OBEYED = {
    "a method": (lambda env: {}, ShelfWithMethod),
    "a list": (lambda env: {"action_mask": env.left.tolist()}, Shelf),
    "none at the end": (lambda env: {} if env.over else {"action_mask": env.left.copy()}, Shelf),
    "no list at the end": (lambda env: {} if env.over else {"action_mask": [*env.left]}, Shelf),
}


@pytest.mark.parametrize("mode", ["NextStep", "SameStep"])
@pytest.mark.parametrize("name", OBEYED)
def test_each_way_to_give_a_mask_is_obeyed(ppo, small, name, mode):
    summary = ppo.train(small(ppo, eval_episodes=4), shelves(*OBEYED[name], mode))
    assert 2 <= summary["eval_return_mean"] <= 4


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor])
def test_a_method_of_the_vector_itself_is_obeyed(ppo, small, kind):
    class Masked(gym.vector.VectorWrapper):
        def action_masks(self):
            return kind([shelf.unwrapped.left.tolist() for shelf in self.unwrapped.envs])

    def make_envs(num_envs, seed):
        return gym.vector.VectorWrapper(Masked(shelves(lambda env: {})(num_envs, seed)))

    assert 2 <= ppo.train(small(ppo, eval_episodes=4), make_envs)["eval_return_mean"] <= 4


@pytest.mark.parametrize(
    "given", [np.ones((16, 6)), lambda _: np.ones(6), lambda _: [np.ones(6)] * 3]
)
def test_a_vectors_masks_must_come_from_a_method_and_have_a_row_each(ppo, small, given):
    class Masked(gym.vector.VectorWrapper):
        action_masks = given

    with pytest.raises(ppo.RunError, match="a method that returns a row for each environment"):
        ppo.train(
            small(ppo), lambda num_envs, seed: Masked(shelves(lambda env: {})(num_envs, seed))
        )


@pytest.mark.parametrize(("given", "message"), [(5, "but reset does not"), (6, "is missing")])
def test_a_mask_that_comes_and_goes_is_refused(ppo, small, given, message):
    envs = shelves(lambda env: {"action_mask": env.left.copy()} if env.left.sum() == given else {})
    with pytest.raises(ppo.RunError, match=f"info.*{message}"):
        ppo.train(small(ppo), envs)


def test_continuous_actions_do_not_depend_on_the_critics_part(trained):
    import ppo_runner.continuous as ppo_continuous

    agent = trained(ppo_continuous, samplers(Dict(policy=BOX, critic=Discrete(9)), BOX))
    one, other = ({"policy": [0.5, 0.1], "critic": state} for state in (2, 7))
    assert torch.equal(agent(one), agent(other)) and agent.value(one) != agent.value(other)


def test_an_environment_of_tensors_may_give_its_mask_in_info(ppo, small):
    class Masked(Toy):
        def reset(self, **options):
            obs, _ = super().reset(**options)
            self.info = {"action_mask": torch.tensor([[False, True, False]] * self.num_envs)}
            return torch.tensor(obs), self.info

        def step(self, actions):
            assert (actions == 1).all()
            return *map(torch.tensor, super().step(actions.numpy())[:4]), self.info

    summary = ppo.train(small(ppo, eval_episodes=2), lambda n, _: Masked(n, Discrete(3)))
    assert summary["eval_return_mean"] == 5
