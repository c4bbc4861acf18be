"""PPO for discrete actions, on thousands of envpool environments, in one file.

    python ppo_discrete.py                              # CartPole-v1
    python ppo_discrete.py --env-id Pong-v5             # any task with discrete actions
    python ppo_discrete.py --algorithm actor_critic     # a method that PPO improves on

The actor, or policy, π(a|s) picks action a in state s. The critic V(s) predicts the discounted
reward to come. PPO plays a batch of steps, the rollout, and finds each action's advantage: by how
much it beat V. It then makes the better actions likelier, while it keeps π near the π_old that
played. The ratio π/π_old, for one action, and the KL divergence, for all, measure how near.

The algorithm: 1 arguments, 2 agent, 3 rollout, 4 advantages, 5 loss, 6 update, 7 train.
The machinery: 8 standard parts, 9 spaces, 10 environments, 11 speed, 12 results, 13 run, 14 set-up.
"""

from __future__ import annotations

import copy
import ctypes
import dataclasses
import difflib
import gc
import io
import json
import math
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager, suppress
from datetime import datetime
from functools import cache, partial, reduce
from itertools import pairwise
from operator import getitem
from pathlib import Path
from typing import Any, Literal, NamedTuple

import gymnasium as gym
import numpy as np
import torch
import torch.distributed as dist
import tyro
from PIL import Image
from torch import Tensor, nn
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

__all__ = ["Args", "RunError", "load_agent", "train"]

SCRIPT = "ppo_discrete"

# ---- 1. Arguments --------------------------------------------------------------------------------


@dataclasses.dataclass(kw_only=True)
class Args:
    """Train a policy with PPO. A size or rate left at None is chosen for the task."""

    env_id: str = "CartPole-v1"  # an envpool task, or module:Name-v0 for a Gymnasium one
    env_kwargs: dict[str, int | float | bool | str] = dataclasses.field(default_factory=dict)
    """passed to the environment's constructor"""
    total_timesteps: float = 5e6  # environment steps, rounded up to whole batches
    seed: int = 1  # seeds the weights, the actions and the environments

    num_envs: int | None = None  # environments that step in parallel
    num_steps: int | None = None  # steps of each environment in a batch
    num_minibatches: int | None = None  # gradient steps in an epoch
    update_epochs: int = 4  # passes over each batch
    hidden_sizes: tuple[int, ...] = (64, 64)  # layer widths of the actor and of the critic

    algorithm: Literal["actor_critic", "importance_sampling", "ppo"] = "ppo"  # the objective
    gamma: float = 0.997  # γ, the discount of a reward one step later; images default to 0.99
    gae_lambda: float = 0.95  # λ, in advantages: 0 trusts the critic, 1 the rewards that followed
    norm_adv: bool = True  # scale each batch's advantages to mean 0 and deviation 1
    clip_coef: float = 0.2  # ε: moving the ratio π/π_old beyond 1 ± ε earns nothing
    clip_vloss: bool = False  # clip the change of the normalised value at ε too
    ent_coef: float = 0.01  # weight of the bonus for keeping π random: its entropy
    vf_coef: float = 0.5  # weight of the value loss

    learning_rate: float | None = None  # Adam's step size at the start
    anneal_lr: bool = True  # lower the learning rate and adaptive_kl linearly to 0
    adaptive_kl: float | None = None  # steer the rate to reach this KL in each update; 0 is off
    target_kl: float | None = None  # end an update after the epoch whose KL exceeds this
    max_grad_norm: float = 1.0  # longer gradients are shortened to this

    cuda: bool = True  # use a GPU if there is one
    compile: bool = True  # run acting, advantages and the update under torch.compile
    cuda_graphs: bool = True  # on a GPU, replay the compiled steps as CUDA graphs
    bf16: bool = True  # run the hidden layers in bfloat16 on a CPU that has it
    torch_deterministic: bool = True  # ask cuDNN for reproducible convolutions

    exp_name: str = SCRIPT  # part of the default folder's name
    run_dir: str | None = None  # the run's folder, by default a new one under runs/
    eval_episodes: int = 100  # episodes in the closing evaluation; 0 turns all evaluation off
    capture_video: bool = False  # film an episode into video.gif at the end
    resume: str | None = None  # go on with the run in this folder; flags override its own
    evaluate: str | None = None  # score the policy in this folder, without training

    def __new__(cls, **given: Any) -> Args:
        args = super().__new__(cls)
        vars(args)["_given"] = set(given)  # these count as chosen, even if equal to the default
        return args


# What the arguments left at None become. Sizes count rows: one step of one environment each.
VECTOR_DEFAULTS = {"envs": 1024, "batch": 8192, "minibatch": 1024, "rate": 3e-3, "kl": 0.02}
IMAGE_DEFAULTS = {"envs": 64, "batch": 2048, "minibatch": 256, "rate": 5e-4, "kl": 0.0}
HIGHEST_RATE = 0.01  # steering stops here: at higher rates one update can wreck a solved task
ACTIVATION = nn.Tanh

# ---- 2. The agent --------------------------------------------------------------------------------


class Policy:
    """π(·|s) for a batch of states: a softmax for each part of an action. Most have one part."""

    def __init__(self, logits: tuple[Tensor, ...]) -> None:
        self.log_probs = [part.log_softmax(1) for part in logits]  # each (batch, choices)

    def sample(self) -> Tensor:
        # The largest of log π + Gumbel noise: like torch.multinomial, but with no wait for a GPU.
        noisy = [p - (-torch.rand_like(p).clamp(min=1e-10).log()).log() for p in self.log_probs]
        return torch.stack([part.argmax(1) for part in noisy], 1)

    def most_likely(self) -> Tensor:
        return torch.stack([part.argmax(1) for part in self.log_probs], 1)

    def log_prob(self, action: Tensor) -> Tensor:
        chosen = [part.gather(1, action[:, i, None]) for i, part in enumerate(self.log_probs)]
        return torch.cat(chosen, 1).sum(1)

    def entropy(self) -> Tensor:
        return -torch.stack([(part.exp() * part).sum(1) for part in self.log_probs]).sum(0)


def layer(module: Any, gain: float = math.sqrt(2)) -> Any:
    nn.init.orthogonal_(module.weight, gain)
    nn.init.zeros_(module.bias)
    return module


def mlp(*sizes: int) -> nn.Sequential:
    linears = [layer(nn.Linear(inputs, outputs)) for inputs, outputs in pairwise(sizes)]
    return nn.Sequential(*(module for linear in linears for module in (linear, ACTIVATION())))


