"""PPO for continuous actions, on thousands of envpool environments, in one file. Version 0.5.0.

python ppo_continuous.py                            # Pendulum-v1
python ppo_continuous.py --env-id HalfCheetah-v4    # any task with one Box of actions

It needs torch, envpool, gymnasium, tensorboard, tyro, tqdm, pydantic, optree and joblib.

Rarer needs, such as masks of legal moves, video and several GPUs, are met by "the runner": the
package ppo_runner, from the same repository. Its command ppo-continuous can also run a copy of
this file that you have edited. Where this file cannot train a task rightly, it says so.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache, cached_property, partial
from typing import Annotated, Any, Literal, NamedTuple, get_type_hints

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor, nn

# ==== Part 1. PPO =================================================================================
#
# The actor, or policy, π(a|s) picks action a in state s, and the environment answers with a reward
# r and the next state s'. So it goes on until the episode, which is one game, ends. The critic V(s)
# predicts the reward to come, r + γr' + γ²r''…, in which the discount γ < 1 shrinks later rewards.
# PPO (Schulman et al. 2017, arXiv:1707.06347) repeats three steps:
#
#     1. collect               play π for a few steps in every environment. Call that policy π_old
#     2. estimate_advantages   find each action's advantage: how much better it did than V expected
#     3. update                make the better actions likelier, but keep π near π_old
#
# The ratio π/π_old measures how near for one action, and the KL divergence, or KL, for all of them.
#
# Part 1 is the loop, then each step. Part 2 has the networks, the optimiser and the normalisers.
# Part 3 runs it all: settings, compiling, environments, evaluation, checkpoints and logs.


@dataclasses.dataclass(kw_only=True)
class Args:
    """Train a policy with PPO. For a setting that is None, `with_defaults` chooses a value.

    The usual value is given with each setting. Images, and a few other tasks, get others.
    """

    # <<< From here to >>>, the code is particular to continuous actions.
    env_id: str | None = None  # envpool's name, or module:Name-v0 for Gymnasium. Usually Pendulum
    num_envs: int | None = None  # environments that play in parallel. Usually 1024
    num_steps: int | None = None  # steps of each environment in a batch. Usually 16
    update_epochs: int | None = None  # passes over a batch. Usually 6
    num_minibatches: int | None = None  # gradient steps in a pass. Usually 16
    hidden_sizes: tuple[int, ...] | None = None  # widths of the hidden layers. Usually 128 64
    learning_rate: float | None = None  # the optimiser's step size at the start. Usually 0.001
    adaptive_kl: float | None = None  # adapt the learning rate to this KL; 0 is off. Usually 0.03
    ent_coef: float | None = None  # weight of the entropy bonus. Usually 0.06 ÷ action dimensions
    fence_coef: float | None = None  # weight of the action-bound penalty. Usually 1
    # >>>
    vf_coef: float | None = None  # weight of the critic's loss. Usually 0.5
    gamma: float | None = None  # γ: rewards count for about 1 / (1 − γ) steps. Usually 0.995
    gae_lambda: float | None = None  # λ: how far ahead an action gets credit. Usually 0.95
    clip_coef: float = 0.2  # ε: stop pushing an action once its ratio is beyond 1 ± ε
    total_timesteps: float = 5e6  # environment steps, rounded up to whole batches
    algorithm: Literal["actor_critic", "importance_sampling", "ppo"] = "ppo"  # what π maximises
    optimizer: Literal["adam", "muon"] = "muon"  # the rule that turns a gradient into a step
    anneal_lr: bool = True  # lower the learning rate linearly to 0
    actor_pace: bool = True  # slow the actor once a task is solved: see `set_pace`
    norm_adv: bool = True  # standardise each batch's advantages, to mean 0 and deviation 1
    max_grad_norm: float = 1.0  # a network's gradient is shortened to at most this length
    target_kl: float | None = None  # end an update once an epoch's KL exceeds this. None: never
    clip_vloss: bool = False  # also clip V's change, at ε standard deviations of its targets

    cuda: bool = True  # use a GPU if there is one
    compile: bool = True  # run acting and learning under torch.compile
    cuda_graphs: bool = True  # with --compile on a GPU, record each step once and replay it
    bf16: bool = True  # run the hidden layers in bfloat16 on a CPU that has it
    torch_deterministic: bool = True  # ask cuDNN for reproducible convolutions
    seed: int = 1  # seeds the weights, the actions and the environments
    env_kwargs: dict[str, Any] = dataclasses.field(default_factory=dict)  # for the environment
    exp_name: str | None = None  # part of the default folder's name. Usually the script's name
    run_dir: str | None = None  # the run's folder. Usually a new one under runs/
    eval_episodes: int = 100  # episodes in the closing evaluation; 0 turns all evaluation off
    eval_every: float | None = None  # steps between short evaluations. Usually a fifth of the run
    resume: str | None = None  # go on with the run in this folder; flags override its settings
    evaluate: str | None = None  # score the policy in this folder, without training

    def __new__(cls, *_: Any, **given: Any) -> Any:
        return with_given_names(super().__new__(cls), given)  # only a resume needs them


@torch.no_grad()  # only `learn` needs gradients, and it turns them on
def ppo(
    args: Args,
    networks: ActorCritic,  # networks(obs) gives π(·|s) and V(s)
    optimizer: Optimizer,
    schedule: Schedule,  # counts the steps, and sets the learning rate
    pools: Sequence[Envs],  # each is a set of environments that step together
    fast: Fast,  # fast.run(f, x) does what f(x) does, but faster
) -> Iterator[tuple[dict[str, float], Rollout, Log]]:
    """The training loop. It yields after each iteration, so that its caller can log and save."""
    rollout = allocate_rollout(networks, pools, args.num_steps)  # once, on the networks' device
    log: Log = {}  # what the losses report about each row of the flat rollout
    args = TensorArgs(args, networks.device)  # so that you can anneal a coefficient cheaply
    while schedule.step < args.total_timesteps:
        schedule.set_learning_rate(optimizer, args)
        collect(networks, pools, rollout, fast)  # 1. play π, which from here on is π_old
        fast.run(remove_constants, networks, rollout)  # only if the rewards have a large one
        fast.run(estimate_advantages, rollout, args)  # 2. find how good each action was
        update(networks, optimizer, rollout, log, args, fast)  # 3. move π, but not far

        numbers = as_floats(fast.run(diagnostics, networks, optimizer, rollout, log))  # to log
        schedule.advance(numbers["losses/approx_kl"], numbers["charts/actor_pace"], args)
        yield numbers, rollout, log


# ---- Step 1. Collect a rollout -------------------------------------------------------------------


class Rollout(NamedTuple):
    """A batch of experience. Each tensor has the shape (steps + 1, envs, ...).

    A row is one step of one environment, and is `valid` if it is a real step of play. After an
    episode ends, the environment spends one step on its reset and ignores the action. That row's
    obs is the episode's final state. It is not valid, and neither are the rows of the extra last
    step: both are there only to give V(s') to the row before. For an episode of two steps:

        obs                                       s0   s1   final   s0 of the next episode
        valid                                     1    1    0       1
        continues, if the episode terminated      1    0    1       1     so s1 ignores V(final)
        continues, if a time limit truncated it   1    1    1       1     so s1 counts on V(final)
    """

    obs: Tensor  # s
    action: Tensor  # a
    log_prob: Tensor  # log π_old(a|s)
    value: Tensor  # V(s) when the step was played
    reward: Tensor  # r
    continues: Tensor  # 0 if this step terminated the episode, so that no more reward can come
    valid: Tensor  # other rows stay in, so that shapes never change, but they count for nothing
    advantage: Tensor  # A, how much better the action did than V(s) expected
    target: Tensor  # what V(s) should have been
    raw_reward: Tensor  # r as `recv` gave it. Only logs and `remove_constants` read these three
    length: Tensor  # of the episode so far
    is_final: Tensor  # 1 if this step ended the episode

    def flat(self) -> Rollout:
        """The same memory as one long table, in which step t of environment e is row t·envs + e."""
        return Rollout(*(x.flatten(0, 1) for x in self))


def collect(networks: ActorCritic, pools: Sequence[Envs], rollout: Rollout, fast: Fast) -> None:
    """Play π in every environment, and fill the rollout. Episodes go on from the last call."""
    steps = len(rollout.obs) - 1
    device = networks.device
    # rows[t, i] has the row numbers of pool i's environments at step t.
    rows = torch.arange(rollout.valid.numel(), device=device).view(steps + 1, len(pools), -1)
    act_step = partial(act, networks, rollout.flat())
    outcomes = []
    with torch_threads(1):  # leave the other cores to the environments
        for t in range(steps + 1):
            # There are usually two pools. While π picks actions for one, the other simulates.
            for i, pool in enumerate(pools):
                if t > 0:
                    outcomes.append(pool.recv())  # wait for the step, which renews pool.obs
                action = fast.call(act_step, rows[t, i], pool.obs.to(device, non_blocking=True))
                if t < steps:  # the last rows are only there for their values
                    pool.send(action)
    store_outcomes(outcomes, rollout)  # each step's reward, and how its episode stands


def act(networks: ActorCritic, table: Rollout, rows: Tensor, obs: Tensor) -> Tensor:
    """Sample a from π(·|s), record it in these rows, and return it for the environments."""
    policy, value = networks(obs)
    action = policy.sample()
    table.obs[rows] = obs
    table.action[rows] = action
    table.log_prob[rows] = policy.log_prob(action)
    table.value[rows] = networks.value_norm.undo(value)  # from standardised units to the reward's
    return networks.actor.actions.for_env(action)


# ---- Step 2. Estimate the advantages -------------------------------------------------------------


def estimate_advantages(rollout: Rollout, args: Args) -> None:
    """Generalised advantage estimation (arXiv:1506.02438): A[t] = δ[t] + γλ·A[t+1].

    The temporal-difference error δ is by how much one step beat V's forecast. An action also gets
    credit for later δ. A larger λ reaches further ahead, which relies less on V, but is noisier.
    """
    discount = args.gamma * rollout.continues
    # V(s') is the next step's value. The last step wraps round to the first, but is not valid.
    next_value = torch.where(rollout.continues == 0, 0, rollout.value.roll(-1, dims=0))
    td_error = torch.where(rollout.valid, rollout.reward + discount * next_value - rollout.value, 0)
    decay = discount * args.gae_lambda * rollout.valid  # the sum stops where an episode does
    advantage = rollout.advantage  # that of the last step stays 0
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] = td_error[t] + decay[t] * advantage[t + 1]
    rollout.target.copy_(rollout.value + advantage)  # V's label: its forecast, corrected by A
    if args.norm_adv:
        mean, std, _ = moments(advantage, rollout.valid)
        advantage[:-1] = torch.where(std > 0, (advantage[:-1] - mean) / std, 0)


# ---- Step 3. Update the networks -----------------------------------------------------------------


def update(
    networks: ActorCritic, optimizer: Optimizer, rollout: Rollout, log: Log, args: Args, fast: Fast
) -> None:
    """Learn from the rollout, in several passes over shuffled minibatches."""
    fast.run(networks.critic.rescale, networks.value_norm, rollout)  # V's targets get standardised
    if args.actor_pace:  # slow the actor if the advantages are only noise
        fast.run(set_pace, optimizer, rollout, networks.rewards)
    gradient_step = partial(learn, networks, optimizer, rollout, log, args)
    for _ in range(args.update_epochs):
        minibatches = networks.shuffled_minibatches(rollout, args.num_minibatches)
        run_epoch(gradient_step, minibatches, log, fast)  # one step on each minibatch
        if args.target_kl and moments(log["approx_kl"], rollout.valid)[0] > args.target_kl:
            break
    # Observations get standardised too. New statistics change π, so any sooner they would have
    # moved the ratios away from 1.
    fast.run(networks.update_obs_norm, rollout, optimizer.pace)


def learn(
    networks: ActorCritic,
    optimizer: Optimizer,
    rollout: Rollout,
    log: Log,
    args: Args,
    rows: Tensor,
    learners: Sequence[str] = ("actor", "critic", "shared"),
) -> None:
    """Take one gradient step on these rows of the rollout.

    `learners` are the groups of weights to train: the actor's, the critic's, and those of an image
    encoder that both share. On a CPU, the actor and the critic may each get a call of their own.
    """
    batch = minibatch(rollout, rows, networks.value_norm)  # standardises `value` and `target`
    with torch.enable_grad():
        state = networks.encode(batch.obs)  # s, as both networks read it
        losses = []
        if "actor" in learners:
            losses.append(actor_loss(networks.actor, state, batch, args))
        if "critic" in learners:
            losses.append(critic_loss(networks.critic, state, batch, args))
        record(log, rollout, rows, losses)
        gradients = mean_gradients(losses, batch.valid, optimizer.weights, learners)
    optimizer.step({name: clip_norm(x, args.max_grad_norm) for name, x in gradients.items()})


def actor_loss(actor: Actor, state: State, batch: Rollout, args: Args) -> Loss:
    """What the actor minimises, and what to log. Each tensor has one number for each row."""
    policy = actor(state)
    log_prob = policy.log_prob(batch.action)
    log_ratio = torch.where(batch.valid, log_prob - batch.log_prob, 0)
    ratio = log_ratio.exp()  # π(a|s) / π_old(a|s): how much likelier a has become
    policy_loss = -objective(log_prob, ratio, batch.advantage, args)
    entropy = policy.entropy()  # how random π is. A bonus for it keeps π exploring
    total = policy_loss - args.ent_coef * entropy
    total = total + policy.penalty(args)  # keeps continuous actions in range; 0 for discrete ones
    logged = {"policy_loss": policy_loss, "entropy": entropy}  # each gets a curve, losses/NAME
    logged["clipfrac"] = (ratio - 1).abs() > args.clip_coef  # the share of rows beyond 1 ± ε
    logged["approx_kl"] = log_ratio.expm1() - log_ratio  # see joschu.net/blog/kl-approx
    logged["old_approx_kl"] = -log_ratio  # a simpler, noisier estimate of the KL
    return Loss(total, logged)


def critic_loss(critic: Critic, state: State, batch: Rollout, args: Args) -> Loss:
    """What the critic minimises: the squared error of V."""
    value = critic(state)
    value_loss = 0.5 * (value - batch.target) ** 2
    if args.clip_vloss:
        clipped = value.clamp(batch.value - args.clip_coef, batch.value + args.clip_coef)
        value_loss = torch.maximum(value_loss, 0.5 * (clipped - batch.target) ** 2)
    return Loss(args.vf_coef * value_loss, {"value_loss": value_loss})


def objective(log_prob: Tensor, ratio: Tensor, advantage: Tensor, args: Args) -> Tensor:
    """What the actor maximises, for each row. Each method cures a fault of the one before."""
    if args.algorithm == "actor_critic":
        # Raising A·log π makes actions with A > 0 likelier, and the others rarer. It assumes that
        # the present π chose them, which stops being true as π learns. So it defaults to 1 epoch,
        # and to λ = 0, which makes A the classic one-step δ.
        return log_prob * advantage
    if args.algorithm == "importance_sampling":
        # At ratio 1 this has the same gradient. As π moves, the ratio corrects for samples that
        # π_old drew, so they can be reused. But nothing bounds it, and π may stray until it fails.
        return ratio * advantage
    # PPO: stop pushing a good action above ratio 1 + ε, or a bad one below 1 − ε, so that π has no
    # reason to stray. The minimum leaves a move the wrong way unclipped, so that it is pushed back.
    clipped = ratio.clamp(1 - args.clip_coef, 1 + args.clip_coef)
    return torch.minimum(ratio * advantage, clipped * advantage)


# ==== Part 2. Components ==========================================================================

# ---- The actor and the critic --------------------------------------------------------------------


class ActorCritic(nn.Module):
    """Takes a row of numbers for each observation, and gives π(·|s) and the standardised V(s).

    An image goes through a convolutional encoder, and any other observation is standardised. The
    actor and the critic are separate networks on top of the result.
    """

    bf16 = False  # whether a CPU runs the hidden layers in the faster, coarser bfloat16

    def __init__(self, args: Args, task: Task, actions: Actions, visible: slice = slice(None)):
        super().__init__()
        self.task = task
        self.encoders = nn.ModuleList(NatureCNN(**image) for image in task.images)
        self.obs_norm = Normaliser(task.vector_size)
        features = len(self.encoders) * NatureCNN.features + task.vector_size
        self.actor = Actor(args, features, visible, actions)
        # V starts at 0, so that π does not follow the noise of a random V before the first reward.
        # With an image it starts random: a head of zeros would pass no gradient to the encoder.
        self.critic = Critic(args, features, gain=1 if task.images else 0)
        self.value_norm = Normaliser(1)  # so that rewards of any size are learnt alike
        self.rewards = RewardStatistics()

    @property
    def device(self) -> torch.device:
        return self.value_norm.mean.device

    def forward(self, obs: Tensor) -> tuple[Policy, Tensor]:
        state = self.encode(obs)
        return self.actor(state), self.critic(state)

    def encode(self, obs: Tensor) -> State:
        images, vector = self.task.split(obs)
        features = self.obs_norm(vector).clamp(-10, 10)  # no outlier may swamp the rest
        if images:
            with precision(self.bf16):
                encoded = [encoder(x) for encoder, x in zip(self.encoders, images, strict=True)]
                features = torch.cat([*encoded, features], dim=1)
        return State(features.bfloat16() if self.bf16 else features, vector)

    def update_obs_norm(self, rollout: Rollout, pace: Tensor) -> None:
        _, vector = self.task.split(rollout.obs)
        self.obs_norm.update(vector, rollout.valid, pace)

    def shuffled_minibatches(self, rollout: Rollout, count: int) -> Sequence[Tensor]:
        """Row numbers in `count` equal parts. These networks have no memory, so any order works."""
        samples = rollout.valid[:-1].numel()
        size = math.ceil(samples / count)
        shuffled = torch.randperm(size * count, device=self.device)
        # Row number `samples` pads the parts. It is of the extra last step, so the loss ignores it.
        return shuffled.clamp(max=samples).split(size)


class State(NamedTuple):
    features: Tensor  # the encoded image, or the standardised vector
    vector: Tensor  # the vector as it was observed


class Actor(nn.Module):
    def __init__(self, args: Args, features: int, visible: slice, actions: Actions):
        super().__init__()
        self.visible = visible  # all features, unless the runner keeps some for the critic alone
        self.actions = actions
        first, stop, _ = visible.indices(features)
        self.sees_all = stop - first == features
        sizes = [stop - first, *args.hidden_sizes]
        self.layers = mlp(*sizes)
        # Small weights make π start almost the same in every state.
        self.head = initialised(Linear(sizes[-1], actions.outputs), gain=0.01)

    def forward(self, state: State) -> Policy:
        features = state.features if self.sees_all else state.features[:, self.visible]
        return self.actions(self.head(run_hidden(self.layers, features)), state)


class Critic(nn.Module):
    def __init__(self, args: Args, features: int, gain: float):
        super().__init__()
        sizes = [features, *args.hidden_sizes]
        self.layers = mlp(*sizes)
        self.head = initialised(Linear(sizes[-1], 1), gain)

    def forward(self, state: State) -> Tensor:
        return self.head(run_hidden(self.layers, state.features)).squeeze(1)

    def rescale(self, norm: Normaliser, rollout: Rollout) -> None:
        """Update `norm`, by which the critic's targets are standardised.

        That would change what its outputs mean. So adjust its last layer to keep its predictions,
        in the reward's own units, as they were (PopArt, arXiv:1602.07714).
        """
        if self.head.out_features > 1:  # after an edit, V is no longer that layer's output
            return norm.update(rollout.target, rollout.valid)
        weight = self.head.weight * norm.std
        bias = norm.undo(self.head.bias)
        trained = norm.batches > 0  # an untrained V keeps its bias of 0, so it starts at the mean
        norm.update(rollout.target, rollout.valid)
        self.head.weight.copy_(torch.where(norm.std > 0, weight / norm.std, 0))
        self.head.bias.copy_(torch.where(trained, norm(bias), 0))


# <<< From here to >>>, the code is particular to continuous actions.
HIGHEST_RATE = 0.003  # `Schedule` stops here: at higher rates one update can wreck a solved task
# 32 equally likely values of a standard normal distribution, to stand in for all of its samples.
TYPICAL_NOISE = (
    torch.special.ndtri(torch.arange(1, 64, 2, device="cpu") / 64).float().view(-1, 1, 1)
)


class Actions(nn.Module):
    """Turns the actor's outputs into a policy, and its samples into the environment's actions."""

    def __init__(self, space: Info):
        super().__init__()
        low = self.low = nn.Buffer(space["low"].clone())
        high = self.high = nn.Buffer(space["high"].clone())
        self.outputs = low.numel()  # how many numbers the actor must give
        # Map the policy's [−1, 1] onto [low, high]. Bounds such as ±1e6, or 0 and 1e10, stand for
        # no bounds. Then start from the allowed action that is nearest to 0, and on its scale.
        self.bounded = bounded = (high - low < 1e10) & ((low > -5e5) | (high < 5e5))
        nearest = low.clamp(min=0).minimum(high)
        self.centre = nn.Buffer(torch.where(bounded, (high + low) / 2, nearest))
        self.radius = nn.Buffer(torch.where(bounded, (high - low) / 2, nearest.abs().clamp(min=1)))
        # The bounds in the policy's own units. If the two are equal, 0 ÷ 0 becomes 0.
        self.lowest = nn.Buffer(((low - self.centre) / self.radius).flatten().float().nan_to_num())
        self.highest = nn.Buffer(
            ((high - self.centre) / self.radius).flatten().float().nan_to_num()
        )
        # The deviation σ is learnt, and is the same in every state. At its start of 0.6,
        # nine samples in ten fall within the bounds.
        self.log_std = nn.Parameter(torch.full((self.outputs,), -0.5))

    def forward(self, outputs: Tensor, state: State) -> Policy:
        # A subclass could also read from `state`.
        return Policy(outputs, self.log_std, (self.lowest, self.highest))

    def for_env(self, action: Tensor) -> Tensor:
        # Only the environment's copy is clipped: the ratio needs the action that was sampled.
        action = self.centre + self.radius * action.reshape(-1, *self.low.shape)
        return action.to(self.low.dtype).clamp(self.low, self.high)

    def diagnostics(self, rollout: Rollout) -> dict[str, Tensor]:
        """σ in the environment's units, and how often a sample is clipped: means over the parts."""
        action = rollout.action[..., : self.outputs]
        is_clipped = (action < self.lowest) | (action > self.highest)
        (clipped,), _, _ = moments(is_clipped.float().mean(dim=2), rollout.valid)
        std = self.radius.flatten().float() * self.log_std.exp()
        return {"charts/action_std": std.mean(), "charts/clipped_actions": clipped}


class Policy:
    """π(·|s) for a batch of states: an independent Gaussian for each part of an action."""

    def __init__(self, mean: Tensor, log_std: Tensor, bounds: tuple[Tensor, Tensor]):
        self.mean = mean  # (batch, parts)
        self.log_std = log_std.expand_as(mean)
        self.bounds = bounds

    def sample(self) -> Tensor:
        return self.mean + self.log_std.exp() * torch.randn_like(self.mean)

    def deterministic(self) -> Tensor:
        """The mean of the clipped samples, which is what the environment got in training.

        Near a bound the clip cuts off half of the noise, and a policy may rely on the other half.
        """
        samples = self.mean.addcmul(self.log_std.exp(), TYPICAL_NOISE.to(self.mean.device))
        return self.mean + (samples.clamp(*self.bounds) - samples).mean(dim=0)

    def log_prob(self, action: Tensor) -> Tensor:
        z = (action - self.mean) / self.log_std.exp()
        return (-0.5 * z**2 - self.log_std - 0.5 * math.log(2 * math.pi)).sum(dim=1)

    def entropy(self) -> Tensor:
        return (self.log_std + 0.5 * math.log(2 * math.pi * math.e)).sum(dim=1)

    def penalty(self, args: Any) -> Tensor:
        """The action-bound penalty: 0 while the mean is within ±1, and σ in a range that falls."""
        # Actions are clipped to ±1. Far beyond that all samples act alike, and learning stops.
        mean_error = self.mean - self.mean.clamp(-1, 1)
        # Explore early: the floor starts where the noise vector has length 1, and falls to 0.
        lowest = (1 - args.progress) / math.sqrt(self.mean.shape[1])
        # Be precise late: the ceiling falls from 1 to 0.2, or the entropy bonus would widen σ.
        highest = 1 - 0.8 * args.progress
        std_error = self.log_std - self.log_std.clamp(lowest.log(), highest.log())
        # σ's error weighs 10 times more, which holds it within a few percent of its range.
        return args.fence_coef * (mean_error**2 + 10 * std_error**2).mean(dim=1)


class Activation(nn.Module):
    """ELU: x above 0, and eˣ − 1 below."""

    def forward(self, x: Tensor) -> Tensor:
        if x.is_cpu and torch.compiler.is_dynamo_compiling():
            return FastELU.apply(x)
        return F.elu_(x.clone()) if self.training else F.elu(x)  # in place, its gradient reuses eˣ


class FastELU(torch.autograd.Function):
    """ELU, to within 1e-5, in the form that compiles to the fastest code for a CPU."""

    @staticmethod
    def forward(context: Any, x: Tensor) -> Tensor:
        u = x.clamp(min=-16) / 16
        power = 1 + u * (1 + u * (1 / 2 + u * (1 / 6 + u / 24)))  # the series of eᵘ
        for _ in range(4):
            power = power * power  # eˣ is eᵘ to the power of 16
        y = torch.where(x > 0, x, power - 1)
        context.save_for_backward(y)
        return y

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        (y,) = context.saved_tensors
        return gradient * (y + 1).clamp(max=1)


# >>>


def mlp(*sizes: int) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in itertools.pairwise(sizes):
        layers.extend([initialised(Linear(inputs, outputs)), Activation()])
    return layers


def run_hidden(layers: nn.Module, x: Tensor) -> Tensor:
    """Run the hidden layers at the precision of their input. The heads always get float32."""
    with precision(bf16=x.dtype == torch.bfloat16):
        return layers(x).float()


def precision(bf16: bool) -> Any:
    return torch.autocast("cpu", torch.bfloat16) if bf16 else nullcontext()


def initialised(layer: Any, gain: float = math.sqrt(2)) -> Any:
    """Orthogonal weights keep a signal's size, and √2 makes up for what an activation cuts off."""
    nn.init.orthogonal_(layer.weight, gain)
    nn.init.zeros_(layer.bias)
    return layer


class Linear(nn.Linear):
    """nn.Linear, made faster for the very few inputs or outputs that small tasks have."""

    def forward(self, x: Tensor) -> Tensor:
        if self.out_features <= 4 and torch.compiler.is_dynamo_compiling():
            # As sums it compiles to faster code: on a GPU all at once, on a CPU output by output.
            if x.is_cuda:
                return (x.unsqueeze(-2) * self.weight).sum(dim=-1) + self.bias
            outputs = torch.stack([(x * row).sum(dim=-1) for row in self.weight])
            return outputs.movedim(0, -1) + self.bias
        # Storing the weights column by column gives the same result, and a faster backward pass.
        if self.in_features <= 32 and self.training:
            return F.linear(x, self.weight.T.contiguous().T, self.bias)
        return F.linear(x, self.weight, self.bias)


class NatureCNN(nn.Module):
    """The image encoder of Mnih et al. (2015). `low` and `high` are the bounds of each pixel."""

    features = 512

    def __init__(self, low: Tensor, high: Tensor, squash: bool = False, pad: bool = True):
        super().__init__()
        # Channels may stand before or after the height and the width. So view an image as (before,
        # height, width, after). `as_images` merges the first and the last of these into channels.
        axis = height_axis(low.shape)
        height, width = low.shape[axis : axis + 2]
        self.shape = math.prod(low.shape[:axis]), height, width, math.prod(low.shape[axis + 2 :])
        self.squash = squash  # an image without bounds, such as one of depths, goes through asinh
        # Other images are scaled, so that each channel's bounds become 0 and 1.
        low = self.as_images(low.reshape(1, -1).float()).amin(dim=(2, 3), keepdim=True)
        high = self.as_images(high.reshape(1, -1).float()).amax(dim=(2, 3), keepdim=True)
        self.low = nn.Buffer(low, persistent=False)
        self.scale = nn.Buffer(1 / torch.where(high > low, high - low, 1), persistent=False)
        # The strides reach the last pixel of a side only if it has 4 more than a multiple of 8.
        self.padding = (0, (4 - width) % 8, 0, (4 - height) % 8) if pad else ()
        self.layers = nn.Sequential()
        for sizes in (low.shape[1], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1):
            self.layers.extend([initialised(nn.Conv2d(*sizes)), nn.ReLU()])  # in, out, size, stride
        self.layers.append(nn.Flatten())
        inputs = self(torch.zeros(1, math.prod(self.shape))).numel()
        self.layers.extend([initialised(nn.Linear(inputs, self.features)), nn.ReLU()])

    def forward(self, rows: Tensor) -> Tensor:
        images = self.as_images(rows)
        images = images.asinh() if self.squash else (images - self.low) * self.scale
        images = F.pad(images, self.padding)
        return self.layers(images.contiguous(memory_format=torch.channels_last))  # for speed

    def as_images(self, rows: Tensor) -> Tensor:
        """Rows of pixels as (batch, channels, height, width)."""
        return rows.unflatten(1, self.shape).movedim(4, 2).flatten(1, 2)


def height_axis(shape: Sequence[int]) -> int:
    """An image's height and width are its largest two neighbouring axes. Others are channels."""
    return int(np.argmax([a * b for a, b in itertools.pairwise(shape)]))


# ---- The rollout, its minibatches and their gradients --------------------------------------------

Log = dict[str, Tensor]


class Loss(NamedTuple):
    total: Tensor  # to minimise
    logged: Log


def allocate_rollout(networks: ActorCritic, pools: Sequence[Envs], steps: int) -> Rollout:
    shape = steps + 1, sum(len(pool.obs) for pool in pools)
    obs = pools[0].obs[:1].to(networks.device)
    policy, value = networks(obs)
    action = policy.deterministic()
    fields = {name: value.new_zeros(shape) for name in Rollout._fields}  # most hold one float a row
    fields["obs"] = obs.new_zeros(*shape, *obs.shape[1:])
    fields["action"] = action.new_zeros(*shape, *action.shape[1:])
    fields["valid"] = value.new_zeros(shape, dtype=torch.bool)
    return Rollout(**fields)


def store_outcomes(outcomes: list[dict[str, np.ndarray]], rollout: Rollout) -> None:
    """Copy what the pools returned, step after step, into the rollout's fields of the same name."""
    for outcome in outcomes:  # they differ only if the runner has added a value to the reward
        outcome.setdefault("raw_reward", outcome["reward"])
    for name in outcomes[0]:
        column = np.concatenate([outcome[name] for outcome in outcomes])
        field = getattr(rollout, name)[:-1]
        field.copy_(torch.from_numpy(column).view_as(field), non_blocking=True)


def run_epoch(gradient_step: partial, minibatches: Sequence[Tensor], log: Log, fast: Fast) -> None:
    """Take a step on each minibatch. On a CPU, the actor and the critic may take a core each."""
    example = minibatches[0]
    if not log:  # a run's first step is not compiled, so that it can create the log's entries
        if fast.second_thread and not can_learn_apart(gradient_step, example):
            fast.second_thread = None
        gradient_step(example)
        minibatches = minibatches[1:]

    @torch.no_grad()
    def run(step: Callable) -> None:
        for rows in minibatches:
            step(rows)

    if fast.second_thread:
        actor_step = fast.compile(partial(gradient_step, learners=("actor",)), example)
        critic_step = fast.compile(partial(gradient_step, learners=("critic",)), example)
        if can_run_in_parallel(actor_step.launch, critic_step.launch):
            critic_done = fast.second_thread.submit(run, critic_step)
            run(actor_step)
            return critic_done.result()
    run(fast.compile(gradient_step, example))


def minibatch(rollout: Rollout, rows: Tensor, value_norm: Normaliser) -> Rollout:
    """These rows, with V and its target standardised as the critic's output is."""
    batch = Rollout(*(x.index_select(0, rows) for x in rollout.flat()))
    batch = batch._replace(value=value_norm(batch.value), target=value_norm(batch.target))
    unused = ~batch.valid[:, None]
    for x in batch:  # a row that is not valid may hold NaN, which would survive a weight of 0
        x.view(len(rows), -1).masked_fill_(unused, 0)
    return batch


def mean_gradients(
    losses: list[Loss], valid: Tensor, weights: dict[str, list[Tensor]], learners: Sequence[str]
) -> dict[str, Tensor]:
    """For each of these learners, the gradient of the valid rows' mean loss, as one long vector."""
    # A loss has one number for each row, or one for all. `expand_as` fails on any other shape.
    total: Any = sum(torch.where(valid, loss.total.expand_as(valid), 0).sum() for loss in losses)
    names = [name for name in weights if name in learners]
    trained = [weight for name in names for weight in weights[name]]
    gradients = torch.autograd.grad(total, trained, materialize_grads=True)  # 0 for unused weights
    flat = [gradient.detach().flatten() for gradient in gradients]
    # The count of valid rows goes at the end, so that several processes add up both at once.
    sums = sum_over_processes(torch.cat([*flat, valid.sum().view(1)]))
    mean = sums[:-1] / sums[-1].clamp(min=1)
    sizes = [sum(weight.numel() for weight in weights[name]) for name in names]
    return dict(zip(names, mean.split(sizes), strict=True))


def clip_norm(gradient: Tensor, longest: float) -> Tensor:
    return gradient * (longest / (gradient.norm() + 1e-6)).clamp(max=1)


def record(log: Log, rollout: Rollout, rows: Tensor, losses: list[Loss]) -> None:
    for loss in losses:
        for name, x in loss.logged.items():
            if name not in log:
                log[name] = torch.zeros_like(rollout.flat().reward)
            log[name][rows] = x.detach().float()


def diagnostics(
    networks: ActorCritic, optimizer: Optimizer, rollout: Rollout, log: Log
) -> dict[str, Tensor]:
    """The numbers for TensorBoard. The losses are means over the last epoch."""
    columns = [rollout.raw_reward, rollout.target, rollout.target - rollout.value, *log.values()]
    means, stds, _ = moments(torch.stack([x.flatten() for x in columns]).T, rollout.valid)
    mean_reward, _, _, *mean_losses = means
    _, target_std, error_std, *_ = stds
    numbers = {f"losses/{name}": x for name, x in zip(log, mean_losses, strict=True)}
    explained = 1 - (error_std / target_std) ** 2  # 1 if V was exact, and 0 if it knew nothing
    numbers["losses/explained_variance"] = torch.where(target_std > 0, explained, 0)
    numbers["charts/reward_per_step"] = mean_reward
    numbers["charts/learning_rate"] = optimizer.learning_rate.clone()
    numbers["charts/actor_pace"] = optimizer.pace.clone()
    return numbers | networks.actor.actions.diagnostics(rollout)


def as_floats(numbers: dict[str, Tensor]) -> dict[str, float]:
    values = torch.stack(list(numbers.values())).tolist()  # a GPU hands them over in one read
    return dict(zip(numbers, values, strict=True))


# ---- The optimiser and its learning rate ---------------------------------------------------------


class Optimizer(nn.Module):
    """Adam (arXiv:1412.6980), and Muon (kellerjordan.github.io/posts/muon) for matrices if asked.

    Unlike those of torch.optim, it compiles into one graph with the loss.
    """

    split_above: float = 2**20  # Muon takes a matrix with more weights 128 rows at a time
    newton_schulz_steps = 3  # or 5: see `orthogonalise`

    def __init__(self, networks: ActorCritic, args: Args):
        super().__init__()
        self.muon = args.optimizer == "muon"
        self.bf16 = networks.bf16
        self.weights = weights_by_learner(networks)
        self.averages = nn.ModuleDict({name: Averages(x) for name, x in self.weights.items()})
        self.learning_rate = nn.Buffer(networks.value_norm.mean.new_zeros(()))
        self.pace = torch.ones_like(self.learning_rate)  # slows the actor: see `set_pace`

    def step(self, gradients: dict[str, Tensor]) -> None:
        """Move these learners' weights. Each learner's gradients come as one long vector."""
        changes = []  # pairs of a weight and what to subtract from it
        matrices = []  # for Muon, which takes them all at once
        for name, gradient in gradients.items():
            rate = self.learning_rate * self.pace if name == "actor" else self.learning_rate
            weights = self.in_blocks(self.weights[name])
            sizes = [weight.numel() for weight in weights]
            adam_steps, momenta = (x.split(sizes) for x in self.averages[name](gradient))
            for weight, adam_step, momentum in zip(weights, adam_steps, momenta, strict=True):
                if self.muon and is_matrix(weight):
                    matrices.append((weight, rate, momentum.view(len(weight), -1)))
                else:
                    changes.append((weight, rate * adam_step.view_as(weight)))
        of_matrices = [momentum for _, _, momentum in matrices]
        muon_steps = muon_step(of_matrices, self.newton_schulz_steps, self.bf16)
        for (weight, rate, _), step in zip(matrices, muon_steps, strict=True):
            changes.append((weight, rate * step.reshape_as(weight)))
        # This is `weight -= change` for each pair, but takes fewer kernels on a GPU.
        torch._foreach_sub_([weight for weight, _ in changes], [change for _, change in changes])

    def in_blocks(self, weights: list[Tensor]) -> list[Tensor]:
        blocks: list[Tensor] = []
        for weight in weights:
            blocks += weight.split(128) if weight.numel() > self.split_above else [weight]
        return blocks


def is_matrix(weight: Tensor) -> bool:
    """Whether it has several rows and several columns. A convolution has a row for each filter."""
    return weight.ndim > 1 and len(weight) > 1 and weight[0].numel() > 1


def weights_by_learner(networks: ActorCritic) -> dict[str, list[Tensor]]:
    """The actor's own weights, the critic's own, and as "shared" any others, such as encoders."""
    actor = set(networks.actor.parameters())
    critic = set(networks.critic.parameters())
    owners = dict.fromkeys(actor - critic, "actor") | dict.fromkeys(critic - actor, "critic")
    weights: dict[str, list[Tensor]] = {}
    for weight in networks.parameters():
        if weight.requires_grad:
            weights.setdefault(owners.get(weight, "shared"), []).append(weight)
    return weights


class Averages(nn.Module):
    """The running averages of one learner's gradients, and of their squares."""

    def __init__(self, weights: list[Tensor]):
        super().__init__()
        self.mean = nn.Buffer(weights[0].new_zeros(sum(weight.numel() for weight in weights)))
        self.square = nn.Buffer(torch.zeros_like(self.mean))
        self.steps = nn.Buffer(self.mean.new_zeros(()))

    def forward(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Take in a gradient. Returns Adam's step, and the momentum that Muon starts from."""
        self.steps.add_(1)
        # They cover about 10 and 1000 steps. Both start at 0, and the divisions make up for that.
        # Stacking has the compiler take each power once, and not again for every weight.
        filled = 1 - torch.stack([0.9**self.steps, 0.999**self.steps])
        mean = self.mean.lerp_(gradient, 1 - 0.9) / filled[0]
        square = self.square.lerp_(gradient**2, 1 - 0.999) / filled[1]
        # Muon uses Nesterov's momentum: the running mean, moved once more toward this gradient.
        return mean / (square.sqrt() + 1e-5), gradient.lerp(self.mean, 0.9)


def muon_step(momenta: list[Tensor], iterations: int, bf16: bool = False) -> list[Tensor]:
    """Replace each momentum by the nearest orthogonal matrix, at the size of Adam's step.

    A few directions dominate a matrix's gradient. This step goes equally far in all of them.
    """
    # A small product costs more to start than to compute, most of all on a GPU. So tall matrices
    # are transposed, and those whose sizes round up to the same multiples form one batch.
    wide = [x.T if x.shape[0] > x.shape[1] else x for x in momenta]
    batches: dict[tuple[int, int], list[int]] = {}
    for i, x in enumerate(wide):
        multiple = 256 if x.is_cuda else 8
        rounded_size = math.ceil(x.shape[0] / multiple), math.ceil(x.shape[1] / (16 * multiple))
        batches.setdefault(rounded_size, []).append(i)
    steps = list(momenta)
    for indices in batches.values():
        results = orthogonalise([wide[i] for i in indices], iterations, bf16)
        for i, x in zip(indices, results, strict=True):
            rows, columns = momenta[i].shape
            size = 0.2 * max(rows, columns) ** 0.5  # that of Adam's step (arXiv:2502.16982)
            steps[i] = size * (x.T if rows > columns else x)[:rows, :columns]
    return steps


# The coefficients of each Newton–Schulz step. Five steps are Muon's own. Each of the three is the
# polynomial that stays nearest to 1 on what the one before leaves (arXiv:2505.16932). Together they
# bring singular values from 0.01 to 1 within 0.3 of 1.
NEWTON_SCHULZ = {
    3: [(7.6418, -21.491, 15.4816), (3.76, -2.9839, 0.6227), (2.6679, -1.9506, 0.4363)],
    5: [(3.4445, -4.775, 2.0315)] * 5,
}


def orthogonalise(matrices: list[Tensor], iterations: int, bf16: bool) -> Tensor:
    """Pad and stack wide matrices, and bring their singular values near 1 (Newton–Schulz)."""
    rows = max(m.shape[0] for m in matrices)
    columns = max(m.shape[1] for m in matrices)
    x = torch.stack([F.pad(m, (0, columns - m.shape[1], 0, rows - m.shape[0])) for m in matrices])
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    if bf16 and rows * columns > 2**14:
        x = x.bfloat16()
    for a, b, c in NEWTON_SCHULZ[iterations]:
        # x ← ax + (b·xxᵀ + c·(xxᵀ)²)x, which turns each singular value s into as + bs³ + cs⁵.
        gram = x @ x.mT
        polynomial = torch.baddbmm(gram, gram, gram, beta=b, alpha=c)
        x = torch.baddbmm(x, polynomial, x, beta=a)
    return x.float()


def set_pace(optimizer: Optimizer, rollout: Rollout, rewards: RewardStatistics) -> None:
    """Set the factor, from 0 to 1, on the actor's learning rate. This is not part of standard PPO.

    Some tasks, such as CartPole, always pay the same, so that only an episode's length matters.
    Once no episode fails, the advantages are only V's errors. Standardising makes that noise a
    full-sized signal, which would undo the policy. So slow the actor while they are tiny.
    """
    advantage = rollout.target - rollout.value
    mean_advantage, _, _ = moments(advantage, rollout.valid)
    distances = torch.stack([advantage - mean_advantage, rollout.target], dim=2).abs()
    (advantage_spread, return_size), _, _ = moments(distances, rollout.valid)
    # The pace reaches 1 when the advantages are 1% of the returns, and falls quickly below that.
    pace = ((100 * advantage_spread / return_size) ** 3).nan_to_num(1).clamp(max=1)
    # Where rewards vary, even tiny advantages may be real.
    optimizer.pace.copy_(torch.where(rewards.have_varied, 1, pace))


@dataclasses.dataclass
class Schedule:
    """The learning rate falls over the run, and adapts so that π moves by the wanted KL."""

    step: int = 0  # environment steps so far
    lr_scale: float = 1.0  # by how much the learning rate has adapted

    def set_learning_rate(self, optimizer: Optimizer, args: Any) -> None:
        args.progress = self.step / args.total_timesteps
        if not args.adaptive_kl:
            self.lr_scale = 1.0
        optimizer.learning_rate.fill_(args.learning_rate * self.annealing(args) * self.lr_scale)

    def advance(self, kl: float, pace: float, args: Args) -> None:
        if args.adaptive_kl and args.learning_rate:
            wanted = args.adaptive_kl * self.annealing(args)
            # KL grows as the rate squared, so a square root would reach the goal at once. But KL
            # is noisy, so take the fourth root, and let the rate grow by at most half.
            change = min((wanted / max(kl, 1e-12)) ** 0.25, 1.5)
            change **= pace  # a slowed actor has a small KL on purpose, so adapt less then
            # The scale stays between 0.01 and 10, and never lifts the rate above HIGHEST_RATE.
            ceiling = np.clip(HIGHEST_RATE / args.learning_rate, 1, 10)
            self.lr_scale = float(np.clip(self.lr_scale * change, 0.01, ceiling))
        self.step += args.num_envs * args.num_steps

    def annealing(self, args: Args) -> float:
        return 1 - self.step / args.total_timesteps if args.anneal_lr else 1


# ---- Normalisers ---------------------------------------------------------------------------------


class Normaliser(nn.Module):
    """Standardises each column by its running mean and deviation. One that never moved gives 0."""

    def __init__(self, size: int):
        super().__init__()
        self.mean = nn.Buffer(torch.zeros(size))
        self.std = nn.Buffer(torch.ones(size))
        self.batches = nn.Buffer(torch.zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / F.threshold(self.std, 0, math.inf)  # 0 counts as infinite

    def undo(self, x: Tensor) -> Tensor:
        return x * self.std + self.mean

    def update(self, x: Tensor, valid: Tensor, pace: Tensor | float = 1) -> None:
        """Move toward the mean and the deviation of this batch's valid rows."""
        old_std = self.std * (self.batches > 0)  # 0 before the first batch
        limit = torch.where(old_std > 0, 100 * old_std, math.inf)  # outliers are clipped to this
        mean, std, count = moments(x.clamp(self.mean - limit, self.mean + limit), valid)
        shift = mean - self.mean
        # A plain average over the batches, so that the statistics converge, and π with them. The
        # rates are 1, 1, ½, ⅓…: the second batch replaces the first, whose outliers went unclipped.
        rate = pace * (count > 0) / self.batches.clamp(min=1)
        # The new variance is (1 − rate)·(old_std² + rate·shift²) + rate·std². Squares of large
        # numbers would overflow, so this uses a.hypot(b), which is √(a² + b²) without that risk.
        old_part = old_std.hypot(shift * rate.sqrt()) * (1 - rate).sqrt()
        self.std.copy_(old_part.hypot(std * rate.sqrt()))
        self.mean.lerp_(mean, rate)
        self.batches.add_(count > 0)


def remove_constants(networks: ActorCritic, rollout: Rollout) -> None:
    """Take a large constant out of the rewards. This is not part of standard PPO.

    Where all episodes are equally long, a constant such as an account's opening balance is paid
    to every policy alike. But V would have to predict it, and V's errors would drown the rest.
    """
    had_varied = networks.rewards.have_varied.clone()
    constants = networks.rewards.update(rollout)
    ordinary, final = constants
    rollout.reward.sub_(torch.where(rollout.is_final.bool(), final, ordinary))
    # If the constants have only now come to light, all that V has learnt is about them. Start anew.
    is_outdated = ~had_varied & constants.any()
    for x in rollout.value, networks.critic.head.weight, networks.value_norm.batches:
        x.masked_fill_(is_outdated, 0)


class RewardStatistics(nn.Module):
    """Follows a run's rewards in two groups: those of ordinary steps, and those of final steps."""

    def __init__(self) -> None:
        super().__init__()
        # For each group: the number of steps, and the sums of r, of r² and of `length`.
        self.sums = nn.Buffer(torch.zeros(2, 4, dtype=torch.float64))
        self.have_varied = nn.Buffer(torch.tensor(False))  # within either group
        self.lengths_differ = nn.Buffer(torch.tensor(False))

    def update(self, rollout: Rollout) -> Tensor:
        """Take in a rollout, and return each group's constant, which is usually 0."""
        valid, length = rollout.valid, rollout.length
        is_final = rollout.is_final.bool()
        groups = torch.stack([~is_final, is_final]) & valid
        reward = rollout.raw_reward.masked_fill(~valid, 0).double()
        columns = torch.stack([torch.ones_like(reward), reward, reward * reward, length.double()])
        self.sums.add_(sum_over_processes(groups.flatten(1).double() @ columns.flatten(1).T))
        _, mean, square, (_, usual_length) = self.sums.T / self.sums[:, 0].clamp(min=1)
        std = deviation(mean, square)
        self.have_varied.logical_or_(std.any())
        # Once an episode has ended, every other must end after as many steps: no sooner, no later.
        is_unusual = torch.where(is_final, length != usual_length, length >= usual_length)
        unusual = sum_over_processes((is_unusual & valid).sum())
        self.lengths_differ.logical_or_((usual_length > 0) & (unusual > 0))
        # A mean of up to 3 deviations does no harm, and stays. One of 6 or more goes completely.
        share = (mean.abs() / (3 * std) - 1).nan_to_num(0).clamp(0, 1)
        return torch.where(self.have_varied & ~self.lengths_differ, share * mean, 0).float()


def moments(x: Tensor, valid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Each column's mean and standard deviation over the valid rows, and the number of those."""
    table = x.reshape(valid.numel(), -1)
    table = torch.where(valid.view(-1, 1), table, 0).double()  # float64 keeps a small spread exact
    weight = valid.flatten().double()
    sums = torch.cat([weight.sum().view(1), weight @ table, weight @ table.square_()])
    sums = sum_over_processes(sums)
    mean, square = (sums[1:] / sums[0].clamp(min=1)).view(2, -1)
    return mean.float(), deviation(mean, square).float(), sums[0]


def deviation(mean: Tensor, mean_square: Tensor) -> Tensor:
    std = (mean_square - mean**2).clamp(min=0).sqrt()
    return torch.where(std > 1e-6 * mean.abs(), std, 0)  # less than that is float32's rounding


def sum_over_processes(x: Tensor) -> Tensor:
    """x, or its sum over all processes if several train together, as ppo_runner lets them."""
    if dist.get_pg_count():
        # Compiled code would keep their group alive after training. So it gets the group's name,
        # which is "0". Uncompiled, None means that same group.
        name: Any = "0" if torch.compiler.is_dynamo_compiling() else None
        dist.all_reduce(x, group=name)
    return x


# ==== Part 3. Running =============================================================================
# ruff: noqa: E402 (only this part needs the imports below)

import ast
import copy
import ctypes
import difflib
import gc
import io
import json
import logging
import os
import random
import re
import shutil
import signal
import sys
import sysconfig
import threading
import time
import warnings
import zipfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, contextmanager, nullcontext, suppress
from datetime import datetime
from pathlib import Path
from statistics import harmonic_mean

import gymnasium as gym
import joblib
import optree
import pydantic
import tyro
from gymnasium.spaces import Box, Dict, Discrete, MultiDiscrete
from torch.utils import tensorboard
from tqdm import tqdm

Info = dict[str, Any]
MakeEnvs = Callable[[int, int], gym.vector.VectorEnv]  # takes num_envs and a seed
ONE_RUN = threading.RLock()  # runs share torch's generators and settings, so threads take turns


def train(args: Args, make_envs: MakeEnvs = None, on_iteration: Callable = None) -> Info:
    """Train an agent, and return what summary.json holds. Bad input raises RunError.

    `make_envs(num_envs, seed)` may supply Gymnasium vector environments in place of `env_id`.
    `on_iteration(numbers)` gets each iteration's scalars, and ends the run by returning True.
    """
    with ONE_RUN, ExitStack() as cleanup:
        args, initial = prepare(args, make_envs)  # the settings, and the checkpoint to begin with
        agent = restore_agent(initial)
        open_envs = partial(Envs, make_envs or partial(build_envs, args), task=agent.task)
        if args.evaluate:
            scores = evaluate(agent, open_envs, args)
            print(json.dumps(scores))
            return scores

        # Set up. `cleanup` undoes each of these at the end.
        cleanup.enter_context(on_signals("SIGTERM SIGHUP", lambda n, _: sys.exit(128 + n)))
        networks = agent.networks.to(pick_device(args))
        fast = cleanup.enter_context(Fast(args, networks))
        optimizer, schedule = restore_optimizer(initial, networks, args)
        report = cleanup.enter_context(closing(Report(args, schedule.step)))
        if schedule.step == 0:
            initial["untrained"] = evaluate(restore_agent(initial), open_envs, args, short=True)
            report.evaluation(initial["untrained"])
        seed = cleanup.enter_context(seeded(args.seed, TRAINING, RANK, schedule.step))
        environments = cleanup.enter_context(ExitStack())
        opening = open_pools(Envs, args, make_envs, args.num_envs, seed, agent.task)
        pools = [environments.enter_context(closing(pool)) for pool in opening]

        # Train. However this ends, the last whole iteration is saved.
        checkpoint = initial
        saved_at = -math.inf
        report.began = time.perf_counter()
        try:
            for numbers, rollout, _ in ppo(args, networks, optimizer, schedule, pools, fast):
                check_finite(numbers, rollout, schedule.step)
                checkpoint = initial | snapshot(agent, optimizer, schedule)
                numbers = report.iteration(schedule.step, numbers, pools)
                is_due = evaluation_is_due(args, schedule.step)
                if is_due or time.monotonic() > saved_at + CHECKPOINT_SECONDS:
                    write_checkpoint(checkpoint, Path(args.run_dir, "checkpoint.pt"))
                    saved_at = time.monotonic()
                if is_due:
                    scores = evaluate(restore_agent(checkpoint), open_envs, args, short=True)
                    numbers |= report.evaluation(scores)
                if on_iteration and plain(on_iteration(numbers)) is True:
                    break
                report.began = time.perf_counter()
        finally:
            if checkpoint is not initial:
                with on_signals("SIGINT SIGTERM SIGHUP", signal.SIG_IGN):  # let this save finish
                    write_checkpoint(checkpoint, Path(args.run_dir, "checkpoint.pt"))

        environments.close()  # first, since a simulator may allow only one instance
        agent = restore_agent(checkpoint)
        report.last_evaluation(evaluate(agent, open_envs, args, short=True), initial["untrained"])
        return report.summary(evaluate(agent, open_envs, args), initial["args"])


class RunError(ValueError):
    """A run cannot start or go on. The message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RunError(message)


def leave_to_runner(condition: object, cause: str) -> None:
    """Refuse what this script cannot do rightly, but the package ppo_runner can."""
    require(not condition, f"{cause}, which needs the runner: use {RUNNER}")


@contextmanager
def explained(cause: str, fix: str, kind: Any = Exception) -> Iterator[None]:
    """Turn an error of this kind into a RunError of one line."""
    try:
        yield
    except kind as error:
        detail = getattr(error, "strerror", None) or str(error).strip() or repr(error)
        raise RunError(f"{cause} ({detail.splitlines()[0]}): {fix}") from error


@contextmanager
def on_signals(names: str, handler: Any) -> Iterator[None]:
    with ExitStack() as restore:
        for name in names.split():
            with suppress(AttributeError, ValueError):  # Windows lacks some, and threads get none
                number = getattr(signal, name)
                if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
                    previous = signal.signal(number, handler)
                    restore.callback(signal.signal, number, previous)
        yield


@contextmanager
def signals_postponed(names: str) -> Iterator[None]:
    """These signals take effect only at the end of this block."""
    received: list[int] = []
    try:
        with on_signals(names, lambda number, _: received.append(number)):
            yield
    finally:
        for number in received:
            signal.raise_signal(number)


# ---- Settings: the user's, over a saved run's, over the task's defaults --------------------------

# <<< From here to >>>, the code is particular to continuous actions.
SCRIPT = "ppo_continuous"
DEFAULT_TASK = "Pendulum-v1"
LIKELY_CAUSES = (  # of a failed run
    "bounds that are far wider than the useful actions (see charts/action_std), "
    "too few steps, too high a --learning-rate, or too low a --gamma"
)
# In these families of envpool, 1024 environments would take over 2 GB.
FEWER_ENVS = dict(dmc=128, metaworld=64, robotics=64)
FEWER_ENVS |= dict(locomotion=16, mjlab=16, myosuite=16, playground=16)


def action_defaults(args: Args, task: Task) -> Info:
    """The defaults that suit this kind of action. `batch` and `minibatch` are numbers of rows."""
    actions = Actions(task.actions)
    values: Info = dict(batch=16384, minibatch=1024, update_epochs=6, hidden_sizes=(128, 64))
    values |= dict(learning_rate=1e-3, adaptive_kl=0.03)
    # Entropy sums over an action's parts, so dividing makes the bonus alike in every task.
    values["ent_coef"] = 0.06 / actions.outputs
    values["fence_coef"] = 1.0 if actions.bounded.all() else 0.0  # any mean and σ may be needed
    return values


def describe_actions(space: Any) -> Info:
    """What `Actions` must know of this space."""
    is_continuous = isinstance(space, Box) and space.dtype.kind == "f"
    require(is_continuous, "the actions are no float Box: use ppo_discrete.py or ppo-discrete")
    return dict(low=torch.tensor(space.low), high=torch.tensor(space.high))


# >>>

RUNNER = SCRIPT.replace("_", "-")  # the runner's command
RUNNER_SETTINGS = ["init_from", "capture_video", "log_info", "sum_info"]
RUNNER_SETTINGS += ["eval_sets", "best_set", "best_limits"]
COUNTS = "num_envs", "num_steps", "num_minibatches", "update_epochs"
POSITIVE = "total_timesteps", "eval_every", "max_grad_norm", "target_kl"
WEIGHTS_AND_RATES = "clip_coef", "ent_coef", "vf_coef", "fence_coef", "learning_rate", "adaptive_kl"
RANGES = {
    **dict.fromkeys(COUNTS, pydantic.Field(ge=1, le=10**7)),
    **dict.fromkeys(POSITIVE, pydantic.Field(gt=0, allow_inf_nan=False)),
    **dict.fromkeys(WEIGHTS_AND_RATES, pydantic.Field(ge=0, allow_inf_nan=False)),
    **dict.fromkeys(["gamma", "gae_lambda"], pydantic.Field(ge=0, le=1)),
    **dict.fromkeys(["seed", "eval_episodes"], pydantic.Field(ge=0)),
    **dict.fromkeys(["env_id", "resume", "evaluate"], pydantic.Field(min_length=1)),
}


def prepare(given: Args, make_envs: MakeEnvs) -> tuple[Args, Info]:
    """Check everything, and return the settings to use and the checkpoint to start from."""
    args = checked(given)
    leave_to_runner(dist.is_torchelastic_launched() or dist.is_initialized(), "this is torchrun")
    leave_to_runner(make_envs and not callable(make_envs), "the environments are already built")
    leave_to_runner("from_pixels" in args.env_kwargs, "MuJoCo must render")
    saved: Info = {}
    if source := args.evaluate or args.resume:
        unstarted = source == args.run_dir and not checkpoint_in(source).exists()
        leave_to_runner(unstarted, "--resume and --run-dir name one new folder")
        saved = read_plain_checkpoint(source)
        for name in RUNNER_SETTINGS:
            leave_to_runner(saved["args"].pop(name, None), f"the run used {name}")
        for name in "eval_envs", "eval_sets", "best_by":
            leave_to_runner(saved.get(f"own_{name}"), f"the run used {name}")
        args = merge_with_saved(saved["args"], args)
        has_work = args.evaluate or args.total_timesteps > saved["global_step"]
        require(has_work, f"{source} is finished: raise --total-timesteps, or use --evaluate")
    choose_task(args, make_envs, saved)
    known = Task.from_saved(saved["task"]) if saved else None
    with seeded(0), closing(Envs(make_envs or partial(build_envs, args), 1, 0, known)) as envs:
        if args.resume:
            check_derived(given, args, saved, envs.task, family_of(args, make_envs))
        return plan(args, make_envs, envs.task, saved)


def check_derived(given: Args, args: Args, saved: Info, task: Task, family: str) -> None:
    """Refuse a resume whose changes would move a default that the saved run has filled in."""
    derived: Info = {name: None for name in saved["derived"] if name in saved["args"]}
    as_begun = saved["args"] | derived | {"total_timesteps": args.total_timesteps}
    before = with_defaults(dataclasses.replace(args, **as_begun), task, family)
    kept: Info = {name: None for name in derived if getattr(given, name) is None}
    after = with_defaults(dataclasses.replace(args, **kept), task, family)
    for name in kept:
        is_stale = getattr(args, name) not in (None, getattr(after, name))
        has_moved = getattr(before, name) != getattr(after, name)
        cause = f"these changes would move the default of {flag_of(name)}"
        require(not (is_stale and has_moved), f"{cause}: give that flag too, or use {RUNNER}")


def checked(given: Args) -> Args:
    """A copy in which each value has its field's type, and lies in its range."""
    require(not (given.resume and given.evaluate), "give either --resume or --evaluate, not both")
    args = copy.copy(given)
    for name, kind in get_type_hints(type(args), include_extras=True).items():
        value = optree.tree_map(plain, getattr(args, name))
        flag = flag_of(name)
        others = {type(x) for x in optree.tree_leaves(value)} - {bool, int, float, str}
        require(not others, f"{flag} cannot be saved with {others}: give numbers, text and lists")
        try:
            limited: Any = Annotated[kind, RANGES.get(name)]
            setattr(args, name, pydantic.TypeAdapter(limited).validate_python(value))
        except pydantic.ValidationError as error:
            rule = re.sub(r"^\w+ should", "it must", error.errors()[0]["msg"])
            raise RunError(f"{flag} is {value!r}: {rule}") from None
    return args


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def plain(x: Any) -> Any:
    """A number of NumPy's or torch's as Python's, and a path as text."""
    if isinstance(x, np.generic | Tensor) and x.ndim == 0:
        return x.item()
    return os.fspath(x) if isinstance(x, os.PathLike) else x


def with_given_names(args: Any, given: Info) -> Any:
    """A dataclass cannot tell `seed=1` from its default, but a resume must. So note the names."""
    args.given_names = set(given)
    return args


def merge_with_saved(saved: Info, args: Any) -> Args:
    """Start from a saved run's settings, and override those that the user has given."""
    values = dataclasses.asdict(args)
    unknown = ", ".join(saved.keys() - values.keys())
    fix = f"use the code that saved it, alone or with {RUNNER} --script FILE"
    require(not unknown, f"the checkpoint also has {unknown}: {fix}")
    # If every field was given, as from a whole config file, only those off their default count.
    given_names = args.given_names if len(args.given_names) < len(values) else set()
    defaults = {field.name: default_of(field) for field in dataclasses.fields(args)}
    changes = {name: x for name, x in values.items() if name in given_names or x != defaults[name]}
    changes["env_kwargs"] = saved["env_kwargs"] | args.env_kwargs
    changes.setdefault("run_dir", None)  # the folder may have moved
    if changes.get("learning_rate") is not None:  # it does not adapt, unless that is asked for too
        changes.setdefault("adaptive_kl", defaults["adaptive_kl"])
    if args.evaluate and not saved["eval_episodes"]:
        changes["eval_episodes"] = args.eval_episodes
    sizes = changes.pop("hidden_sizes", None)
    require(sizes in (None, saved["hidden_sizes"]), "a saved network is fixed: drop --hidden-sizes")
    return checked(dataclasses.replace(args, **(saved | changes)))


def default_of(field: dataclasses.Field) -> Any:
    return field.default_factory() if callable(field.default_factory) else field.default


def choose_task(args: Args, make_envs: MakeEnvs, saved: Info) -> None:
    missing = saved.get("own_envs") and not make_envs
    cause = f"the saved run had its own environments, which neither a script nor {RUNNER} can build"
    require(not missing, f"{cause}: call train with make_envs, as before")
    unused = make_envs and args.env_kwargs and type(args) is Args  # a subclass may hand them on
    require(not unused, "env_kwargs cannot reach make_envs: pass them in there")
    args.env_id = args.env_id or ("custom" if make_envs else DEFAULT_TASK)


def plan(asked: Args, make_envs: MakeEnvs, task: Task, saved: Info) -> tuple[Args, Info]:
    """Fill in each None. Returns the settings, and the saved checkpoint or one of step 0."""
    args = with_defaults(asked, task, family_of(asked, make_envs))
    args.run_dir = choose_folder(args, saved)
    step = saved.get("global_step", 0)
    batch = args.num_envs * args.num_steps
    args.total_timesteps = step + math.ceil(max(0, args.total_timesteps - step) / batch) * batch
    if not args.evaluate:
        check_sizes(args, task)
        check_compiler(args)

    settings = optree.tree_map(plain, dataclasses.asdict(args) | dict(resume=None, evaluate=None))
    changed = [name for name, before in saved.get("args", {}).items() if settings[name] != before]
    if not args.evaluate:
        for name in changed:
            print(f"{flag_of(name)} changes from {saved['args'][name]!r} to {settings[name]!r}")
    derived = saved.get("derived", [name for name, x in vars(asked).items() if x is None])
    checkpoint = dict(
        format=FORMAT,
        script=SCRIPT,
        args=settings,
        derived=[name for name in derived if name not in changed],  # the settings that were None
        task=dataclasses.asdict(task),
        own_envs=bool(make_envs),
        global_step=step,
        lr_scale=saved.get("lr_scale", 1.0),
        split_above=saved.get("split_above", Optimizer.split_above),
        # Beside an image's convolutions, Muon's more exact five steps cost little.
        newton_schulz_steps=saved.get("newton_schulz_steps", 5 if saved or task.images else 3),
        untrained=saved.get("untrained", {}),  # the scores at step 0
        agent=saved.get("agent", {}),  # the weights
        optimizer=saved.get("optimizer"),
        fingerprint=saved.get("fingerprint"),
    )
    return args, checkpoint


def with_defaults(args: Args, task: Task, family: str) -> Args:
    values: Info = dict(num_envs=1024, gamma=0.995, gae_lambda=0.95, vf_coef=0.5, exp_name=SCRIPT)
    values |= action_defaults(args, task)
    if task.images:  # they make each step costly, so use fewer environments and epochs
        values |= dict(num_envs=64, batch=2048, minibatch=256, update_epochs=2, learning_rate=5e-4)
        # The critic does most to train the encoder that it shares with the actor, so weigh it more.
        values |= dict(vf_coef=4.0, gamma=0.99)
        values["hidden_sizes"] = () if len(task.fields) == 1 else (256,)
    values["num_envs"] = min(values["num_envs"], FEWER_ENVS.get(family, math.inf))
    if not family:
        # Episodes may run in step, at first or for good, so that a batch sees one stretch of them.
        # With fewer environments that stretch is longer, and each plays more episodes.
        values["num_envs"] = min(values["num_envs"], 128)
    if args.learning_rate is not None:  # a given rate is used as given
        values["adaptive_kl"] = 0.0
    if args.algorithm == "actor_critic":
        values |= dict(update_epochs=1, gae_lambda=0.0)
    values |= {name: x for name, x in dataclasses.asdict(args).items() if x is not None}
    batch = values.pop("batch")
    minibatch = values.pop("minibatch")
    envs = values["num_envs"]
    # With few environments and a small budget both shrink, so that a run has enough iterations.
    while batch > max(args.total_timesteps / 60, 16 * envs) and minibatch > 64:
        batch //= 2
        minibatch //= 2
    steps = values.setdefault("num_steps", max(8, batch // envs))
    # Past 32, minibatches grow instead: hundreds of steps on one batch can undo a learnt policy.
    values.setdefault("num_minibatches", min(math.ceil(envs * steps / minibatch), 32))
    return dataclasses.replace(args, **values)


def choose_folder(args: Args, saved: Info) -> str:
    """The run's folder, which must not hold the work of another run."""
    source = checkpoint_in(args.evaluate or args.resume) if saved else None
    home = source.parent if source and source.name == "checkpoint.pt" else None
    name = f"{args.env_id}__{args.exp_name}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    folder = Path(args.run_dir or home or f"runs/{file_name(name)}").expanduser()
    is_best = "best_return" in saved  # the runner keeps it in best/, which a resume must not change
    is_own = home and folder.resolve() == home.resolve() and not is_best
    taken = any(os.path.exists(folder / x) for x in ["checkpoint.pt", "summary.json", "best"])
    fix = "use a new --run-dir" if saved else "--resume it, or use another --run-dir"
    require(args.evaluate or is_own or not taken, f"{folder} already holds a run: {fix}")
    return str(folder)


def file_name(text: str) -> str:
    return re.sub(r"[/\\:]" if os.name == "nt" else "/", "-", text)


def check_sizes(args: Args, task: Task) -> None:
    rows = args.num_envs * args.num_steps
    require(args.num_minibatches <= rows, f"a batch has {rows} rows: lower --num-minibatches")
    widths = args.hidden_sizes
    sound = all(1 <= width <= 2**16 for width in widths) and (widths or task.images)
    require(sound, f"--hidden-sizes is {widths}: it must have widths from 1 to 65536, as in 64 64")
    with explained("the rollout does not fit in memory", "lower --num-envs or --num-steps"):
        row_bytes = 4 * (task.vector_size + len(Rollout._fields))
        row_bytes += sum(image["low"].nbytes for image in task.images)
        torch.empty(rows, row_bytes // 4, device=pick_device(args))  # it fails if it is too large


def check_compiler(args: Args) -> None:
    compiler = os.getenv("CXX", dict(darwin="clang++", win32="cl").get(sys.platform, "g++"))
    if pick_device(args) == "cuda":
        compiler = os.getenv("CC") or shutil.which("clang") or "gcc"
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    found = shutil.which(compiler) and (header.exists() or sys.platform != "linux")
    needs = f"torch.compile needs the compiler {compiler}, and Python's headers (python3-dev)"
    require(found or not args.compile, f"{needs}: install them, or pass --no-compile")


def pick_device(args: Args) -> str:
    return "cuda" if args.cuda and torch.cuda.is_available() else "cpu"


EVALUATION, TRAINING, WEIGHTS = range(3)  # each purpose draws its own seeds from the run's
RANK = 0  # a script is one process. Under torchrun, each process has its own number here


@contextmanager
def seeded(seed: int, *purpose: int) -> Iterator[int]:
    """Seed the global generators for a while, and yield a seed for the environments.

    Environment i adds i to that seed. It is scrambled, or runs 1 and 2 would share environments.
    """
    drawn = int(np.random.default_rng((seed, *purpose)).integers(2**30))
    gpus = range(torch.cuda.device_count() if torch.cuda.is_initialized() else 0)
    with torch.random.fork_rng(gpus), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        for seed_generator in random.seed, np.random.seed, torch.manual_seed:
            seed_generator(drawn)
        yield drawn


# ---- Speed: torch.compile, CUDA graphs and threads -----------------------------------------------

CPU_OPTIONS = {
    "cpp_wrapper": True,  # C++ calls the kernels, and lets go of Python's lock meanwhile
    "cpp_cache_precompile_headers": False,  # with so few files to build, that would not pay
    "pattern_matcher": False,  # it finds nothing in these networks, and slows every cold start
    "realize_opcount_threshold": 16,  # store an activation, and do not compute it for each use
    "size_asserts": False,  # `Replay` has checked the sizes
    "fallback_random": True,  # generated code would draw its noise one number at a time
    "cpp.vec_isa_ok": True,  # trust the CPU's flags: probing them slows every start
    "cpp.enable_floating_point_contract_flag": "fast",  # multiply and add in one instruction
}
# Do not choose a sum's order by timing it, or a seed would not repeat. Let kernels share a launch.
GPU_OPTIONS = {"deterministic": True, "combo_kernels": True}
TRACING = {
    "trace_autograd_ops": True,  # the gradient goes into the step's one graph
    "recompile_limit": 256,  # torch would stop at 8 versions, and a sweep may try more sizes
    "record_runtime_overhead": False,  # this only serves the profiler, and slows each call
}


class Fast(ExitStack):
    """Runs the steps of `ppo` faster. Its `with` block also sets torch's precision and threads."""

    second_thread: ThreadPoolExecutor = None  # for the critic, if it can learn beside the actor

    def __init__(self, args: Args, networks: ActorCritic):
        super().__init__()
        self.args = args
        self.replays: dict[tuple, Replay] = {}
        self.checked: dict[Replay, tuple] = {}  # in the present loop, each with these arguments
        on_gpu = networks.device.type == "cuda"
        self.graphs = on_gpu and args.compile and args.cuda_graphs
        size = sum(weight.numel() for weight in networks.parameters())
        # Only a large network's sums are so long that they are worth a second kernel on a GPU.
        options = GPU_OPTIONS | {"split_reductions": size > 2**16} if on_gpu else CPU_OPTIONS
        self.options = options
        if args.compile:
            self.enter_context(torch._dynamo.config.patch(TRACING))

        cpu = {} if on_gpu else torch.cpu.get_capabilities()
        networks.bf16 = args.bf16 and cpu.get("avx512_bf16", False)
        is_amd_without_bf16 = cpu.get("avx512_bf16") and not (args.bf16 or cpu.get("amx_bf16"))
        if is_amd_without_bf16 and args.optimizer == "adam":  # Muon's small products would slow
            # There this setting keeps float32, but picks oneDNN, which is twice as fast as MKL.
            self.change(torch.backends.mkldnn.matmul, "fp32_precision", "bf16")  # type: ignore
        self.change(torch.backends.cudnn, "deterministic", args.torch_deterministic)
        matmul = torch.backends.cuda.matmul
        if on_gpu and matmul.fp32_precision != "tf32":
            # Allowing TF32 also changes `fp32_precision`, so both must be put back afterwards.
            self.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
            self.change(matmul, "allow_tf32", True)

        # Take a thread for each 2²⁶ multiplications of a gradient step. More would only wait, and
        # torch's threads keep their cores busy while they wait.
        available = threads = min(torch.get_num_threads(), cores())
        if args.compile and not networks.encoders:
            work = size * args.num_envs * args.num_steps / args.num_minibatches
            threads = min(available, math.ceil(work / 2**26))
        separate = weights_by_learner(networks).keys() == {"actor", "critic"}
        alone_on_cpu = not (on_gpu or dist.is_initialized())
        if args.compile and separate and alone_on_cpu and threads <= 2 <= available:
            threads = 1
            helper = ThreadPoolExecutor(1, initializer=partial(torch.set_num_threads, 1))
            self.second_thread = self.enter_context(helper)
        self.enter_context(torch_threads(threads))

    def change(self, owner: object, name: str, value: object) -> None:
        self.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    def compile(self, step: partial, *examples: Tensor, generate_code: bool = True) -> Any:
        """The step as it is now, for a loop that only calls it, on tensors like these."""
        if not self.args.compile:
            return step
        modules = [x for x in step.args if isinstance(x, nn.Module)]
        key = step.func, *modules, *step.keywords.values()
        if key not in self.replays:
            replay = Replay(step.func, self.options if generate_code else {}, self.graphs)
            self.replays[key] = self.enter_context(closing(replay))
        replay = self.replays[key]
        # A step is checked every time, until whole iterations have shown that the loop around it
        # changes nothing. From then on it is checked as that loop begins.
        is_stable = replay.unchanged_checks > 4 * (self.args.num_steps + self.args.update_epochs)
        is_checked = list(map(id, self.checked.get(replay, [None]))) == list(map(id, step.args))
        if not (is_stable and is_checked and replay.fits(examples)):
            replay.check(step, examples)
            self.checked[replay] = step.args
        return replay

    def call(self, step: partial, *tensors: Tensor) -> Any:
        """Call a step that runs many times an iteration. Its next call may overwrite the result."""
        return self.compile(step, *tensors)(*tensors)

    def run(self, function: Callable, *arguments: Any) -> Any:
        """Call a step that runs once an iteration. Only a CUDA graph makes that much faster."""
        self.checked.clear()  # any loop of steps has ended
        if self.graphs and self.args.num_steps <= 128:  # a longer loop would be slow to trace
            result = self.compile(partial(function, *arguments), generate_code=False)()
            return optree.tree_map(torch.clone, result)
        return function(*arguments)


class Replay:
    """Does what `step(*tensors)` does. Each result lasts until the next call.

    Before every call, torch.compile checks all that it assumed, which costs a fifth of a small
    step. So only `check` calls it, and `backend` makes that call run nothing, but hand over the
    compiled kernels and their inputs. A call of this object puts its tensors among those inputs,
    and launches the kernels directly: on a GPU, as one CUDA graph.
    """

    launch: Launch = None
    graph: Any = None
    calls = 0  # on the way to a graph, since the launch last changed
    unchanged_checks = 0  # since then

    def __init__(self, function: Callable, options: Info, use_graph: bool):
        how: Info = dict(fullgraph=True, dynamic=False, backend=backend, options=options)
        self.compiled = torch.compile(function, **how)
        self.use_graph = use_graph
        self.buffers: list[Tensor] = []  # torch.compile sees these in place of a call's tensors

    def __call__(self, *tensors: Tensor) -> Any:
        require(self.fits(tensors), "a step's tensors differ in size or type: pass --no-compile")
        if self.use_graph:
            self.launch_as_graph(tensors)
        else:
            # Without a graph nothing need be copied: each tensor takes the place of its buffer.
            pairs = zip(self.buffers, tensors, strict=True)
            replacements = {id(buffer): x.contiguous() for buffer, x in pairs}
            inputs = [replacements.get(id(x), x) for x in self.launch.inputs]
            self.outputs = self.launch.kernels(*inputs)
        return optree.tree_map(lambda index: self.outputs[index], self.output_indices)

    def launch_as_graph(self, tensors: Sequence[Tensor]) -> None:
        for buffer, x in zip(self.buffers, tensors, strict=True):
            buffer.copy_(x)  # a graph always reads the same memory
        self.calls += 1
        if self.calls <= 3:  # torch advises ordinary calls before recording
            writes = [x._version for x in self.buffers]  # torch counts the writes to a tensor
            self.outputs = self.launch.kernels(*self.launch.inputs)
            is_intact = writes == [x._version for x in self.buffers]
            require(is_intact, "a step changes a tensor of its call: give that one to `partial`")
        elif self.calls == 4:
            self.graph = torch.cuda.CUDAGraph()  # "thread_local" lets NCCL's thread use the GPU too
            with torch.cuda.graph(self.graph, None, torch.cuda.Stream(), "thread_local"):
                self.outputs = self.launch.kernels(*self.launch.inputs)  # recording runs nothing
        if self.graph:
            self.graph.replay()

    def fits(self, tensors: Sequence[Tensor]) -> bool:
        return [(x.shape, x.dtype) for x in tensors] == [(x.shape, x.dtype) for x in self.buffers]

    def check(self, step: partial, examples: Sequence[Tensor]) -> None:
        """Have torch.compile find the right kernels. It compiles again if an edit needs that."""
        if not self.fits(examples):
            self.buffers = [x.contiguous().clone() for x in examples]
        launch = self.ask_torch(step)
        self.unchanged_checks += 1
        if launch != self.launch:
            # A launch cannot repeat an assignment to a Python variable. A step that makes one gets
            # other kernels at each call, or has outputs that it does not return.
            returned = len(set(optree.tree_leaves(self.output_indices)))
            can_replay = launch == self.ask_torch(step) and launch.output_count == returned
            fix = "keep it in a tensor and change that in place, or pass --no-compile"
            require(can_replay, f"{step.func.__name__} keeps state in Python: {fix}")
            self.close()
            self.launch = launch
            self.calls = self.unchanged_checks = 0

    def ask_torch(self, step: partial) -> Launch:
        self.output_indices = self.compiled(*step.args, *self.buffers, **step.keywords)
        return HANDED_OVER.pop()

    def close(self) -> None:
        self.graph = None  # NCCL cannot shut down while a graph holds one of its calls


HANDED_OVER: list[Launch] = []  # `backend` leaves a launch here for `Replay` to take


def backend(graph: Any, examples: list, options: Info = None) -> Callable:
    """torch.compile gives this the graph that it traced, and will call the result in its place."""
    output_count = len(graph.graph.output_node().args[0])
    kernels = graph  # without options, torch's own kernels run the graph as it is
    if options:
        known = {name: options[name] for name in torch._inductor.list_options() if name in options}
        kernels = torch._inductor.compile(graph, examples, known)

    def hand_over(*inputs: Tensor) -> list[int]:
        HANDED_OVER.append(Launch(kernels, [x.data_ptr() for x in inputs], output_count, inputs))
        # torch.compile builds the step's result from these. Where the step returns a tensor, the
        # result will then hold that tensor's index among the kernels' outputs.
        return list(range(output_count))

    return hand_over


@dataclasses.dataclass
class Launch:
    """Compiled kernels and their inputs. Two launches are equal if they use the same memory."""

    kernels: Callable
    addresses: list[int]  # of the inputs
    output_count: int
    inputs: Sequence[Tensor] = dataclasses.field(compare=False)

    @cached_property
    def effects(self) -> tuple[set[int], bool]:
        """The addresses that it writes to, and whether it draws random numbers, by a trial."""
        copies = [x.clone() for x in self.inputs]
        before = torch.get_rng_state()
        with torch.random.fork_rng(devices=[]):
            self.kernels(*copies)
            is_random = not before.equal(torch.get_rng_state())
        return {at for at, x in zip(self.addresses, copies, strict=True) if x._version}, is_random


def can_learn_apart(gradient_step: partial, rows: Tensor) -> bool:
    """Whether a call for each network does what one call for both does, by a trial on copies.

    An edit of `learn` may tie the two together, for example by clipping their gradients as one.
    """
    results = []
    for calls in [("actor", "critic")], [("actor",), ("critic",)]:
        step = copy.deepcopy(gradient_step)
        networks, optimizer, rollout, *_ = step.args
        rollout.advantage.mul_(1000)  # so that any clip has an effect
        with torch.random.fork_rng(devices=[]):
            for learners in calls:
                step(rows, learners=learners)
        results.append([*networks.parameters(), *optimizer.buffers()])
    return all((x - y).norm() <= 0.01 * x.norm() for x, y in zip(*results, strict=True))


def can_run_in_parallel(first: Launch, second: Launch) -> bool:
    """Two threads would race if one changed a tensor that both use, or drew random numbers."""
    shared = set(first.addresses) & set(second.addresses)
    effects = first.effects, second.effects
    return not any(is_random or written & shared for written, is_random in effects)


class TensorArgs(Args):
    """A copy of `Args` in which γ, λ and every setting that ends in _coef are tensors.

    Compiled code reads a tensor at every call, but would compile again for each new float. So a
    sweep compiles only once, and an edit may anneal a coefficient by `progress`, from 0 to 1.
    """

    def __init__(self, args: Args, device: torch.device):
        for name, value in dict(dataclasses.asdict(args), progress=0.0).items():
            varies = name in ("gamma", "gae_lambda", "max_grad_norm", "progress")
            if (varies or name.endswith("_coef")) and value is not None:
                value = torch.tensor(value, dtype=torch.float32, device=device)
            vars(self)[name] = value

    def __setattr__(self, name: str, value: Any) -> None:
        old = vars(self).get(name)
        vars(self)[name] = old.fill_(value) if isinstance(old, Tensor) else value


def cores() -> int:
    """This process's share of the cores. joblib knows of affinities and of containers' quotas."""
    return max(1, joblib.cpu_count() // int(os.getenv("LOCAL_WORLD_SIZE", "1")))


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    with ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(count)
        yield


@contextmanager
def background_workers() -> Iterator[None]:
    """Workers that start in here ignore Ctrl-C, and do not preempt the main thread on waking."""
    with ExitStack() as restore:
        with suppress(AttributeError, OSError):  # only Linux has all of this
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            restore.callback(os.sched_setscheduler, 0, *before)
        yield


# ---- Environments --------------------------------------------------------------------------------

STEP_LIMIT = 30_000  # how long a score waits for an episode, unless the task has a longer limit
FAMILY_OPTIONS: Info = {
    "atari": dict(episodic_life=True, reward_clip=True),
    "vizdoom": dict(use_combined_action=True),  # or its buttons would pose as a Box
    "metaworld": dict(partially_observable=False),  # or it would hide the goal
}


def open_pools(
    envs_class: Any, args: Args, make_envs: MakeEnvs, count: int, seed: int, task: Task
) -> Iterator[Envs]:
    """The training environments. Those of envpool are split in two, so that one half is busy."""
    family = family_of(args, make_envs)
    # These step in less time than it would take to send a GPU a second batch of observations.
    instant = family in ("classic_control", "toy_text") and pick_device(args) == "cuda"
    size = count // 2 if family and count % 2 == 0 and not instant else count
    build = make_envs or partial(build_envs, args, stagger=True)
    for first in range(0, count, size):
        envs = envs_class(build, size, seed + first, task)
        envs.may_stagger = is_made_of_singles(envs.env) and reset_mode(envs.env) == "NextStep"
        yield envs


class Envs:
    """A vector environment that steps while the caller works, and that counts its episodes."""

    may_stagger = False  # whether to stagger Gymnasium's episodes, if they prove to run in step
    stagger: Stagger = None

    def __init__(self, make_envs: MakeEnvs, count: int, seed: int, task: Task = None):
        with background_workers():
            self.env = make_envs(count, seed)
        self.config = check_env(self.env, count)  # envpool's settings
        self.is_envpool = bool(self.config)
        self.is_atari = "noop_max" in self.config
        obs, info = self.reset(seed)
        self.task = self.describe(obs, info, task)
        self.resetting = np.zeros(count, bool)  # who spends the next step on a reset
        self.obs = self.read(obs, info)
        self.ended = np.zeros(count, bool)  # whose episode the last step ended
        # Each environment's "return" and "length": of its episode so far, and of its last one.
        self.current_episode: Info = defaultdict(lambda: np.zeros(count))
        self.last_episode: Info = defaultdict(lambda: np.full(count, np.nan))
        self.age = np.zeros(count, int)  # steps since each began the first episode that is logged
        self.lives = 0
        self.seconds = 0.0  # spent in `recv`

    def reset(self, seed: int) -> tuple:
        if self.is_envpool:  # it was seeded when it was built
            return self.env.reset()
        return self.env.reset(seed=seed)

    def describe(self, obs: Any, info: Info, saved: Task | None) -> Task:
        """Read the spaces, and refuse whatever this script would get wrong."""
        env = self.env
        leave_to_runner(self.config.get("max_num_players", 1) > 1, "the task has several players")
        leave_to_runner(reset_mode(env) == "SameStep", "an episode's last step also resets it")
        has_tensors = any(isinstance(x, Tensor) for x in optree.tree_leaves(obs))
        leave_to_runner(has_tensors, "the environment is made of tensors")
        leave_to_runner(has_attribute(env, "action_masks"), "there is a mask")
        parts: list = [([], env.single_observation_space)]
        if isinstance(env.single_observation_space, Dict):
            parts = [([key], space) for key, space in env.single_observation_space.items()]
        for keys, space in parts:
            special = keys in (["action_mask"], ["critic"], ["privileged_state"])
            leave_to_runner(special or space.shape is None, f"there is obs{keys or ''} = {space}")
            leave_to_runner(is_image(space) and len(parts) > 1, "an image has parts beside it")
        task = lay_out(parts, describe_actions(env.single_action_space))
        task.check_values(task.parts(obs))
        return task.kept_as(saved) if saved else task

    def read(self, obs: Any, info: Info) -> Tensor:
        """The observations as rows."""
        special = info.keys() & {"action_mask", "legal_action_mask", "opponent_is_next"}
        if self.is_envpool:  # its Taxi has an action_mask, but allows every move
            special.discard("action_mask")
        leave_to_runner(special, f"info has {special}")
        parts = self.task.parts(obs)
        require(self.task.is_batch(parts), "the environment must give a batch of observations")
        return side_by_side(self.task.columns(parts))

    def send(self, action: Tensor) -> None:
        self.action = action.numpy(force=True)
        if isinstance(self.env, EnvPool):  # other environments step in `recv`
            self.env.send(self.action)

    def recv(self) -> dict[str, np.ndarray]:
        """Finish the step and renew `obs`. Returns its outcome, by the names in `Rollout`."""
        began = time.perf_counter()
        obs, reward, terminated, truncated, info = self.step()
        is_scalar = np.shape(reward) == self.resetting.shape
        require(is_scalar, "step must give one reward for each environment: sum any vector of them")
        valid = ~self.resetting
        terminated = np.logical_and(valid, terminated)
        truncated = np.logical_and(valid, truncated)
        self.resetting = ended = terminated | truncated
        score = reward
        if self.is_atari:
            # Training takes each life for an episode, and clips rewards to ±1. But the score is
            # the unclipped sum over a whole game. If a game ends during a reset, only the return
            # of its lives shows that.
            restarted = ~valid & ~self.ended & (info["lives"] > self.lives)
            ended = (valid & (info["terminated"] != 0)) | truncated | restarted
            score = info["reward"]
            self.lives = info["lives"]
        self.track_episodes({"return": np.where(valid, score, 0), "length": valid}, ended, info)
        if self.may_stagger and not self.stagger and ended.mean() > 0.5:
            self.stagger = Stagger(len(ended), int(self.current_episode["length"].max()))
        self.obs = self.read(obs, info)
        self.received_at = time.perf_counter()
        self.seconds += self.received_at - began
        reward = np.array(reward)  # shape the rewards here, so that the scores stay the task's own
        outcome = dict(reward=reward, continues=~terminated, valid=valid)
        outcome["length"] = self.current_episode["length"]
        outcome["is_final"] = terminated | (truncated & (self.age > 0))  # a stagger's cut is no end
        return outcome

    def step(self) -> tuple:
        if isinstance(self.env, EnvPool):
            return self.env.recv()
        obs, reward, terminated, truncated, info = self.env.step(self.action)
        if self.stagger:
            if self.stagger.cut.any():  # they spend this step on their reset
                obs, info["reset_info"] = self.env.reset(options={"reset_mask": self.stagger.cut})
            truncated = truncated | self.stagger.step(terminated | truncated, info)
        return obs, reward, terminated, truncated, info

    def track_episodes(self, amounts: Info, ended: np.ndarray, info: Info) -> None:
        """Add one step's amounts to the current episodes."""
        is_logged = info.get("past_stagger", True)  # see `Stagger`
        for name, amount in amounts.items():
            total = np.where(self.ended, 0, self.current_episode[name]) + amount
            self.current_episode[name] = total
            np.copyto(self.last_episode[name], total, where=ended & is_logged)
        self.ended = ended
        self.age = (self.age + 1) * is_logged

    def last_episodes(self) -> Info:
        """The last whole episodes, to log. Short ones end first, so an early mean would be biased.

        So an environment counts only once all that started as early have ended an episode too.
        """
        is_unfinished = np.isnan(self.last_episode["length"]) & (self.age < STEP_LIMIT)
        counts = self.age > self.age[is_unfinished].max(initial=0)
        return {name: x[counts & ~np.isnan(x)] for name, x in self.last_episode.items()}

    def time_limit(self) -> int:
        """The steps after which the task says that it ends an episode, or 0."""
        if self.is_envpool:
            return envpool_time_limit(self.config)
        return getattr(self.env.spec, "max_episode_steps", None) or 0

    def close(self) -> None:
        self.env.close()


def check_env(env: Any, count: int) -> Info:
    """Refuse what is not a sound vector environment. Returns envpool's settings, if it has any."""
    is_vector = isinstance(env, gym.vector.VectorEnv) and hasattr(env, "num_envs")
    require(is_vector, "make_envs must return a gymnasium.vector.VectorEnv, as gym.make_vec does")
    config = env.unwrapped.config if hasattr(env.unwrapped, "is_async") else {}
    is_synchronous = config.get("batch_size") == config.get("num_envs")
    require(is_synchronous, "this envpool is asynchronous: drop batch_size where you make it")
    require(env.num_envs == count, f"make_envs gave {env.num_envs} environments: build {count}")
    fix = 'add metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}, or SAME_STEP'
    require(reset_mode(env) in ("NextStep", "SameStep"), f"it is not known how it resets: {fix}")
    for name, kind in ("obs_rms", "NormalizeObservation"), ("return_rms", "NormalizeReward"):
        found = has_attribute(env, name)
        require(not found, f"{kind} would falsify the scores: drop it, as the agent normalises")
    if isinstance(env.unwrapped, gym.vector.SyncVectorEnv):
        distinct = {id(single.unwrapped) for single in env.unwrapped.envs}
        require(len(distinct) == count, "the environments share one object: build each its own")
    if type(env.unwrapped).__name__ == "AtariVectorEnv":  # only its spec tells whether it clips
        is_clipped = env.spec is None or env.spec.kwargs.get("reward_clipping", True)
        game = env.spec.name if env.spec else "GAME"
        fix = f"use envpool's {game}-v5, or set reward_clipping false in --env-kwargs or make_vec"
        require(not is_clipped, f"ale-py clips its rewards, which would falsify the scores: {fix}")
    return config


def reset_mode(env: Any) -> object:
    # Before Gymnasium 1.4, vectors of one class share their metadata, so ask the vector first.
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    return getattr(mode, "value", mode)


def has_attribute(env: Any, name: str) -> bool:
    """Whether the vector, one of its wrappers or one of its single environments has it."""
    if isinstance(env, gym.vector.VectorWrapper):
        return hasattr(env, name) or has_attribute(env.env, name)
    return hasattr(env, name) or any(ask_each(env, "has_wrapper_attr", name))


def ask_each(env: Any, method: str, *arguments: object) -> Any:
    """Call each of the single environments, in a vector that is made of such."""
    return env.unwrapped.call(method, *arguments) if is_made_of_singles(env.unwrapped) else ()


def is_made_of_singles(env: Any) -> bool:
    return isinstance(env, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)


def build_envs(args: Args, num_envs: int, seed: int, stagger: bool = False, **options: Any) -> Any:
    """The vector environment that `args.env_id` and `args.env_kwargs` name."""
    family = family_of(args, None)
    options = FAMILY_OPTIONS.get(family, {}) | args.env_kwargs | options
    check_family(args.env_id, family, options)
    with explained(f"cannot build {args.env_id}", "check --env-id and --env-kwargs"):
        if family:
            return EnvPool(args.env_id, num_envs, seed, stagger, options)
        if "" not in sys.path:
            sys.path.append("")  # the module may be in the working folder
        return gym.make_vec(args.env_id, num_envs, **options)


def check_family(env_id: str, family: str, options: Info) -> None:
    """Refuse those of envpool's tasks whose scores would mislead."""
    # By default envpool pays for health and for kills, and only if the scenario reports them.
    pays_for_goal = env_id.startswith(("D1Basic", "D2Nav", "HealthGathering", "Deathmatch"))
    if family == "vizdoom" and not (pays_for_goal or "reward_config" in options):
        fix = "give --env-kwargs reward_config, and a cfg_path that lists the variables in it"
        raise RunError(f"envpool's reward does not pay for the goal of {env_id}: {fix}")
    if family in ("jumanji", "highway", "myosuite") and ignores_its_seed(env_id):
        fix = "install envpool 1.2.7 or later, which needs Python 3.12"
        raise RunError(f"in envpool 1.2.5, every episode of {env_id} starts alike: {fix}")


@cache
def ignores_its_seed(env_id: str) -> bool:
    import envpool

    if envpool.__version__ != "1.2.5":
        return False
    with explained(f"cannot build {env_id}", "check --env-id"):
        obs, _ = envpool.make_gymnasium(env_id, num_envs=8).reset()
    return all((x == x[0]).all() for x in optree.tree_leaves(obs))


def family_of(args: Args, make_envs: MakeEnvs) -> str:
    """The task's family in envpool, such as "atari", or "" if it is not one of envpool's."""
    if make_envs or ":" in args.env_id:
        return ""
    # envpool is slow to import, and other tasks do without it.
    # Importing all of it first reports a failure that has left its registry half filled.
    with explained("envpool cannot be loaded", "reinstall it, or free some memory"):
        import envpool  # noqa: F401
        from envpool.registration import registry

    if args.env_id not in registry.specs:
        near = difflib.get_close_matches(args.env_id.replace("NoFrameskip", ""), registry.specs)
        near += [f"gymnasium:{args.env_id}"] if args.env_id in gym.registry else []
        fix = f"did you mean {' or '.join(near)}?" if near else "see envpool.list_all_envs()."
        raise RunError(f"envpool has no task {args.env_id!r}: {fix} Name your own module:Name-v0")
    return registry.specs[args.env_id][0].rpartition(".")[2]


class EnvPool(gym.vector.VectorEnv):
    """One of envpool's tasks. On many cores it has several queues, as one would hold threads up."""

    is_async = False  # `check_env` knows envpool's environments by this attribute

    def __init__(self, env_id: str, num_envs: int, seed: int, stagger: bool, options: Info):
        import envpool

        count = 1  # a slow simulator does not crowd its queue
        threads = min(cores(), num_envs)
        if num_envs >= 256 and "mujoco" not in envpool.registration.registry.specs[env_id][0]:
            half = math.ceil(cores() / 2)  # the other half is for the other `Envs`
            count = min(half, num_envs // 256)  # so many spread the cost of calling a pool
            threads = math.ceil(half / count)
        self.num_envs = num_envs
        self.pools = []
        self.shares = []  # each pool's slice of the environments
        for ids in np.array_split(np.arange(num_envs), count):
            sizes = dict(num_envs=len(ids), batch_size=len(ids), seed=seed + int(ids[0]))
            pool = envpool.make_gymnasium(env_id, **sizes, **{"num_threads": threads} | options)
            self.pools.append(pool)
            self.shares.append(slice(ids[0], ids[-1] + 1))
        with warnings.catch_warnings(action="ignore"):  # Gymnasium's, on envpool's float64 bounds
            self.single_observation_space = pool.observation_space
            self.single_action_space = pool.action_space
        self.metadata = pool.metadata
        self.config = pool.config
        can_stagger = stagger and reset_mode(self) == "NextStep"
        self.stagger_limit = envpool_time_limit(self.config) if can_stagger else 0

    def reset(self, **_: object) -> Any:
        self.stagger = Stagger(self.num_envs, self.stagger_limit)
        return joined([pool.reset() for pool in self.pools])

    def step(self, actions: np.ndarray) -> Any:
        self.send(actions)
        return self.recv()

    def send(self, actions: np.ndarray) -> None:
        players = len(actions) // self.num_envs  # each player of a game has an action
        for pool, share in zip(self.pools, self.shares, strict=True):
            pool.send(actions[share.start * players : share.stop * players])

    def recv(self) -> Any:
        obs, reward, terminated, truncated, info = joined([pool.recv() for pool in self.pools])
        cut = self.stagger.cut
        if cut.any():  # they spend this step on their reset
            firsts = []
            for pool, share in zip(self.pools, self.shares, strict=True):
                if cut[share].any():
                    firsts.append(pool.reset(np.int32(np.flatnonzero(cut[share]))))
            stale = optree.tree_leaves((obs, info))
            for x, first in zip(stale, optree.tree_leaves(joined(firsts)), strict=True):
                x[cut] = first
        truncated = truncated | self.stagger.step(terminated | truncated, info)
        return obs, reward, terminated, truncated, info

    def render(self) -> Any:
        return self.pools[0].render()

    def close_extras(self, **_: object) -> None:
        self.pools.clear()  # only deleting a pool frees it


class Stagger:
    """Episodes of one length would run in step, and a batch would see only one moment of them.

    So environment i has one episode truncated after (i % 16) / 16 of that length; or none, if that
    is 0. Short episodes need no such help. An episode that is cut, or ends sooner, is not logged.
    """

    def __init__(self, count: int, length: int):
        self.steps_to_cut = np.arange(count) % 16 * (length if length >= 32 else 0) // 16
        self.cut = np.zeros(count, bool)  # who was cut by the last step

    def step(self, ended: np.ndarray, info: Info) -> np.ndarray:
        """Count a step, and return whose episode to truncate now."""
        info["past_stagger"] = self.steps_to_cut <= 0
        self.steps_to_cut[ended] = 0
        self.cut = self.steps_to_cut == 1
        self.steps_to_cut -= 1
        return self.cut


def envpool_time_limit(config: Info) -> int:
    limit = config["max_episode_steps"]
    return 0 if limit == 2**31 - 1 else limit  # that is envpool's number for no limit


def joined(batches: list) -> Any:
    """Concatenate batches that are nested alike."""
    return optree.tree_map(lambda *x: np.concatenate(x), *batches) if batches[1:] else batches[0]


# ---- Observations, the trained agent and its evaluation ------------------------------------------


@dataclasses.dataclass
class Task:
    """What an agent must know of its environment. It sees each observation as one flat row."""

    # An observation has one part, or one for each key of a Dict. A part's field has the keys that
    # lead to it, and the range of its values if it is to be one-hot, as in (["day"], [1, 8]).
    fields: list[tuple[list, list[int]]]
    shapes: list[list[int]]  # of each part
    images: list[Info]  # the parts that are images, each as the arguments of `NatureCNN`
    obs_size: int  # numbers in a row
    actions: Info  # the action space, as the arguments of `Actions`

    def __post_init__(self) -> None:
        self.pixels = [image["low"].numel() for image in self.images]
        self.vector_size = self.obs_size - sum(self.pixels)

    @classmethod
    def from_saved(cls, saved: Info) -> Any:
        return cls(*(saved[field.name] for field in dataclasses.fields(cls)))

    def parts(self, obs: Any) -> list[Tensor]:
        """The arrays in one observation, or in a batch of them, as tensors."""
        parts = []
        for keys, _ in self.fields:
            x = obs
            try:
                for key in keys:
                    x = x[key]
            except (LookupError, TypeError):
                raise RunError(f"an observation lacks a part: give it obs{keys}") from None
            if not isinstance(x, Tensor):
                is_bytes = getattr(x, "dtype", None) == np.uint8
                x = torch.from_numpy(np.array(x, np.uint8 if is_bytes else np.float32, order="C"))
            parts.append(x)
        return parts

    def is_batch(self, parts: list[Tensor]) -> bool:
        shapes = [list(x.shape) for x in parts]
        if self.shapes not in (shapes, [shape[1:] for shape in shapes]):
            raise RunError(f"an observation has shapes {shapes}: give {self.shapes}, or a batch")
        return shapes != self.shapes

    def check_values(self, parts: list[Tensor]) -> None:
        """Refuse values that their space does not allow, and that would be misread in silence."""
        for x, image in zip(parts, self.images, strict=False):
            is_scaled = image["low"].dtype == torch.uint8 and (x % 1).any()
            require(
                not is_scaled, "an image has fractions, but its space is uint8: do not scale it"
            )
        for x, (keys, one_hot_range) in zip(parts, self.fields, strict=True):
            if one_hot_range:
                first, stop = one_hot_range
                fits = ((first <= x) & (x < stop) & (x % 1 == 0)).all()
                require(fits, f"obs{keys or ''} must hold whole numbers from {first} to {stop - 1}")

    def columns(self, parts: list[Tensor]) -> list[Tensor]:
        """What each part of a batch adds to the rows. An image of bytes stays in bytes."""
        columns: list[Tensor] = []
        for i, (x, (_, one_hot_range)) in enumerate(zip(parts, self.fields, strict=True)):
            if one_hot_range:
                x = x[..., None] == torch.arange(*one_hot_range, device=x.device)
            is_image_of_bytes = i < len(self.images) and x.dtype == torch.uint8  # images come first
            if not is_image_of_bytes and x.dtype != torch.float32:
                x = x.float()
            columns.append(x if x.ndim == 2 else x.reshape(x.shape[0], math.prod(x.shape[1:])))
        return columns

    def split(self, rows: Tensor) -> tuple[list[Tensor], Tensor]:
        """The images in these rows, and the vector that follows them."""
        if not self.images:
            return [], rows.float()
        *images, vector = rows.split([*self.pixels, self.vector_size], dim=-1)
        return images, vector.float()

    def kept_as(self, saved: Task) -> Task:
        """The layout that a saved network was made for, if it has the same spaces as this."""
        same_actions = all(np.array_equal(x, saved.actions[key]) for key, x in self.actions.items())
        same_parts = sorted(map(str, self.fields)) == sorted(map(str, saved.fields))
        is_same = same_actions and same_parts and self.obs_size == saved.obs_size
        require(is_same, "the run's network has other spaces: keep to those of its environment")
        return saved


def side_by_side(columns: list[Tensor]) -> Tensor:
    return torch.cat(columns, dim=1) if columns[1:] else columns[0]


def lay_out(parts: list[tuple[list, Any]], actions: Info) -> Task:
    """Put the parts of an observation space, each given with its keys, side by side in a row."""
    fields, shapes, images, size = [], [], [], 0
    for keys, space in parts:
        one_hot = []  # the range of a part whose values are names, and not amounts
        if isinstance(space, Discrete | MultiDiscrete):
            counts = space.n if isinstance(space, Discrete) else space.nvec
            one_hot = [int(np.min(space.start)), int(np.max(np.int64(space.start) + counts))]
        if is_image(space):
            low, high = torch.tensor(space.low), torch.tensor(space.high)
            images.append(dict(low=low, high=high, squash=not space.is_bounded()))
        fields.append((keys, one_hot))
        shapes.append([int(n) for n in space.shape])
        size += math.prod(shapes[-1]) * (one_hot[1] - one_hot[0] if one_hot else 1)
    return Task(fields, shapes, images, size, actions)


def is_image(space: Any) -> bool:
    """Whether it holds bytes or has channels, and is large enough for the convolutions."""
    if not isinstance(space, Box) or len(space.shape) < (2 if space.dtype == np.uint8 else 3):
        return False
    axis = height_axis(space.shape)
    return min(space.shape[axis : axis + 2]) >= 36


class Agent(nn.Module):
    """The policy, for raw observations: a batch of them, or a single one."""

    def __init__(self, networks: ActorCritic):
        super().__init__()
        self.networks = networks
        self.task = networks.task

    def forward(self, obs: Any, sample: bool = False) -> Tensor:
        """The deterministic actions, ready for the environment."""
        rows, is_batch = self.rows(obs, self.task)
        action = self.act(rows, sample)
        return action if is_batch else action[0]

    def sample(self, obs: Any) -> Tensor:
        """Actions drawn from the policy, ready for the environment."""
        return self(obs, sample=True)

    def act(self, rows: Tensor, sample: bool) -> Tensor:
        policy = self.policy(rows)
        action = policy.sample() if sample else policy.deterministic()
        return self.networks.actor.actions.for_env(action)

    def policy(self, rows: Tensor) -> Policy:
        networks = self.networks
        return networks.actor(networks.encode(rows.to(networks.device)))

    def rows(self, obs: Any, task: Task) -> tuple[Tensor, bool]:
        """The observations as rows, and whether they came as a batch."""
        parts = task.parts(obs)
        is_batch = task.is_batch(parts)
        rows = side_by_side(task.columns([x if is_batch else x.unsqueeze(0) for x in parts]))
        if not torch.compiler.is_compiling():  # an export cannot look at values
            has_nan = not rows.equal(rows)  # only NaN differs from itself
            require(not has_nan, "an observation holds NaN: check where it comes from")
            task.check_values(parts)
        return rows, is_batch


def evaluation_is_due(args: Args, step: int) -> bool:
    every = args.eval_every or args.total_timesteps / 5
    before = step - args.num_envs * args.num_steps
    return before // every < step // every and step < args.total_timesteps


@torch_threads(1)
def evaluate(agent: Agent, open_envs: Callable, args: Args, short: bool = False) -> Info:
    """Score the deterministic actions. Sampled ones may do better, and from images often do."""
    count = min(args.eval_episodes, 10) if short else args.eval_episodes
    if not count:
        return {}
    if agent.task.images:  # small networks act sooner on a CPU
        agent.to(pick_device(args))
    episodes = play_episodes(agent.eval(), open_envs, args, count, sample=False)
    scores: Info = dict(eval_episodes=count, eval_episodes_cut=int(sum(episodes.pop("cut"))))
    scores |= {f"eval_{name}_mean": sum(x) / count for name, x in episodes.items()}
    scores["eval_return_std"] = float(np.std(episodes["return"]))
    if agent.task.images or not short:
        count = count if agent.task.images else math.ceil(count / 4)
        sampled = play_episodes(agent, open_envs, args, count, sample=True)
        scores["eval_sampled_return_mean"] = float(np.mean(sampled["return"]))
    return scores


@torch.no_grad()
def play_episodes(agent: Agent, open_envs: Callable, args: Args, count: int, sample: bool) -> Info:
    """Play one episode in each of `count` new environments.

    To take the first `count` episodes that end, from fewer environments, would favour short ones.
    """
    episodes: Info = defaultdict(list)
    while missing := count - len(episodes["cut"]):
        with (
            seeded(args.seed, EVALUATION, count - missing) as seed,
            closing(open_envs(min(missing, args.num_envs), seed)) as envs,
        ):
            first: Info = {}  # the sums of the episodes that count
            playing = np.arange(len(envs.obs)) < missing
            for _ in range(max(STEP_LIMIT, envs.time_limit())):
                _, vector = agent.task.split(envs.obs)
                sound = vector.isfinite().all(dim=1).numpy(force=True) | envs.resetting
                envs.send(agent.act(envs.obs, sample))
                envs.recv()
                for name, x in envs.current_episode.items():
                    first[name] = np.where(playing, x, first.get(name, 0))
                sound &= np.isfinite(first["return"])
                require(sound.all(), "an evaluation got NaN or infinity: check the environment")
                playing &= ~envs.ended
                if not playing.any():
                    break
        for name, x in (first | {"cut": playing}).items():
            episodes[name] += x[:missing].tolist()
    return episodes


# ---- Checkpoints ---------------------------------------------------------------------------------

FORMAT = 5
CHECKPOINT_SECONDS = 180
# What it takes to read NumPy's numbers, which the oldest checkpoints may hold.
NUMPY_NUMBERS: list = [np.int64(0).__reduce__()[0], np.dtype]
NUMPY_NUMBERS += [type(np.dtype(code)) for code in "bhilqefd"]
# Earlier checkpoints lack this state. With these values their agents act and learn as they did.
ADDED_LATER = {
    "networks.actor.actions.lowest": -math.inf,
    "networks.actor.actions.highest": math.inf,
    "networks.rewards.sums": 0,
    "networks.rewards.have_varied": False,
    "networks.rewards.lengths_differ": True,
}


def load_agent(run_dir: str | Path) -> Agent:
    """The agent saved in a run's folder, or in a checkpoint, on the CPU. Builds no environment."""
    return restore_agent(read_plain_checkpoint(run_dir)).eval().requires_grad_(False)


def build_agent(args: Args, task: Info) -> Agent:
    return Agent(ActorCritic(args, Task.from_saved(task), Actions(task["actions"])))


def restore_agent(checkpoint: Info, build: Callable = build_agent) -> Agent:
    """The checkpoint's agent. At step 0, a weight that is not in it gets its first random value."""
    args = Args()
    vars(args).update(checkpoint["args"])
    with seeded(args.seed, WEIGHTS):
        agent = build(args, checkpoint["task"])
    state = agent.state_dict()
    defaults = dict(state) if checkpoint["global_step"] == 0 else {}
    if checkpoint["agent"]:
        for name in ADDED_LATER.keys() & state.keys():
            defaults[name] = torch.full_like(state[name], ADDED_LATER[name])
    differs = f"the saved network differs: use the code that trained it, alone or with {RUNNER}"
    try:
        agent.load_state_dict(defaults | checkpoint["agent"])
    except RuntimeError as error:
        raise RunError(differs) from error
    if checkpoint.get("fingerprint") is not None:
        for right, found in zip(checkpoint["fingerprint"], fingerprint(agent), strict=False):
            if found.dist(right) > 0.02 * right.norm() + 1e-3:  # more than any rounding
                raise RunError(differs)
    return agent.train()


@torch.no_grad()
def fingerprint(agent: Agent) -> Tensor:
    """The outputs for fixed inputs. Loading compares them, to notice that the code has changed."""
    numbers = torch.arange(8 * agent.task.obs_size, device="cpu")
    rows = (numbers * 37 % 101).view(8, -1)  # arbitrary, but the same on every machine
    with seeded(0):  # a layer may draw noise
        policy, value = agent.eval().networks(rows.float())
    action = policy.deterministic()
    return torch.stack([value, policy.log_prob(torch.zeros_like(action)), policy.log_prob(action)])


def restore_optimizer(saved: Info, networks: ActorCritic, args: Args) -> tuple[Optimizer, Schedule]:
    optimizer = Optimizer(networks, args)
    optimizer.load_state_dict(saved["optimizer"] or optimizer.state_dict())
    optimizer.split_above = saved["split_above"]
    optimizer.newton_schulz_steps = saved["newton_schulz_steps"]
    return optimizer, Schedule(saved["global_step"], saved["lr_scale"])


def check_finite(numbers: Info, rollout: Rollout, step: int) -> None:
    if not math.isfinite(sum(numbers.values())):
        inputs = rollout.obs, rollout.reward, rollout.target
        are_sound = all(x[rollout.valid].isfinite().all() for x in inputs)
        cause = "the loss: lower --learning-rate" if are_sound else "the environment: check it"
        raise RunError(f"step {step}: NaN or infinity from {cause}. This was not saved")


def snapshot(agent: Agent, optimizer: Optimizer, schedule: Schedule) -> Info:
    """What training changes in a checkpoint, copied to the CPU."""
    state = optree.tree_map(
        lambda x: x.to("cpu", copy=True, non_blocking=True) if isinstance(x, Tensor) else x,
        dict(agent=agent.state_dict(), optimizer=optimizer.state_dict()),
    )
    if agent.networks.device.type == "cuda":
        torch.cuda.synchronize()  # one wait for all the copies
    weights = torch.cat([x.flatten() for x in state["agent"].values()])
    require(not weights.isnan().any(), f"step {schedule.step}: a weight is NaN. This was not saved")
    return state | dict(global_step=schedule.step, lr_scale=schedule.lr_scale, fingerprint=None)


def write_checkpoint(checkpoint: Info, path: Path, build: Callable = build_agent) -> None:
    data = io.BytesIO()
    torch.save(checkpoint | {"fingerprint": fingerprint(restore_agent(checkpoint, build))}, data)
    write_atomically(path, data.getvalue())


def write_atomically(path: Path, data: bytes) -> None:
    """Whatever happens, `path` holds either all that it held before or all of `data`."""
    with writing_to(path.parent):
        path.parent.mkdir(parents=True, exist_ok=True)
        with open(path.with_suffix(".partial"), "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file)
        os.replace(file.name, path)


def writing_to(folder: str | Path) -> Any:
    return explained(f"cannot write to {folder}", "free some space, or change --run-dir", OSError)


def checkpoint_in(source: str | Path) -> Path:
    """The file that is meant by a run's folder, or by a checkpoint's own path."""
    path = Path(source).expanduser()
    return path if path.is_file() or path.suffix == ".pt" else path / "checkpoint.pt"


def read_checkpoint(source: str | Path) -> Info:
    path = checkpoint_in(source)
    require(path.is_file(), f"there is no {path}: name the folder of an earlier run")
    try:
        with zipfile.ZipFile(path) as archive, torch.serialization.safe_globals(NUMPY_NUMBERS):
            require(not archive.testzip(), "a checksum differs")
            saved = torch.load(path, map_location="cpu", weights_only=True)
        script, version = saved["script"], int(saved["format"])
    except Exception as error:  # damaged bytes can raise almost anything
        raise RunError(f"{path} is damaged, cut short or no checkpoint: restore a copy") from error
    require(version <= FORMAT, f"{path} has the newer format {version}: update {SCRIPT}.py")
    require(script == SCRIPT, f"{path} was saved by {script}.py: open it with that script")
    for name in "counts", "start", "strides":  # format 4 kept these among the weights too
        saved["agent"].pop(f"networks.actor.actions.{name}", None)
    if "gain" in saved:  # the earlier formats' name for it
        saved["lr_scale"] = saved.pop("gain")
    return saved


def read_plain_checkpoint(source: str | Path) -> Info:
    saved = read_checkpoint(source)
    leave_to_runner(saved["format"] < 4 or saved["split_above"] == math.inf, "the run is old")
    task = saved["task"]
    nested = any(len(keys) > 1 or keys == [0] for keys, _ in task["fields"])
    leave_to_runner(nested or any(task.get("unseen", ())), "the run has nested or hidden parts")
    leave_to_runner(task["images"] and task["fields"][1:], "the run has more beside its image")
    leave_to_runner(task["actions"].get("mask"), "the run has a mask")
    leave_to_runner(task["actions"].get("shape"), "the run's actions have several parts")
    return saved


# ---- Logs and the command line -------------------------------------------------------------------


class Report:
    """TensorBoard's curves, the progress bar and summary.json."""

    def __init__(self, args: Args, step: int):
        self.args = args
        self.step = step
        self.speeds: list[float] = []
        self.opened = self.began = time.perf_counter()  # the run, and the present iteration
        first_step = step + 1 if step else 0  # of what this run will log
        with writing_to(args.run_dir):  # purging hides what a killed run logged after its last save
            self.writer: Any = tensorboard.SummaryWriter(args.run_dir, purge_step=first_step)
        text = "".join(f"    {name} = {x!r}\n" for name, x in dataclasses.asdict(args).items())
        self.writer.add_text("hyperparameters", text, step)  # indented, so Markdown leaves it alone
        sizes = f"{args.num_envs} environments × {args.num_steps} steps"
        print(f"{args.env_id}: {sizes} on {pick_device(args)}: {args.run_dir}")
        if args.compile:
            print("compiling, which may take a minute the first time", flush=True)
        units: Info = dict(unit=" steps", unit_scale=True)
        self.bar = tqdm(total=args.total_timesteps, initial=step, disable=None, **units)

    def iteration(self, step: int, numbers: Info, pools: Sequence[Envs]) -> Info:
        """Log the algorithm's numbers, with those of the episodes and of the clock."""
        numbers = numbers | self.episode_means([pool.last_episodes() for pool in pools])
        now = time.perf_counter()
        numbers["time/env"] = sum(pool.seconds for pool in pools)
        numbers["time/policy"] = pools[-1].received_at - self.began - numbers["time/env"]
        numbers["time/update"] = now - pools[-1].received_at
        numbers["charts/SPS"] = (step - self.step) / (now - self.began)
        for pool in pools:
            pool.seconds = 0
        self.speeds.append(numbers["charts/SPS"])
        self.bar.update(step - self.step)
        if "charts/episodic_return" in numbers:
            self.bar.set_postfix_str(f"return {numbers['charts/episodic_return']:.4g}", False)
        self.step = step
        return self.write(numbers) | {"global_step": step}

    def episode_means(self, episodes: list[Info]) -> Info:
        sums = {name: np.concatenate([x[name] for x in episodes]) for name in episodes[0]}
        return {f"charts/episodic_{name}": float(x.mean()) for name, x in sums.items() if len(x)}

    def evaluation(self, scores: Info, section: str = "eval") -> Info:
        """The short evaluations all play the same episodes, and make the curves under eval/."""
        if not scores:
            return {}
        numbers = {f"{section}/episodic_return": scores["eval_return_mean"]}
        line = f"return {scores['eval_return_mean']:.5g} ± {scores['eval_return_std']:.3g}"
        line += f" over {scores['eval_episodes']} episodes"
        if scores["eval_episodes_cut"]:
            line += f", of which {scores['eval_episodes_cut']} did not end and were cut"
        if "eval_sampled_return_mean" in scores:
            numbers[f"{section}/sampled_return"] = scores["eval_sampled_return_mean"]
            line += f"; {scores['eval_sampled_return_mean']:.5g} with sampled actions"
        tqdm.write(f"evaluation at step {self.step:,}: {line}")
        return self.write(numbers)

    def last_evaluation(self, scores: Info, untrained: Info) -> None:
        """End the curves, and say so if training has made the policy clearly worse."""
        self.evaluation(scores)
        if not (scores and untrained):
            return
        before, after = untrained["eval_return_mean"], scores["eval_return_mean"]
        spread = math.hypot(untrained["eval_return_std"], scores["eval_return_std"])
        if before - after > 2 * spread / math.sqrt(scores["eval_episodes"]):
            tqdm.write(
                f"warning: the return has fallen, from {before:.5g} at step 0 to {after:.5g}"
            )
            tqdm.write(f"likely causes: {LIKELY_CAUSES}")

    def write(self, numbers: Info, other_charts: Sequence = ()) -> Info:
        summary = tensorboard.summary.Summary(value=other_charts)  # one event is faster than many
        for tag, x in numbers.items():
            summary.value.add(tag=tag, simple_value=x)
        # If a signal broke into the writer's queue, closing the writer could wait for ever.
        with writing_to(self.args.run_dir), signals_postponed("SIGINT SIGTERM SIGHUP"):
            self.writer.file_writer.add_summary(summary, self.step)
        return numbers

    def summary(self, scores: Info, settings: Info) -> Info:
        self.bar.close()
        self.evaluation(scores, section="final")
        speed = harmonic_mean(self.speeds[1:] or self.speeds)  # the first iteration compiles
        print(f"{self.step:,} steps, at {speed:,.0f} steps/s")
        summary = dict(scores, global_step=self.step, steps_per_second=speed, args=settings)
        summary |= dict(seconds=time.perf_counter() - self.opened, device=pick_device(self.args))
        text = json.dumps(summary, indent=2)
        write_atomically(Path(self.args.run_dir, "summary.json"), text.encode())
        return json.loads(text)

    def close(self) -> None:
        self.bar.close()
        with writing_to(self.args.run_dir):
            self.writer.close()


def main() -> None:
    with command_line():
        flags = flags_in(sys.argv[1:])
        for flag in map(flag_of, ["script", *RUNNER_SETTINGS]):
            leave_to_runner(flag in flags, f"you gave {flag}")
        require(flags.count("--env-kwargs") < 2, "--env-kwargs came twice: give all pairs at once")
        train(parse(sys.argv[1:]))


@contextmanager
def command_line() -> Iterator[None]:
    """Bad input ends the program with one line, and Ctrl-C with none. Any run is saved by then."""
    tune_process()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    try:
        yield
    except RunError as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:  # nobody reads the output any more, as after `| head`
        sys.stdout = None  # or Python would try to flush it again
        sys.exit(141)
    except KeyboardInterrupt:
        sys.exit(130)


def tune_process() -> None:
    """Settings for a whole process, which `train` therefore leaves to its caller."""
    logging.getLogger("torch.utils.cpp_extension").setLevel("ERROR")  # it warns of having no CUDA
    with suppress(AttributeError):  # a pipe on Windows cannot show γ
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    gc.set_threshold(100_000)  # loading the compiler makes millions of objects, and little garbage
    with suppress(AttributeError, OSError, TypeError):
        # glibc would hand each minibatch's temporaries back to the kernel, and fault them in again.
        ctypes.CDLL(None).mallopt(-1, 2**30)  # M_TRIM_THRESHOLD
        ctypes.CDLL(None).mallopt(-4, 0)  # M_MMAP_MAX


def parse(words: Sequence[str], kind: type[Args] = Args) -> Any:
    """The settings that these words of a command line name."""
    readers = {int: parse_number, float: parse_number, Any: parse_value}
    rules = tyro.constructors.ConstructorRegistry()

    @rules.primitive_rule
    def read_as_people_type(field: Any) -> Any:
        if field.type not in readers:
            return None
        return tyro.constructors.PrimitiveConstructorSpec(
            nargs=1,
            metavar="VALUE",
            instance_from_str=lambda words: readers[field.type](words[0]),
            is_instance=np.isscalar,
            str_from_instance=lambda value: [str(value)],
        )

    values = dataclasses.asdict(tyro.cli(kind, args=words, registry=rules))
    typed = flags_in(words)
    names = [name for name in values if flag_of(name) in typed or flag_of(f"no_{name}") in typed]
    return kind(**{name: values[name] for name in names})


def flags_in(words: Sequence[str]) -> list[str]:
    return [word.partition("=")[0].replace("_", "-") for word in words if word.startswith("--")]


def parse_number(text: str) -> Any:
    """Text such as 1e6, 1_000_000 or 1M becomes its number. Other text stays as it is."""
    power = dict(k="e3", m="e6", b="e9").get(text.strip()[-1:].lower())
    number = parse_value(text.strip()[:-1] + power if power else text)
    return number if type(number) in (int, float) else text


def parse_value(text: str) -> Any:
    """The value that a word on the command line stands for."""
    text = text.strip()
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):  # 1e3 is a whole number, and 1000.0 is not
        number = float(text)
        return int(number) if "e" in text.lower() and number.is_integer() else number
    if text.startswith(("[", "(", "{", "'", '"')):
        for read in ast.literal_eval, json.loads:
            with suppress(ValueError, SyntaxError, TypeError):
                return read(text)
    words = dict(true=True, yes=True, on=True, false=False, no=False, off=False, none=None)
    return words.get(text.lower(), text)


if __name__ == "__main__":
    main()
