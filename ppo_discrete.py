"""PPO for discrete actions, on thousands of envpool environments, in one file.

    python ppo_discrete.py                              # CartPole-v1
    python ppo_discrete.py --env-id Pong-v5             # any task with discrete actions
    python ppo_discrete.py --algorithm actor_critic     # a method that PPO improves on

The actor, or policy, π(a|s) picks action a in state s. The critic V(s) predicts the discounted
reward to come. PPO (Schulman et al. 2017, arXiv:1707.06347) plays a batch of steps, the rollout,
and finds each action's advantage: by how much it beat V. It then makes the better actions likelier,
while it keeps π near the π_old that played. The ratio π/π_old, for one action, and the KL
divergence, for all, measure how near.

Sections 1 to 8 are the whole algorithm: given its sizes and a learning rate, it needs nothing below
it. The rest is machinery, which also chooses those for any task.
"""

from __future__ import annotations

import ast
import copy
import ctypes
import dataclasses
import difflib
import gc
import importlib
import io
import json
import math
import os
import random
import re
import shutil
import signal
import statistics
import sys
import threading
import time
import warnings
import zipfile
from collections import Counter, defaultdict
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from functools import cache, partial, reduce
from itertools import pairwise
from operator import getitem
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, Protocol, TypeAlias, TypeVar

import filelock
import gymnasium as gym
import joblib
import numpy as np
import psutil
import torch
import torch.distributed as dist
import tyro
from PIL import Image
from tensorboard.compat.proto.summary_pb2 import Summary
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import histogram
from tqdm import tqdm

__all__ = ["Args", "RunError", "load_agent", "train"]

SCRIPT = "ppo_discrete"

# ---- 1. Arguments --------------------------------------------------------------------------------


@dataclasses.dataclass(kw_only=True)
class Args:
    """Train a policy with PPO. None picks a default for the task; "images" is that for pixels."""

    env_id: str = "CartPole-v1"  # an envpool task, or module:Name-v0 for a Gymnasium one
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)
    """KEY VALUE pairs for the environment's constructor"""
    total_timesteps: float = 5e6  # environment steps, rounded up to whole batches
    seed: int = 1  # seeds the weights, the actions and the environments

    num_envs: int | None = None  # parallel environments. None: 1024; images 64; fewer if large
    num_steps: int | None = None  # of each, in a batch. None: for a batch of 8192; images 2048
    update_epochs: int = 4  # an epoch is one pass over a batch; images default to 2 with Muon
    num_minibatches: int | None = None  # in an epoch. None: of 1024 samples each; images of 256
    hidden_sizes: tuple[int, ...] = (64, 64)  # layer widths of the actor and of the critic

    algorithm: Literal["actor_critic", "importance_sampling", "ppo"] = "ppo"  # the objective
    gamma: float = 0.997  # γ: rewards count for about 1 / (1 − γ) steps; images default to 0.99
    gae_lambda: float = 0.95  # λ: 0 trusts V's forecast (biased), 1 the actual rewards (noisy)
    level_values: bool = False  # raise V to fit each batch on average; images default to off
    norm_adv: bool = True  # scale each batch's advantages to mean 0 and deviation 1
    clip_coef: float = 0.2  # ε: moving the ratio π/π_old beyond 1 ± ε earns nothing
    clip_vloss: bool = False  # also clip V's change, at ε standard deviations of the reward to come
    ent_coef: float = 0.01  # weight of a bonus for π's randomness: entropy. Unset: tabular 0.03
    vf_coef: float = 0.5  # weight of the value loss

    optimizer: Literal["adam", "muon"] = "muon"  # the rule that turns a gradient into a step
    learning_rate: float | None = None  # the step size at the start. None: 3e-3; images 5e-4
    anneal_lr: bool = True  # lower the learning rate, and the KL asked for below, linearly to 0
    adaptive_kl: float | None = None  # steer the rate to this KL; 0 is off. None: 0.02
    target_kl: float | None = None  # end an update after an epoch with more KL. None: never
    max_grad_norm: float = 1.0  # longer gradients are shortened to this

    cuda: bool = True  # use a GPU if there is one
    compile: bool = True  # run acting and learning under torch.compile
    cuda_graphs: bool = True  # with that, on a GPU, record each step's kernels once and replay them

    # The algorithm reads nothing from here to the end of the class.

    bf16: bool = True  # run the hidden layers in bfloat16 on a CPU that has it
    torch_deterministic: bool = True  # ask cuDNN for reproducible convolutions
    exp_name: str = SCRIPT  # part of the default folder's name
    run_dir: str | None = None  # the run's folder. None: a new one under runs/
    eval_episodes: int = 100  # episodes in the closing evaluation; 0 turns all evaluation off
    eval_every: float | None = None  # steps between short evaluations. None: a fifth of the run
    log_info: tuple[str, ...] = ()  # entries of `info` to log at the end of each episode
    capture_video: bool = False  # film an episode into video.gif at the end
    resume: str | None = None  # go on with the run in this folder; flags override its own
    init_from: str | None = None  # start a new run from the weights in this folder
    evaluate: str | None = None  # score the policy in this folder, without training
    _named: dataclasses.InitVar[tyro.conf.Suppress[frozenset[str] | None]] = None

    def __new__(cls, _named: frozenset[str] | None = None, **given: object) -> Args:
        """Remember which arguments were named, also in a copy: they override a resumed run's."""
        args = super().__new__(cls)
        vars(args)["_named"] = frozenset(given) if _named is None else _named
        return args


# ---- 2. The actor and the critic -----------------------------------------------------------------


class Policy:
    """π(·|s) for a batch of states: a softmax for each part of an action, such as move and fire."""

    def __init__(self, logits: Tensor) -> None:
        self.log_probs = logits.log_softmax(2)  # (batch, parts, choices); most tasks have one part

    def sample(self) -> Tensor:
        # The largest of log π + Gumbel noise is a draw from π, and needs no wait for a GPU.
        uniform = torch.rand_like(self.log_probs).clamp(min=1e-10)  # the log of 0 is infinite
        return (self.log_probs - (-uniform.log()).log()).argmax(2)

    def most_likely(self) -> Tensor:
        return self.log_probs.argmax(2)

    def log_prob(self, action: Tensor) -> Tensor:
        # Pick the action's entry. A mask compiles to faster code than `gather` does.
        choices = torch.arange(self.log_probs.shape[2], device=action.device)
        return self.log_probs.where(action[:, :, None] == choices, 0).sum((1, 2))

    def entropy(self) -> Tensor:
        return -(self.log_probs.exp() * self.log_probs).sum((1, 2))


class Actions(nn.Module):
    """Turns the actor's outputs into a policy, and its samples into the environment's actions."""

    def __init__(self, choices: int) -> None:
        super().__init__()
        self.outputs = choices  # how many numbers the actor must give

    def forward(self, outputs: Tensor, obs: Tensor) -> Policy:
        return Policy(outputs[:, None])  # a subclass may give −1e9 to moves that `obs` rules out

    def for_env(self, action: Tensor) -> Tensor:
        return action[:, 0]


ACTIVATION = nn.Tanh


def sum_over_processes(x: Tensor) -> Tensor:
    """x, or its sum over all processes if several train together under torchrun."""
    if dist.is_initialized():
        dist.all_reduce(x)
    return x


def power_sums(x: Tensor, valid: Tensor) -> Tensor:
    """Σ1, Σx and Σx² of each column, as (3, columns), over the rows that are flagged `valid`.

    A row is valid if it is a real step of play, and not one spent on resetting an environment.
    """
    parts = []
    columns = x.reshape(valid.numel(), -1)
    # float64 keeps a small deviation beside a large mean. Blocks of rows keep its copy small.
    block = math.ceil(2**22 / len(columns.T))  # rows in 32 MB
    for rows, counted in zip(columns.split(block), valid.flatten().split(block), strict=True):
        rows = rows.where(counted[:, None], 0).double()
        weight = counted.double()
        parts.append(
            torch.stack([weight.sum().expand(len(rows.T)), weight @ rows, weight @ rows**2])
        )
    return sum_over_processes(torch.stack(parts).sum(0))


def mean_and_std(sums: Tensor) -> tuple[Tensor, Tensor]:
    _, mean, square = sums / sums[0].clamp(min=1)
    std = (square - mean**2).clamp(min=0).sqrt()
    # float32 has seven digits, so a smaller deviation is rounding. Nor may it be 0: we divide.
    return mean.float(), std.maximum(1e-6 * mean.abs() + 1e-12).float()


class Normaliser(nn.Module):
    """Standardises each column by the mean and deviation of all the rows it was shown."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(size))
        self.std = nn.Buffer(torch.ones(size))
        self.sums = nn.Buffer(torch.zeros(3, size, dtype=torch.float64))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def undo(self, x: Tensor) -> Tensor:
        return x * self.std + self.mean

    def update(self, x: Tensor, valid: Tensor) -> None:
        mean, std = mean_and_std(self.sums.add_(power_sums(x, valid)))
        self.mean.copy_(mean)
        self.std.copy_(std)

    def shift(self, amount: Tensor) -> None:
        """Move the statistics as if every row shown so far had been larger by this much."""
        count, total, squares = self.sums
        squares.add_(amount * (2 * total + count * amount))
        total.add_(count * amount)
        self.mean.add_(amount)


Layer = TypeVar("Layer", nn.Linear, nn.Conv2d)


def layer(module: Layer, gain: float = math.sqrt(2)) -> Layer:
    """Orthogonal weights keep a signal's size, and √2 makes up for what an activation cuts off."""
    nn.init.orthogonal_(module.weight, gain)
    assert module.bias is not None
    nn.init.zeros_(module.bias)
    return module


def mlp(*sizes: int) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(sizes):
        layers.extend([layer(nn.Linear(inputs, outputs)), ACTIVATION()])
    return layers


def apply_head(head: nn.Linear, x: Tensor) -> Tensor:
    """head(x). Up to four outputs compile to faster code as sums than as a matrix product."""
    return head(x) if head.out_features > 4 else (x[:, None] * head.weight).sum(2) + head.bias


class ActorCritic(nn.Module):
    """A row of numbers for each observation in; π(·|s) and the standardised V(s) out."""

    def __init__(
        self,
        obs_size: int,
        actions: Actions,
        hidden_sizes: Sequence[int],
        actor_size: int | None = None,  # if given, the later columns are for the critic alone
        encoder: nn.Module | None = None,  # for images: one that the two share, in place of MLPs
    ) -> None:
        super().__init__()
        self.obs_size = obs_size
        self.actor_size = actor_size or obs_size
        self.bf16 = False  # whether a CPU runs the hidden layers in the faster, coarser bfloat16
        self.actions = actions
        self.encoder = encoder
        if encoder is None:
            self.obs_norm = Normaliser(obs_size)
            self.actor = mlp(self.actor_size, *hidden_sizes)
            self.critic = mlp(obs_size, *hidden_sizes)
        # A small gain starts π the same in every state. V starts at 0, so that until the first
        # reward no action seems to beat it, and π does not drift on the noise of a random V.
        self.actor_head = layer(nn.Linear(hidden_sizes[-1], actions.outputs), gain=0.01)
        # But a shared encoder first learns to see from V's gradient, which needs a head to pass it.
        self.critic_head = layer(nn.Linear(hidden_sizes[-1], 1), gain=0 if encoder is None else 1)
        self.value_norm = Normaliser(1)  # so that rewards of any size are learnt alike
        self.requires_grad_(False)  # gradients will come from torch.func.grad, not from backward()

    def forward(self, obs: Tensor) -> tuple[Policy, Tensor]:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
            if self.encoder is None:
                x = self.obs_norm(obs).clamp(-10, 10)  # an outlier must not swamp the other inputs
                actor = self.actor(x[:, : self.actor_size])
                critic = self.critic(x)
            else:
                actor = critic = self.encoder(obs)
        policy = self.actions(apply_head(self.actor_head, actor.float()), obs)
        return policy, apply_head(self.critic_head, critic.float()).squeeze(1)

    def rescale_values(self, target: Tensor, valid: Tensor) -> None:
        """Fit `value_norm` to the values that V is to learn, its targets.

        The head is adjusted so that V in reward units is unchanged (PopArt, arXiv:1602.07714).
        On the first call its bias is zeroed instead, so that V starts near the targets' mean.
        """
        head = self.critic_head
        weight = head.weight * self.value_norm.std
        bias = self.value_norm.undo(head.bias)
        trained = self.value_norm.sums[0] > 0
        self.value_norm.update(target, valid)
        head.weight.copy_(weight / self.value_norm.std)
        head.bias.copy_(trained * self.value_norm(bias))


# ---- 3. The rollout ------------------------------------------------------------------------------


