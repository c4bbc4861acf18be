"""Small vector environments whose right answers are known."""

import gymnasium as gym
import numpy as np
from gymnasium import spaces
from gymnasium.vector import AutoresetMode


def action_space_for(ppo):
    return gym.spaces.Discrete(3) if ppo.SCRIPT == "ppo_discrete" else gym.spaces.Box(-2, 2, (2,))


class Toy(gym.vector.VectorEnv):
    """Pays `reward` a step. Environment i's episodes last `lengths[i % len(lengths)]` steps.

    It observes [the step number if `clock` else 0, 7], and records the actions it is sent.
    """

    def __init__(
        self,
        num_envs,
        action_space,
        lengths=(5,),
        terminates=False,
        clock=True,
        filler_reward=0.0,
        mode=AutoresetMode.NEXT_STEP,
        reward=lambda toy, actions: 1.0,
    ):
        self.num_envs, self.single_action_space = num_envs, action_space
        self.single_observation_space = gym.spaces.Box(-np.inf, np.inf, (2,))
        self.metadata = {"autoreset_mode": mode}
        self.lengths, self.terminates = np.resize(lengths, num_envs), terminates
        self.clock, self.filler_reward, self.reward = clock, filler_reward, reward
        self.actions = []

    def observe(self):
        return np.stack([self.t * self.clock, np.full(self.num_envs, 7)], 1).astype(np.float32)

    def reset(self, *, seed=None, options=None):
        self.t = np.zeros(self.num_envs, int)
        return self.observe(), {}

    def step(self, actions):
        self.actions.append(np.array(actions))
        filler, info = self.t == self.lengths, {}
        self.t = np.where(filler, 0, self.t + 1)
        reward = np.where(filler, self.filler_reward, self.reward(self, actions))
        done = self.t == self.lengths
        if self.metadata["autoreset_mode"] == AutoresetMode.SAME_STEP and done.any():
            info["final_obs"] = np.full(self.num_envs, None, object)
            for i in np.flatnonzero(done):
                info["final_obs"][i] = self.observe()[i]
            self.t[done] = 0
        return self.observe(), reward, done & self.terminates, done & (not self.terminates), info


def toys(ppo, **options):
    """A `make_envs` for Toy, which keeps what it builds in its `built` attribute."""
    options.setdefault("action_space", action_space_for(ppo))

    def make_envs(num_envs, seed):
        make_envs.built.append(Toy(num_envs, **options))
        return make_envs.built[-1]

    make_envs.built = []
    return make_envs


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
        assert self.action_space.contains(action), repr(action)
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


def random_space(rng, depth=0):
    shape = tuple(rng.integers(1, 4, rng.integers(3)).tolist())
    kinds = [
        lambda: spaces.Box(-2, 2, shape, rng.choice([np.float32, np.float64, np.int32])),
        lambda: spaces.Box(0, 255, shape, np.uint8),
        lambda: spaces.Discrete(rng.integers(1, 5), start=rng.integers(-2, 3)),
        lambda: spaces.MultiBinary(shape or 2),
        lambda: spaces.MultiDiscrete(rng.integers(2, 5, shape or 2)),
        lambda: spaces.Dict({key: random_space(rng, depth + 1) for key in "ba"}),
        lambda: spaces.Tuple([random_space(rng, depth + 1) for _ in range(rng.integers(1, 4))]),
    ]
    return kinds[rng.integers(5 * (depth == 0), 7 if depth < 3 else 5)]()
