"""A run that is set up but not trained, for tests that take its steps themselves."""

from contextlib import closing
from functools import partial

import torch


class Rig:
    def __init__(self, ppo, args, make_envs, cleanup):
        ppo.enter_process(args, cleanup)
        self.ppo = ppo
        self.args, start = ppo.prepare_together(ppo.checked(args), make_envs)
        self.device = ppo.pick_device(args)
        self.agent = ppo.restore_agent(start).to(self.device)
        self.networks = self.agent.networks
        # A new critic says 0 everywhere, which would hide mistakes with its values.
        head = self.networks.critic_head.weight
        head.copy_(torch.linspace(-0.2, 0.3, head.numel()))
        ppo.set_precision(self.args, self.agent, cleanup)
        self.optimizer = ppo.Optimizer(self.networks, self.args.optimizer == "muon")
        self.settings = ppo.Settings.of(self.args, self.device)
        rank, world = ppo.ranks()
        with ppo.seeded(args.seed, 1, rank, 0) as self.seed:
            env = ppo.env_factory(self.args, make_envs)(self.args.num_envs // world, self.seed)
        self.envs = ppo.Envs(cleanup.enter_context(closing(env)), self.seed)
        self.envs.start_training(self.networks, self.args.gamma)
        self.collector = ppo.Collector(self.networks, [self.envs], self.args.num_steps)
        self.rollout = self.collector.rollout
        self.act, self.learn = self.bind(ppo.act, ppo.learn)

    def bind(self, act, learn):
        table = self.rollout.flat()
        learn = partial(learn, self.networks, self.optimizer, table, self.settings)
        return partial(act, self.networks, table), learn

    def advantages(self):
        args = self.args
        self.ppo.estimate_advantages(self.rollout, args.gamma, args.gae_lambda, args.norm_adv)

    def fill(self):
        self.collector.collect(self.act)
        self.advantages()

    def update(self):
        return self.ppo.update(self.rollout, self.learn, self.args)

    def loss(self, weights, batch, settings=None):
        policy, value = torch.func.functional_call(self.networks, weights, (batch.obs,))
        settings = settings or self.settings
        return self.ppo.loss(policy, value, batch, self.networks.value_norm, settings)