class Rollout(NamedTuple):
    """A batch of experience. Each tensor is (steps + 1, envs, ...) and is allocated once.

    After an episode, most environments spend a step on their reset. That filler row holds the final
    observation. It and the rollout's last row are not `valid`: they only give V(s'), the value of
    the next state, to the row before. For an episode of two steps, which ends in one of two ways:

        obs                              s0   s1   final   s0 of the next episode
        valid                            1    1    0       1
        terminated, if the task ended    0    1    0       0     so s1 ignores V(final)
        terminated, at a time limit      0    0    0       0     so s1 counts on V(final)
    """

    obs: Tensor  # s
    action: Tensor  # a, as sampled
    log_prob: Tensor  # log π_old(a|s), the policy that collected the batch
    value: Tensor  # V_old(s), in reward units
    reward: Tensor  # r
    terminated: Tensor  # this step ended the task, so V(s') is 0; a time limit does not
    valid: Tensor  # the row is a real step; all others have weight 0 everywhere
    advantage: Tensor  # A, how much better a turned out than V_old(s) expected
    target: Tensor  # y, what V(s) should have been

    def flat(self) -> Rollout:
        """The same memory as one long table, in which step t of environment e is row t·envs + e."""
        return Rollout(*[x.flatten(0, 1) for x in self])


def allocate_rollout(networks: ActorCritic, steps: int, envs: int, pixels: bool) -> Rollout:
    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return networks.value_norm.mean.new_zeros(steps + 1, envs, *shape, dtype=dtype)

    obs = zeros(networks.obs_size, dtype=torch.uint8 if pixels else torch.float32)
    policy, _ = networks(obs[0, :1])
    example = policy.most_likely()[0]
    return Rollout(
        obs=obs,
        action=zeros(*example.shape, dtype=example.dtype),
        log_prob=zeros(),
        value=zeros(),
        reward=zeros(),
        terminated=zeros(dtype=torch.bool),
        valid=zeros(dtype=torch.bool),
        advantage=zeros(),
        target=zeros(),
    )


def act(networks: ActorCritic, table: Rollout, rows: Tensor, obs: Tensor) -> Tensor:
    """Sample a ~ π(·|s), record it in these rows of the flat rollout, and return it for the env."""
    policy, value = networks(obs)
    action = policy.sample()
    table.obs[rows] = obs
    table.action[rows] = action
    table.log_prob[rows] = policy.log_prob(action)
    table.value[rows] = networks.value_norm.undo(value)
    return networks.actions.for_env(action)


Array: TypeAlias = Any  # a NumPy array; or a tensor, from environments that are written in torch


class Pool(Protocol):
    """A batch of environments, as envpool makes them. They step between `send` and `recv`."""

    metadata: dict[str, Any]

    def reset(self) -> tuple[Array, dict[str, Any]]: ...  # obs, info
    def send(self, action: Array) -> None: ...
    def recv(self) -> tuple[Array, ...]: ...  # obs, reward, terminated, truncated, info


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    with ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(count)
        yield


class Collector:
    """Plays π in pools of equal size. While it picks actions for one, the others go on stepping."""

    def __init__(self, networks: ActorCritic, pools: Sequence[Pool], steps: int) -> None:
        self.pools = pools
        self.obs = [pool.reset()[0] for pool in pools]
        first = torch.as_tensor(self.obs[0])
        envs = len(pools) * len(first)
        self.rollout = allocate_rollout(networks, steps, envs, pixels=first.dtype == torch.uint8)
        rows = torch.arange((steps + 1) * envs, device=self.rollout.obs.device)
        self.rows = [step.chunk(len(pools)) for step in rows.chunk(steps + 1)]  # by step and pool
        # Rewards and end flags are kept on the pools' device, then copied over once a rollout.
        self.outcomes = first.new_zeros(steps, len(pools), 3, len(first), dtype=torch.float32)
        self.filler = torch.zeros_like(self.rollout.valid)  # the row follows an episode's end

    @torch_threads(1)  # torch's idle threads would spin on cores that the pools need
    def collect(self, act: Callable[[Tensor, Tensor], Tensor]) -> None:
        """Fill the rollout. `act` is the function above, with its first two arguments filled in."""
        as_obs = partial(torch.as_tensor, dtype=self.rollout.obs.dtype, device=self.filler.device)
        as_sent = partial(torch.asarray, device=self.outcomes.device, copy=True)
        numpy = isinstance(self.obs[0], np.ndarray)
        outcomes: Array = self.outcomes.numpy() if numpy else self.outcomes
        for t, rows in enumerate(self.rows):
            for i, pool in enumerate(self.pools):
                if t > 0:
                    self.obs[i], reward, terminated, truncated, _ = pool.recv()
                    for place, outcome in enumerate([reward, terminated, truncated]):
                        outcomes[t - 1, i, place] = outcome
                action = act(rows[i], as_obs(self.obs[i]))
                if t < len(outcomes):  # the last row is only there for its value
                    pool.send(action.numpy(force=True) if numpy else as_sent(action))

        reward, terminated, truncated = (
            self.outcomes.to(self.filler.device).movedim(2, 0).flatten(2)
        )
        self.rollout.reward[:-1] = reward
        self.rollout.terminated[:-1] = terminated
        # Some pools reset without a filler step. Those must report every end as a termination.
        if self.pools[0].metadata["autoreset_mode"] == gym.vector.AutoresetMode.NEXT_STEP:
            self.filler[0] = self.filler[-1]  # this rollout began where the last one ended
            self.filler[1:] = terminated.logical_or(truncated)
        self.rollout.valid[:-1] = ~self.filler[:-1]


# ---- 4. Advantages -------------------------------------------------------------------------------


def surprise(rollout: Rollout, gamma: float) -> Tensor:
    """δ = r + γV(s') − V(s): by how much each step beat V's forecast. A filler row has none."""
    # A time limit ends the episode but not the task, so only a real termination drops V(s').
    next_value = rollout.value[1:].where(~rollout.terminated[:-1], 0)
    delta = rollout.reward[:-1] + gamma * next_value - rollout.value[:-1]
    return delta.where(rollout.valid[:-1], 0)


def level_values(networks: ActorCritic, rollout: Rollout, gamma: float) -> None:
    """Raise V by one amount in every state, toward the level at which δ averages 0.

    A short rollout shows V only a few steps of reward, so its level would trail the policy by tens
    of iterations. All that time, ending an episode would seem to forfeit less than it does.
    """
    # Raising V by 1 lowers a step's δ by 1 − γ, or by the whole 1 if the task ended there.
    slope = (1 - gamma * ~rollout.terminated[:-1]) * rollout.valid[:-1]
    sums = sum_over_processes(torch.stack([surprise(rollout, gamma).sum(), slope.sum()]))
    shift = sums[0] / (sums[1] + 10)  # the 10 damps the shift if a batch is too small to trust
    shift = shift.clamp(min=0)  # a V that is too high is left so: it draws π to unvisited states
    rollout.value.add_(shift)
    networks.value_norm.shift(shift)  # so the network keeps its precision for what varies


def estimate_advantages(rollout: Rollout, gamma: float, gae_lambda: float, normalise: bool) -> None:
    """Generalised advantage estimation (arXiv:1506.02438): A[t] = δ[t] + γλ·A[t+1]."""
    delta = surprise(rollout, gamma)
    # The sum stops where an episode does: a filler row passes nothing back.
    carry = gamma * gae_lambda * (rollout.valid & ~rollout.terminated)
    advantage = rollout.advantage  # its last row stays 0
    for t in reversed(range(len(delta))):
        advantage[t] = delta[t] + carry[t] * advantage[t + 1]
    rollout.target.copy_(rollout.value + advantage)  # a better estimate than V: V learns it
    if normalise:
        mean, std = mean_and_std(power_sums(advantage, rollout.valid))
        advantage[:-1] = (advantage[:-1] - mean) / std


# ---- 5. The loss ---------------------------------------------------------------------------------


class Settings(NamedTuple):
    """The `Args` that a gradient step reads. As tensors, numbers change without recompiling."""

    algorithm: str
    clip_vloss: bool
    clip_coef: Tensor
    ent_coef: Tensor
    vf_coef: Tensor
    max_grad_norm: Tensor

    @staticmethod
    def of(args: Args, device: torch.device) -> Settings:
        numbers = [float(getattr(args, name)) for name in Settings._fields[2:]]
        tensors = [torch.tensor(number, device=device) for number in numbers]
        return Settings(args.algorithm, args.clip_vloss, *tensors)


def objective(log_prob: Tensor, ratio: Tensor, advantage: Tensor, settings: Settings) -> Tensor:
    """What the actor ascends, for each sample: three methods, each the cure for the one before."""
    if settings.algorithm == "actor_critic":
        # Raising log π·A makes actions with A > 0 likelier, and the others rarer. It is right only
        # for samples of π itself, so give it update_epochs=1: each sample is used once.
        return log_prob * advantage
    if settings.algorithm == "importance_sampling":
        # The ratio ω = π/π_old corrects for samples of an older policy, so they can be reused.
        # But nothing bounds ω, and a policy that strays far from π_old is wrecked.
        return ratio * advantage
    # PPO: moving ω beyond 1 ± ε earns nothing, so π has no reason to stray. The minimum keeps
    # every penalty, so a bad action that became likelier is always pushed back.
    clipped = ratio.clamp(1 - settings.clip_coef, 1 + settings.clip_coef)
    return torch.minimum(ratio * advantage, clipped * advantage)


class Losses(NamedTuple):
    """The parts of the loss and some measures of π's move, for each sample. All are logged."""

    policy_loss: Tensor
    value_loss: Tensor
    entropy: Tensor  # how random π is. A bonus for it keeps π exploring
    old_approx_kl: Tensor  # −log ω, whose mean estimates KL(π_old ‖ π)
    approx_kl: Tensor  # the same with less noise, and never negative: joschu.net/blog/kl-approx
    clipfrac: Tensor  # 1 where ω is beyond 1 ± ε