class Networks(nn.Module):
    """The actor and the critic: observation rows in, π(·|s) and the normalised V(s) out."""

    def __init__(self, task: Task, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.task = task  # the sizes of observations and actions, from section 9
        self.actions = Actions(**task.actions)  # makes a Policy of the actor's outputs
        if task.image:  # convolutions are costly, so the two share them
            self.encoder, width = NatureCNN(task.image), 512
        else:  # a Normaliser standardises by a running mean and deviation; `undo` reverses it
            self.obs_norm, width = Normaliser(task.obs_size), hidden_sizes[-1]
            self.actor = mlp(task.actor_size, *hidden_sizes)  # some tasks show the critic more
            self.critic = mlp(task.obs_size, *hidden_sizes)
        self.actor_head = layer(nn.Linear(width, self.actions.outputs), gain=0.01)
        self.critic_head = layer(nn.Linear(width, 1), gain=1.0)

    def forward(self, obs: Tensor, bf16: bool = False) -> tuple[Policy, Tensor]:
        with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
            if self.task.image:
                actor = critic = self.encoder(obs)
            else:
                x = self.obs_norm(obs).clamp(-10, 10)
                actor, critic = self.actor(x[:, : self.task.actor_size]), self.critic(x)
        policy = self.actions(self.actor_head(actor.float()), obs)
        return policy, self.critic_head(critic.float()).squeeze(1)


class Agent(nn.Module):
    """A policy and its value function, with their normalisers inside."""

    def __init__(self, task: Task, hidden_sizes: tuple[int, ...]) -> None:
        super().__init__()
        self.task, self.networks = task, Networks(task, hidden_sizes)
        self.value_norm = Normaliser(1)  # the critic learns standardised values
        self.requires_grad_(False)  # torch.func.grad takes the gradients, in section 6

    def forward(self, observations: Any) -> Tensor:
        """The most likely actions for a batch of raw observations, ready for the environment."""
        policy, _ = self.networks(flatten(self.task, observations, self.value_norm.mean.device))
        return self.networks.actions.for_env(policy.most_likely())

    def value(self, observations: Any) -> Tensor:
        """V(s) for a batch of raw observations, in the environment's reward units."""
        _, value = self.networks(flatten(self.task, observations, self.value_norm.mean.device))
        return self.value_norm.undo(value)

    def update_normalisers(self, obs: Tensor, target: Tensor, valid: Tensor) -> None:
        if not self.task.image:
            self.networks.obs_norm.update(obs, valid)
        # New statistics would change V, so rescale the critic's head to cancel that (PopArt).
        head, norm = self.networks.critic_head, self.value_norm
        weight, bias = head.weight * norm.std, norm.undo(head.bias)
        norm.update(target, valid)
        head.weight.copy_(weight / norm.std)
        head.bias.copy_(norm(bias))


# ---- 3. The rollout ------------------------------------------------------------------------------


class Rollout(NamedTuple):
    """A batch of experience. Each tensor is (steps + 1, envs, ...) and is allocated once.

    After an episode, an environment spends a step on its reset. That filler row holds the final
    observation. It and the rollout's last row are not `valid`: they only give V(s'), the value of
    the next state, to the row before. For an episode of two steps:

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


def act(agent: Agent, bf16: bool, obs: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Sample a ~ π(·|s). Returns a in the environment's form, a, log π(a|s) and V(s)."""
    policy, value = agent.networks(obs, bf16)
    action = policy.sample()
    env_action = agent.networks.actions.for_env(action)
    return env_action, action, policy.log_prob(action), agent.value_norm.undo(value)


def collect(rollout: Rollout, envs: Envs, fast_act: Callable[[Tensor], Any]) -> None:
    """Fill the rollout by running the current policy. `fast_act` is `act`, for observations."""
    last = len(rollout.obs) - 1
    for t in range(last + 1):
        obs = rollout.obs[t].copy_(envs.obs, non_blocking=True)
        env_action, rollout.action[t], rollout.log_prob[t], rollout.value[t] = fast_act(obs)
        if t < last:
            envs.step(env_action)
            rollout.reward[t].copy_(envs.reward, non_blocking=True)
            rollout.terminated[t].copy_(envs.terminated, non_blocking=True)
            rollout.valid[t].copy_(envs.valid, non_blocking=True)


# ---- 4. Advantages -------------------------------------------------------------------------------


def later(x: Tensor, steps: int) -> Tensor:
    """x[t + steps] in row t, and 0 where that is past the end."""
    return nn.functional.pad(x[steps:], (0, 0, 0, steps))


def estimate_advantages(rollout: Rollout, args: Args) -> None:
    """Generalised advantage estimation: A[t] = δ[t] + γλ·A[t+1], with δ = r + γV(s') − V(s)."""
    # A time limit ends the episode but not the task, so only a real termination drops V(s').
    discount = args.gamma * ~rollout.terminated
    delta = rollout.reward + discount * later(rollout.value, 1) - rollout.value  # a step's surprise
    # A filler row has A = 0 and passes nothing on, which stops the sum at every episode's end.
    advantage = delta.where(rollout.valid, 0)
    carry = args.gae_lambda * discount * rollout.valid  # the share of A[t+1] in A[t]
    # This equals a loop backward over t of A[t] += carry[t]·A[t+1], which would compile slowly.
    # After each pass, every A[t] holds the first `span` terms of its sum, twice as many as before.
    span = 1
    while span < len(delta):
        advantage = advantage + carry * later(advantage, span)
        carry, span = carry * later(carry, span), span * 2
    rollout.target.copy_(rollout.value + advantage)
    if args.norm_adv:
        advantage = advantage - valid_mean(advantage, rollout.valid)
        advantage = advantage / (valid_mean(advantage**2, rollout.valid).sqrt() + 1e-8)
    rollout.advantage.copy_(advantage)


def valid_mean(x: Tensor, valid: Tensor) -> Tensor:
    """The mean of the valid rows. Without torchrun, `sum_over_processes` changes nothing."""
    total, count = sum_over_processes(torch.stack([x.where(valid, 0).sum(), valid.sum().float()]))
    return total / count.clamp(min=1)


# ---- 5. The loss ---------------------------------------------------------------------------------


def objective(log_prob: Tensor, ratio: Tensor, advantage: Tensor, args: Args) -> Tensor:
    """What the actor ascends, for each sample: three methods, each the cure for the one before."""
    if args.algorithm == "actor_critic":
        # Raising log π·A makes actions with A > 0 likelier, and the others rarer. It is right only
        # for samples of π itself, so set-up forces one epoch, and each sample is used once.
        return log_prob * advantage
    if args.algorithm == "importance_sampling":
        # The ratio ω = π/π_old corrects for samples of an older policy, so they can be reused.
        # But nothing bounds ω, and a policy that strays far from π_old is wrecked.
        return ratio * advantage
    # PPO: moving ω beyond 1 ± ε earns nothing, so π has no reason to stray. The minimum keeps
    # every penalty, so a bad action that became likelier is always pushed back.
    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    return torch.minimum(ratio * advantage, clipped * advantage)


METRICS = ["policy_loss", "value_loss", "entropy", "old_approx_kl", "approx_kl", "clipfrac"]


def loss(
    weights: dict[str, Tensor], agent: Agent, batch: Rollout, args: Args
) -> tuple[Tensor, tuple[Tensor, Tensor]]:
    """Returns loss, (METRICS, ratios). The loss and METRICS are sums over the valid rows."""
    policy, value = torch.func.functional_call(agent.networks, weights, (batch.obs, args.bf16))
    log_prob = policy.log_prob(batch.action)
    log_ratio = (log_prob - batch.log_prob).where(batch.valid, 0)
    ratio = log_ratio.exp()  # ω = π(a|s) / π_old(a|s)
    policy_loss = -objective(log_prob, ratio, batch.advantage, args)

    target = agent.value_norm(batch.target)
    value_loss = 0.5 * (value - target) ** 2
    if args.clip_vloss:
        old = agent.value_norm(batch.value)
        clipped = value.clamp(old - args.clip_coef, old + args.clip_coef)
        value_loss = torch.maximum(value_loss, 0.5 * (clipped - target) ** 2)

    entropy = policy.entropy()  # a bonus for it keeps π exploring
    total = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    kl = ratio - 1 - log_ratio  # estimates KL(π_old ‖ π), and is never negative
    outside = ((ratio - 1).abs() > args.clip_coef).float()
    metrics = torch.stack([policy_loss, value_loss, entropy, -log_ratio, kl, outside])
    return total.where(batch.valid, 0).sum(), (metrics.where(batch.valid, 0).sum(1), ratio)


# ---- 6. The update -------------------------------------------------------------------------------


def learn(
    agent: Agent, optimizer: Adam, rollout: Rollout, args: Args, rows: Tensor
) -> tuple[Tensor, Tensor]:
    """One gradient step on these rows. Returns [valid rows, sums of the METRICS] and the ratios."""
    batch = Rollout(*[x.flatten(0, 1)[rows] for x in rollout])
    weights: dict[str, Tensor] = dict(agent.networks.named_parameters())
    gradients, (metrics, ratio) = torch.func.grad(loss, has_aux=True)(weights, agent, batch, args)
    # One vector, [valid rows, metrics, gradient], so that several processes exchange it only once.
    parts = [batch.valid.sum().float(), metrics, *gradients.values()]
    sums = sum_over_processes(torch.cat([part.flatten() for part in parts]))
    gradient = sums[1 + len(METRICS) :] / sums[0].clamp(min=1)  # of the mean over valid rows
    gradient = gradient * (args.max_grad_norm / (gradient.norm() + 1e-6)).clamp(max=1)
    optimizer.step(list(weights.values()), gradient)
    return sums[: 1 + len(METRICS)], ratio


def update(
    rollout: Rollout, order: Tensor, fast_learn: Callable[[Tensor], Any], args: Args
) -> tuple[Tensor, Tensor]:
    """Learn from the rollout. Returns the last epoch's METRICS and the last minibatch's ratios."""
    for _ in range(args.update_epochs):
        # Shuffle the rows into `order`, (minibatches, rows). If it has places to spare, the clamp
        # points them at the rollout's last step, which is never valid.
        torch.randperm(order.numel(), out=order.view(-1)).clamp_(max=rollout.valid[:-1].numel())
        totals = rollout.reward.new_zeros(1 + len(METRICS))
        for rows in order:
            sums, ratio = fast_learn(rows)
            totals += sums
        metrics = totals[1:] / totals[0].clamp(min=1)
        if args.target_kl is not None and metrics[METRICS.index("approx_kl")] > args.target_kl:
            break
    return metrics, ratio


def steer(factor: float, kl: float, remaining: float, args: Args) -> float:
    """The learning rate's next factor: larger while the policy moves less than was asked."""
    if not (args.adaptive_kl and args.learning_rate):
        return factor
    change = (args.adaptive_kl * remaining / max(kl, 1e-12)) ** 0.25
    ceiling = min(max(HIGHEST_RATE / args.learning_rate, 1), 10)
    return min(max(factor * min(change, 1.5), 0.01), ceiling)


# ---- 7. Train ------------------------------------------------------------------------------------


def train(args: Args, make_envs: Callable[[int, int], Any] | None = None) -> dict[str, Any]:
    """Train an agent, and return what summary.json holds. Bad input raises RunError.

    `make_envs(num_envs, seed)` may supply Gymnasium vector environments in place of `env_id`.
    """
    if args.evaluate:
        return evaluate_saved(args, make_envs)
    with ExitStack() as cleanup:
        run = Run(args, make_envs, cleanup)
        args, agent, optimizer, rollout = run.args, run.agent, run.optimizer, run.rollout
        # The same functions, compiled, with the agent, the rollout and the arguments filled in.
        fast_act, fast_advantages, fast_learn = run.accelerate(act, estimate_advantages, learn)

        for progress in run.iterations():
            remaining = 1 - progress if args.anneal_lr else 1.0
            optimizer.learning_rate.fill_(run.rate_factor * remaining * (args.learning_rate or 0))
            with run.collecting():
                collect(rollout, run.envs, fast_act)  # play π, which from here on is π_old
            fast_advantages()  # judge each action
            metrics, ratio = update(rollout, run.order, fast_learn, args)  # move π, but not far
            # Only now may the normalisers move: before the update, they would change the ratios.
            agent.update_normalisers(rollout.obs, rollout.target, rollout.valid)
            logged = run.log(metrics, ratio)
            run.rate_factor = steer(run.rate_factor, logged["losses/approx_kl"], remaining, args)

        summary = run.finish()
    if run.signal:  # the work is saved, so Ctrl-C or SIGTERM may now take its usual course
        signal.raise_signal(run.signal)
    return summary


# That is the whole algorithm. The rest feeds it, speeds it up and keeps its results.

# ---- 8. Standard parts ---------------------------------------------------------------------------


class Normaliser(nn.Module):
    """Standardises each column by the mean and deviation of all the rows it was shown."""

    def __init__(self, size: int) -> None:
        super().__init__()
        self.mean, self.std = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.ones(size))
        self.sums = nn.Buffer(torch.zeros(3, size, dtype=torch.float64))  # Σ1, Σx, Σx²

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std

    def undo(self, x: Tensor) -> Tensor:
        return x * self.std + self.mean

    def update(self, x: Tensor, valid: Tensor) -> None:
        sums = torch.zeros_like(self.sums)
        chunks = x.reshape(valid.numel(), -1).split(8192), valid.flatten().split(8192)
        for rows, weight in zip(*chunks, strict=True):  # in chunks, since float64 is large
            rows, weight = rows.double(), weight.double()
            sums[0] += weight.sum()
            sums[1:] += torch.stack([weight @ rows, weight @ rows**2])
        self.sums.add_(sum_over_processes(sums))
        _, mean, square = self.sums / self.sums[0].clamp(min=1)
        self.mean.copy_(mean)
        self.std.copy_((square - mean**2).clamp(min=1e-8).sqrt())


