"""The parts of the algorithm on a toy, for tests of the maths that take its steps themselves."""

import torch
from toys import Toy, action_space_for

SETTINGS = dict(num_envs=16, num_steps=8, num_minibatches=2, update_epochs=4, learning_rate=1e-3)
SETTINGS |= dict(gamma=0.9, gae_lambda=0.95, vf_coef=0.5, ent_coef=0.01)


def eager(function):
    return function


def new_networks(ppo, obs_size=2, **options):
    """For `action_space_for`. A new critic says 0 everywhere, which would hide mistakes."""
    two = torch.full((2,), 2.0)
    actions = ppo.Actions([3]) if ppo.SCRIPT == "ppo_discrete" else ppo.Actions(-two, two)
    networks = ppo.ActorCritic(obs_size, actions, (16, 16), **options)
    networks.critic.head.weight.data = torch.linspace(-0.2, 0.3, 16)[None]
    return networks


def encoder(ppo, *shape):
    return ppo.NatureCNN(torch.zeros(shape), torch.full(shape, 255))


def noise(toy, actions):
    return torch.randn(toy.num_envs).numpy()


class ToyPool(Toy):
    def send(self, actions):
        self.sent = actions

    def recv(self):
        return self.step(self.sent)


class Rig:
    def __init__(self, ppo, toy=None, networks=None, **changes):
        fence = {"fence_coef": 0} if ppo.SCRIPT == "ppo_continuous" else {}
        self.ppo = ppo
        self.args = args = ppo.Args(**SETTINGS | fence | changes)
        args.progress = torch.tensor(0.0)
        self.networks = networks or new_networks(ppo)
        self.optimizer = ppo.Optimizer(self.networks, args.optimizer == "muon")
        self.optimizer.learning_rate.fill_(args.learning_rate)
        pool = ToyPool(args.num_envs, action_space_for(ppo), **toy or {"reward": noise})
        self.rollout, self.groups = ppo.allocate(self.networks, [pool], args.num_steps)
        self.rollout.sign.fill_(1)

    def advantages(self):
        self.ppo.estimate_advantages(self.rollout, self.args)

    @torch.no_grad()
    def fill(self):
        self.ppo.collect(self.networks, self.groups, self.rollout, eager)
        self.advantages()
        return self

    @torch.no_grad()
    def update(self, fast=eager):
        """Returns what it logs, by tag."""
        _, log = self.ppo.update(self.networks, self.optimizer, self.rollout, self.args, fast)
        return dict(zip(*log, strict=True))

    @torch.no_grad()
    def learn(self, rows):
        return self.ppo.learn(self.networks, self.optimizer, self.rollout, self.args, rows)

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
        actor, _ = self.ppo.actor_loss(networks.actor, state, batch, self.args)
        critic = self.ppo.critic_loss(networks.critic, state, batch, self.args)
        return actor.total + critic.total, actor.logged | critic.logged