def loss(
    policy: Policy, value: Tensor, batch: Rollout, value_norm: Normaliser, settings: Settings
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Returns loss, (stacked `Losses`, ratios). The first two are sums over the valid rows."""
    log_prob = policy.log_prob(batch.action)
    log_ratio = (log_prob - batch.log_prob).where(batch.valid, 0)
    ratio = log_ratio.exp()  # ω = π(a|s) / π_old(a|s)
    target = value_norm(batch.target).where(batch.valid, 0)
    value_loss = 0.5 * (value - target) ** 2
    if settings.clip_vloss:
        old = value_norm(batch.value)
        clipped = value.clamp(old - settings.clip_coef, old + settings.clip_coef)
        value_loss = torch.maximum(value_loss, 0.5 * (clipped - target) ** 2)
    losses = Losses(
        policy_loss=-objective(log_prob, ratio, batch.advantage, settings),
        value_loss=value_loss,
        entropy=policy.entropy(),
        old_approx_kl=-log_ratio,
        approx_kl=ratio - 1 - log_ratio,
        clipfrac=((ratio - 1).abs() > settings.clip_coef).float(),
    )
    total = losses.policy_loss + settings.vf_coef * value_loss - settings.ent_coef * losses.entropy
    sums = torch.stack([*losses]).where(batch.valid, 0).sum(1)
    return total.where(batch.valid, 0).sum(), (sums, ratio)


# ---- 6. The update -------------------------------------------------------------------------------


def orthogonalise(x: Tensor) -> Tensor:
    """The matrix with its singular values all brought near 1, by five Newton–Schulz steps."""
    if len(x) > len(x.T):
        return orthogonalise(x.T).T  # the same result from smaller products
    x = x / (x.norm() + 1e-7)
    for _ in range(5):
        # x ← ax + b(xxᵀ)x + c(xxᵀ)²x, where a, b and c are tuned to lift small values fastest.
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x


class Optimizer(nn.Module):
    """Adam (arXiv:1412.6980), and Muon (kellerjordan.github.io/posts/muon) for matrices if asked.

    Unlike those of torch.optim, it compiles into one graph with the loss.
    """

    def __init__(self, networks: ActorCritic, muon: bool) -> None:
        super().__init__()
        self.weights = list(networks.parameters())
        self.muon = muon
        self.sizes = [weight.numel() for weight in self.weights]
        zeros = self.weights[0].new_zeros
        self.mean = nn.Buffer(zeros(sum(self.sizes)))  # of about the last 10 gradients
        self.square = nn.Buffer(zeros(sum(self.sizes)))  # mean square of about the last 1000
        self.steps = nn.Buffer(zeros(()))
        self.learning_rate = nn.Buffer(zeros(()))

    def step(self, gradient: Tensor) -> None:
        """Descend `gradient`, which holds the gradients of all the weights, end to end."""
        self.steps.add_(1)
        # Both averages start at 0, and the divisions make up for that.
        mean = self.mean.lerp_(gradient, 1 - 0.9) / (1 - 0.9**self.steps)
        square = self.square.lerp_(gradient**2, 1 - 0.999) / (1 - 0.999**self.steps)
        adam = (mean / (square.sqrt() + 1e-5)).split(self.sizes)  # 1e-5 damps a vanishing gradient
        # Muon uses Nesterov's momentum: the running mean, moved once more toward this gradient.
        momentum = gradient.lerp(self.mean, 0.9).split(self.sizes)
        for weight, change, direction in zip(self.weights, adam, momentum, strict=True):
            if self.muon and weight.ndim > 1 and 1 < len(weight) < weight.numel():
                matrix = direction.view(len(weight), -1)  # a convolution has a row for each filter
                # A few directions dominate a matrix's gradient. Muon steps equally far in all,
                # and this factor gives its step the usual size of Adam's (arXiv:2502.16982).
                change = 0.2 * max(matrix.shape) ** 0.5 * orthogonalise(matrix)
            weight.sub_(self.learning_rate * change.view_as(weight))


def learn(
    networks: ActorCritic, optimizer: Optimizer, table: Rollout, settings: Settings, rows: Tensor
) -> tuple[Tensor, Tensor]:
    """One gradient step on these rows. Returns the sums of their `Losses`, and their ratios."""
    batch = Rollout(*[x[rows] for x in table])
    # Rows that are not valid stay in, so that shapes never change. They may hold anything, and a
    # NaN would survive even a weight of 0, so what the networks read of them is blanked.
    valid = batch.valid[:, None]
    obs = batch.obs.where(valid, 0) if batch.obs.is_floating_point() else batch.obs
    batch = batch._replace(obs=obs, action=batch.action.where(valid, 0))

    def loss_at(weights: dict[str, Tensor]) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        policy, value = torch.func.functional_call(networks, weights, (batch.obs,))
        return loss(policy, value, batch, networks.value_norm, settings)

    weights: dict[str, Tensor] = dict(networks.named_parameters())
    gradients, (sums, ratio) = torch.func.grad(loss_at, has_aux=True)(weights)
    # Append the number of valid rows, so that one exchange sums it along with the gradient.
    parts = [*gradients.values(), valid.sum().float()]
    summed = sum_over_processes(torch.cat([part.flatten() for part in parts]))
    gradient = summed[:-1] / summed[-1].clamp(min=1)  # that of the mean over the valid rows
    optimizer.step(gradient * (settings.max_grad_norm / (gradient.norm() + 1e-6)).clamp(max=1))
    return sums, ratio.where(batch.valid, torch.nan)


def update(
    rollout: Rollout, learn: Callable[[Tensor], tuple[Tensor, Tensor]], args: Args
) -> tuple[Losses, Tensor]:
    """Learn from the rollout. Returns the last epoch's mean losses, and the last step's ratios.

    `learn` is the function above, with all but its last argument filled in.
    """
    assert args.num_minibatches, "set this"
    samples = rollout.valid[:-1].numel()
    size = math.ceil(samples / args.num_minibatches)
    count = sum_over_processes(rollout.valid.sum()).clamp(min=1)
    for _ in range(args.update_epochs):
        # Shuffle into equal minibatches. Spare places get row `samples`, which is never valid.
        order = torch.randperm(size * args.num_minibatches, device=count.device).clamp(max=samples)
        totals = rollout.reward.new_zeros(len(Losses._fields))
        for rows in order.split(size):
            sums, ratio = learn(rows)
            totals += sums
        means = Losses(*(sum_over_processes(totals) / count))
        if args.target_kl is not None and means.approx_kl > args.target_kl:
            break
    return means, ratio


HIGHEST_RATE = 0.01  # steering stops here: at higher rates one update can wreck a solved task


def steer(factor: float, kl: float, wanted: float, base_rate: float) -> float:
    """The next factor on the learning rate: larger while π moves by less KL than is wanted."""
    # KL grows as the rate squared, so a square root would reach `wanted` at once. But KL is noisy,
    # so take the fourth root. The factor grows at most 1.5× a call, and stays within 0.01 to 10.
    change = min((wanted / max(kl, 1e-12)) ** 0.25, 1.5)
    ceiling = min(max(HIGHEST_RATE / base_rate, 1), 10)
    return min(max(factor * change, 0.01), ceiling)


# ---- 7. CUDA graphs ------------------------------------------------------------------------------

Result = TypeVar("Result")


class CudaGraph(Generic[Result]):
    """Records a function's GPU kernels once, then launches them all with one call.

    Small networks wait on launches, not on arithmetic. A replay uses the memory that it recorded,
    so inputs are copied into it, and each result is overwritten by the next.
    """

    def __init__(self, function: Callable[..., Result]) -> None:
        self.function = function
        self.graph = torch.cuda.CUDAGraph()
        self.stream = torch.cuda.Stream()  # recording needs a stream of its own
        self.calls = 0

    def __call__(self, *inputs: Tensor) -> Result:
        self.calls += 1
        if self.calls == 1:
            self.inputs = [x.clone() for x in inputs]
        for kept, x in zip(self.inputs, inputs, strict=True):
            kept.copy_(x)
        if self.calls <= 3:  # ordinary calls, as torch advises: kernels compile, libraries start
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                result = self.function(*self.inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            return result
        if self.calls == 4:  # recording runs nothing, so the replay below is this call's step
            # "thread_local" lets other threads, such as NCCL's, use the GPU meanwhile.
            with torch.cuda.graph(self.graph, None, self.stream, capture_error_mode="thread_local"):
                self.result = self.function(*self.inputs)
        self.graph.replay()
        return self.result


# ---- 8. The loop ---------------------------------------------------------------------------------


def review(networks: ActorCritic, rollout: Rollout) -> dict[str, Tensor]:
    """Close an iteration: update the observations' normaliser, and measure the rollout."""
    # Not before the update: rescaled inputs would move the ratios from 1 with no learning.
    if networks.encoder is None:
        networks.obs_norm.update(rollout.obs, rollout.valid)
    columns = torch.stack([rollout.reward, rollout.target, rollout.target - rollout.value], 2)
    (reward, _, _), (_, spread, error) = mean_and_std(power_sums(columns, rollout.valid))
    explained = 1 - (error / spread) ** 2  # 1 if V_old predicted the targets, 0 if it knew nothing
    return {"charts/reward_per_step": reward, "losses/explained_variance": explained}


class Iteration(NamedTuple):
    """What one turn of the loop leaves. The next turn overwrites its tensors."""

    step: int  # environment steps so far
    rate_factor: float  # from `steer`, for the next iteration
    scalars: dict[str, float]  # by their names in TensorBoard
    ratio: Tensor  # of the last minibatch; NaN in rows that are not valid
    rollout: Rollout


def ppo(
    args: Args,
    networks: ActorCritic,
    optimizer: Optimizer,
    pools: Sequence[Pool],
    step: int = 0,
    rate_factor: float = 1.0,
    compiler: Callable[..., Any] = torch.compile,
) -> Generator[Iteration, None, None]:
    """Train, and yield after each iteration. To go on later, pass the last `step` and factor."""
    assert args.num_envs and args.num_steps and args.learning_rate is not None, "set these"
    collector = Collector(networks, pools, args.num_steps)
    rollout = collector.rollout
    device = rollout.obs.device
    settings = Settings.of(args, device)

    def fast(function: Callable[..., Result], *fixed: object, fuse: bool) -> Callable[..., Result]:
        if fuse:  # into one graph of a few kernels, for shapes that never change
            function = compiler(function, fullgraph=True, dynamic=False)
        function = partial(function, *fixed)
        graphs = device.type == "cuda" and args.compile and args.cuda_graphs
        return CudaGraph(function) if graphs else function

    # fuse=False for what runs once an iteration: compiling it would cost more than it saves.
    fast_act = fast(act, networks, rollout.flat(), fuse=args.compile)
    fast_learn = fast(learn, networks, optimizer, rollout.flat(), settings, fuse=args.compile)
    fast_level = fast(level_values, networks, rollout, args.gamma, fuse=False)
    gae = args.gamma, args.gae_lambda, args.norm_adv
    fast_advantages = fast(estimate_advantages, rollout, *gae, fuse=False)
    fast_rescale = fast(networks.rescale_values, rollout.target, rollout.valid, fuse=False)
    fast_review = fast(review, networks, rollout, fuse=False)

    while step < args.total_timesteps:
        remaining = 1 - step / args.total_timesteps if args.anneal_lr else 1.0
        rate = args.learning_rate * remaining * rate_factor
        optimizer.learning_rate.fill_(rate)

        collector.collect(fast_act)  # play π, which from here on is π_old
        collected = time.perf_counter()
        if args.level_values:
            fast_level()  # correct V's error that is common to all states
        fast_advantages()  # judge each action
        fast_rescale()  # bring the critic's targets to a standard size
        losses, ratio = update(rollout, fast_learn, args)  # move π, but not far

        numbers = fast_review() | {f"losses/{name}": x for name, x in losses._asdict().items()}
        scalars = dict(zip(numbers, torch.stack([*numbers.values()]).tolist(), strict=True))
        scalars["charts/learning_rate"] = rate
        scalars["time/update"] = time.perf_counter() - collected
        step += args.num_envs * args.num_steps
        if args.adaptive_kl and args.learning_rate:
            kl = scalars["losses/approx_kl"]
            rate_factor = steer(rate_factor, kl, args.adaptive_kl * remaining, args.learning_rate)
        yield Iteration(step, rate_factor, scalars, ratio, rollout)


# ==== End of the algorithm. The rest feeds it any task, watches it and keeps its results. =========

# ---- 9. Spaces: from any observation to a row, and from a sample to any action -------------------


class RunError(ValueError):
    """A run cannot start or go on. The message names the cause and the fix."""


class Task(NamedTuple):
    """What an agent must know of its environment. It sees each observation as one flat row."""

    fields: list[tuple[list[Any], list[int]]]  # each part's keys, and its range if it is one-hot
    obs_size: int  # columns in a row
    actor_size: int  # how many of them the actor sees; the rest are for the critic alone
    obs_dtype: torch.dtype  # pixels stay uint8
    image: tuple[int, ...]  # the observation's shape if it is an image, else ()
    actions: dict[str, Any]  # the action space, as the arguments of `SpaceActions`
    shapes: Sequence[list[int]] = ()  # of each part; checkpoints of format 1 do not know them


def height_axis(shape: tuple[int, ...]) -> int:
    """An image's height and width are its largest two neighbouring axes. Others are channels."""
    return int(np.argmax([a * b for a, b in pairwise(shape)]))


class NatureCNN(nn.Module):
    """The image encoder of Mnih et al. (2015): rows of pixels in, 512 features out."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        at = height_axis(shape)
        self.shape = math.prod(shape[:at]), *shape[at : at + 2], math.prod(shape[at + 2 :])
        self.layers = nn.Sequential()
        channels = self.shape[0] * self.shape[3]
        for width, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
            self.layers.extend([layer(nn.Conv2d(channels, width, kernel, stride)), nn.ReLU()])
            channels = width
        features = self(torch.zeros(1, math.prod(shape))).numel()
        self.layers.extend([nn.Flatten(), layer(nn.Linear(features, 512)), nn.ReLU()])

    def forward(self, obs: Tensor) -> Tensor:
        images = obs.unflatten(1, self.shape).movedim(4, 2).flatten(1, 2)
        # Channels last convolve faster, and multiplying is much faster than dividing.
        return self.layers(images.contiguous(memory_format=torch.channels_last) * (1 / 255))


class SpaceActions(Actions):
    """Actions of several parts, with any first number, and a mask of the legal ones."""

    def __init__(self, shape: list[int], start: list[int], counts: list[int], mask: str) -> None:
        # A mask over whole combinations makes the parts one choice, decoded digit by digit.
        joint = mask == "joint"
        strides = [math.prod(counts[i + 1 :]) if joint else 1 for i in range(len(counts))]
        self.choices = [math.prod(counts)] if joint else counts
        super().__init__(sum(self.choices))
        self.shape = shape
        self.masked = bool(mask)
        self.start = nn.Buffer(torch.tensor(start))
        self.counts = nn.Buffer(torch.tensor(counts))
        self.strides = nn.Buffer(torch.tensor(strides))

    def forward(self, outputs: Tensor, obs: Tensor) -> Policy:
        if self.masked:  # the row begins with the legal moves
            outputs = outputs.masked_fill(obs[:, : self.outputs] == 0, -1e9)
        if len(set(self.choices)) == 1:
            return Policy(outputs.unflatten(1, (len(self.choices), -1)))
        pad = partial(nn.functional.pad, value=-1e9)  # with choices that are never taken
        parts = outputs.split(self.choices, 1)
        return Policy(torch.stack([pad(x, (0, max(self.choices) - x.shape[1])) for x in parts], 1))

    def for_env(self, action: Tensor) -> Tensor:
        return (self.start + action // self.strides % self.counts).reshape(-1, *self.shape)


def describe_actions(space: gym.Space, observations: gym.Space) -> dict[str, Any]:
    if isinstance(space, gym.spaces.Discrete):
        space = gym.spaces.MultiDiscrete(np.array(space.n), start=np.array(space.start))
    elif isinstance(space, gym.spaces.MultiBinary):
        space = gym.spaces.MultiDiscrete(np.full(space.shape, 2))
    elif isinstance(space, gym.spaces.Box) and space.low.dtype.kind in "iub":
        low = space.low.astype(np.int64)
        space = gym.spaces.MultiDiscrete(space.high - low + 1, start=low)
    if not isinstance(space, gym.spaces.MultiDiscrete):
        fix = "ppo_continuous.py" if isinstance(space, gym.spaces.Box) else "MultiDiscrete actions"
        raise RunError(f"{SCRIPT}.py cannot choose actions from {type(space).__name__}: use {fix}")
    start = space.start.ravel().tolist()
    counts = space.nvec.ravel().tolist()
    mask = ""
    if isinstance(observations, gym.spaces.Dict) and "action_mask" in observations.spaces:
        size = gym.spaces.flatdim(observations["action_mask"])
        mask = {math.prod(counts): "joint", sum(counts): "parts"}.get(size, "")
        if not mask:
            raise RunError(f"action_mask has {size} entries: give one for each of {counts} moves")
    return {"shape": list(space.shape), "start": start, "counts": counts, "mask": mask}


def leaves(space: gym.Space, keys: list[Any]) -> list[tuple[list[Any], Any]]:
    """The arrays in a nested space, with the keys that lead to each."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        parts = space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space)
        return [leaf for key, part in parts for leaf in leaves(part, [*keys, key])]
    if space.shape is None:
        raise RunError(f"{type(space).__name__} observations have no fixed size: give a Box")
    return [(keys, space)]


def describe(env: gym.vector.VectorEnv, info: dict[str, Any]) -> Task:
    space = env.single_observation_space
    if "legal_action_mask" in info:
        mask = gym.spaces.MultiBinary(info["legal_action_mask"].shape[1:])
        space = gym.spaces.Dict(observation=space, action_mask=mask)
    # Legal moves go first in the row, and what only the critic may see goes last.
    order = {("action_mask",): -1, ("privileged_state",): 1}
    parts = sorted(leaves(space, []), key=lambda leaf: order.get(tuple(leaf[0]), 0))
    fields = []
    obs_size = actor_size = 0
    for keys, part in parts:
        one_hot = isinstance(part, gym.spaces.Discrete)
        fields.append((keys, [int(part.start), int(part.start + part.n)] if one_hot else []))
        obs_size += int(part.n) if one_hot else math.prod(part.shape)
        hidden = keys == ["privileged_state"] or (keys, parts[0][0]) == (["critic"], ["actor"])
        actor_size = actor_size if hidden else obs_size
    shapes = [[int(n) for n in part.shape] for _, part in parts]
    pixels = isinstance(space, gym.spaces.Box) and space.dtype == np.uint8
    image = tuple(shapes[0]) if pixels and len(shapes[0]) > 1 else ()
    if image and min(image[height_axis(image) :][:2]) < 36:  # too small for the convolutions
        image = ()
    actions = describe_actions(env.single_action_space, space)
    dtype = torch.uint8 if pixels else torch.float32
    return Task(fields, obs_size, actor_size, dtype, image, actions, shapes)


def parts_of(task: Task, observations: Any) -> list[Array]:
    return [reduce(getitem, keys, observations) for keys, _ in task.fields]


def flatten(task: Task, parts: list[Array]) -> Array:
    """The parts of a batch of observations as (batch, obs_size) rows, in their own library."""
    xp: Any = torch if isinstance(parts[0], Tensor) else np
    dtype = xp.uint8 if task.obs_dtype == torch.uint8 else xp.float32
    columns = []
    for x, (_, one_hot) in zip(parts, task.fields, strict=True):
        x = (xp.as_tensor if xp is torch else xp.asarray)(x)
        x = x.reshape(x.shape[0], math.prod(x.shape[1:]))
        x = x == xp.arange(*one_hot, device=x.device) if one_hot else x
        columns.append(x.to(dtype) if xp is torch else np.ascontiguousarray(x, dtype))
    return xp.concatenate(columns, 1)


class Agent(nn.Module):
    """The actor and the critic, for raw observations: a batch of them, or a single one."""

    def __init__(self, task: Task, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.task = task
        encoder = NatureCNN(task.image) if task.image else None  # costly, so the two share it
        sizes = (512,) if task.image else hidden_sizes
        actions = SpaceActions(**task.actions)
        self.networks = ActorCritic(task.obs_size, actions, sizes, task.actor_size, encoder)

    def forward(self, observations: Any) -> Tensor:
        """The most likely actions, ready for the environment."""
        policy, _, pick = self.judge(observations)
        return self.networks.actions.for_env(policy.most_likely())[pick]

    def sample(self, observations: Any) -> Tensor:
        """Actions drawn from the policy, ready for the environment."""
        policy, _, pick = self.judge(observations)
        return self.networks.actions.for_env(policy.sample())[pick]

    def value(self, observations: Any) -> Tensor:
        """V(s), in the environment's reward units."""
        _, value, pick = self.judge(observations)
        return self.networks.value_norm.undo(value)[pick]

    def judge(self, observations: Any) -> tuple[Policy, Tensor, int | slice]:
        """π and V for a batch, and the index that undoes a batch axis that had to be added."""
        device = self.networks.value_norm.mean.device
        parts = [torch.as_tensor(x, device=device) for x in parts_of(self.task, observations)]
        shapes = [list(x.shape) for x in parts]
        batch = shapes != self.task.shapes and all(shapes) and self.fits([s[1:] for s in shapes])
        # Format 1 kept no shapes, so there one matrix cannot be told from a batch of wrong rows.
        unsure = not (self.task.shapes or self.task.image or shapes[1:]) and len(shapes[0]) > 1
        if not batch and (unsure or not self.fits(shapes)):
            right = self.task.shapes or f"a row of {self.task.obs_size} numbers"
            raise RunError(f"an observation's parts have shapes {shapes}: give {right}, or a batch")
        policy, value = self.networks(flatten(self.task, [x if batch else x[None] for x in parts]))
        return policy, value, slice(None) if batch else 0

    def fits(self, shapes: list[list[int]]) -> bool:
        """Whether the parts of one observation may have these shapes. Any may come flattened."""
        ranges = [len(range(*one_hot)) if one_hot else 1 for _, one_hot in self.task.fields]
        size = sum(n * math.prod(shape) for n, shape in zip(ranges, shapes, strict=True))
        pairs = zip(shapes, self.task.shapes, strict=False)
        same = all(a == b or (len(a) < 2 and math.prod(a) == math.prod(b)) for a, b in pairs)
        return same and size == self.task.obs_size


# ---- 10. The machine: cores, memory, processes and the compiler ----------------------------------


def libc(name: str, *arguments: int) -> None:
    """Call glibc where there is one. This and the next two functions hold all Linux tuning."""
    with suppress(AttributeError, OSError, TypeError):
        getattr(ctypes.CDLL(None), name)(*arguments)


@contextmanager
def polite_workers() -> Iterator[None]:
    """Workers started in here leave Ctrl-C to us, and on waking do not take our core."""
    with ExitStack() as restore:
        with suppress(AttributeError, OSError):
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            restore.callback(os.sched_setscheduler, 0, *before)
        yield


def free_memory() -> int:
    limits = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError):  # a container may be allowed less
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    return min(limits) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def cores() -> int:
    """This process's share of the cores. joblib knows of affinities and of containers' quotas."""
    return max(1, joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


@contextmanager
def seeded(seed: int, *purpose: int) -> Iterator[int]:
    """Seed the global generators for a while, and yield the seed. Environment i takes it + i."""
    drawn = int(np.random.default_rng([seed, *purpose]).integers(2**30))  # near seeds lie far apart
    gpus = [torch.cuda.current_device()] if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(drawn)
        yield drawn


def ranks() -> tuple[int, int]:
    """This process's rank, and how many processes train together."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


@contextmanager
def shared_errors() -> Iterator[None]:
    """If one rank raises a RunError in here, all do: the others must not be left waiting for it."""
    errors: list[RunError | None] = [None] * ranks()[1]
    try:
        yield
    except RunError as error:
        errors[0] = error
    if dist.is_initialized():
        dist.all_gather_object(errors, errors[0])
    if any(errors):
        raise next(filter(None, errors))


def pick_device(args: Args) -> torch.device:
    if not (args.cuda and torch.cuda.is_available()):
        return torch.device("cpu")
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > (gpus := torch.cuda.device_count()):
        raise RunError(f"each rank needs a GPU, and there are {gpus}: lower --nproc-per-node")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


def enter_process(args: Args, cleanup: ExitStack) -> None:
    """Take the cores, and join torchrun's other ranks, until `cleanup` ends."""
    cleanup.callback(libc, "malloc_trim", 0)  # hand back what the run has freed
    threads = torch.get_num_threads()
    device = pick_device(args)
    if device.type == "cuda":
        cleanup.enter_context(torch.cuda.device(device))
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        store, rank, world = next(dist.rendezvous("env://"))
        # After a restart the store still holds the dead ranks' addresses, so use new keys.
        store = dist.PrefixStore(f"start {store.add(f'starts of rank {rank}', 1)}", store)
        backend = "nccl" if device.type == "cuda" else "gloo"
        with polite_workers():
            dist.init_process_group(backend, store=store, rank=rank, world_size=world)
        # After an error the other ranks may never come, and leaving the group would wait for them.
        cleanup.push(lambda error, *_: None if error else dist.destroy_process_group())
        threads = cores()  # torchrun would leave each rank one thread
    cleanup.enter_context(torch_threads(min(cores(), threads)))


CPU_OPTIONS = {
    "cpp_wrapper": True,  # C++ calls the kernels faster than Python does
    "cpp_cache_precompile_headers": False,  # with only two files to build, that would not pay
    "cpp.use_decompose_tanh": True,  # tanh is faster by way of exp
    "fallback_random": True,  # generated code would draw its noise one number at a time
    "cpp.vec_isa_ok": True,  # trust the CPU's flags: probing them slows every start
}
recording = threading.local()  # `calls` is there only while `Compiled` makes its first call


def inductor(graph: torch.fx.GraphModule, examples: list[Any]) -> Callable[..., Any]:
    """torch.compile's usual backend, whose calls can be recorded."""
    kernels: Any = torch._inductor.compile(graph, examples)

    def run(*inputs: Tensor) -> Any:
        outputs = kernels(*inputs)
        getattr(recording, "calls", []).append((kernels, inputs, outputs))
        return outputs

    return run


class Compiled:
    """`torch.compile`, but after the first call it goes straight to the kernels.

    Before each call torch checks hundreds of things that it assumed, which takes as long as a small
    network does. Within a run they hold: the arguments stay the same, but for tensors of one shape.
    """

    def __init__(self, function: Callable[..., Any], **flags: Any) -> None:
        self.checked = torch.compile(function, backend=inductor, **flags)
        self.kernels: Callable[..., Any] | None = None
        self.fullgraph = flags["fullgraph"]
        self.started = False

    def __call__(self, *arguments: object) -> Any:
        if self.kernels:
            outputs = self.kernels(*[x if at is None else arguments[at] for x, at in self.inputs])
            return outputs if len(outputs) > 1 else outputs[0]
        if self.started:
            return self.checked(*arguments)
        self.started = True
        recording.calls = []
        on_cpu = any(isinstance(x, Tensor) and x.is_cpu for x in arguments)
        known = torch._inductor.list_options() if on_cpu else []  # they differ between versions
        options = {name: value for name, value in CPU_OPTIONS.items() if name in known}
        # A sweep may try more shapes than the eight that torch expects.
        with torch._inductor.config.patch(options), torch._dynamo.config.patch(recompile_limit=256):
            result = self.checked(*arguments)
        calls = vars(recording).pop("calls")
        if self.fullgraph and calls and [*map(id, calls[0][2])] == [*map(id, tree_leaves(result))]:
            self.kernels, inputs, _ = calls[0]  # this one graph did all the work
            places = {id(x): at for at, x in enumerate(arguments)}
            self.inputs: list[tuple[Tensor, int | None]] = [(x, places.get(id(x))) for x in inputs]
        return result


def set_precision(args: Args, agent: Agent, cleanup: ExitStack) -> None:
    def patch(owner: object, name: str, value: object) -> None:
        cleanup.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    cpu = torch.cpu.get_capabilities()
    patch(torch.backends.cudnn, "deterministic", args.torch_deterministic)
    if pick_device(args).type == "cuda":
        patch(torch.backends.cuda.matmul, "allow_tf32", True)
    elif cpu.get("avx512_bf16") and args.bf16:
        agent.networks.bf16 = True
    elif cpu.get("avx512_bf16") and not cpu.get("amx_bf16") and args.optimizer == "adam":
        # This moves products from MKL, which runs at half speed on AMD's CPUs, to oneDNN. Without
        # AMX they stay float32. Muon's many small products would lose more than the large gain.
        patch(torch.backends.mkldnn.matmul, "fp32_precision", "bf16")  # type: ignore[attr-defined]


# ---- 11. Environments ----------------------------------------------------------------------------

MakeEnvs: TypeAlias = Callable[[int, int], gym.vector.VectorEnv]

# The default number of environments for envpool's families of which 1024 would take over 2 GB.
LARGE_FAMILIES = {"craftax": 512, "gfootball": 32}


def join(parts: Sequence[Any]) -> Any:
    """Concatenate equally nested batches."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(parts[0], dict):
        return {key: join([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(join(same) for same in zip(*parts, strict=True))
    return np.concatenate(parts)


@cache
def load_egl() -> bool:
    """Whether MuJoCo can render. On Linux it exits the process unless EGL precedes envpool."""
    importlib.import_module("torch._dynamo")  # loads Triton, which crashes once Mesa has drawn
    if "envpool" not in sys.modules:
        with suppress(OSError):
            ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    return sys.platform != "linux" or hasattr(ctypes.CDLL(None), "eglGetDisplay")


def family_of(env_id: str) -> list[str]:
    """Where envpool keeps the task, such as ["envpool", "mujoco", "dmc"]."""
    load_egl()
    from envpool.registration import registry

    if env_id not in registry.specs:
        names = {name.lower(): name for name in registry.specs}
        typed = env_id.lower().removeprefix("ale/").replace("noframeskip", "")
        near = [names[name] for name in difflib.get_close_matches(typed, names)]
        fix = f"did you mean {' or '.join(near)}?" if near else "see envpool.list_all_envs()."
        raise RunError(f"envpool has no task {env_id!r}: {fix} Name your own as module:Name-v0")
    return registry.specs[env_id][0].split(".")


class Pools(gym.vector.VectorEnv):
    """Several envpool pools as one. The threads of a single pool would wait on its one queue."""

    def __init__(self, env_id: str, num_envs: int, seed: int, options: dict[str, Any]) -> None:
        family = family_of(env_id)
        import envpool

        spec = envpool.make_spec(env_id, **options)
        config = spec.config._asdict()
        if config["max_num_players"] > 1:
            raise RunError(f"{env_id} has several players, and PPO trains one: choose another task")
        # Two of these take turns. A pool costs a call from Python, which 256 cheap steps repay.
        # Slow simulators do not crowd a queue, and threads that share one even out their work.
        slow = num_envs < 256
        count = 1 if slow else min(math.ceil(cores() / 2), num_envs // 256)
        threads = cores() if slow else math.ceil(cores() / 2 / count)
        defaults = {"num_threads": min(threads, num_envs)}
        self.horizon = config["max_episode_steps"]
        if "atari" in family:
            defaults |= {"episodic_life": True, "reward_clip": True}
            self.horizon = 0  # its reset after a lost life does not restart the game
        if "vizdoom" in family:  # whose buttons would pose as a Box
            defaults["use_combined_action"] = True
        self.edges = [num_envs * i // count for i in range(count + 1)]
        make: Any = partial(envpool.make_gymnasium, env_id, **defaults | options)
        shares = [(stop - start, seed + start) for start, stop in pairwise(self.edges)]
        self.pools = [make(num_envs=n, batch_size=n, seed=first) for n, first in shares]
        with warnings.catch_warnings(action="ignore"):  # Gymnasium's, on envpool's float64 bounds
            spaces = [(pool.observation_space, pool.action_space) for pool in self.pools]
        self.single_observation_space, self.single_action_space = spaces[0]
        self.metadata = self.pools[0].metadata
        self.num_envs = num_envs

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self.restart(np.arange(self.num_envs))

    def restart(self, rows: np.ndarray) -> Any:
        shares = np.split(rows, np.searchsorted(rows, self.edges[1:-1]))
        each = zip(self.pools, shares, self.edges, strict=False)
        return join([pool.reset((ids - at).astype(np.int32)) for pool, ids, at in each if len(ids)])

    def send(self, actions: np.ndarray) -> None:
        for pool, (start, stop) in zip(self.pools, pairwise(self.edges), strict=True):
            pool.send(actions[start:stop])

    def recv(self) -> Any:
        return join([pool.recv() for pool in self.pools])

    def render(self) -> Any:
        return self.pools[0].render()

    def close_extras(self, **kwargs: Any) -> None:
        self.pools.clear()  # only deleting a pool frees it


def build_envs(args: Args, num_envs: int, seed: int, **options: Any) -> gym.vector.VectorEnv:
    """The environments that `--env-id` names."""
    try:
        if ":" not in args.env_id:
            return Pools(args.env_id, num_envs, seed, args.env_kwargs | options)
        if "" not in sys.path:
            sys.path.append("")  # the module may be in the working folder
        return gym.make_vec(args.env_id, num_envs, **args.env_kwargs | options)
    except RunError:
        raise
    except Exception as error:  # every environment has its own way to refuse
        fix = "check --env-id and --env-kwargs"
        raise RunError(f"cannot build {args.env_id}: {gist(error)} ({fix})") from error


def env_factory(args: Args, make_envs: MakeEnvs | None) -> MakeEnvs:
    return polite_workers()(make_envs or partial(build_envs, args))


def close_quietly(env: gym.vector.VectorEnv) -> None:
    with suppress(Exception), warnings.catch_warnings(action="ignore"):  # its workers may be dead
        env.close()


def gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


SUCCESS_KEYS = {"success", "is_success"}


class Tally:
    """Adds up the episodes of a batch of environments, in the library of their arrays."""

    def __init__(self, xp: Any, nothing: Array, info_keys: Sequence[str]) -> None:
        self.xp = xp
        self.info_keys = set(info_keys)
        self.returns = self.lengths = xp.asarray(nothing, dtype=xp.float64)  # of current episodes
        self.succeeded = self.over = self.dropped = nothing
        self.knows_success = False
        self.sums: defaultdict[str, Array] = defaultdict(int)  # by tag, since the last drain
        self.counts: defaultdict[str, Array] = defaultdict(int)

    def add(self, reward: Array, over: Array, valid: Array, info: dict[str, Any]) -> None:
        where = self.xp.where
        going = ~(self.over | self.dropped)
        self.over = over & valid
        self.returns = where(going, self.returns, 0) + where(valid, reward, 0)
        self.lengths = going * self.lengths + valid
        self.succeeded = going & self.succeeded
        for key in SUCCESS_KEYS & info.keys():
            with suppress(RunError):  # the entry means something else
                self.succeeded |= valid & (self.entry(info, key) > 0)
                self.knows_success = True
        self.count("charts/episodic_return", self.returns, self.over)
        self.count("charts/episodic_length", self.lengths, self.over)
        self.count("charts/success_rate", self.succeeded, self.over)
        for key in self.info_keys & info.keys():  # Gymnasium marks under _key where there is one
            self.count(f"info/{key}", self.entry(info, key), self.over & info.get(f"_{key}", True))

    def count(self, tag: str, x: Array, ended: Array) -> None:
        self.sums[tag] += self.xp.where(ended, x, 0).sum()
        self.counts[tag] += ended.sum()

    def entry(self, info: dict[str, Any], key: str) -> Array:
        try:
            x = self.xp.asarray(info[key], dtype=self.xp.float64, device=self.over.device)
            return x.reshape(self.over.shape)
        except (TypeError, ValueError, RuntimeError) as error:
            raise RunError(f"info[{key!r}] must be one number for each environment") from error


class Envs:
    """Any vector environment as a `Pool` whose observations are rows, with a tally of episodes."""

    def __init__(self, env: Any, seed: int, info_keys: Sequence[str] = ()) -> None:
        mode = env.metadata.get("autoreset_mode", "NextStep")
        if getattr(mode, "value", mode) not in ("NextStep", "SameStep"):
            raise RunError(f"autoreset mode {mode} is not supported: use NEXT_STEP or SAME_STEP")
        self.env = env
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode(mode)}
        self.same_step = self.metadata["autoreset_mode"].value == "SameStep"
        obs, self.info = env.reset(seed=None if hasattr(env, "recv") else seed)  # pools have theirs
        self.task = describe(env, self.info)
        self.obs = self.as_rows(obs, self.info)
        self.xp: Any = torch if isinstance(self.obs, Tensor) else np
        self.filler = self.xp.zeros(env.num_envs, dtype=bool, device=self.obs.device)
        self.tally = Tally(self.xp, self.filler, info_keys)
        self.networks: ActorCritic | None = None  # only in training
        self.last_cut = 0  # the step after which `stagger` has nothing left to do
        self.steps = 0

    def start_training(self, networks: ActorCritic, gamma: float) -> None:
        self.networks = networks
        self.gamma = gamma
        if isinstance(self.env, Pools) and not self.same_step:
            # Episodes of one length would all start together, and a batch would see one moment of
            # them. So the first ones end early, at 16 different times, as if at a time limit.
            self.cut_at = np.arange(self.env.num_envs) % 16 * self.env.horizon // 16
            self.last_cut = self.cut_at.max() + 1

    def as_rows(self, obs: Any, info: dict[str, Any]) -> Array:
        if "legal_action_mask" in info:
            obs = {"observation": obs, "action_mask": info["legal_action_mask"]}
        return flatten(self.task, parts_of(self.task, obs))

    def reset(self) -> tuple[Array, dict[str, Any]]:
        return self.obs, self.info  # `__init__` has done it

    def send(self, action: Array) -> None:
        start = time.perf_counter()
        self.action = action.to(self.obs.device) if self.xp is torch else np.array(action)
        if isinstance(self.env, Pools):
            self.env.send(self.action)
        self.tally.sums["time/env"] += time.perf_counter() - start

    def recv(self) -> tuple[Array, ...]:
        start = time.perf_counter()
        sent = isinstance(self.env, Pools)
        obs, *rest, info = self.env.recv() if sent else self.env.step(self.action)
        reward, *flags = (self.xp.asarray(x, device=self.obs.device) for x in rest)
        if reward.shape != self.filler.shape:
            raise RunError(f"rewards have shape {tuple(reward.shape)}: PPO needs one number a step")
        valid = ~self.filler
        terminated, truncated = (valid & (flag != 0) for flag in flags)
        done = terminated | truncated
        self.obs = self.as_rows(obs, info)
        self.steps += 1
        if self.same_step:  # there, `info` is already that of the next episode
            wanted = SUCCESS_KEYS | self.tally.info_keys
            for key in (key for key in info.get("final_info", {}) if key.lstrip("_") in wanted):
                info[key] = self.xp.where(done, info["final_info"][key], info.get(key, False))
        scored = reward, done
        if {"lives", "reward", "terminated"} <= info.keys():  # Atari: count whole games, raw score
            scored = info["reward"], truncated | (info["terminated"] != 0)
        self.tally.add(*scored, valid, info)
        if self.steps <= self.last_cut:
            truncated = truncated | self.stagger(done)
        if not self.same_step:
            self.filler = terminated | truncated
        elif self.networks:
            reward = reward + self.bootstrap(truncated & ~terminated, info, self.networks)
            terminated = done  # the next row is another episode's, so its V must not count
        self.tally.sums["time/env"] += time.perf_counter() - start
        return self.obs, reward, terminated, truncated, info

    def stagger(self, done: np.ndarray) -> np.ndarray:
        """Restart the episodes that the last step cut, and return those that this step cuts."""
        if len(rows := np.flatnonzero(self.tally.dropped)):
            self.obs[rows] = self.as_rows(*self.env.restart(rows))
        self.cut_at[done] = 0
        self.tally.dropped = self.cut_at == self.steps
        return self.tally.dropped

    def bootstrap(self, cut: Array, info: dict[str, Any], networks: ActorCritic) -> Array:
        """γV(final observation) where time ran out. With no filler row, it joins the reward."""
        final = info.get("final_obs")
        if final is None:  # envpool keeps none, so there a time limit counts as a termination
            if cut.any() and not isinstance(self.env, Pools):
                raise RunError('a same-step environment hit a time limit: give info["final_obs"]')
            return 0
        if isinstance(final, np.ndarray) and final.dtype == object:  # None where nothing ended
            space = self.env.single_observation_space
            items = [space.sample() if item is None else item for item in final]
            empty: Any = gym.vector.utils.create_empty_array(space, len(items))
            final = gym.vector.utils.concatenate(space, items, empty)
        rows = torch.as_tensor(self.as_rows(final, info | info.get("final_info", {})))
        _, value = networks(rows.to(networks.value_norm.mean.device))
        value = self.gamma * networks.value_norm.undo(value).to(self.obs.device)
        return self.xp.where(cut, self.xp.asarray(value), 0)


# ---- 12. Evaluation and video --------------------------------------------------------------------

EVAL_STEP_LIMIT = 30_000  # an episode, since some tasks have no limit of their own
VIDEO_STEPS = 1000
SCORES = ["eval_return_mean", "eval_return_std", "eval_length_mean", "eval_success_rate"]


def play(agent: Agent, envs: Envs) -> None:
    """One step with the most likely actions."""
    networks = agent.networks
    policy, _ = networks(torch.as_tensor(envs.obs).to(networks.value_norm.mean.device))
    action = networks.actions.for_env(policy.most_likely())
    envs.send(action if envs.xp is torch else action.cpu().numpy())
    envs.recv()


def play_episodes(agent: Agent, envs: Envs, episodes: int) -> Iterator[list[list[float]]]:
    """For each step, yields [return, length, success] of the episodes that it ended.

    Each environment's share of them is fixed: taking the first to end would favour short ones.
    """
    tally = envs.tally
    left = [len(range(i, episodes, len(envs.obs))) for i in range(len(envs.obs))]
    while any(left):
        play(agent, envs)
        ended = envs.xp.where(tally.over | (tally.lengths == EVAL_STEP_LIMIT))[0].tolist()
        ended = [i for i in ended if left[i]]
        for i in ended:
            left[i] = left[i] - 1 if tally.over[i] else 0  # one that never ends can play no more
        columns = tally.returns, tally.lengths, tally.succeeded
        yield [[float(x[i]) for x in columns] for i in ended]


def evaluate(
    agent: Agent, make_envs: MakeEnvs, episodes: int, args: Args, stop: Callable[[], object] = bool
) -> dict[str, Any]:
    """Score the most likely actions on fresh environments. Returns {} once `stop()` is true."""
    played: list[list[float]] = []
    while missing := episodes - len(played):
        with seeded(args.seed, 0, len(played)) as seed, torch_threads(1), ExitStack() as cleanup:
            try:
                env = make_envs(min(missing, args.num_envs or 1), seed)
                cleanup.callback(close_quietly, env)
                envs = Envs(env, seed)
            except Exception as error:
                fix = "train with --eval-episodes 0, and --evaluate afterwards"
                raise RunError(f"no environment for evaluation ({gist(error)}): {fix}") from error
            for ended in play_episodes(agent, envs, missing):
                played += ended
                if stop():
                    return {}
    returns, lengths, successes = np.transpose(played)
    if not np.isfinite(returns).all():
        raise RunError("an evaluation got NaN or infinity from the environment: check it")
    success = float(successes.mean()) if envs.tally.knows_success else None
    scores = float(returns.mean()), float(returns.std()), float(lengths.mean()), success
    return dict(zip(SCORES, scores, strict=True)) | {"eval_episodes": episodes}


def film(agent: Agent, args: Args, make_envs: MakeEnvs | None, steps: int = VIDEO_STEPS) -> bytes:
    """A GIF of every other step of one episode. Your own `make_envs` chooses its render mode."""
    make_envs = make_envs or partial(build_envs, args, render_mode="rgb_array")
    frames = []
    with seeded(args.seed, 0) as seed, closing(make_envs(1, seed)) as env:
        envs = Envs(env, seed)
        while envs.steps < steps and not envs.tally.over[0]:
            try:
                if envs.steps % 2 == 0:
                    frames.append(Image.fromarray(envs.env.render()[0]))
            except Exception as error:  # every environment has its own way to say so
                fix = 'give it render_mode="rgb_array", or drop --capture-video'
                raise RunError(f"the environment does not render ({gist(error)}): {fix}") from error
            play(agent, envs)
    video = io.BytesIO()
    frames[0].save(video, "GIF", save_all=True, append_images=frames[1:], duration=40, loop=0)
    return video.getvalue()


# ---- 13. Checkpoints -----------------------------------------------------------------------------

FORMAT = 2  # of checkpoint.pt
CHECKPOINT_SECONDS = 180
Checkpoint: TypeAlias = dict[str, Any]
# What it takes to read NumPy's numbers, which format 1 may hold.
NUMPY: list[Any] = [np.int64(0).__reduce__()[0], np.dtype, *(type(np.dtype(c)) for c in "bhilqefd")]


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "free some space or choose another --run-dir"
        raise RunError(f"cannot write to {folder} ({error.strerror}): {fix}") from error


def write_atomically(path: Path, data: bytes) -> None:
    """Whatever happens, `path` holds either all that it held before or all of `data`."""
    draft = path.with_suffix(".partial")
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft.open("wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(path)


def save(checkpoint: Checkpoint, folder: Path) -> None:
    data = io.BytesIO()
    torch.save(checkpoint, data)
    write_atomically(folder / "checkpoint.pt", data.getvalue())


def state_of(agent: Agent, optimizer: Optimizer) -> Checkpoint:
    """Copies on the CPU, which later steps leave alone."""
    states = {"agent": agent.state_dict(), "optimizer": optimizer.state_dict()}
    return tree_map_only(Tensor, lambda x: x.to("cpu", copy=True), states)


def folder_of(path: str | os.PathLike[str]) -> Path:
    path = Path(path).expanduser()
    return path.parent if path.name == "checkpoint.pt" else path


def read_checkpoint(folder: str | os.PathLike[str]) -> Checkpoint:
    path = folder_of(folder) / "checkpoint.pt"
    if not path.is_file():
        raise RunError(f"there is no {path}: name the folder of an earlier run")
    try:
        with zipfile.ZipFile(path) as archive, torch.serialization.safe_globals(NUMPY):
            if archive.testzip():
                raise ValueError("a checksum differs")
            saved = torch.load(path, map_location="cpu", weights_only=True)
        script = saved["script"]
        newer = saved["format"] > FORMAT
    except Exception as error:  # damaged bytes can raise almost anything
        cause = "is damaged, cut short or no checkpoint"
        raise RunError(f"{path} {cause}: restore it from a copy") from error
    if newer:
        raise RunError(f"{path} has the newer format {saved['format']}: update {SCRIPT}.py")
    if script != SCRIPT:
        raise RunError(f"{path} was saved by {script}.py: open it with that script")
    return from_format_1(saved) if saved["format"] == 1 else saved


def from_format_1(saved: Checkpoint) -> Checkpoint:
    """That format trained with Adam, and held NumPy's numbers as they were, or as text."""
    args = saved["args"] | {"optimizer": "adam", "level_values": False}
    for name in args.keys() - {"env_id", "env_kwargs", "exp_name", "run_dir"}:
        args[name] = tree_map_only(str, meant, args[name])
    agent = {re.sub("^value_norm", "networks.value_norm", k): x for k, x in saved["agent"].items()}
    counts = {"global_step": int(saved["global_step"]), "gain": float(saved["gain"])}
    return saved | counts | {"format": 2, "args": args, "agent": agent}


def restore_agent(saved: Checkpoint) -> Agent:
    with torch.random.fork_rng(devices=[]):
        agent = Agent(Task(**saved["task"]), saved["args"]["hidden_sizes"])
    try:
        agent.load_state_dict(saved["agent"])
    except RuntimeError as error:
        raise RunError("the saved network differs: use the code that trained it") from error
    return agent


def load_agent(run_dir: str | os.PathLike[str]) -> Agent:
    """The agent saved in a run's folder, on the CPU. Builds no environment."""
    return restore_agent(read_checkpoint(run_dir)).eval()


def claim(folder: Path, step: int, cleanup: ExitStack) -> None:
    """Become the one owner of the folder, which must still be at this step if it holds a run."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    with writing_to(folder), suppress(filelock.Timeout):
        folder.mkdir(parents=True, exist_ok=True)
        cleanup.enter_context(lock)
    saved = (folder / "checkpoint.pt").exists()
    if not lock.is_locked or (saved and read_checkpoint(folder)["global_step"] != step):
        raise RunError(f"another run is using {folder}: stop it, or choose another --run-dir")


# ---- 14. Logs ------------------------------------------------------------------------------------


class Report:
    """TensorBoard, and a progress bar or, off a terminal, plain lines. Rank 0 alone speaks."""

    def __init__(self, args: Args, step: int, cleanup: ExitStack) -> None:
        self.folder = Path(str(args.run_dir))
        self.speaks = ranks()[0] == 0
        layout = "{percentage:3.0f}%|{bar}| {remaining} left, {desc}"
        quiet = not (self.speaks and sys.stderr.isatty())
        self.bar = tqdm(total=args.total_timesteps, initial=step, disable=quiet, bar_format=layout)
        cleanup.callback(self.bar.close)
        self.tags: set[str] = set()  # that have been logged
        self.shown = -math.inf  # when the last status was
        self.sums: Counter[str] = Counter()  # of the episodes that have ended since then
        if self.speaks:
            with writing_to(self.folder):  # purging hides what a killed run logged after its save
                self.writer = SummaryWriter(str(self.folder), purge_step=step + 1)
                cleanup.callback(writing_to(self.folder)(self.writer.close))
                rows = "".join(f"\n|{k}|{x}|" for k, x in dataclasses.asdict(args).items())
                self.writer.add_text("hyperparameters", f"|argument|value|\n|-|-|{rows}", step)

    def say(self, line: str) -> None:
        if self.speaks:
            tqdm.write(line)
            sys.stdout.flush()

    def status(self, text: str) -> None:
        (self.say if self.bar.disable else self.bar.set_description_str)(text)

    def write(self, step: int, scalars: dict[str, float], ratio: Tensor | None = None) -> None:
        if not self.speaks:
            return
        self.tags.update(scalars)
        values = [Summary.Value(tag=tag, simple_value=x) for tag, x in scalars.items()]
        if ratio is not None and len(ratio := ratio[ratio.isfinite()]):
            values += histogram("losses/ratio", ratio.double(), bins="sturges").value
        assert self.writer.file_writer
        with writing_to(self.folder):  # as one event, since each costs a checksum in Python
            self.writer.file_writer.add_summary(Summary(value=values), step)

    def progress(self, step: int, scalars: dict[str, float], episodes: float) -> None:
        """Show the mean of all the episodes that ended since it last did, and no older one."""
        tags = {"return": "charts/episodic_return", "success": "charts/success_rate"}
        self.sums.update({k: scalars[tag] * episodes for k, tag in tags.items() if tag in scalars})
        self.sums["episodes"] += int(episodes)
        self.bar.update(step - self.bar.n)
        if time.perf_counter() - self.shown < (10 if self.bar.disable else 1):
            return
        count = self.sums.pop("episodes")
        means = [f"{name} {total / count:.4g}" for name, total in self.sums.items()]
        pay = f"reward/step {scalars['charts/reward_per_step']:.3g}"
        speed = f"{tqdm.format_sizeof(scalars['charts/SPS'])} steps/s"
        if self.bar.disable:
            ended = [f"{count:,} episodes ended", *means] if count else ["no episode ended"]
            self.say(", ".join([f"step {step:,}", speed, *ended, pay]))
        else:
            self.status(", ".join([speed, *(means or [pay])]))
        self.sums.clear()
        self.shown = time.perf_counter()

    def evaluation(self, step: int, scores: dict[str, Any]) -> dict[str, float]:
        """Print and log an evaluation, if there was one, and return its scalars."""
        if not scores:
            return {}
        scalars = {"eval/episodic_return": scores["eval_return_mean"]}
        line = f"return {scores['eval_return_mean']:.5g} ± {scores['eval_return_std']:.3g}"
        if scores["eval_success_rate"] is not None:
            scalars["eval/success_rate"] = scores["eval_success_rate"]
            line += f", success {scores['eval_success_rate']:.0%}"
        self.say(f"evaluation at step {step:,}: {line} over {scores['eval_episodes']} episodes")
        self.write(step, scalars)
        return scalars


def drain_tallies(pools: list[Envs], args: Args) -> tuple[dict[str, float], float]:
    """The means over the episodes that ended since the last call, on all ranks, and their count."""
    tags = ["charts/episodic_return", "charts/episodic_length", "charts/success_rate"]
    tags += [f"info/{key}" for key in args.log_info]
    table = np.zeros((len(tags), 2))
    for tally in (pool.tally for pool in pools):
        table += [[float(tally.sums.pop(tag, 0)), float(tally.counts.pop(tag, 0))] for tag in tags]
    knows = any(pool.tally.knows_success for pool in pools)
    knows_success, *summed = sum_of_all([knows, *table.ravel()], args)
    pairs = zip(tags, summed[::2], summed[1::2], strict=True)
    means = {tag: total / count for tag, total, count in pairs if count}
    if not knows_success:
        means.pop("charts/success_rate", None)
    return means, summed[1]


def sum_of_all(numbers: list[float], args: Args) -> list[float]:
    device = pick_device(args) if dist.is_initialized() else "cpu"
    return sum_over_processes(torch.tensor(numbers, dtype=torch.float64, device=device)).tolist()


def check_finite(iteration: Iteration, state: Checkpoint) -> None:
    tensors = [x.isnan().any() for x in state["agent"].values()]  # bounds may be infinite
    if not math.isfinite(sum(iteration.scalars.values())) or any(tensors):
        rollout = iteration.rollout
        inputs = [rollout.obs, rollout.reward, rollout.advantage]
        sound = all(x[rollout.valid].isfinite().all() for x in inputs)
        cause = "the loss: lower --learning-rate" if sound else "the environment: check it"
        raise RunError(f"step {iteration.step}: NaN or infinity from {cause}. This was not saved")


# ---- 15. Set-up: checking the arguments and choosing the rest ------------------------------------


class Defaults(NamedTuple):
    """What the arguments left at None become. Sizes count steps of one environment."""

    num_envs: int
    batch: int
    minibatch: int
    learning_rate: float
    adaptive_kl: float


VECTOR_DEFAULTS = Defaults(1024, 8192, 1024, learning_rate=3e-3, adaptive_kl=0.02)
IMAGE_DEFAULTS = Defaults(64, 2048, 256, learning_rate=5e-4, adaptive_kl=0.02)

# What a value must be, and the arguments that this holds for. In a tuple it holds for each entry.
SIZES = "num_envs num_steps num_minibatches update_epochs hidden_sizes"
COEFFICIENTS = "learning_rate adaptive_kl clip_coef ent_coef vf_coef"
SWITCHES = " ".join(field.name for field in dataclasses.fields(Args) if field.type == "bool")
ALGORITHMS = "actor_critic", "importance_sampling", "ppo"
RULES: dict[str, tuple[Callable[[Any], object], str]] = {
    "a whole number from 1": (lambda x: isinstance(x, int) and x >= 1, SIZES),
    "a whole number from 0": (lambda x: isinstance(x, int) and x >= 0, "seed eval_episodes"),
    "above 0": (lambda x: 0 < x < math.inf, "total_timesteps max_grad_norm target_kl eval_every"),
    "0 or more": (lambda x: 0 <= x < math.inf, COEFFICIENTS),
    "from 0 to 1": (lambda x: 0 <= x <= 1, "gamma gae_lambda"),
    "True or False": (lambda x: x in (True, False), SWITCHES),
    "a name": (lambda x: isinstance(x, str) and x, "env_id log_info resume init_from evaluate"),
    "actor_critic, importance_sampling or ppo": (lambda x: x in ALGORITHMS, "algorithm"),
    "adam or muon": (lambda x: x in ("adam", "muon"), "optimizer"),
}


def plain(value: Any, flag: str) -> Any:
    """The value in Python's own types, which a checkpoint gives back exactly."""
    if isinstance(value, np.generic | Tensor) and value.ndim == 0:
        return value.item()
    if isinstance(value, dict):
        return {plain(key, flag): plain(x, flag) for key, x in value.items()}
    if isinstance(value, list | tuple):
        return (list if isinstance(value, list) else tuple)(plain(x, flag) for x in value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    fix = "give numbers, text and lists, or build the environments in make_envs"
    raise RunError(f"{flag} holds a {type(value).__name__}, which cannot be saved: {fix}")


def checked(args: Args) -> Args:
    """The one boundary that settings cross: a copy with plain values, or a refusal."""
    args = copy.copy(args)
    rules = {name: (rule, test) for rule, (test, names) in RULES.items() for name in names.split()}
    for field in dataclasses.fields(args):
        flag = f"--{field.name.replace('_', '-')}"
        value = getattr(args, field.name)
        many = isinstance(field.default, tuple)
        value = plain(tuple(np.ravel(value)) if many else value, flag)
        setattr(args, field.name, value)
        if field.name in rules and not (value is None and field.default is None):
            rule, test = rules[field.name]
            entries = value if many and (value or not field.default) else [value]
            with suppress(TypeError):  # text, where a number should be
                if all(map(test, entries)):
                    continue
            raise RunError(f"{flag} is {value!r}: it must be {rule}")
    if args.init_from and (args.resume or args.evaluate):
        raise RunError("--init-from starts a new run: drop it, or drop --resume and --evaluate")
    return args


def chosen(args: Args) -> dict[str, Any]:
    """The arguments that the user named, or changed afterwards."""
    default = vars(Args())
    named = vars(args)["_named"]
    return {k: x for k, x in dataclasses.asdict(args).items() if k in named or x != default.get(k)}


def with_saved(args: Args, saved: Checkpoint) -> Args:
    """The saved arguments, overridden by those chosen now."""
    changed = chosen(args)
    kept = dict(saved["args"])
    if args.init_from:
        kept = {name: kept[name] for name in ["env_id", "env_kwargs", "hidden_sizes"]}
    if unknown := ", ".join(kept.keys() - vars(args).keys()):
        raise RunError(f"the checkpoint also has {unknown}: open it with the script that saved it")
    # Forget what set-up derived from an argument that now changes.
    if "learning_rate" in changed:
        kept.pop("adaptive_kl", None)
    if kept.get("algorithm") == "actor_critic":
        del kept["update_epochs"], kept["gae_lambda"]
    if not args.init_from or changed.get("env_id", kept["env_id"]) == kept["env_id"]:
        changed["env_kwargs"] = kept["env_kwargs"] | args.env_kwargs
    else:
        del kept["env_kwargs"]  # they were meant for another environment
    merged = checked(type(args)(**kept | changed))
    if list(merged.hidden_sizes) != list(saved["args"]["hidden_sizes"]):
        raise RunError("a saved network cannot change its shape: drop --hidden-sizes")
    if args.evaluate and "eval_episodes" not in changed:
        merged.eval_episodes = merged.eval_episodes or args.eval_episodes
    return merged


def probe(args: Args, make_envs: MakeEnvs | None) -> Task:
    """Build one environment, to read its spaces."""
    with seeded(0), closing(env_factory(args, make_envs)(1, 0)) as env:
        envs = Envs(env, 0)
        if "Normalize" in f"{env} {getattr(env.unwrapped, 'envs', '')}":
            cause = "the agent normalises by itself, and a wrapper's statistics are not saved"
            warnings.warn(f"{cause}: remove the Normalize wrapper", stacklevel=1)
        if isinstance(env, Pools) and (unknown := set(args.log_info) - envs.info.keys()):
            raise RunError(f"info has no {unknown}: choose --log-info from {', '.join(envs.info)}")
    return envs.task


def choose_the_rest(args: Args, task: Task, family: str, done: int) -> None:
    """Give a value to every argument that needs one. No value depends on the machine."""
    defaults = IMAGE_DEFAULTS if task.image else VECTOR_DEFAULTS
    args.num_envs = args.num_envs or min(defaults.num_envs, LARGE_FAMILIES.get(family, 2**30))
    args.num_steps = args.num_steps or max(8, defaults.batch // args.num_envs)
    batch = args.num_envs * args.num_steps
    # Past 32, minibatches grow instead: hundreds of steps on one batch can undo a learnt policy.
    args.num_minibatches = args.num_minibatches or min(math.ceil(batch / defaults.minibatch), 32)
    if args.num_minibatches > batch:
        raise RunError(f"a batch has {batch} samples: --num-minibatches must be at most that")
    if args.num_envs < ranks()[1]:
        raise RunError(f"each of {ranks()[1]} processes needs an environment: raise --num-envs")
    args.total_timesteps = done + max(0, math.ceil((args.total_timesteps - done) / batch)) * batch
    if task.image and args.optimizer == "adam":  # the usual PPO for Atari, on a fixed schedule
        defaults = defaults._replace(adaptive_kl=0.0)
    elif task.image and "update_epochs" not in chosen(args):
        args.update_epochs = 2  # on so large a network Muon's step is slow, but worth more
    if args.adaptive_kl is None:  # a rate that the user chose is not steered unless they ask
        args.adaptive_kl = defaults.adaptive_kl if args.learning_rate is None else 0.0
    if args.learning_rate is None:
        args.learning_rate = defaults.learning_rate
    if task.image and "gamma" not in chosen(args):
        args.gamma = 0.99
    if task.image and "level_values" not in chosen(args):
        args.level_values = False
    if all(one_hot for _, one_hot in task.fields) and "ent_coef" not in chosen(args):
        args.ent_coef = 0.03  # numbered states share nothing, so each must be explored on its own
    if args.algorithm == "actor_critic":  # each sample is used once, and A is the one-step δ
        args.update_epochs = 1
        args.gae_lambda = 0.0
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    name = re.sub("[/:]" if os.name == "nt" else "/", "-", name)
    args.run_dir = args.run_dir or str(Path("runs", name))


def check_memory(args: Args, task: Task, own_envs: bool) -> None:
    """Refuse sizes that cannot fit. What an environment takes is measured by building eight."""
    assert args.num_envs and args.num_steps
    env_bytes = 0.0
    if not own_envs and args.num_envs > 64:
        libc("malloc_trim", 0)  # so that what they take is newly resident
        before = psutil.Process().memory_info().rss
        with closing(build_envs(args, 8, 0)):
            env_bytes = max(0, psutil.Process().memory_info().rss - before) / 8
    device = pick_device(args)
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
    # Two networks of float32, with about eight copies for the gradient, the optimiser and saving.
    if 64 * sum(a * b for a, b in pairwise([task.obs_size, *args.hidden_sizes])) > room:
        raise RunError("the networks do not fit in memory: lower --hidden-sizes")
    row = 2 * task.obs_size * task.obs_dtype.itemsize + 128  # as much again to work in
    share = (env_bytes / free_memory() + (args.num_steps + 1) * row / room) / ranks()[1]
    if args.num_envs * share > 0.85:
        fits = int(0.6 / share)  # with room to spare, so that it still fits next time
        fix = f"--num-envs {fits} fits" if fits else "lower --num-steps"
        raise RunError(f"the environments and their rollout do not fit in memory: {fix}")


def prepare(args: Args, make_envs: MakeEnvs | None) -> tuple[Args, Checkpoint]:
    """Check everything, and return the arguments to use and the checkpoint to start from."""
    source = args.evaluate or args.resume or args.init_from
    saved = read_checkpoint(source) if source else {}
    if saved.get("own_envs") and not (make_envs or (args.init_from and "env_id" in chosen(args))):
        raise RunError(f"{source} ran on its own environments: call train with make_envs")
    folder = args.run_dir or (None if args.init_from else source)
    if saved:
        args = with_saved(args, saved)
    elif make_envs and "env_id" not in chosen(args):
        args.env_id = "custom"
    args.run_dir = str(folder_of(folder)) if folder else None
    if folder and (folder_of(folder) / "checkpoint.pt").exists() and not args.evaluate:
        if not (args.resume and folder_of(folder).samefile(folder_of(args.resume))):
            raise RunError(f"{folder} already holds a run: --resume it, or use another --run-dir")
        if "best_return" in saved:
            raise RunError(f"{folder} keeps a run's best policy: resume it into a new --run-dir")
    cxx = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    if args.compile and not args.evaluate and not shutil.which(cxx):
        raise RunError(f"torch.compile needs a C++ compiler: install {cxx}, or pass --no-compile")

    task = probe(args, make_envs)
    if saved and spaces_of(task) != spaces_of(Task(**saved["task"])):
        raise RunError(f"{source} has other observations or actions: keep its environment")
    task = Task(**saved["task"]) if saved else task  # the network stays as it was made
    if not args.evaluate:
        family = "" if make_envs or ":" in args.env_id else family_of(args.env_id)[-1]
        choose_the_rest(args, task, family, saved["global_step"] if args.resume else 0)
        check_memory(args, task, bool(make_envs))
    start = saved if args.resume or args.evaluate else first_checkpoint(args, task, saved)
    settings = dataclasses.asdict(args) | dict.fromkeys(["resume", "init_from", "evaluate"])
    start |= {"args": settings, "own_envs": bool(make_envs)}
    start.pop("best_return", None)
    if args.capture_video:  # find out now, not after training
        film(restore_agent(start), args, make_envs, steps=1)
    return args, start


def spaces_of(task: Task) -> object:
    return task.fields, task.obs_size, tree_map_only(Tensor, Tensor.tolist, task.actions)


def first_checkpoint(args: Args, task: Task, origin: Checkpoint) -> Checkpoint:
    with seeded(args.seed, 2):
        agent = restore_agent(origin) if origin else Agent(task, args.hidden_sizes)
    about = {"format": FORMAT, "script": SCRIPT, "task": task._asdict()}
    state = state_of(agent, Optimizer(agent.networks, muon=False))
    return about | state | {"global_step": 0, "gain": 1.0}


def prepare_together(args: Args, make_envs: MakeEnvs | None) -> tuple[Args, Checkpoint]:
    """Rank 0 decides, and all start from its checkpoint or raise its error."""
    # torchrun counts a restart only on the machine where a rank died.
    (restarts,) = sum_of_all([int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0))], args)
    if restarts and args.run_dir and (folder_of(args.run_dir) / "checkpoint.pt").exists():
        args = dataclasses.replace(args, resume=args.run_dir, init_from=None)
    with shared_errors():
        plan: list[Any] = [prepare(args, make_envs) if ranks()[0] == 0 else None]
    if dist.is_initialized():
        dist.broadcast_object_list(plan)
    return plan[0]


# ---- 16. The run ---------------------------------------------------------------------------------


class Stop:
    """Turns Ctrl-C, SIGTERM and SIGHUP into a request, which the loop meets between iterations."""

    signal = 0

    def listen(self, cleanup: ExitStack) -> None:
        names = ["SIGINT", "SIGTERM", "SIGHUP"]
        for number in (getattr(signal, name) for name in names if hasattr(signal, name)):
            with suppress(ValueError):  # only the main thread may
                if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                    cleanup.callback(signal.signal, number, signal.signal(number, self.on_signal))

    def on_signal(self, number: int, frame: object) -> None:
        if self.signal == number == signal.SIGINT and not dist.is_initialized():
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        self.signal = number
        with suppress(OSError):  # the terminal may be gone
            os.write(2, b"\nstopping: saving after this iteration\n")


class Keeper:
    """Holds the last whole iteration, which rank 0 saves and evaluates."""

    def __init__(self, args: Args, start: Checkpoint, make_envs: MakeEnvs | None) -> None:
        self.args = args
        self.latest = start
        self.make_envs = env_factory(args, make_envs)
        self.folder = Path(str(args.run_dir))
        self.saved_step = start["global_step"] if (self.folder / "checkpoint.pt").exists() else 0
        self.saved_at = self.best = -math.inf
        if self.saved_step and (self.folder / "best" / "checkpoint.pt").exists():
            self.best = read_checkpoint(self.folder / "best")["best_return"]

    def save(self) -> None:
        if ranks()[0] == 0 and self.latest["global_step"] > self.saved_step:
            save(self.latest, self.folder)
        self.saved_step = self.latest["global_step"]
        self.saved_at = time.perf_counter()

    def evaluate(self, episodes: int, stop: Stop) -> dict[str, Any]:
        if ranks()[0] > 0 or not episodes or stop.signal:
            return {}
        agent = agent_to_play(self.latest, self.args)
        scores = evaluate(agent, self.make_envs, episodes, self.args, lambda: stop.signal)
        if scores and scores["eval_return_mean"] >= self.best:
            self.best = scores["eval_return_mean"]
            save(self.latest | {"best_return": self.best}, self.folder / "best")
        return scores


def agent_to_play(saved: Checkpoint, args: Args) -> Agent:
    """Small networks act sooner on the CPU than a GPU could be asked."""
    agent = restore_agent(saved)
    return agent.to(pick_device(args)) if agent.task.image else agent


def evaluate_saved(args: Args, make_envs: MakeEnvs | None) -> dict[str, Any]:
    args, saved = prepare(args, make_envs)
    agent = agent_to_play(saved, args)
    factory = env_factory(args, make_envs)
    scores = evaluate(agent, factory, args.eval_episodes, args) if args.eval_episodes else {}
    if args.capture_video:
        write_atomically(Path(str(args.run_dir), "video.gif"), film(agent, args, make_envs))
    print(json.dumps(scores))
    return scores


def start_pools(
    args: Args, make_envs: MakeEnvs | None, seed: int, report: Report, cleanup: ExitStack
) -> list[Envs]:
    """This rank's environments. envpool's come in equal parts, which `Collector` serves in turn."""
    count = len(range(ranks()[0], args.num_envs or 0, ranks()[1]))
    turns = 1
    if not make_envs and ":" not in args.env_id:  # large ones are slow to build, so show more steps
        turns = math.gcd(count, 4 if family_of(args.env_id)[-1] in LARGE_FAMILIES else 2)
    pools = []
    for first in range(0, count, count // turns):
        report.status(f"building environments: {first} of {count}")
        env = env_factory(args, make_envs)(count // turns, seed + first)
        cleanup.callback(close_quietly, env)
        pools.append(Envs(env, seed + first, args.log_info))
    return pools


def iterate(
    args: Args, start: Checkpoint, make_envs: MakeEnvs | None, report: Report
) -> Generator[tuple[Checkpoint, dict[str, float], Tensor, float], None, None]:
    """Run `ppo` from a checkpoint. Yields a checkpoint, scalars, ratios and a count of episodes."""
    agent = restore_agent(start).to(pick_device(args))
    optimizer = Optimizer(agent.networks, muon=args.optimizer == "muon")
    optimizer.load_state_dict(start["optimizer"])
    step = start["global_step"]
    with ExitStack() as cleanup:
        seed = cleanup.enter_context(seeded(args.seed, 1, ranks()[0], step))
        set_precision(args, agent, cleanup)
        sizes = f"{args.num_envs} environments × {args.num_steps} steps on {pick_device(args)}"
        report.say(f"{args.env_id}: {sizes}{' in bfloat16' * agent.networks.bf16}: {args.run_dir}")
        pools = start_pools(args, make_envs, seed, report, cleanup)
        for pool in pools:
            pool.start_training(agent.networks, args.gamma)
        if args.compile:
            report.status("compiling, which takes up to a minute the first time")
        factor = start["gain"] if args.adaptive_kl else 1.0
        iterations = ppo(args, agent.networks, optimizer, pools, step, factor, Compiled)
        began = time.perf_counter()
        for iteration in cleanup.enter_context(closing(iterations)):
            state = state_of(agent, optimizer)
            check_finite(iteration, state)
            means, episodes = drain_tallies(pools, args)
            scalars = iteration.scalars | means
            seconds = time.perf_counter() - began
            scalars["charts/SPS"] = (iteration.step - step) / seconds
            scalars["time/env"] = sum(pool.tally.sums.pop("time/env") for pool in pools)
            scalars["time/policy"] = seconds - scalars["time/env"] - scalars["time/update"]
            step = iteration.step
            state |= {"global_step": step, "gain": iteration.rate_factor}
            yield start | state, scalars, iteration.ratio, episodes
            began = time.perf_counter()


def summary_of_finished(args: Args, step: int) -> dict[str, Any] | None:
    """The saved summary, if the run has nothing left to train."""
    path = Path(str(args.run_dir), "summary.json")
    summary = json.loads(path.read_text()) if step >= args.total_timesteps and path.exists() else {}
    if summary.get("global_step") != step:
        return None
    fix = "raise --total-timesteps, start anew with --init-from, or score it with --evaluate"
    print(f"{args.run_dir} is finished at step {step:,}: {fix}")
    return summary


def train(
    args: Args,
    make_envs: MakeEnvs | None = None,
    on_iteration: Callable[[dict[str, float]], object] | None = None,
) -> dict[str, Any]:
    """Train an agent, and return what summary.json holds. Bad input raises RunError.

    `make_envs(num_envs, seed)` may supply Gymnasium vector environments in place of `env_id`.
    `on_iteration(numbers)` gets each iteration's scalars, and ends the run by returning True.
    """
    started = time.perf_counter()
    args = checked(args)
    if args.evaluate:
        return evaluate_saved(args, make_envs)
    stop = Stop()
    with ExitStack() as cleanup:
        enter_process(args, cleanup)
        args, start = prepare_together(args, make_envs)
        step = start["global_step"]
        if finished := summary_of_finished(args, step):
            return finished
        leads = ranks()[0] == 0
        with shared_errors():
            if leads:
                claim(Path(str(args.run_dir)), step, cleanup)
            report = Report(args, step, cleanup)
        keeper = Keeper(args, start, make_envs)
        iterations = cleanup.enter_context(closing(iterate(args, start, make_envs, report)))
        eval_every = args.eval_every or args.total_timesteps / 5
        speeds: list[float] = []
        try:
            for checkpoint, scalars, ratio, episodes in iterations:
                keeper.latest = checkpoint
                if not speeds:  # until now there was nothing to lose
                    stop.listen(cleanup)
                evaluation_is_due = checkpoint["global_step"] // eval_every > step // eval_every
                step = checkpoint["global_step"]
                speeds.append(scalars["charts/SPS"])
                with shared_errors():
                    report.write(step, scalars, ratio)
                    report.progress(step, scalars, episodes)
                    if time.perf_counter() - keeper.saved_at > CHECKPOINT_SECONDS:
                        keeper.save()
                    if evaluation_is_due and step < args.total_timesteps:
                        scores = keeper.evaluate(min(args.eval_episodes, 10), stop)
                        scalars |= report.evaluation(step, scores)
                enough = leads and on_iteration and on_iteration(scalars | {"global_step": step})
                if any(sum_of_all([bool(enough), stop.signal], args)):
                    break
        except (Exception, KeyboardInterrupt):
            if not stop.signal:  # a signal may also have ended the environments' own processes
                raise
        finally:
            keeper.save()

        iterations.close()  # which frees the environments, before evaluation builds its own
        report.bar.close()
        scores = keeper.evaluate(args.eval_episodes, stop)
        report.evaluation(step, scores)
        for key in args.log_info if leads else []:
            if f"info/{key}" not in report.tags:
                report.say(f"no episode ended with info[{key!r}]: check --log-info")
        speeds = speeds[1:] or speeds or [0]  # the first iteration includes compiling
        summary = {
            "global_step": step,
            "steps_per_second": statistics.harmonic_mean(speeds),
            **dict.fromkeys(SCORES) | {"eval_episodes": 0} | scores,
            "device": pick_device(args).type,
            "args": json.loads(json.dumps(start["args"])),
            "seconds": time.perf_counter() - started,
        }
        if leads:
            write_atomically(report.folder / "summary.json", json.dumps(summary, indent=2).encode())
        if stop.signal:
            report.say(f"stopped at step {step:,}: go on with --resume {args.run_dir}")
    if stop.signal:  # the work is saved, so the signal may now take its usual course
        signal.raise_signal(stop.signal)
    elif leads and args.capture_video:
        video = film(agent_to_play(keeper.latest, args), args, make_envs)
        write_atomically(report.folder / "video.gif", video)
    return summary


def meant(text: str) -> Any:
    """The value that a word on the command line stands for."""
    words = {"true": True, "false": False, "none": None}
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):  # 1e3 is a whole number, and 1000.0 is not
        number = float(text)
        return int(number) if "e" in text.lower() and number.is_integer() else number
    with suppress(ValueError, SyntaxError):
        if text.startswith(tuple("[({'\"")):
            return ast.literal_eval(text)
    return words.get(text.lower(), text)


def parse(words: list[str]) -> Args:
    """tyro reads the flags, but for --env-kwargs, whose values may be of any type."""
    flags = [""]
    rest: list[str] = []
    pairs: list[str] = []
    for word in words:
        if word.startswith("--"):
            flags.append(word[2:].partition("=")[0].replace("-", "_").removeprefix("no_"))
        if flags[-1] != "env_kwargs" or word == "-h":
            rest.append(word)
        else:
            pairs += word.split("=", 1)[1:] if word.startswith("--") else [word]
    args = tyro.cli(Args, args=rest)
    if len(pairs) % 2:
        raise RunError(f"--env-kwargs has no value for {pairs[-1]}: give KEY VALUE pairs")
    args.env_kwargs = dict(zip(pairs[::2], map(meant, pairs[1::2]), strict=True))
    vars(args)["_named"] = frozenset(flags)
    return args


def tune_process() -> None:
    """Settings that speed up a whole process, which `train` therefore leaves to its caller."""
    # glibc would hand each minibatch's temporaries back to the kernel, and fault them in again.
    libc("mallopt", -1, 2**30)  # M_TRIM_THRESHOLD
    libc("mallopt", -4, 0)  # M_MMAP_MAX
    gc.set_threshold(100_000)  # loading the compiler makes millions of objects, and little garbage


def main() -> None:
    tune_process()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a pipe on Windows has no γ
    show = threading.excepthook  # a full disk also stops TensorBoard's thread; `train` reports it
    threading.excepthook = lambda hook: isinstance(hook.exc_value, OSError) or show(hook)
    try:
        train(parse(sys.argv[1:]))
    except RunError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:
        sys.exit("error: a pipe was closed: go on with --resume, since the run was saved")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
