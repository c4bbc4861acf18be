"""PPO with a memory, for tasks in which one observation does not tell the state.

    python docs/examples/recurrent.py --env-id CartPole-v1 --hide 1 3    # without its velocities

Every flag of the task's script works too. While playing, the memory h leaves the network beside the
action, and comes back beside the next observation. While learning, a minibatch holds whole
sequences, along which h is computed again, so that gradients flow back in time.
"""
# mypy: disable-error-code="name-defined"

import dataclasses
import sys
from contextlib import closing
from functools import partial
from typing import Any

import numpy as np
import torch
import tyro
from torch import Tensor, nn

import ppo_continuous
import ppo_discrete

SIZE = 64  # of h


@dataclasses.dataclass
class Options:
    env_id: str = "CartPole-v1"  # an envpool task, or module:Name-v0 for a Gymnasium one
    hide: tuple[int, ...] = ()  # columns of the observation to blank
    remember: bool = True  # if not, the memory is wiped at every step: the run to compare with


def scan(keep: Tensor, new: Tensor) -> Tensor:
    """h[t] = keep[t]·h[t−1] + new[t], with h[0] = new[0], for all t in log₂(steps) passes."""
    span = 1
    while span < len(new):  # each entry already sums up `span` steps; join it to those before
        new = torch.cat([new[:span], new[span:] + keep[span:] * new[:-span]])
        keep = torch.cat([keep[:span], keep[span:] * keep[:-span]])
        span *= 2
    return new


class PolicyWithMemory:
    """The script's policy, with h appended to each action."""

    def __init__(self, policy: Any, h: Tensor) -> None:
        self.sample = lambda: torch.cat([policy.sample(), h], 1)
        self.most_likely = lambda: torch.cat([policy.most_likely(), h], 1)
        self.log_prob = lambda action: policy.log_prob(action[:, :-SIZE])
        self.entropy = policy.entropy
        self.penalty = policy.penalty


def add_memory(ppo: Any, options: Options) -> None:
    """Replace five parts of the script. Its `train` does all the rest."""

    class Recurrent(ppo.ActorCritic):
        """A minimal GRU (arXiv:2410.01201) in front of the actor and the critic.

        A row is [observation, first, h before], where `first` is 1 at an episode's first step.
        """

        steps = 1  # in each sequence of a minibatch

        def __init__(self, size: int, actions: Any, sizes: Any, encoders: Any, seen: Any) -> None:
            if encoders or not set(options.hide) <= set(range(size)):
                raise ppo.RunError(f"this example needs vectors, and --hide takes 0 to {size - 1}")
            super().__init__(size + 1 + SIZE, actions, sizes)
            shown = set(range(size)[seen]) - set(options.hide)  # nor is a critic's own part shown
            self.shown = nn.Buffer(torch.tensor([column in shown for column in range(size)]))
            self.remember = nn.Buffer(torch.tensor(options.remember))
            self.register_load_state_dict_post_hook(partial(check_saved, self.shown.tolist()))
            self.gates = ppo.mlp(size, SIZE).append(ppo.layer(nn.Linear(SIZE, 2 * SIZE), gain=1))
            # At the start, the units remember for anything from one step to about twenty.
            self.gates[-1].bias.data[:SIZE] = torch.linspace(-3, 3, SIZE)

        def forward(self, rows: Tensor) -> tuple[PolicyWithMemory, Tensor]:
            learning = self.training and torch.is_grad_enabled()
            rows = nn.functional.pad(rows, (0, self.obs_size - rows.shape[1]))  # h = 0 if missing
            rows = rows.unflatten(0, (self.steps if learning else 1, -1))
            obs, first, before = rows.split([len(self.shown), 1, SIZE], 2)
            x = self.obs_norm(rows)[..., : len(self.shown)].clamp(-10, 10) * self.shown
            gate, candidate = self.gates(x).chunk(2, 2)  # neither reads h, which allows `scan`
            keep = gate.sigmoid() * (1 - first) * self.remember  # a new episode keeps nothing
            new = (1 - keep) * candidate
            h = scan(keep, torch.cat([keep[:1] * before[:1] + new[:1], new[1:]]))
            policy, value = super().forward(
                torch.cat([obs * self.shown, first, h], 2).flatten(0, 1)
            )
            return PolicyWithMemory(policy, h.flatten(0, 1)), value

    def check_saved(shown: list[bool], saved: Any, _: object) -> None:
        """A saved network keeps its own options, so refuse others."""
        if (options.hide and shown != saved.shown.tolist()) or saved.remember > options.remember:
            raise ppo.RunError("the saved run has another --hide or --no-remember: drop them")

    class Actions(ppo.Actions):
        def for_env(self, action: Tensor) -> Tensor:
            real = super().for_env(action[:, :-SIZE]).reshape(len(action), -1)
            return torch.cat([real, action[:, -SIZE:]], 1)

    class Envs(ppo.Envs):
        """Takes h off each action, and appends it to the observation that follows."""

        def __init__(self, *arguments: Any) -> None:
            super().__init__(*arguments)
            if self.same_step:
                raise ppo.RunError("this example needs next-step resets: choose another task")
            self.h = np.zeros((len(self.resetting), SIZE))
            self.append_memory(first=~self.resetting)

        def append_memory(self, first: np.ndarray) -> None:
            h = np.where(first[:, None], 0, self.h)  # a final observation may have left NaN
            self.obs: Any = np.hstack([self.obs, first[:, None], h], dtype=np.float32)

        def send(self, action: np.ndarray) -> None:
            space = self.env.single_action_space
            self.h = action[:, -SIZE:]
            super().send(action[:, :-SIZE].reshape(-1, *space.shape).astype(space.dtype))

        def recv(self) -> tuple[Any, ...]:
            first = self.resetting  # this step is spent on a reset, and so begins an episode
            _, *outcomes = super().recv()
            self.append_memory(first)
            return self.obs, *outcomes

    def sequences(rollout: Any, count: int) -> list[Tensor]:
        """Each minibatch has all the rows of some environments, in order of time."""
        Recurrent.steps, envs = rollout.valid[:-1].shape
        if envs % count:
            raise ppo.RunError(f"a minibatch holds whole sequences: {count} must divide --num-envs")
        starts = envs * torch.arange(Recurrent.steps, device=rollout.obs.device)[:, None]
        shares = torch.randperm(envs, device=rollout.obs.device).chunk(count)
        return [(starts + share).flatten() for share in shares]

    def default_table(args: Any, *task: Any) -> list[Any]:
        """A gradient reaches back one rollout, so make that 16 steps or more."""
        many = (args.num_envs or 0) > 1024
        return [*table(args, *task), (True, dict(batch=16384)), (many, dict(num_steps=16))]

    table = ppo.default_table
    ppo.default_table = default_table
    ppo.ActorCritic = Recurrent
    ppo.Actions = Actions
    ppo.Envs = Envs
    ppo.shuffled_minibatches = sequences


def main() -> None:
    options, flags = tyro.cli(Options, description=__doc__, return_unknown_args=True)
    with closing(ppo_discrete.build_envs(ppo_discrete.Args(env_id=options.env_id), 1, 0)) as env:
        continuous = np.dtype(env.single_action_space.dtype).kind == "f"
    ppo: Any = ppo_continuous if continuous else ppo_discrete
    add_memory(ppo, options)
    ppo.tune_process()
    ppo.train(ppo.parse(["--env-id", options.env_id, *flags]))


if __name__ == "__main__":
    try:
        main()
    except (ppo_discrete.RunError, ppo_continuous.RunError) as error:
        sys.exit(f"error: {error}")