class Adam(nn.Module):
    """Adam on one flat gradient. Unlike torch.optim's, it compiles into one graph with the loss."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        size = sum(weight.numel() for weight in agent.parameters())
        self.mean, self.square = nn.Buffer(torch.zeros(size)), nn.Buffer(torch.zeros(size))
        self.steps = nn.Buffer(torch.zeros(()))
        self.learning_rate = nn.Buffer(torch.zeros(()))  # a tensor can change without recompiling

    def step(self, weights: list[Tensor], gradient: Tensor) -> None:
        self.steps.add_(1)
        mean = self.mean.lerp_(gradient, 1 - 0.9) / (1 - 0.9**self.steps)
        square = self.square.lerp_(gradient**2, 1 - 0.999) / (1 - 0.999**self.steps)
        change = self.learning_rate * mean / (square.sqrt() + 1e-5)
        for weight, part in zip(weights, change.split([w.numel() for w in weights]), strict=True):
            weight.sub_(part.view_as(weight))


# ---- 9. Spaces: from any observation to a row, and from a sample to an action --------------------


class RunError(ValueError):
    """A run cannot start or go on. The message names the cause and the fix."""


class Task(NamedTuple):
    """What an agent must know of its environment. It sees each observation as one flat row."""

    fields: list[tuple[list[Any], list[int]]]  # each part's keys, and its range if it is one-hot
    obs_size: int  # columns in a row
    actor_size: int  # how many of them the actor sees; the rest are for the critic alone
    obs_dtype: torch.dtype  # images stay uint8
    image: tuple[int, ...]  # the observation's shape if it is an image, else ()
    actions: dict[str, Any]  # the action space, as the arguments of `Actions`


class NatureCNN(nn.Module):
    """The image encoder of Mnih et al. (2015): rows of pixels in, 512 features out."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        self.shape, self.channel_axis = shape, 1 if shape[0] < shape[2] else 3
        channels, self.layers = shape[self.channel_axis - 1], nn.Sequential()
        for width, kernel, stride in [(32, 8, 4), (64, 4, 2), (64, 3, 1)]:
            self.layers.extend([layer(nn.Conv2d(channels, width, kernel, stride)), nn.ReLU()])
            channels = width
        features = self(torch.zeros(1, math.prod(shape))).numel()
        self.layers.extend([nn.Flatten(), layer(nn.Linear(features, 512)), nn.ReLU()])

    def forward(self, obs: Tensor) -> Tensor:
        images = obs.unflatten(1, self.shape).movedim(self.channel_axis, 1)
        return self.layers(images.contiguous(memory_format=torch.channels_last) / 255)


