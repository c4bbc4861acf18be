"""The parts of the algorithm on a toy, for tests of the maths that take its steps themselves."""

import gymnasium as gym
import numpy as np
import torch
from toys import Toy, action_space_for

SETTINGS = dict(num_envs=16, num_steps=8, num_minibatches=2, update_epochs=4, learning_rate=1e-3)
SETTINGS |= dict(gamma=0.9, gae_lambda=0.95, vf_coef=0.5, ent_coef=0.01, hidden_sizes=(16, 16))
SETTINGS |= dict(compile=False, bf16=False, actor_pace=False)
VECTOR = gym.spaces.Box(-np.inf, np.inf, (2,))
IMAGE = gym.spaces.Box(0, 255, (36, 36), np.uint8)


def new_networks(ppo, space=VECTOR, action_space=None, spread_values=True):
    """A new critic says 0 everywhere, which would hide mistakes. So its values are spread."""
    task = ppo.lay_out([([], space)], ppo.describe_actions(action_space or action_space_for(ppo)))
    networks = ppo.ActorCritic(ppo.Args(**SETTINGS), task, ppo.Actions(task.actions))
    if spread_values:
        networks.critic.head.weight.data = torch.linspace(-0.2, 0.3, 16)[None]
    return networks


def encoder(ppo, *shape):
    return ppo.NatureCNN(torch.zeros(shape), torch.full(shape, 255))


def noise(toy, actions):
    return torch.randn(toy.num_envs).numpy()


class Rig:
    def __init__(self, ppo, toy=None, networks=None, **changes):
        penalty = {"fence_coef": 0} if ppo.SCRIPT == "ppo_continuous" else {}
        self.ppo = ppo
        self.args = args = ppo.Args(**SETTINGS | penalty | changes)
        args.progress = torch.tensor(0.0)
        self.networks = networks or new_networks(ppo)
        self.optimizer = ppo.Optimizer(self.networks, args)
        self.optimizer.learning_rate.fill_(args.learning_rate)
        env = Toy(args.num_envs, action_space_for(ppo), **toy or {"reward": noise})
        self.pools = [ppo.Envs(lambda *_: env, args.num_envs, 0)]
        if self.networks.task.images:
            self.pools[0].obs = torch.zeros(args.num_envs, 36 * 36, dtype=torch.uint8)
        self.rollout = ppo.allocate_rollout(self.networks, self.pools, args.num_steps)
        self.rollout.continues[:-1] = 1
        self.log = {}
        with ppo.Fast(args, self.networks) as self.fast:
            pass  # uncompiled, it only calls the steps

    def advantages(self):
        self.ppo.estimate_advantages(self.rollout, self.args)

    @torch.no_grad()
    def fill(self):
        self.ppo.collect(self.networks, self.pools, self.rollout, self.fast)
        self.advantages()
        return self

    @torch.no_grad()
    def update(self):
        """Returns what it logs, by tag."""
        self.ppo.update(self.networks, self.optimizer, self.rollout, self.log, self.args, self.fast)
        return self.numbers()

    def numbers(self):
        return self.ppo.diagnostics(self.networks, self.optimizer, self.rollout, self.log)

    @torch.no_grad()
    def learn(self, rows):
        self.ppo.learn(self.networks, self.optimizer, self.rollout, self.log, self.args, rows)

    @property
    def steps(self):
        return self.optimizer.averages["actor"].steps

    def batch(self):
        """The valid rows."""
        table = self.rollout.flat()
        return self.ppo.Rollout(*[x[table.valid] for x in table])

    def loss(self, batch, networks=None):
        """The sum of both networks' losses, and all that they log."""
        networks = networks or self.networks
        state = networks.encode(batch.obs)
        actor = self.ppo.actor_loss(networks.actor, state, batch, self.args)
        critic = self.ppo.critic_loss(networks.critic, state, batch, self.args)
        return actor.total + critic.total, actor.logged | critic.logged