class Actions(nn.Module):
    """Turns the actor's outputs into a policy, and its samples into the environment's actions."""

    def __init__(self, shape: list[int], start: list[int], counts: list[int], mask: str) -> None:
        super().__init__()
        # A mask over whole combinations makes the parts one choice, decoded digit by digit.
        joint = mask == "joint"
        strides = [math.prod(counts[i + 1 :]) if joint else 1 for i in range(len(counts))]
        self.choices = [math.prod(counts)] if joint else counts
        self.shape, self.masked, self.outputs = shape, bool(mask), sum(self.choices)
        self.start, self.counts = nn.Buffer(torch.tensor(start)), nn.Buffer(torch.tensor(counts))
        self.strides = nn.Buffer(torch.tensor(strides))

    def forward(self, logits: Tensor, obs: Tensor) -> Policy:
        if self.masked:  # the row begins with the legal moves
            logits = logits.masked_fill(obs[:, : self.outputs] == 0, -1e9)
        return Policy(logits.split(self.choices, 1))

    def for_env(self, action: Tensor) -> Tensor:
        return (self.start + action // self.strides % self.counts).reshape(-1, *self.shape)


def describe_actions(space: gym.Space, observations: gym.Space) -> dict[str, Any]:
    if isinstance(space, gym.spaces.Discrete):
        start, counts = space.start, space.n
    elif isinstance(space, gym.spaces.MultiDiscrete):
        start, counts = space.start, space.nvec
    elif isinstance(space, gym.spaces.Box) and space.low.dtype.kind in "iu":
        start, counts = space.low, space.high.astype(np.int64) - space.low + 1
    else:
        fix = "ppo_continuous.py" if isinstance(space, gym.spaces.Box) else "MultiDiscrete actions"
        raise RunError(f"{SCRIPT}.py cannot choose actions from {type(space).__name__}: use {fix}")
    start, counts, mask = np.ravel(start).tolist(), np.ravel(counts).tolist(), ""
    if isinstance(observations, gym.spaces.Dict) and "action_mask" in observations.spaces:
        size = gym.spaces.flatdim(observations["action_mask"])
        mask = {math.prod(counts): "joint", sum(counts): "parts"}.get(size, "")
        if not mask:
            raise RunError(
                f"action_mask has {size} entries: give it one for each of {counts} moves"
            )
    return {"shape": list(space.shape or ()), "start": start, "counts": counts, "mask": mask}


def leaves(space: gym.Space, keys: list[Any]) -> list[tuple[list[Any], Any]]:
    """The arrays in a nested space, with the keys that lead to each."""
    if isinstance(space, gym.spaces.Dict):
        return [leaf for key, part in space.items() for leaf in leaves(part, [*keys, key])]
    if isinstance(space, gym.spaces.Tuple):
        return [leaf for key, part in enumerate(space) for leaf in leaves(part, [*keys, key])]
    if space.shape is None:
        raise RunError(
            f"{type(space).__name__} observations have no fixed size: give a Box instead"
        )
    return [(keys, space)]


def describe(env: Any, info: dict[str, Any]) -> Task:
    space = env.single_observation_space
    if "legal_action_mask" in info:
        mask = gym.spaces.MultiBinary(info["legal_action_mask"].shape[1:])
        space = gym.spaces.Dict(observation=space, action_mask=mask)
    fields, obs_size, actor_size = [], 0, 0
    # Legal moves go first in the row, and what only the critic may see goes last.
    order = {("action_mask",): -1, ("privileged_state",): 1}
    for keys, part in sorted(leaves(space, []), key=lambda leaf: order.get(tuple(leaf[0]), 0)):
        one_hot = isinstance(part, gym.spaces.Discrete)
        fields.append((keys, [int(part.start), int(part.start + part.n)] if one_hot else []))
        obs_size += int(part.n) if one_hot else math.prod(part.shape)
        actor_size = actor_size if keys == ["privileged_state"] else obs_size
    pixels = isinstance(space, gym.spaces.Box) and space.dtype == np.uint8
    # The convolutions need 36 × 36 pixels. A smaller image is taken as a vector.
    image = space.shape if pixels and len(space.shape) == 3 and sorted(space.shape)[1] >= 36 else ()
    dtype = torch.uint8 if pixels else torch.float32
    actions = describe_actions(env.single_action_space, space)
    return Task(fields, obs_size, actor_size, dtype, image, actions)


def flatten(task: Task, observations: Any, device: torch.device) -> Tensor:
    """A batch of raw observations, arrays or tensors, as (batch, obs_size) rows."""
    columns = []
    for keys, one_hot in task.fields:
        x = torch.as_tensor(reduce(getitem, keys, observations), device=device)
        x = x.reshape(x.shape[0], -1)
        x = x == torch.arange(one_hot[0], one_hot[1], device=device) if one_hot else x
        columns.append(x.to(task.obs_dtype))
    return torch.cat(columns, 1) if len(columns) > 1 else columns[0]


# ---- 10. Environments ----------------------------------------------------------------------------


def join(parts: list[Any]) -> Any:
    """Concatenate equally nested batches."""
    if isinstance(parts[0], dict):
        return {key: join([part[key] for part in parts]) for key in parts[0]}
    if isinstance(parts[0], tuple):
        return tuple(join(list(same)) for same in zip(*parts, strict=True))
    return np.concatenate(parts) if len(parts) > 1 else parts[0]


@cache
def load_egl() -> bool:
    """Whether MuJoCo can render. It exits the process unless EGL was loaded before envpool."""
    if "envpool" not in sys.modules:
        with suppress(OSError):
            ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    return hasattr(ctypes.CDLL(None), "eglGetDisplay")


class Pools(gym.vector.VectorEnv):
    """Several envpool pools as one. The threads of a single pool would wait on its one queue."""

    def __init__(self, env_id: str, num_envs: int, seed: int, options: dict[str, Any]) -> None:
        has_egl = load_egl()
        import envpool

        if env_id not in (known := envpool.list_all_envs()):
            names = {name.lower(): name for name in known}
            typed = env_id.lower().removeprefix("ale/").replace("noframeskip", "")
            near = [names[name] for name in difflib.get_close_matches(typed, names)]
            fix = f"did you mean {' or '.join(near)}?" if near else "see envpool.list_all_envs()."
            raise RunError(f"envpool has no task {env_id!r}: {fix} Name your own as module:Name-v0")
        spec = envpool.make_spec(env_id, **options)
        config, mujoco = spec.config._asdict(), "mujoco" in str(type(spec).__mro__)
        if mujoco and not has_egl and options.keys() & {"render_mode", "from_pixels"}:
            fix = "install libegl1 and libgl1-mesa-dri, and leave importing envpool to this script"
            raise RunError(f"MuJoCo cannot render: {fix}")
        if config["max_num_players"] > 1:
            raise RunError(f"{env_id} has several players, and PPO trains one: choose another task")
        self.horizon = config["max_episode_steps"]
        # MuJoCo's steps are slow enough for 4 threads to share a queue, which evens out their work.
        count = min(math.ceil(cores() / (4 if mujoco else 1)), 4, num_envs)
        self.edges = np.linspace(0, num_envs, count + 1).astype(int)
        defaults = {"num_threads": math.ceil(cores() / count)}
        if "noop_max" in config:  # Atari, whose reset after a lost life does not restart the game
            defaults, self.horizon = defaults | {"episodic_life": True, "reward_clip": True}, 0
        if "use_combined_action" in config:  # ViZDoom, whose buttons would pose as a Box
            defaults["use_combined_action"] = True
        make = partial(envpool.make_gymnasium, env_id)
        with polite_threads():
            self.pools = [
                make(num_envs=len(seeds), batch_size=len(seeds), seed=seeds, **defaults | options)
                for seeds in np.split(seed + np.arange(num_envs), self.edges[1:-1])
            ]
        with warnings.catch_warnings(action="ignore"):  # Gymnasium's, on envpool's float64 bounds
            spaces = [(pool.observation_space, pool.action_space) for pool in self.pools]
        self.single_observation_space, self.single_action_space = spaces[0]
        self.num_envs = num_envs

    def reset(self, *, seed: Any = None, options: dict[str, Any] | None = None) -> Any:
        return self.restart(np.arange(self.num_envs))

    def restart(self, rows: np.ndarray) -> Any:
        shares = np.split(rows, np.searchsorted(rows, self.edges[1:-1]))
        each = zip(self.pools, shares, self.edges, strict=False)
        return join([pool.reset((ids - at).astype(np.int32)) for pool, ids, at in each if len(ids)])

    def step(self, actions: np.ndarray) -> Any:
        for pool, (start, stop) in zip(self.pools, pairwise(self.edges), strict=True):
            pool.send(actions[start:stop])
        return join([pool.recv() for pool in self.pools])

    def render(self) -> Any:
        return self.pools[0].render()

    def close_extras(self, **kwargs: Any) -> None:
        self.pools.clear()  # only deleting a pool frees it


def build_envs(args: Args, num_envs: int, seed: int, **options: Any) -> gym.vector.VectorEnv:
    """The environments that `--env-id` names."""
    options = args.env_kwargs | options
    try:
        if ":" not in args.env_id:
            return Pools(args.env_id, num_envs, seed, options)
        if "" not in sys.path:
            sys.path.append("")  # the module may be in the working folder
        return gym.make_vec(args.env_id, num_envs, **options)
    except (TypeError, ImportError, RuntimeError, AssertionError, gym.error.Error) as error:
        cause, fix = str(error).partition("\n")[0], "check --env-id and --env-kwargs"
        raise RunError(f"cannot build {args.env_id}: {cause} ({fix})") from error


class Envs:
    """A vector environment as tensors, which each step refills, with a tally of its episodes."""

    def __init__(self, env: Any, seed: int, device: torch.device) -> None:
        mode = env.metadata.get("autoreset_mode", "NextStep")
        self.env, self.mode, n = env, getattr(mode, "value", mode), env.num_envs
        if self.mode not in ("NextStep", "SameStep"):
            raise RunError(f"autoreset mode {mode} is not supported: use NEXT_STEP or SAME_STEP")
        obs, info = env.reset(seed=None if hasattr(env, "recv") else seed)  # a pool has its seeds
        self.task, self.raw = describe(env, info), self.with_mask(obs, info)
        first = reduce(getitem, self.task.fields[0][0], self.raw)
        self.tensors = isinstance(first, Tensor)
        self.device = first.device if self.tensors else torch.device("cpu")
        # A GPU copies from pinned memory while the host goes on. Refilling it is safe, since
        # `step` first waits for the actions, which were queued after those copies.
        pinned = device.type == "cuda" and self.device.type == "cpu"
        zeros = partial(torch.zeros, device=self.device, pin_memory=pinned)
        self.obs = zeros(n, self.task.obs_size, dtype=self.task.obs_dtype)
        self.obs.copy_(flatten(self.task, self.raw, self.device))
        # `filler`: the next step will be a reset. `over`: an episode that is scored just ended.
        self.terminated, self.valid, self.filler, self.over = zeros(4, n, dtype=torch.bool)
        self.reward = zeros(n)
        self.episode = zeros(3, n, dtype=torch.float64)  # count (always 1), return, length
        self.finished = zeros(3, n, dtype=torch.float64)  # their sums over the episodes that ended
        self.episode[0] = 1
        # Episodes of one length would all start together, and a batch would see one moment of them.
        horizon = env.horizon if isinstance(env, Pools) else 0
        self.cut_at = np.arange(n) % 16 * horizon // 16  # so end the first ones early, at 16 times
        self.final_value: Callable[[Any], Tensor] | None = None  # γV; set for training only
        self.steps, self.seconds = 0, 0.0

    @staticmethod
    def with_mask(obs: Any, info: dict[str, Any]) -> Any:
        mask = info.get("legal_action_mask")
        return obs if mask is None else {"observation": obs, "action_mask": mask}

    def step(self, action: Tensor) -> None:
        action = action.to(self.device, copy=True)  # on a GPU, the one wait in a step
        start, self.steps = time.perf_counter(), self.steps + 1
        obs, *outcome, info = self.env.step(action if self.tensors else action.numpy())
        reward, terminated, truncated = (torch.as_tensor(x, device=self.device) for x in outcome)
        self.raw = self.with_mask(obs, info)
        self.obs.copy_(flatten(self.task, self.raw, self.device))
        self.reward.copy_(reward)
        self.terminated.copy_(terminated)
        self.valid.copy_(~self.filler)
        done = self.terminated.logical_or(truncated)
        if {"lives", "reward", "terminated"} <= info.keys():  # Atari: count whole games, raw score
            game_over = truncated.logical_or(torch.as_tensor(info["terminated"]))
            self.tally(torch.as_tensor(info["reward"]), game_over)
        else:
            self.tally(reward, done)
        if self.mode == "NextStep":
            self.filler.copy_(done)
        if self.final_value:
            if self.mode == "SameStep":
                self.bootstrap(done & ~self.terminated, info)
            if self.steps <= self.cut_at.max():
                self.stagger(done.numpy())
        self.seconds += time.perf_counter() - start

    def tally(self, reward: Tensor, over: Tensor) -> None:
        self.over = over & self.valid
        self.episode[1].add_(reward.where(self.valid, 0))
        self.episode[2].add_(self.valid)
        self.finished.addcmul_(self.episode, self.over)
        self.episode[1:].masked_fill_(self.over, 0)

    def bootstrap(self, cut: Tensor, info: dict[str, Any]) -> None:
        """With no filler row to hold it, γV(final observation) goes into a last reward."""
        final, space = info.get("final_obs"), self.env.single_observation_space
        if final is None and cut.any():
            raise RunError('a same-step environment hit a time limit: give info["final_obs"]')
        if isinstance(final, np.ndarray) and final.dtype == object:  # None where nothing ended
            items = [space.sample() if item is None else item for item in final]
            empty: Any = gym.vector.utils.create_empty_array(space, len(items))
            final = gym.vector.utils.concatenate(space, items, empty)
        if final is not None and self.final_value:
            value = self.final_value(self.with_mask(final, info | info.get("final_info", {})))
            self.reward += value.to(self.device).where(cut, 0)
            self.terminated |= cut  # the next row is another episode's, so its V must not count

    def stagger(self, done: np.ndarray) -> None:
        """End first episodes at `cut_at`, as a time limit would: that step becomes a filler."""
        self.cut_at[done] = 0
        if len(rows := np.flatnonzero(self.cut_at == self.steps)):
            fresh = self.with_mask(*self.env.restart(rows))
            self.obs[rows] = flatten(self.task, fresh, self.device)
            self.valid[rows], self.episode[1:, rows] = False, 0


# ---- 11. Speed: cores, processes, compilation and graphs -----------------------------------------


def cores() -> int:
    return len(os.sched_getaffinity(0))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextmanager
def polite_threads() -> Iterator[None]:
    """Threads started in here do not, on waking, take the core of the one that woke them."""
    before = os.sched_getscheduler(0), os.sched_getparam(0)
    with ExitStack() as restore:
        with suppress(OSError):  # some sandboxes forbid it
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            restore.callback(os.sched_setscheduler, 0, *before)
        yield


def ranks() -> tuple[int, int]:
    """This process's rank, and how many processes train together."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def sum_over_processes(x: Tensor) -> Tensor:
    """Under torchrun, x summed over all the processes, in place. Otherwise x."""
    if dist.is_initialized():
        dist.all_reduce(x)
    return x


def pick_device(args: Args) -> torch.device:
    if args.cuda and torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))
    return torch.device("cpu")


def enter_process(device: torch.device, cleanup: ExitStack) -> None:
    """Take the GPU and the cores, and join torchrun's other ranks, until `cleanup` ends."""
    gpus, threads = [device] if device.type == "cuda" else [], torch.get_num_threads()
    cleanup.enter_context(torch.random.fork_rng(devices=gpus))
    if gpus:
        cleanup.enter_context(torch.cuda.device(device))
    if (neighbours := int(os.environ.get("LOCAL_WORLD_SIZE", 1))) > 1:  # a share of the cores each
        every = sorted(os.sched_getaffinity(0))
        first = int(os.environ.get("LOCAL_RANK", 0)) * len(every) // neighbours
        os.sched_setaffinity(0, every[first : first + max(1, len(every) // neighbours)])
        cleanup.callback(os.sched_setaffinity, 0, every)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not dist.is_initialized():
        store, rank, world = next(dist.rendezvous("env://"))
        # After a restart the store still holds the dead ranks' addresses, so use new keys.
        store = dist.PrefixStore(f"start {store.add(f'starts of rank {rank}', 1)}", store)
        backend = "nccl" if gpus else "gloo"
        with polite_threads():
            dist.init_process_group(backend, store=store, rank=rank, world_size=world)
        cleanup.callback(dist.destroy_process_group)
        threads = cores()  # torchrun would leave each rank one thread
    cleanup.enter_context(torch_threads(min(cores(), threads)))


def compiled(function: Callable[..., Any], args: Args) -> Callable[..., Any]:
    if not args.compile:
        return function
    torch._dynamo.reset_code(function.__code__)  # or earlier runs would use up the recompile limit
    cpu_options: Any = {
        "cpp_wrapper": True,  # C++ calls the kernels faster than Python does
        "cpp.use_decompose_tanh": True,  # tanh is faster by way of exp
        "fallback_random": True,  # generated code would draw its noise one number at a time
        "cpp.vec_isa_ok": True,  # trust the CPU's flags: probing them slows every start
    }
    options = cpu_options if pick_device(args).type == "cpu" else None
    return torch.compile(function, fullgraph=True, dynamic=False, options=options)


def warmed_up(function: Any, example: Tensor, args: Args, cleanup: ExitStack) -> Any:
    """Run `function` until it is compiled. On a GPU, return a replay of it as one CUDA graph.

    Each replay overwrites the outputs of the one before, so callers copy what they keep.
    """
    if not (example.is_cuda and args.compile and args.cuda_graphs):
        function(example)
        return function
    static_input, graph, side = example.clone(), torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        for _ in range(3):
            function(static_input)
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
        static_output = function(static_input)
    cleanup.callback(graph.reset)  # NCCL cannot shut down while a graph holds on to it

    def replay(x: Tensor) -> Any:
        static_input.copy_(x)
        graph.replay()
        return static_output

    return replay


# ---- 12. Results: evaluation, video and checkpoints ----------------------------------------------

FORMAT = 1  # of checkpoint.pt
CHECKPOINT_SECONDS = 180
EVAL_STEP_LIMIT = 30_000  # an episode, since some tasks have no limit of their own
VIDEO_STEPS = 1000


def draw_seed(seed: int, *purpose: int) -> int:
    """Environment i takes this number + i, so near seeds must give numbers far apart."""
    return int(np.random.default_rng([seed, *purpose]).integers(2**30))


def evaluate(agent: Agent, make_envs: Any, episodes: int, args: Args) -> dict[str, Any]:
    """Score the most likely actions on fresh environments.

    Each plays the same number of episodes: taking the first to end would favour short ones.
    """
    count = max(n for n in range(1, (args.num_envs or 1) + 1) if episodes % n == 0)
    each, seed = episodes // count, draw_seed(args.seed, 0)
    env = make_envs(count, seed)
    with closing(env), torch_threads(1):
        envs, played = Envs(env, seed, torch.device("cpu")), []
        left = torch.full((env.num_envs,), each, device=envs.device)
        while left.any() and envs.steps < EVAL_STEP_LIMIT * each:
            envs.step(agent(envs.raw))
            if (ended := envs.over & (left > 0)).any():
                played.append(envs.finished[1:, ended])
                left[ended] -= 1
            envs.finished.zero_()
        returns, lengths = torch.cat([*played, envs.episode[1:, left > 0]], 1)
    return {
        "eval_return_mean": returns.mean().item(),
        "eval_return_std": returns.std(correction=0).item(),
        "eval_length_mean": lengths.mean().item(),
        "eval_episodes": len(returns),
    }


def film(agent: Agent, make_envs: Any, args: Args, steps: int = VIDEO_STEPS) -> bytes:
    """A GIF of every other step of one episode."""
    seed, frames, video = draw_seed(args.seed, 0), [], io.BytesIO()
    with closing(make_envs(1, seed, render_mode="rgb_array")) as env:
        envs = Envs(env, seed, torch.device("cpu"))
        while envs.steps < steps and not envs.over[0]:
            try:
                if envs.steps % 2 == 0:
                    frames.append(Image.fromarray(env.render()[0]))
            except Exception as error:  # every environment has its own way to say so
                fix = 'give it render_mode="rgb_array", or drop --capture-video'
                raise RunError(f"the environment does not render ({error}): {fix}") from error
            envs.step(agent(envs.raw))
    frames[0].save(video, "GIF", save_all=True, append_images=frames[1:], duration=40, loop=0)
    return video.getvalue()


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


def read_checkpoint(folder: str | os.PathLike[str]) -> dict[str, Any]:
    path = Path(folder, "checkpoint.pt")
    if not path.is_file():
        raise RunError(f"there is no {path}: name the folder of an earlier run")
    try:
        saved = torch.load(path, map_location="cpu", weights_only=True)
        script, newer = saved["script"], saved["format"] > FORMAT
    except Exception as error:  # damaged bytes can raise almost anything
        raise RunError(
            f"{path} is cut short or is no checkpoint: restore it from a copy"
        ) from error
    if newer:
        raise RunError(f"{path} has the newer format {saved['format']}: update {SCRIPT}.py")
    if script != SCRIPT:
        raise RunError(f"{path} was saved by {script}.py: open it with that script")
    return saved


def restore_agent(saved: dict[str, Any]) -> Agent:
    with torch.random.fork_rng(devices=[]):
        agent = Agent(Task(**saved["task"]), saved["args"]["hidden_sizes"])
    agent.load_state_dict(saved["agent"])
    return agent


def load_agent(run_dir: str | os.PathLike[str]) -> Agent:
    """The agent saved in a run's folder, on the CPU. Builds no environment."""
    return restore_agent(read_checkpoint(run_dir)).eval()


def evaluate_saved(args: Args, make_envs: Any) -> dict[str, Any]:
    args, saved = prepare(args, make_envs)
    agent, factory = restore_agent(saved).to(pick_device(args)), env_factory(args, make_envs)
    scores = evaluate(agent, factory, args.eval_episodes, args) if args.eval_episodes else {}
    if args.capture_video:
        write_atomically(Path(str(args.run_dir), "video.gif"), film(agent, factory, args))
    print(json.dumps(scores))
    return scores


# ---- 13. The run: its state, its logs and its end ------------------------------------------------


class Report:
    """TensorBoard, and a progress bar or, off a terminal, plain lines. Rank 0 alone speaks."""

    def __init__(self, folder: Path, step: int, total: float, cleanup: ExitStack) -> None:
        self.folder, self.speaks, self.printed = folder, ranks()[0] == 0, -math.inf
        self.latest_return = "no episode yet"
        layout = "{percentage:3.0f}%|{bar}| {remaining} left, {desc}"
        quiet = not (self.speaks and sys.stderr.isatty())
        self.bar = tqdm(total=total, initial=step, disable=quiet, bar_format=layout)
        self.cleanup = cleanup
        cleanup.callback(self.bar.close)

    def begin(self, step: int) -> None:
        """Create the run's folder: only now, so that a false start leaves nothing behind."""
        self.bar.unpause()  # compiling says nothing about the time left
        with writing_to(self.folder):  # purging hides what a killed run logged after its last save
            self.writer = SummaryWriter(str(self.folder), purge_step=step + 1)
        self.cleanup.callback(writing_to(self.folder)(self.writer.close))

    def say(self, line: str) -> None:
        if self.speaks:
            tqdm.write(line)
            sys.stdout.flush()

    def status(self, text: str) -> None:
        (self.say if self.bar.disable else self.bar.set_description_str)(text)

    def write(self, step: int, scalars: dict[str, float], ratios: Tensor | None = None) -> None:
        with writing_to(self.folder):
            for tag, number in scalars.items():
                self.writer.add_scalar(tag, number, step)
            if ratios is not None and len(ratios):
                self.writer.add_histogram("losses/ratio", ratios.double(), step, bins="sturges")

    def progress(self, step: int, scalars: dict[str, float]) -> None:
        if "charts/episodic_return" in scalars:
            self.latest_return = f"return {scalars['charts/episodic_return']:.1f}"
        self.bar.update(step - self.bar.n)
        if time.perf_counter() - self.printed > (10 if self.bar.disable else 0.1):
            speed, reward = scalars["charts/SPS"], scalars["charts/reward_per_step"]
            pace = f"step {step:,}, {speed:,.0f} steps/s"
            self.status(f"{pace}, {self.latest_return}, reward/step {reward:.3g}")
            self.printed = time.perf_counter()


def allocate_rollout(agent: Agent, steps: int, envs: int, device: torch.device) -> Rollout:
    def zeros(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return torch.zeros(steps + 1, envs, *shape, dtype=dtype, device=device)

    obs = zeros(agent.task.obs_size, dtype=agent.task.obs_dtype)
    example = agent.networks(obs[0, :1])[0].most_likely()[0]
    numbers = {name: zeros() for name in ["log_prob", "value", "reward", "advantage", "target"]}
    flags = {name: zeros(dtype=torch.bool) for name in ["terminated", "valid"]}
    return Rollout(obs, zeros(*example.shape, dtype=example.dtype), **numbers, **flags)


class Run:
    """Everything around the algorithm. `cleanup` undoes what it changes in the process."""

    def __init__(self, args: Args, make_envs: Any, cleanup: ExitStack) -> None:
        self.started, self.cleanup, self.device = time.perf_counter(), cleanup, pick_device(args)
        enter_process(self.device, cleanup)
        self.rank, world = ranks()
        # torchrun counts a restart only on the machine where a rank died.
        restarts = torch.tensor(int(os.environ.get("TORCHELASTIC_RESTART_COUNT", 0)))
        restarted = bool(sum_over_processes(restarts.to(self.device)))
        # Rank 0 decides, and all start from its checkpoint: a new run's is that of step 0.
        plan: list[Any] = [prepare(args, make_envs, restarted) if self.rank == 0 else None]
        if world > 1:
            dist.broadcast_object_list(plan)
        args, self.saved = plan[0]
        assert args.num_envs and args.num_steps and args.num_minibatches and args.run_dir
        has_bf16 = self.device.type == "cpu" and "avx512_bf16" in Path("/proc/cpuinfo").read_text()
        self.args = dataclasses.replace(args, bf16=args.bf16 and has_bf16)
        cudnn: Any = torch.backends.cudnn
        cleanup.callback(setattr, cudnn, "deterministic", cudnn.deterministic)
        cudnn.deterministic = args.torch_deterministic

        self.step = self.saved["global_step"]
        self.rate_factor = self.saved["gain"] if args.adaptive_kl else 1.0
        self.agent = restore_agent(self.saved).to(self.device)
        self.optimizer = Adam(self.agent).to(self.device)
        self.optimizer.load_state_dict(self.saved["optimizer"])

        self.seed = draw_seed(args.seed, 1, self.rank, self.step)
        self.make_envs = env_factory(args, make_envs)
        env = self.make_envs(len(range(self.rank, args.num_envs, world)), self.seed)
        self.envs = Envs(cleanup.enter_context(closing(env)), self.seed, self.device)
        self.envs.final_value = lambda obs: args.gamma * self.agent.value(obs)
        self.rollout = allocate_rollout(self.agent, args.num_steps, env.num_envs, self.device)
        rows = math.ceil(args.num_steps * env.num_envs / args.num_minibatches)
        self.order = torch.zeros(args.num_minibatches, rows, dtype=torch.long, device=self.device)

        self.batch, self.folder = args.num_envs * args.num_steps, Path(args.run_dir)
        self.report = Report(self.folder, self.step, args.total_timesteps, cleanup)
        self.signal, self.stopping, self.busy_seconds = 0, False, 0.0

    def accelerate(self, act: Any, advantages: Any, learn: Any) -> tuple[Callable[..., Any], ...]:
        """Bind the three steps to this run's tensors, and compile them on the empty rollout."""
        args, agent, rollout = self.args, self.agent, self.rollout
        sizes = f"{args.num_envs} environments × {args.num_steps} steps"
        self.report.say(f"{sizes} on {self.device}{' in bfloat16' * args.bf16}: {self.folder}")
        if args.compile:
            self.report.status("compiling, which takes up to a minute the first time")
        act = partial(compiled(act, args), agent, args.bf16)
        advantages = partial(compiled(advantages, args), rollout, args)
        learn = partial(compiled(learn, args), agent, self.optimizer, rollout, args)
        with torch_threads(1):  # as in `collecting`
            act = warmed_up(act, rollout.obs[0], args, self.cleanup)
        advantages()
        learn = warmed_up(learn, self.order[0], args, self.cleanup)
        agent.load_state_dict(self.saved["agent"])  # as if the warm-up had not run
        self.optimizer.load_state_dict(self.saved["optimizer"])
        torch.manual_seed(self.seed)
        return act, advantages, learn

    def iterations(self) -> Iterator[float]:
        """Yield the share of the run that is done, and keep the work between iterations."""
        total, episodes, saved_at = self.args.total_timesteps, self.args.eval_episodes, -math.inf
        if self.rank == 0:
            self.report.begin(self.step)
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                previous = signal.signal(number, self.on_signal)
                self.cleanup.callback(signal.signal, number, previous)
        while self.step < total and not self.stopping:
            fifth, self.iteration_start = 5 * self.step // total, time.perf_counter()
            yield self.step / total
            if self.rank > 0 or self.stopping or self.step >= total:
                continue
            if time.perf_counter() - saved_at > CHECKPOINT_SECONDS:
                self.save()
                saved_at = time.perf_counter()
            if episodes and 5 * self.step // total > fifth:  # another 20% of the run is done
                self.score(min(episodes, 10))

    def on_signal(self, number: int, frame: Any) -> None:
        if self.signal == number == signal.SIGINT and not dist.is_initialized():
            raise KeyboardInterrupt  # the second Ctrl-C does not wait
        self.signal = number

    @contextmanager
    def collecting(self) -> Iterator[None]:
        self.envs.seconds = 0.0
        with torch_threads(1):  # torch's idle threads spin, on cores that the simulator needs
            yield
        self.collected = time.perf_counter()

    def read_back(self, metrics: Tensor) -> dict[str, float]:
        """The iteration's numbers, fetched from the device together. Stops the run on a NaN."""
        rollout, valid = self.rollout, self.rollout.valid
        errors = [rollout.target - rollout.value, rollout.target]
        unexplained, spread = (valid_mean((x - valid_mean(x, valid)) ** 2, valid) for x in errors)
        named = {f"losses/{name}": x for name, x in zip(METRICS, metrics, strict=True)}
        named["losses/explained_variance"] = 1 - unexplained / spread.clamp(min=1e-12)
        named["charts/reward_per_step"] = valid_mean(rollout.reward, valid)
        named["charts/learning_rate"] = self.optimizer.learning_rate
        weights = [x.isnan().any().float() for x in self.agent.state_dict().values()]
        numbers = torch.stack([*named.values(), *weights]).tolist()
        if not math.isfinite(sum(numbers)) or any(numbers[len(named) :]):
            sound = rollout.obs.isfinite().all() and rollout.reward[valid].isfinite().all()
            cause = "the loss: lower --learning-rate" if sound else "the environment: check it"
            raise RunError(f"step {self.step}: NaN or infinity from {cause}. This was not saved")
        return dict(zip(named, numbers, strict=False))

    def log(self, metrics: Tensor, ratio: Tensor) -> dict[str, float]:
        """Count the iteration and report it."""
        self.step += self.batch
        scalars = self.read_back(metrics)
        tally = torch.cat([self.envs.finished.sum(1).cpu(), torch.tensor([self.signal])])
        episodes, returns, lengths, signals = sum_over_processes(tally.to(self.device)).tolist()
        self.envs.finished.zero_()
        self.stopping, now = signals > 0, time.perf_counter()
        if episodes:
            scalars["charts/episodic_return"] = returns / episodes
            scalars["charts/episodic_length"] = lengths / episodes
        scalars["charts/SPS"] = self.batch / (now - self.iteration_start)
        scalars["time/env"], scalars["time/update"] = self.envs.seconds, now - self.collected
        scalars["time/policy"] = self.collected - self.iteration_start - self.envs.seconds
        if self.rank == 0:
            self.report.write(
                self.step, scalars, ratio[self.rollout.valid.flatten()[self.order[-1]]]
            )
            self.report.progress(self.step, scalars)
        self.busy_seconds += time.perf_counter() - self.iteration_start
        return scalars

    def save(self) -> None:
        state = {"agent": self.agent.state_dict(), "optimizer": self.optimizer.state_dict()}
        state = {part: {key: x.cpu() for key, x in xs.items()} for part, xs in state.items()}
        data = io.BytesIO()
        torch.save(self.saved | state | {"global_step": self.step, "gain": self.rate_factor}, data)
        with writing_to(self.folder):
            self.report.writer.flush()
        write_atomically(self.folder / "checkpoint.pt", data.getvalue())

    def score(self, episodes: int) -> dict[str, Any]:
        scores = evaluate(self.agent, self.make_envs, episodes, self.args)
        if self.step > self.saved["global_step"]:
            self.report.write(self.step, {"eval/episodic_return": scores["eval_return_mean"]})
        return scores

    def finish(self) -> dict[str, Any]:
        """Save, evaluate and summarise. Only rank 0 does; the others return no scores."""
        args, steps = self.args, self.step - self.saved["global_step"]
        summary = {"global_step": self.step, "steps_per_second": steps / (self.busy_seconds or 1)}
        summary |= dict.fromkeys(["eval_return_mean", "eval_return_std", "eval_length_mean"])
        summary |= {"eval_episodes": 0, "device": self.device.type, "args": plain(args)}
        if self.rank > 0:
            return summary
        self.report.bar.close()
        self.save()
        if self.stopping:
            self.report.say(f"stopped at step {self.step:,}: go on with --resume {self.folder}")
        elif args.eval_episodes:
            summary |= self.score(args.eval_episodes)
            mean, std = summary["eval_return_mean"], summary["eval_return_std"]
            self.report.say(f"return {mean:.1f} ± {std:.1f} over {args.eval_episodes} episodes")
        summary["seconds"] = time.perf_counter() - self.started
        write_atomically(self.folder / "summary.json", json.dumps(summary, indent=2).encode())
        if args.capture_video and not self.stopping:
            write_atomically(self.folder / "video.gif", film(self.agent, self.make_envs, args))
        return summary


# ---- 14. Set-up: checking the arguments and choosing the rest ------------------------------------


def plain(args: Args) -> dict[str, Any]:
    """The arguments as JSON's types, less those that are about this call alone."""
    values = dataclasses.asdict(args) | {"resume": None, "evaluate": None}
    return json.loads(json.dumps(values, default=str))


def chosen(args: Args) -> dict[str, Any]:
    """The arguments that the user named, or changed afterwards."""
    default, given, now = vars(Args()), vars(args)["_given"], dataclasses.asdict(args)
    return {name: value for name, value in now.items() if name in given or value != default[name]}


def defaults_for(task: Task) -> dict[str, Any]:
    return IMAGE_DEFAULTS if task.image else VECTOR_DEFAULTS


def env_factory(args: Args, make_envs: Any) -> Callable[..., Any]:
    if make_envs:  # the user's own chooses its render mode itself
        return lambda num_envs, seed, **_: make_envs(num_envs, seed)
    return partial(build_envs, args)


RANGES: dict[str, tuple[Callable[[Any], bool], str]] = {
    "a whole number from 1": (
        lambda x: isinstance(x, int) and x >= 1,
        "num_envs num_steps num_minibatches update_epochs hidden_sizes",
    ),
    "a whole number from 0": (lambda x: isinstance(x, int) and x >= 0, "seed eval_episodes"),
    "above 0": (lambda x: x > 0, "total_timesteps max_grad_norm target_kl"),
    "0 or more": (lambda x: x >= 0, "learning_rate adaptive_kl clip_coef ent_coef vf_coef"),
    "from 0 to 1": (lambda x: 0 <= x <= 1, "gamma gae_lambda"),
}


def check_arguments(args: Args) -> None:
    for rule, (holds, names) in RANGES.items():
        for name in names.split():
            value = getattr(args, name)
            numbers = np.ravel(value).tolist() or [math.nan]  # no layers at all is wrong too
            if value is not None and not all(math.isfinite(x) and holds(x) for x in numbers):
                raise RunError(f"--{name.replace('_', '-')} is {value}: it must be {rule}")
    if args.algorithm not in ("actor_critic", "importance_sampling", "ppo"):
        raise RunError(
            f"--algorithm {args.algorithm}: use actor_critic, importance_sampling or ppo"
        )
    if args.compile and not args.evaluate and not shutil.which(os.environ.get("CXX", "g++")):
        raise RunError("torch.compile needs a C++ compiler: install g++, or pass --no-compile")


def check_folder(folder: Path, source: str | None) -> None:
    if os.path.exists(folder / "checkpoint.pt") and not (source and folder.samefile(source)):
        raise RunError(f"{folder} already holds a run: --resume it, or choose another --run-dir")
    with writing_to(folder):
        nearest = next(path for path in [folder, *folder.parents] if path.exists())
        tempfile.TemporaryFile(dir=nearest).close()


def kilobytes(file: str, key: str) -> int:
    return int(Path(file).read_text().partition(key + ":")[2].split()[0])


def bytes_per_env(args: Args) -> float:
    ctypes.CDLL(None).malloc_trim(0)  # so that what the environments take is newly resident
    before = kilobytes("/proc/self/status", "RssAnon")
    with closing(build_envs(args, 8, 0)):
        return max(0, kilobytes("/proc/self/status", "RssAnon") - before) * 1024 / 8


def steps_for(envs: int, args: Args, task: Task) -> int:
    """Fewer environments take more steps each, so that a batch keeps its size. 8 is the least."""
    return args.num_steps or max(8, defaults_for(task)["batch"] // envs)


def envs_that_fit(args: Args, task: Task, env_bytes: float) -> int:
    device, free = pick_device(args), kilobytes("/proc/meminfo", "MemAvailable") * 1024
    with suppress(OSError, ValueError):  # a container may be allowed less
        free = min(free, int(Path("/sys/fs/cgroup/memory.max").read_text()))
    free //= int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    device_free = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free

    def share_of_memory(envs: int) -> float:
        row = 2 * task.obs_size * task.obs_dtype.itemsize + 128  # as much again to work in
        rollout = (steps_for(envs, args, task) + 1) * row
        return envs / ranks()[1] * (env_bytes / free + rollout / device_free)

    envs = asked = args.num_envs or defaults_for(task)["envs"]
    if share_of_memory(asked) < 0.85:
        return asked
    while envs and share_of_memory(envs) > 0.6:  # with room to spare, so that it fits next time
        envs //= 2
    if args.num_envs or not envs:
        fix = f"--num-envs {envs} fits" if envs else "lower --num-steps"
        raise RunError(f"{asked} environments and their rollout do not fit in memory: {fix}")
    return envs


def choose_the_rest(args: Args, task: Task, envs: int, done: int) -> Args:
    """The arguments as they will be used, with nothing left at None that needs a value."""
    args, defaults, steps = copy.copy(args), defaults_for(task), steps_for(envs, args, task)
    args.num_envs, args.num_steps, batch = envs, steps, envs * steps
    # Past 32, minibatches grow instead: hundreds of steps on one batch can undo a learnt policy.
    args.num_minibatches = args.num_minibatches or min(math.ceil(batch / defaults["minibatch"]), 32)
    if args.num_minibatches > batch:
        raise RunError(f"a batch has {batch} samples: --num-minibatches must be at most that")
    if envs < ranks()[1]:
        raise RunError(f"{ranks()[1]} processes cannot share {envs} environments: raise --num-envs")
    args.total_timesteps = done + max(0, math.ceil((args.total_timesteps - done) / batch)) * batch
    if args.adaptive_kl is None:  # a rate that the user chose is not steered unless they ask
        args.adaptive_kl = defaults["kl"] if args.learning_rate is None else 0.0
    if args.learning_rate is None:
        args.learning_rate = defaults["rate"]
    if task.image and "gamma" not in chosen(args):
        args.gamma = 0.99
    if args.algorithm == "actor_critic":  # each sample is used once, and A is the one-step δ
        args.update_epochs, args.gae_lambda = 1, 0.0
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    args.run_dir = str(args.run_dir or Path("runs", name.replace("/", "-")))
    return args


def first_checkpoint(args: Args, task: Task, own_envs: bool) -> dict[str, Any]:
    torch.manual_seed(draw_seed(args.seed, 2))
    agent = Agent(task, args.hidden_sizes)
    state = {"agent": agent.state_dict(), "optimizer": Adam(agent).state_dict(), "gain": 1.0}
    about = {"format": FORMAT, "script": SCRIPT, "task": task._asdict(), "own_envs": own_envs}
    return about | state | {"global_step": 0}


def with_saved(args: Args, saved: dict[str, Any]) -> Args:
    """The saved arguments, overridden by those chosen now."""
    changed = chosen(args)
    kept = dict(saved["args"])  # less what set-up derived from an argument that now changes
    if "learning_rate" in changed:
        del kept["adaptive_kl"]
    if kept["algorithm"] == "actor_critic":
        del kept["update_epochs"], kept["gae_lambda"]
    merged = Args(**kept | changed)
    if list(merged.hidden_sizes) != saved["args"]["hidden_sizes"]:
        raise RunError("a saved network cannot change its shape: drop --hidden-sizes")
    if args.evaluate and "eval_episodes" not in changed:
        merged.eval_episodes = merged.eval_episodes or args.eval_episodes
    return merged


def prepare(args: Args, make_envs: Any, restarted: bool = False) -> tuple[Args, dict[str, Any]]:
    """Check everything, and return the arguments to use and the checkpoint to start from."""
    source = args.evaluate or args.resume
    if restarted and args.run_dir and Path(args.run_dir, "checkpoint.pt").exists():
        source = args.run_dir
    saved = read_checkpoint(source) if source else {}
    if saved:
        args = dataclasses.replace(with_saved(args, saved), run_dir=args.run_dir or source)
        if saved["own_envs"] and not make_envs:
            raise RunError(f"{source} ran on its own environments: call train with make_envs")
    check_arguments(args)
    factory = env_factory(args, make_envs)
    with closing(factory(1, 0)) as env:
        task = Envs(env, 0, torch.device("cpu")).task
    if saved and repr(task._asdict()) != repr(saved["task"]):
        raise RunError(f"{source} has other observations or actions: keep its environment")
    if not args.evaluate:
        envs = envs_that_fit(args, task, 0 if make_envs else bytes_per_env(args))
        args = choose_the_rest(args, task, envs, saved.get("global_step", 0))
    if args.capture_video or not args.evaluate:
        check_folder(Path(str(args.run_dir)), source)
    saved = (saved or first_checkpoint(args, task, bool(make_envs))) | {"args": plain(args)}
    if args.capture_video:  # find out now, not after training
        film(restore_agent(saved), factory, args, steps=1)
    return args, saved


def main() -> None:
    # glibc would hand each minibatch's temporaries back to the kernel, and fault them in again.
    ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
    ctypes.CDLL(None).mallopt(-3, 2**25)  # M_MMAP_THRESHOLD
    gc.set_threshold(100_000)  # loading the compiler makes millions of objects, and little garbage
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    args = tyro.cli(Args)
    flags = [word.partition("=")[0] for word in sys.argv[1:] if word.startswith("--")]
    vars(args)["_given"] = {f[2:].replace("-", "_").removeprefix("no_") for f in flags}
    try:
        train(args)
    except RunError as error:
        sys.exit(f"error: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    main()
