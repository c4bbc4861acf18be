"""PPO for discrete actions, on thousands of envpool environments, in one file.

python ppo_discrete.py                              # CartPole-v1
python ppo_discrete.py --env-id Pong-v5             # any task with discrete actions
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, dataclass, field, replace
from functools import cache, partial, reduce
from itertools import accumulate, chain, filterfalse, islice, pairwise
from math import ceil, gcd, inf, isfinite, isnan, nan, prod
from typing import Annotated, Any, Literal, NamedTuple, Protocol, TypeAlias, TypeVar, get_type_hints

import torch
import torch.distributed as dist
from torch import Tensor, autocast, cat, get_num_threads, nn, set_num_threads, stack, tensor, zeros
from torch.nn import Buffer, Module, Sequential
from torch.nn.functional import linear, pad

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
# Part 1 is the loop, then each step. It is all that you need to learn PPO, or to change a loss.
# Part 2, Components, is what they call: the networks, the optimiser and the normalisers.
# Part 3, Running, is defaults, speed, environments, evaluation, checkpoints and logs.


@dataclass(kw_only=True)
class Args:
    """Train a policy with PPO. Images and a few tasks have other defaults: see `default_table`."""

    # Each field is a flag, such as --clip-coef. A type such as Weight is a number with a range.
    total_timesteps: Positive = 5e6  # environment steps, rounded up to whole batches
    clip_coef: Weight = 0.2  # ε: stop pushing an action once its ratio is beyond 1 ± ε
    norm_adv: bool = True  # standardise each batch's advantages, to mean 0 and deviation 1
    max_grad_norm: Positive = 1.0  # a network's gradient is shortened to at most this length
    anneal_lr: bool = True  # lower the learning rate linearly to 0

    # <<< Only in this script, down to >>>. An Auto field left at None gets the task's default.
    env_id: Auto[Name] = None  # envpool's name, or module:Name-v0 for Gymnasium. Default: CartPole
    num_envs: Auto[Count] = None  # environments that play in parallel. Default: 1024
    num_steps: Auto[Count] = None  # steps per environment in a batch. Default: 8192 ÷ num_envs
    update_epochs: Auto[Count] = None  # passes over a batch. Default: 4
    num_minibatches: Auto[Count] = None  # gradient steps per pass. Default: one per 1024 samples
    hidden_sizes: Auto[Counts] = None  # widths of the networks' hidden layers. Default: 64 64
    gamma: Auto[Fraction] = None  # γ: rewards count for about 1 / (1 − γ) steps. Default: 0.995
    gae_lambda: Auto[Fraction] = None  # λ: how far ahead an action gets credit. Default: 0.95
    vf_coef: Auto[Weight] = None  # weight of the critic's loss. Default: 0.5
    ent_coef: Auto[Weight] = None  # weight of a bonus for π's randomness. Default: 0.01
    learning_rate: Auto[Weight] = None  # the optimiser's step size at the start. Default: 0.003

    # A first reading can skip from here to `ppo`.

    adaptive_kl: Auto[Weight] = None  # adapt the learning rate to this KL; 0 is off. Default: 0.02
    optimizer: Literal["adam", "muon"] = "muon"  # the rule that turns a gradient into a step
    # >>>
    algorithm: Literal["actor_critic", "importance_sampling", "ppo"] = "ppo"  # what π maximises
    target_kl: Positive | None = None  # end an update once an epoch's KL exceeds this. None: never
    clip_vloss: bool = False  # also clip V's change, at ε standard deviations of its targets

    cuda: bool = True  # use a GPU if there is one
    compile: bool = True  # run acting and learning under torch.compile
    cuda_graphs: bool = True  # with --compile on a GPU, record each step once and replay it
    bf16: bool = True  # run the hidden layers in bfloat16 on a CPU that has it
    torch_deterministic: bool = True  # ask cuDNN for reproducible convolutions

    seed: Natural = 1  # seeds the weights, the actions and the environments
    env_kwargs: Pairs = field(default_factory=dict)  # for the environment's constructor
    exp_name: Auto[str] = None  # part of the default folder's name. Default: the script's name
    run_dir: Auto[str] = None  # the run's folder. Default: a new one under runs/
    eval_episodes: Natural = 100  # episodes in the closing evaluation; 0 turns all evaluation off
    eval_every: Positive | None = None  # steps between short evaluations. None: a fifth of the run
    log_info: tuple[Name, ...] = ()  # entries of `info` to log at the end of each episode
    capture_video: bool = False  # film an episode into video.gif at the end
    resume: Name | None = None  # go on with the run in this folder; flags override its settings
    init_from: Name | None = None  # start a new run from the weights in this folder
    evaluate: Name | None = None  # score the policy in this folder, without training


@torch.no_grad()  # only `learn` needs gradients, and it turns them on
def ppo(
    args: Settings,  # an `Args` whose defaults have been filled in
    networks: ActorCritic,  # networks(obs) gives π(·|s) and V(s)
    optimizer: Optimizer,
    pools: Sequence[Pool],  # each is a set of environments that step together
    fast: Fast = lambda function: function,  # fast(f) does what f does, but compiled
    step: int = 0,  # environment steps so far
    rate_factor: float = 1.0,  # multiplies the learning rate
) -> Iterator[Iteration]:
    """The training loop. It yields after each iteration, so that its caller can log and save."""
    # The rollout holds one batch of play. It is allocated once, on the networks' device.
    rollout, groups = allocate(networks, pools, args.num_steps)  # a group wraps a pool
    args = TensorSettings(args, rollout.reward)  # a coefficient can change without recompiling
    schedule = Schedule(args, optimizer, step, rate_factor)  # sets the learning rate
    while step < args.total_timesteps:
        collect(networks, groups, rollout, fast)  # 1. play π, which from here on is π_old
        fast(estimate_advantages)(rollout, args)  # 2. judge each action
        kl, log = update(networks, optimizer, rollout, args, fast)  # 3. move π, but not far

        step += args.num_envs * args.num_steps
        schedule.advance(step, kl)  # the next learning rate
        yield Iteration(step, schedule.factor, log, rollout)


# ---- Step 1. Collect a rollout -------------------------------------------------------------------


class Rollout(NamedTuple):
    """A batch of experience. Each tensor is (steps + 1, envs, ...), with a row for each step.

    A row is `valid` if it is a real step of play. The last row is not, nor is a step that an
    environment spends on its reset, whose obs is the ended episode's final state. Both are there
    only to give V(s') to the row before. An episode of two steps, with time running to the right:

        obs                                  s0   s1   final   s0 of the next episode
        valid                                1    1    0       1
        terminated, if it was won or lost    0    1    0       0     so s1 ignores V(final)
        terminated, if its time ran out      0    0    0       0     so s1 counts on V(final)
    """

    obs: Tensor  # s
    action: Tensor  # a
    log_prob: Tensor  # log π_old(a|s)
    value: Tensor  # V(s) when the step was played
    reward: Tensor  # r
    terminated: Tensor  # this step won or lost the game, so no more reward can come
    sign: Tensor  # 1; but −1 in a game of two if the opponent moves next, whose gain is our loss
    valid: Tensor  # other rows stay in, so that shapes never change, but they count for nothing
    advantage: Tensor  # A, how much better the action did than V(s) expected
    target: Tensor  # what V(s) should have been
    log_ratio: Tensor  # log π(a|s) / π_old(a|s), when the update last saw the row

    def flat(self) -> Rollout:
        """The same memory as one long table, in which step t of environment e is row t·envs + e."""
        return Rollout(*(x.flatten(0, 1) for x in self))


def collect(networks: ActorCritic, groups: Sequence[Group], rollout: Rollout, fast: Fast) -> None:
    """Play π in every environment, and fill the rollout. Episodes go on from the last call."""
    table = rollout.flat()
    steps = len(rollout.obs) - 1
    with torch_threads(1):  # leave the other cores to the environments
        for t in range(steps + 1):
            for group in groups:  # while π picks actions for one group, the other one steps
                action = fast(act)(networks, table, group.rows[t], group.observe(t))
                if t < steps:  # the last row is only there for its value
                    group.start_step(action)
    store_outcomes(groups, rollout)  # its reward, terminated, sign and valid


def act(networks: ActorCritic, table: Rollout, rows: Tensor, obs: Tensor) -> Tensor:
    """Sample a from π(·|s), record it in these rows of the table, and return it for the envs."""
    policy, value = networks(obs)
    action = policy.sample()
    table.obs[rows] = obs
    table.action[rows] = action
    table.log_prob[rows] = policy.log_prob(action)
    table.value[rows] = networks.value_norm.undo(value)  # from standardised units to the reward's
    return networks.actor.actions.for_env(action)


# ---- Step 2. Estimate the advantages -------------------------------------------------------------


def estimate_advantages(rollout: Rollout, args: Settings) -> None:
    """Generalised advantage estimation (arXiv:1506.02438): A[t] = δ[t] + γλ·A[t+1].

    The temporal-difference error δ is by how much one step beat V's forecast. An action also gets
    credit for later δ. A larger λ reaches further ahead, which relies less on V, but is noisier.
    """
    discount = args.gamma * rollout.sign
    # At a time limit the game could have gone on, so only a termination drops V(s').
    next_value = rollout.value.roll(-1, 0).where(~rollout.terminated, 0)
    td_error = (rollout.reward + discount * next_value - rollout.value).where(rollout.valid, 0)
    goes_on = rollout.valid & ~rollout.terminated  # the sum stops where an episode does
    decay = discount * args.gae_lambda * goes_on
    advantage = rollout.advantage  # its last row stays 0
    for t in reversed(range(len(advantage) - 1)):
        advantage[t] = td_error[t] + decay[t] * advantage[t + 1]
    rollout.target.copy_(rollout.value + advantage)  # V's label: its forecast, corrected by A
    if args.norm_adv:
        _, mean, std = moments(advantage, rollout.valid)
        advantage[:-1] = ((advantage[:-1] - mean) / std).where(std > 0, 0)


# ---- Step 3. Update the networks -----------------------------------------------------------------


def update(
    networks: ActorCritic, optimizer: Optimizer, rollout: Rollout, args: Settings, fast: Fast
) -> tuple[Tensor, Log]:
    """Learn from the rollout. Returns the KL by which π moved, and the numbers to log."""
    fast(update_value_normaliser)(networks, rollout)  # V's network works in standardised units
    if args.adaptive_kl:
        fast(set_pace)(optimizer, rollout)  # slow the actor if the advantages are only noise
    gradient_step = partial(fast(learn), networks, optimizer, rollout, args)
    for _ in range(args.update_epochs):
        minibatches = shuffled_minibatches(rollout, args.num_minibatches)
        log = fast(run_epoch)(gradient_step, minibatches)  # one step on each minibatch
        if args.target_kl and approx_kl(rollout) > args.target_kl:
            break
    fast(update_obs_normaliser)(networks, rollout, optimizer.pace)  # last, since it changes π
    return fast(summarise)(log, rollout, optimizer)


def learn(
    networks: ActorCritic,
    optimizer: Optimizer,
    rollout: Rollout,
    args: Settings,
    rows: Tensor,
    learners: Names = ("actor", "critic", "shared"),  # or one alone, on a thread of its own
) -> Log:
    """One gradient step on these rows of the rollout."""
    batch = minibatch(rollout, rows, networks.value_norm)  # standardises `value` and `target`
    losses = []
    with torch.enable_grad():
        state = networks.encode(batch.obs)  # s, as both networks read it
        if "actor" in learners:
            loss, log_ratio = actor_loss(networks.actor, state, batch, args)
            rollout.log_ratio.view(-1)[rows] = log_ratio.detach()
            losses.append(loss)
        if "critic" in learners:
            losses.append(critic_loss(networks.critic, state, batch, args))
        gradients = gradients_of_mean(losses, batch.valid, optimizer.weights, learners)
    optimizer.step({name: clip_norm(x, args.max_grad_norm) for name, x in gradients.items()})
    return log_of(losses, batch.valid)


def actor_loss(actor: Actor, state: State, batch: Rollout, args: Settings) -> tuple[Loss, Tensor]:
    """What the actor minimises, and its log ratios. Each tensor has one number per sample."""
    policy = actor(state)
    log_prob = policy.log_prob(batch.action)
    log_ratio = (log_prob - batch.log_prob).where(batch.valid, 0)
    ratio = log_ratio.exp()  # π(a|s) / π_old(a|s): how much likelier a has become
    policy_loss = -objective(log_prob, ratio, batch.advantage, args)
    entropy = policy.entropy()  # how random π is. A bonus for it keeps π exploring
    total = policy_loss - args.ent_coef * entropy
    total = total + policy.penalty(args)  # keeps continuous actions in range; 0 for discrete ones
    logged = {"policy_loss": policy_loss, "entropy": entropy}  # each gets a curve, losses/NAME
    logged["clipfrac"] = ((ratio - 1).abs() > args.clip_coef).float()  # the share beyond 1 ± ε
    return Loss(total, logged), log_ratio


def critic_loss(critic: Critic, state: State, batch: Rollout, args: Settings) -> Loss:
    """What the critic minimises: the squared error of V."""
    value = critic(state)
    value_loss = 0.5 * (value - batch.target) ** 2
    if args.clip_vloss:
        clipped = value.clamp(batch.value - args.clip_coef, batch.value + args.clip_coef)
        value_loss = torch.maximum(value_loss, 0.5 * (clipped - batch.target) ** 2)
    return Loss(args.vf_coef * value_loss, {"value_loss": value_loss})


def objective(log_prob: Tensor, ratio: Tensor, advantage: Tensor, args: Settings) -> Tensor:
    """What the actor maximises, for each sample. Each method cures a fault of the one before."""
    if args.algorithm == "actor_critic":
        # Raising A·log π makes actions with A > 0 likelier, and the others rarer. It assumes that
        # the present π chose them, which stops being true as π learns. So its default is 1 epoch.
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

Function = Callable[..., Any]
Fast = Callable[[Function], Function]  # see `accelerator`
Info = dict[str, Any]
Scalars = dict[str, float]  # by their tags in TensorBoard
Names = Sequence[str]
Sizes = Sequence[int]
Tensors = list[Tensor]
Named = dict[str, Tensor]
Weights = dict[str, Tensors]  # by their learner: "actor", "critic" or "shared"
Block = Iterator[None]  # what a `with` block is made from

# ---- The actor and the critic --------------------------------------------------------------------


class ActorCritic(Module):
    """A row of numbers for each observation in; π(·|s) and the standardised V(s) out.

    A row holds any images, then a vector. Each image goes through its encoder, and the vector is
    standardised. The actor and the critic are separate networks on top of these inputs.
    """

    bf16 = False  # whether a CPU runs the hidden layers in the faster, coarser bfloat16

    def __init__(
        self,
        obs_size: int,  # of the vector
        actions: Actions,
        hidden_sizes: Sizes,
        encoders: Sequence = (),  # one per image; each has .pixels inputs, .features outputs
        seen: slice = slice(None),  # the inputs that the actor sees; the critic sees them all
    ):
        super().__init__()
        self.obs_size = obs_size
        self.pixels = [encoder.pixels for encoder in encoders]
        self.encoders = nn.ModuleList(encoders)
        self.obs_norm = Normaliser(obs_size)
        inputs = range(sum(encoder.features for encoder in encoders) + obs_size)
        self.actor = Actor((len(inputs[seen]), *hidden_sizes), actions, seen)
        # V starts at 0, so that π does not follow the noise of a random V before the first reward.
        # With images it starts random: a head of zeros would pass no gradient to the encoder.
        self.critic = Critic((len(inputs), *hidden_sizes), gain=1 if encoders else 0)
        self.value_norm = Normaliser(1)  # so that rewards of any size are learnt alike

    @property
    def device(self) -> torch.device:
        return self.value_norm.mean.device

    def forward(self, obs: Tensor) -> tuple[Policy, Tensor]:
        state = self.encode(obs.to(self.device))
        return self.actor(state), self.critic(state)

    def encode(self, obs: Tensor) -> State:
        images = obs.tensor_split(list(accumulate(self.pixels)), 1)  # `zip` drops the vector
        vector = self.vector(obs)
        scaled = self.obs_norm(vector).clamp(-10, 10)  # no outlier may swamp the rest
        with autocast("cpu", torch.bfloat16, enabled=self.bf16):
            encoded = [encoder(x) for encoder, x in zip(self.encoders, images)]
            # Without images this is the block's only work. torch.export cannot load an empty block.
            inputs = cat((*encoded, scaled), 1)
        return State(inputs.bfloat16() if self.bf16 else inputs, vector)

    def vector(self, obs: Tensor) -> Tensor:
        """The row's vector as floats. In a uint8 row, each float is stored as its 4 raw bytes."""
        x = obs[..., sum(self.pixels) :]
        if x.dtype == torch.uint8 and self.obs_size:
            return x.clone(memory_format=torch.contiguous_format).view(torch.float32)
        return x.float()


class State(NamedTuple):
    inputs: Tensor  # each image's features, then the standardised vector
    vector: Tensor  # as it was observed. It begins with the mask of legal moves, if there is one


class Actor(Module):
    def __init__(self, sizes: Sizes, actions: Actions, seen: slice):
        super().__init__()
        self.seen = seen
        self.actions = actions
        self.layers = mlp(*sizes)
        # Small weights make π start almost the same in every state.
        self.head = layer(Linear(sizes[-1], actions.outputs), gain=0.01)

    def forward(self, state: State) -> Policy:
        features = hidden(self.layers, state.inputs[:, self.seen])
        return self.actions(self.head(features), state.vector)


class Critic(Module):
    def __init__(self, sizes: Sizes, gain: float):
        super().__init__()
        self.layers = mlp(*sizes)
        self.head = layer(Linear(sizes[-1], 1), gain)

    def forward(self, state: State) -> Tensor:
        return self.head(hidden(self.layers, state.inputs)).squeeze(1)


def hidden(layers: Module, x: Tensor) -> Tensor:
    """Run the hidden layers at the precision of their input. The heads always get float32."""
    with autocast("cpu", torch.bfloat16, enabled=x.dtype == torch.bfloat16):
        return layers(x).float()


def mlp(*sizes: int) -> Sequential:
    layers = Sequential()
    for inputs, outputs in pairwise(sizes):
        layers.extend((layer(Linear(inputs, outputs)), ACTIVATION()))
    return layers


def layer(module: Any, gain: float = math.sqrt(2)) -> Any:
    """Orthogonal weights keep a signal's size, and √2 makes up for what an activation cuts off."""
    nn.init.orthogonal_(module.weight, gain)
    nn.init.zeros_(module.bias)
    return module


class Linear(nn.Linear):
    """nn.Linear, made faster for the very few inputs or outputs that small tasks have."""

    def forward(self, x: Tensor) -> Tensor:
        if self.out_features <= 4 and torch.compiler.is_dynamo_compiling():
            # As sums it compiles to faster code: on a GPU all at once, on a CPU output by output.
            if x.is_cuda:
                return (x.unsqueeze(-2) * self.weight).sum(-1) + self.bias
            outputs = stack([(x * row).sum(-1) for row in self.weight])
            return outputs.movedim(0, -1) + self.bias
        # Storing the weights column by column gives the same result, and a faster backward pass.
        weight = self.weight.T.contiguous().T if self.in_features <= 32 else self.weight
        return linear(x, weight, self.bias)


# <<< Only in this script: the policy.
class Tanh(Module):
    def forward(self, x: Tensor) -> Tensor:
        y = x.tanh()
        if x.is_cpu and torch.compiler.is_dynamo_compiling():
            # This Padé approximant is within 1e-5, and faster. Since it overwrites y, the compiler
            # leaves out the tanh above, but keeps its gradient, 1 − y².
            z = x.detach().clamp(-6.3, 6.3)
            s = z * z
            above = (((s + 990) * s + 135135) * s + 4729725) * s + 34459425
            below = (((45 * s + 13860) * s + 945945) * s + 16216200) * s + 34459425
            y.data.copy_(z * above / below)
        return y


ACTIVATION = Tanh
HIGHEST_RATE = 0.01  # `Schedule` stops here: at higher rates one update can wreck a solved task


class Actions(Module):
    """Turns the actor's outputs into a policy, and its samples into the environment's actions."""

    def __init__(
        self,
        counts: Sizes,  # of choices in each part of an action; most tasks have one part
        start: Sizes = (0,),  # the number of each part's first choice
        shape: Sizes = (),  # of an action
        mask: str = "",  # if observations begin with the legal moves: "parts" or "joint"
        dtype: torch.dtype = torch.int64,
    ):
        super().__init__()
        # A joint mask has an entry per combination: pick one, and `for_env` splits it into parts.
        joint = mask == "joint"
        strides = [prod(counts[i + 1 :]) if joint else 1 for i in range(len(counts))]
        self.choices = [prod(counts)] if joint else counts
        self.outputs = sum(self.choices)  # how many numbers the actor must give
        self.shape = shape
        self.mask = mask
        self.dtype = dtype
        self.start = Buffer(tensor(start))
        self.counts = Buffer(tensor(counts))
        self.strides = Buffer(tensor(strides))

    def forward(self, outputs: Tensor, obs: Tensor) -> Policy:
        if self.mask:
            outputs = outputs.masked_fill(obs[:, : self.outputs] == 0, -1e9)
        if len(set(self.choices)) == 1:
            return Policy(outputs.unflatten(1, (len(self.choices), -1)))
        most = max(self.choices)  # shorter parts get more choices, of probability 0
        parts = [pad(x, (0, most - x.shape[1]), value=-1e9) for x in outputs.split(self.choices, 1)]
        return Policy(stack(parts, 1))

    def for_env(self, action: Tensor) -> Tensor:
        action = self.start + action // self.strides % self.counts
        return action.reshape(-1, *self.shape).to(self.dtype)

    def log_prob(self, policy: Policy, action: Tensor) -> Tensor:
        """Of actions as the environment takes them."""
        choice = action - self.start
        require(
            choice.equal(choice % self.counts),
            "some actions are not in the action space: check them",
        )
        choice = choice * self.strides
        return policy.log_prob(choice.unflatten(1, (len(self.choices), -1)).sum(2))

    def describe(self, policy: Policy) -> Info:
        return {"probabilities": policy.log_probs.exp().squeeze(1)}


class Policy:
    """π(·|s) for a batch of states: a softmax for each part of an action, such as move and fire."""

    def __init__(self, logits: Tensor):
        self.log_probs = logits.log_softmax(2)  # (batch, parts, choices)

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

    def penalty(self, args: Settings) -> float:
        return 0  # a softmax cannot leave its range of actions


# >>>

# ---- Settings, minibatches, gradients and logs ---------------------------------------------------


class Settings(Args):
    """`Args` once the task's defaults have taken the place of None."""

    env_id: str
    run_dir: str
    num_envs: int
    num_steps: int
    update_epochs: int
    num_minibatches: int
    hidden_sizes: Counts
    gamma: float
    gae_lambda: float
    vf_coef: float
    ent_coef: float
    learning_rate: float
    fence_coef: float  # only for continuous actions
    progress: Tensor  # inside `ppo`, it goes from 0 to 1 over the run


class TensorSettings(Settings):
    """A copy whose coefficients are tensors, which compiled code reads at every call.

    They get the type and the device of `like`.
    """

    def __init__(self, args: Args, like: Tensor):
        self.progress = like.new_zeros(())
        for name, value in asdict(args).items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        varies = name.endswith("_coef") or name in ("gamma", "gae_lambda", "max_grad_norm")
        if varies and value is not None:
            value = self.progress.clone().fill_(value)
        vars(self)[name] = value


def shuffled_minibatches(rollout: Rollout, count: int) -> Tensors:
    """Shuffled row numbers in equal parts, padded with a row that is never valid."""
    samples = rollout.valid[:-1].numel()
    size = ceil(samples / count)
    return torch.randperm(size * count, device=rollout.obs.device).clamp(max=samples).split(size)


def run_epoch(gradient_step: Function, minibatches: Tensors) -> Log:
    """Learn from each minibatch in turn. In a compiled run, `FastEpoch` takes its place."""
    return added_up([gradient_step(rows) for rows in minibatches])


def minibatch(rollout: Rollout, rows: Tensor, value_norm: Normaliser) -> Rollout:
    """These rows, with V and its target standardised as the critic's output is."""
    batch = Rollout(*(x.index_select(0, rows) for x in rollout.flat()))
    batch = batch._replace(value=value_norm(batch.value), target=value_norm(batch.target))
    # Rows that are not valid may hold NaN, which would survive a weight of 0, so they are zeroed.
    unused = ~batch.valid
    for x in batch:
        x.transpose(0, -1).masked_fill_(unused, 0)  # a mask lines up with the last axis
    return batch


class Loss(NamedTuple):
    total: Tensor  # to minimise
    logged: Named  # only for the curves: training does not depend on it


def gradients_of_mean(
    losses: list[Loss], valid: Tensor, weights: Weights, learners: Names
) -> Named:
    """For each learner, the gradient of the valid rows' mean loss, as one long vector."""
    # expand_as refuses a loss that has neither one number for each row nor one for all.
    total: Any = sum(loss.total.expand_as(valid).where(valid, 0).sum() for loss in losses)
    weights = {name: x for name, x in weights.items() if name in learners}
    # A weight that the losses do not use gets a gradient of 0.
    gradients = torch.autograd.grad(total, list(chain(*weights.values())), materialize_grads=True)
    mean = mean_over_valid(cat([x.detach().flatten() for x in gradients]), valid)
    return dict(zip(weights, mean.split(list(map(size_of, weights.values())))))


def size_of(weights: Iterable[Tensor]) -> int:
    return sum(map(torch.numel, weights))


def clip_norm(gradient: Tensor, longest: float) -> Tensor:
    return gradient * (longest / (gradient.norm() + 1e-6)).clamp(max=1)


def mean_over_valid(sums: Tensor, valid: Tensor) -> Tensor:
    """Divide sums by the number of valid rows. Under torchrun, one exchange adds up both."""
    summed = sum_over_processes(cat((sums, valid.sum()[None])))
    return summed[:-1] / summed[-1].clamp(min=1)


def sum_over_processes(x: Tensor) -> Tensor:
    """x, or its sum over all processes if several train together under torchrun."""
    if dist.get_pg_count():  # the processes form a group, which torch names "0"
        # Compiled code gets the name: given the group itself, it would never let go of it.
        name: Any = "0" if torch.compiler.is_dynamo_compiling() else None
        dist.all_reduce(x, group=name)
    return x


class Log(NamedTuple):
    """Named numbers. They share one tensor, so that a GPU hands them over in one read."""

    names: list[str]
    values: Tensor


def log_of(losses: list[Loss], valid: Tensor) -> Log:
    """Each logged value's sum over the valid rows."""
    logged = {name: x for loss in losses for name, x in loss.logged.items()}
    # `valid` goes first and is dropped again, since there may be nothing else to stack.
    table = stack((valid.float(), *(x.expand_as(valid) for x in logged.values())))[1:]
    return Log([f"losses/{name}" for name in logged], table.where(valid, 0).sum(1))


def added_up(logs: list[Log]) -> Log:
    return Log(logs[0].names, stack([log.values for log in logs]).sum(0))


def approx_kl(rollout: Rollout) -> Tensor:
    """How far π has moved, by the mean of ratio − 1 − log ratio (joschu.net/blog/kl-approx)."""
    terms = rollout.log_ratio.expm1() - rollout.log_ratio  # 0 in rows that are not valid
    return mean_over_valid(terms.sum()[None], rollout.valid)[0]


def summarise(epoch: Log, rollout: Rollout, optimizer: Optimizer) -> tuple[Tensor, Log]:
    """The KL, and a log of the last epoch's mean losses and of the rollout."""
    kl = approx_kl(rollout)
    columns = rollout.reward, rollout.log_ratio, rollout.target, rollout.target - rollout.value
    _, mean, std = moments(stack(columns, 2), rollout.valid)
    more = {
        "charts/learning_rate": optimizer.learning_rate,
        "charts/actor_pace": optimizer.pace,
        "charts/reward_per_step": mean[0],
        "losses/approx_kl": kl,
        "losses/old_approx_kl": -mean[1],  # a simpler, noisier estimate
        # 1 if V predicted the targets, and 0 if it knew nothing.
        "losses/explained_variance": (1 - (std[3] / std[2]) ** 2).nan_to_num(0, 0, 0),
    }
    losses = mean_over_valid(epoch.values, rollout.valid)
    return kl, Log(epoch.names + list(more), cat((losses, stack(list(more.values())))))


class Iteration(NamedTuple):
    """One iteration's results. To resume, pass its `step` and `rate_factor` to `ppo`."""

    step: int
    rate_factor: float
    log: Log
    rollout: Rollout  # which the next turn overwrites

    @property
    def scalars(self) -> Scalars:
        """The log as plain numbers, by their tags in TensorBoard."""
        return dict(zip(self.log.names, self.log.values.tolist()))


# ---- The optimiser and its learning rate ---------------------------------------------------------


class Optimizer(Module):
    """Adam (arXiv:1412.6980), and Muon (kellerjordan.github.io/posts/muon) for matrices if asked.

    Unlike those of torch.optim, it compiles into one graph with the loss.
    """

    bf16 = False  # whether a CPU orthogonalises large matrices in bfloat16
    split_above = 2**20  # a matrix with more weights is orthogonalised 128 rows at a time

    def __init__(self, networks: ActorCritic, muon: bool):
        super().__init__()
        self.muon = muon
        self.weights = weights_by_learner(networks)
        self.averages = nn.ModuleDict({name: Averages(x) for name, x in self.weights.items()})
        self.learning_rate = Buffer(networks.value_norm.mean.new_zeros(()))
        self.pace = self.learning_rate + 1  # multiplies the actor's rate: see `set_pace`

    def step(self, gradients: Named) -> None:
        """Move these learners' weights. Each learner's gradients come as one long vector."""
        weights, rates, changes, momenta = [], [], [], []
        for name, gradient in gradients.items():
            own = list(chain(*map(self.split, self.weights[name])))
            sizes = list(map(torch.numel, own))
            change, momentum = self.averages[name](gradient)
            weights += own
            rates += [self.learning_rate * (self.pace if name == "actor" else 1)] * len(own)
            changes += change.split(sizes)
            momenta += momentum.split(sizes)
        for batch in muon_batches(weights) if self.muon else ():
            matrices = [momenta[i].view(len(weights[i]), -1) for i in batch]
            # A few directions dominate a matrix's gradient. Muon steps equally far in all.
            for i, even in zip(batch, orthogonalise(matrices, self.bf16)):
                changes[i] = 0.2 * max(even.shape) ** 0.5 * even  # Adam's size (arXiv:2502.16982)
        steps = [rate * x.reshape_as(weight) for weight, rate, x in zip(weights, rates, changes)]
        torch._foreach_sub_(weights, steps)

    def split(self, weight: Tensor) -> Tensors:
        return weight.split(128) if weight.numel() > self.split_above else [weight]


def weights_by_learner(networks: ActorCritic) -> Weights:
    """The actor's own weights, the critic's own, and as "shared" any others, such as encoders."""
    actor = set(networks.actor.parameters())
    critic = set(networks.critic.parameters())
    weights: Weights = {}
    for x in networks.parameters():
        name = "actor" if x in actor - critic else "critic" if x in critic - actor else "shared"
        if x.requires_grad:
            weights.setdefault(name, []).append(x)
    return weights


class Averages(Module):
    """The running averages of one learner's gradients."""

    def __init__(self, weights: Tensors):
        super().__init__()
        self.mean = Buffer(weights[0].new_zeros(size_of(weights)))
        self.square = Buffer(self.mean.clone())
        self.steps = Buffer(self.mean.new_zeros(()))

    def forward(self, gradient: Tensor) -> tuple[Tensor, Tensor]:
        """Take in a gradient. Returns Adam's step, and the momentum that Muon starts from."""
        self.steps.add_(1)
        # They cover about 10 and 1000 steps. Both start at 0, and the divisions make up for that.
        mean = self.mean.lerp_(gradient, 1 - 0.9) / (1 - 0.9**self.steps)
        square = self.square.lerp_(gradient**2, 1 - 0.999) / (1 - 0.999**self.steps)
        # Muon uses Nesterov's momentum: the running mean, moved once more toward this gradient.
        return mean / (square.sqrt() + 1e-5), gradient.lerp(self.mean, 0.9)


def muon_batches(weights: Tensors) -> Iterable[Sizes]:
    """The indices of the matrices, in batches of about one size."""
    # A small product costs more to start than to compute, most of all on a GPU.
    grain = 256 if weights[0].is_cuda else 8
    batches: dict = {}
    for i, weight in enumerate(weights):
        if weight.ndim and 1 < len(weight) < weight.numel():  # two rows and two columns, or more
            short, long = sorted(weight.flatten(1).shape)  # a convolution has a row per filter
            size = ceil(short / grain), ceil(long / grain / 16)
            batches.setdefault(size, []).append(i)
    return batches.values()


def orthogonalise(matrices: Tensors, bf16: bool = False) -> Tensors:
    """Each matrix with its singular values all brought near 1, by five Newton–Schulz steps."""
    # Transposing a tall matrix and padding with zeros change no result, and make one wide batch.
    wide = [m.T if len(m) > len(m.T) else m for m in matrices]
    rows = max(map(len, wide))
    columns = max(len(m.T) for m in wide)
    x = stack([pad(m, (0, columns - len(m.T), 0, rows - len(m))) for m in wide])
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    x = x.bfloat16() if bf16 and rows * columns > 2**14 else x
    for _ in range(5):
        # x ← ax + b(xxᵀ)x + c(xxᵀ)²x, where a, b and c are tuned to lift small values fastest.
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    pairs = zip(matrices, x.float())
    return [(y.T if len(m) > len(m.T) else y)[: len(m), : len(m.T)] for m, y in pairs]


def set_pace(optimizer: Optimizer, rollout: Rollout) -> None:
    """Slow the actor while the advantages may be no more than V's errors.

    Adam and Muon take full steps however faint a gradient is, so noise would undo a learnt policy.
    """
    advantage = rollout.target - rollout.value
    _, centre, _ = moments(advantage, rollout.valid)
    _, means, _ = moments(abs(stack((advantage - centre, rollout.target), 2)), rollout.valid)
    spread, size = means
    _, _, reward_spread = moments(rollout.reward, rollout.valid & ~rollout.terminated)
    # Advantages are taken as real once they reach 1% of the returns, or if the rewards vary too.
    pace = torch.maximum((100 * spread / size) ** 2, 30 * reward_spread[0] / spread)
    optimizer.pace.copy_(pace.nan_to_num(1).clamp(max=1))


class Schedule:
    """The learning rate falls over the run, and adapts so that π moves by the wanted KL."""

    def __init__(self, args: Settings, optimizer: Optimizer, step: int, factor: float):
        self.args = args
        self.optimizer = optimizer
        self.factor = factor if args.adaptive_kl else 1.0
        self.move_to(step)

    def advance(self, step: int, kl: Tensor) -> None:
        args = self.args
        if args.adaptive_kl and args.learning_rate:
            moved, pace = stack((kl, self.optimizer.pace)).tolist()
            wanted = args.adaptive_kl * self.annealing
            # KL grows as the rate squared, so a square root would reach the goal at once. But KL
            # is noisy, so take the fourth root, and let the factor grow at most 1.5× a call. It
            # rests while the actor is slowed, or it would undo that.
            change = min((wanted / max(moved, 1e-12)) ** 0.25, 1.5) ** pace
            ceiling = min(max(HIGHEST_RATE / args.learning_rate, 1), 10)
            self.factor = min(max(self.factor * change, 0.01), ceiling)
        self.move_to(step)

    def move_to(self, step: int) -> None:
        args = self.args
        progress = step / args.total_timesteps
        args.progress.fill_(progress)
        self.annealing = 1 - progress if args.anneal_lr else 1
        self.optimizer.learning_rate.fill_(args.learning_rate * self.annealing * self.factor)


# ---- Normalisers ---------------------------------------------------------------------------------


def update_obs_normaliser(networks: ActorCritic, rollout: Rollout, pace: Tensor) -> None:
    networks.obs_norm.update(networks.vector(rollout.obs), rollout.valid, pace)


def update_value_normaliser(networks: ActorCritic, rollout: Rollout) -> None:
    """Fit it to the targets, and adjust the critic's head to keep V (PopArt, arXiv:1602.07714)."""
    head = networks.critic.head
    norm = networks.value_norm
    weight = head.weight * norm.std
    bias = norm.undo(head.bias)
    trained = norm.batches > 0  # if not, a bias of 0 starts V near the targets' mean
    norm.update(rollout.target, rollout.valid)
    head.weight.copy_((weight / norm.std).nan_to_num(0, 0, 0))  # 0 while the targets are all equal
    head.bias.copy_(trained * norm(bias))


class Normaliser(Module):
    """Standardises each column by its running mean and deviation. One that never moved gives 0."""

    def __init__(self, size: int):
        super().__init__()
        self.mean = Buffer(zeros(size))
        self.std = Buffer(torch.ones(size))
        self.batches = Buffer(zeros(()))

    def forward(self, x: Tensor) -> Tensor:
        return (x - self.mean) / self.std.where(self.std > 0, inf)

    def undo(self, x: Tensor) -> Tensor:
        return x * self.std + self.mean

    def update(self, x: Tensor, valid: Tensor, pace: Tensor | float = 1) -> None:
        """Move toward the moments of this batch's valid rows."""
        known = self.std * (self.batches > 0)
        reach = (100 * known).where(known > 0, inf)  # an outlier counts as 100 deviations away
        count, mean, std = moments(x.clamp(self.mean - reach, self.mean + reach), valid)
        shift = mean - self.mean
        # A plain average over the batches, so that the statistics settle, and π with them. The
        # rates are 1, 1, ½, ⅓…: the second batch replaces the first, whose outliers went unclipped.
        rate = 1 / self.batches.clamp(min=1)
        # If the scale has fallen tenfold, move halfway at once. A column that stood still in this
        # batch, as a rare event's does, has not fallen.
        fallen = (std > 0) & (std.hypot(shift) < known / 10)
        rate = (rate + fallen.float() / 2).clamp(max=1) * (count > 0) * pace
        # The new variance is (1 − rate)·(known² + rate·shift²) + rate·std². hypot is √(a² + b²).
        old = known.hypot(shift * rate.sqrt()) * (1 - rate).sqrt()
        self.std.copy_(old.hypot(std * rate.sqrt()))
        self.mean.lerp_(mean, rate)
        self.batches.add_(count > 0)


def moments(x: Tensor, valid: Tensor) -> tuple:
    """The number of valid rows, and each column's mean and deviation over them."""
    rows = x.reshape(valid.numel(), -1)
    rows = rows.where(valid.view(-1, 1), 0).double()  # float64 keeps a small deviation exact
    weight = valid.flatten().double()
    sums = cat((weight.sum()[None], weight @ rows, weight @ rows.square_()))
    sums = sum_over_processes(sums)
    mean, square = (sums[1:] / sums[0].clamp(min=1)).view(2, -1)
    std = (square - mean**2).clamp(min=0).sqrt()
    # A deviation below float32's seven digits is only rounding.
    return sums[0], mean.float(), std.where(std > 1e-6 * mean.abs(), 0).float()


# ---- From the pools to the rollout ---------------------------------------------------------------

Array: TypeAlias = Any  # a NumPy array; or a tensor, from environments that are written in torch


class Pool(Protocol):
    """A batch of environments, as envpool makes them."""

    metadata: Info

    def reset(self) -> tuple[Array, Info]: ...
    def send(self, action: Array) -> None: ...
    def recv(self) -> tuple[Array, Array, Array, Array, Info]: ...


def allocate(
    networks: ActorCritic, pools: Sequence[Pool], steps: int
) -> tuple[Rollout, list[Group]]:
    """Reset the pools, which are of equal size, and give each its columns of an empty rollout."""
    firsts = [pool.reset()[0] for pool in pools]
    first = tensor_of(firsts[0])
    envs, columns = first.shape
    number = networks.value_norm.mean.new_zeros(steps + 1, len(pools) * envs)
    as_bytes = networks.pixels and first.dtype == torch.uint8
    obs = number.new_zeros(*number.shape, columns, dtype=first.dtype if as_bytes else None)
    policy, _ = networks(obs[0, :1])
    example = policy.most_likely()[0]
    fields = {name: number.clone() for name in Rollout._fields}  # one float a row, but for these:
    fields["obs"] = obs
    fields["action"] = example.new_zeros(*number.shape, *example.shape)
    fields["terminated"] = number.bool()
    fields["valid"] = number.bool()
    rows = torch.arange(number.numel(), device=obs.device).view_as(number).chunk(len(pools), 1)
    return Rollout(**fields), [Group(*share, obs) for share in zip(pools, firsts, rows)]


class Group:
    """A pool whose rewards and end flags stay on its own device until the rollout is full."""

    def __init__(self, pool: Pool, obs: Array, rows: Tensor, like: Tensor):
        self.pool = pool
        self.obs = obs
        self.rows = rows.unbind()  # of the flat rollout, for each step
        self.like = like  # has the type and the device of the rollout's observations
        # Of the step that led to each row: reward, terminated, truncated and opponent_is_next.
        self.outcomes = download(tensor_of(obs).new_zeros(4, *rows.shape).float(), obs)

    def start_step(self, action: Tensor) -> None:
        self.pool.send(download(action, self.obs))

    def observe(self, t: int) -> Tensor:
        """Wait for step t − 1, and return the observations that it led to."""
        slots = self.outcomes[:, t]
        if t == 0:  # this rollout begins where the last one ended
            slots[:] = self.outcomes[:, -1]
        else:
            self.obs, slots[0], slots[1], slots[2], info = self.pool.recv()
            slots[3] = info.get("opponent_is_next", False)
        return upload(self.obs, self.like)


def store_outcomes(groups: Sequence[Group], rollout: Rollout) -> None:
    outcomes = cat([upload(group.outcomes, rollout.reward) for group in groups], 2)
    reward, terminated, _, opponent_is_next = outcomes[:, 1:]
    # Most pools spend the step after an end on a reset. Others must call every end a termination.
    next_step = groups[0].pool.metadata["autoreset_mode"].value == "NextStep"
    rollout.reward[:-1] = reward
    rollout.terminated[:-1] = terminated
    rollout.sign[:-1] = 1 - 2 * opponent_is_next
    ended = outcomes[1:3, :-1].any(0)  # terminated or truncated, by the step that led to the row
    rollout.valid[:-1] = ~(ended & next_step)


def upload(x: Array, like: Tensor) -> Tensor:
    """x with the type and the device of `like`. A copy to a GPU need not be waited for."""
    return tensor_of(x).to(like, non_blocking=like.is_cuda)


def download(x: Tensor, like: Array) -> Array:
    """x in the library of `like`, and on its device."""
    return x.to(like.device) if isinstance(like, Tensor) else x.numpy(force=True)


def tensor_of(x: Array) -> Tensor:
    """The same memory as a tensor, whatever torch's default device is."""
    return x if isinstance(x, Tensor) else torch.from_numpy(x)


@contextmanager
def torch_threads(count: int) -> Block:
    before = get_num_threads()
    set_num_threads(count)
    try:
        yield
    finally:
        set_num_threads(before)


# ==== End of the algorithm. Nothing above needs anything below to train. ==========================

# ==== Part 3. Running =============================================================================
# ruff: noqa: E402

import ast
import difflib
import gc
import logging
import os
import random
import re
import signal
import sys
import sysconfig
import threading
from concurrent.futures import ThreadPoolExecutor
from contextvars import ContextVar, copy_context
from copy import copy
from ctypes import CDLL, RTLD_GLOBAL
from datetime import datetime, timedelta
from io import BytesIO
from json import dumps, loads
from operator import call, getitem, itemgetter, setitem
from os import PathLike, fspath, getenv, makedirs
from os.path import exists, isfile
from pathlib import Path
from shutil import which
from statistics import fmean, harmonic_mean, pstdev
from time import perf_counter
from warnings import catch_warnings
from zipfile import ZipFile

import gymnasium as gym
import joblib
import numpy as np
import torch.distributed.nn  # if imported later, it would keep torchrun's group alive for ever
import tyro
from filelock import FileLock, Timeout
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.vector.utils import concatenate, create_empty_array
from optree import tree_map
from PIL import Image
from psutil import Process, virtual_memory
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError
from torch import backends, cuda
from torch.compiler import is_compiling
from torch.distributed import is_initialized as distributed
from torch.nn.utils import parameters_to_vector, vector_to_parameters
from torch.random import fork_rng, get_rng_state, manual_seed
from torch.utils._pytree import tree_map_only
from torch.utils._triton import has_triton
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import Summary, histogram
from tqdm import tqdm
from tyro.constructors import PrimitiveConstructorSpec as Spec

__all__ = ["Args", "RunError", "build_envs", "load_agent", "parse", "recall", "train", "training"]

MakeEnvs: TypeAlias = Callable[[int, int], VectorEnv] | VectorEnv | None
Checkpoint = Info  # what checkpoint.pt holds
Plan = tuple[Any, Checkpoint]  # a run's settings, and the checkpoint that it starts from


def train(
    args: Args,
    make_envs: MakeEnvs = None,
    on_iteration: Callable[[Scalars], object] | None = None,
    eval_envs: MakeEnvs = None,
) -> Info:
    """Train an agent, and return what summary.json holds. Bad input raises RunError.

    `on_iteration(numbers)` gets each iteration's scalars, and ends the run by returning True.
    """
    if args.evaluate is not None:
        return evaluate_saved(args, eval_envs or make_envs)
    with training(args, make_envs, eval_envs) as run:
        for numbers in run:
            answer = on_iteration(numbers) if on_iteration and leads() else None
            if as_python(answer) is True:
                break
    return run.summary


@contextmanager
def training(args: Args, make_envs: MakeEnvs = None, eval_envs: MakeEnvs = None) -> Iterator[Run]:
    """Open a run for a `for` loop to step through. However the block ends, the run is saved.

    `make_envs(num_envs, seed)` may supply Gymnasium vector environments in place of `env_id`. It
    may also be one such environment, which stays open. `eval_envs` is the same for evaluations.
    """
    started = perf_counter()
    require(not args.evaluate, "--evaluate trains nothing: call train with it, or drop it")
    with ExitStack() as cleanup:
        enter_process(checked(args), cleanup)
        args, start = prepare_together(args, make_envs, eval_envs)
        step = start["global_step"]
        folder = Folder(args, start, eval_envs or make_envs)
        with shared_errors():
            if leads():
                folder.claim(cleanup)
        report = Report(args, step, cleanup)  # TensorBoard and the console

        agent = restore_agent(start).to(pick_device(args))
        networks = agent.networks
        optimizer = Optimizer(networks, muon=args.optimizer == "muon")
        optimizer.load_state_dict(start.get("optimizer", optimizer.state_dict()))
        optimizer.split_above = start["split_above"]
        networks.bf16 = optimizer.bf16 = set_precision(args, cleanup)
        say(
            f"{args.env_id}: {args.num_envs} environments × {args.num_steps} steps "
            f"on {networks.device}{' in bfloat16' if networks.bf16 else ''}: {folder.path}"
        )

        report.status(f"building environments{', then compiling' if args.compile else ''}")
        seed = cleanup.enter_context(seeded(args.seed, TRAINING, rank(), step))
        environments = cleanup.enter_context(ExitStack())
        with shared_errors():
            pools = start_pools(args, make_envs, agent, seed, environments)
        fast = accelerator(args, networks, cleanup)
        loop = ppo(args, networks, optimizer, pools, fast, step, start["gain"])

        run = Run(args, agent, optimizer, pools, loop, folder, report)
        catch_signals(run.on_signal, cleanup)
        scores: Info | None = {}
        try:
            try:
                yield run
                run.stop()
            finally:
                folder.save()
            environments.close()  # first, since a simulator may allow only one instance
            scores = run.closing_scores()
        except KeyboardInterrupt:  # `on_signal` raises it for any signal
            run.signal = run.signal or signal.SIGINT
            folder.save()  # in case the signal came during a save
        report.close(folder.step, scores)
        if scores is not None:
            run.summarise(scores, perf_counter() - started)
    if run.signal:  # the work is saved, so the signal may now take its usual course
        signal.raise_signal(run.signal)


@dataclass
class Run:
    """A run under way. A `for` loop over it trains, and gets each iteration's scalars.

    `args`, `agent`, `envs`, `log`, `save` and, afterwards, `summary` are for the caller.
    """

    args: Settings
    agent: Agent  # the one that is learning, on its device
    optimizer: Optimizer
    pools: list[Envs]
    loop: Iterator[Iteration]
    folder: Folder
    report: Report
    signal = 0  # the signal that asked the run to stop, or 0
    stopped = False
    sound = False  # whether the agent is that of a whole iteration, with no error since

    def __post_init__(self) -> None:
        self.envs = [pool.env for pool in self.pools]
        self.folder.spare_envs = self.folder.eval_envs not in self.envs
        self.speeds: list = []
        self.summary = self.folder.read_summary()

    def __iter__(self) -> Iterator[Scalars]:
        while not self.agree_to_stop(self.folder.step >= self.args.total_timesteps):
            yield self.iterate()

    def log(self, tag: str, value: float) -> None:
        """Add a point to a curve of your own, at the present step."""
        self.report.write(self.folder.step, {tag: float(value)})

    def save(self, name: str) -> Path:
        """Write the run as it is now to NAME.pt in its folder, and return that path."""
        path = self.folder.path / file_name(f"{name}.pt")
        write_checkpoint(self.folder.latest | self.snapshot(), path)
        return path

    def iterate(self) -> Scalars:
        """Train for one iteration. Then check it, log it, and save and evaluate if it is time."""
        args = self.args
        folder = self.folder
        began = perf_counter()
        self.sound = False
        step, gain, _, rollout = iteration = next(self.loop)
        state = self.snapshot(wait=False)
        # For the histogram. A 0 marks a row that is not valid.
        ratios = rollout.log_ratio.exp().where(rollout.valid, 0).to("cpu", non_blocking=True)
        scalars = iteration.scalars  # this waits for the copies above too
        check_finite(iteration, scalars, state["agent"])
        every = args.eval_every or args.total_timesteps / 5
        due = folder.step // every < step // every and step < args.total_timesteps
        folder.keep(global_step=step, gain=gain, **state)
        self.sound = True

        scalars = measured(scalars, self.pools, args, began)
        self.speeds.append(scalars["charts/SPS"])
        with shared_errors():
            self.report.iteration(step, scalars, ratios[ratios > 0])
            if due or perf_counter() - folder.saved_at > CHECKPOINT_SECONDS:
                folder.save()
            if due and folder.spare_envs and not self.signal:
                scalars |= self.report.evaluation(step, folder.evaluate(closing=False))
        return dict(scalars, global_step=step)

    def snapshot(self, wait: bool = True) -> Checkpoint:
        live = dict(agent=self.agent.state_dict(), optimizer=self.optimizer.state_dict())
        return tree_map_only(Tensor, lambda x: x.to("cpu", copy=True, non_blocking=not wait), live)

    def agree_to_stop(self, wish: bool) -> bool:
        """Under torchrun each rank asks once an iteration, and all stop if one wishes to."""
        self.stopped = self.stopped or any(gather(wish or self.signal))
        return self.stopped

    def stop(self) -> None:
        self.agree_to_stop(True)
        if self.sound:  # the caller may have changed it since
            self.folder.keep(**self.snapshot())

    def on_signal(self, number: int, frame: object) -> None:
        """Stop at once, even if an environment hangs. Under torchrun, stop after the iteration."""
        saving = self.signal and self.folder.unsaved  # a second signal lets the save end
        self.signal = number
        if not (saving or distributed()):
            raise KeyboardInterrupt

    def closing_scores(self) -> Info | None:
        """None if there was nothing left to train, and the saved summary has the scores."""
        if not self.speeds and self.summary.get("eval_episodes", -1) >= self.args.eval_episodes:
            say(
                f"{self.folder.path} is finished at step {self.folder.step:,}: "
                "raise --total-timesteps, or start anew with --init-from"
            )
            return None
        return {} if self.signal else self.folder.evaluate(closing=True)

    def summarise(self, scores: Info, seconds: float) -> None:
        """Write summary.json, and any film."""
        folder = self.folder
        if self.signal and folder.step:
            say(f"stopped at step {folder.step:,}: go on with --resume {folder.path}")
        if self.signal and not self.speeds:
            return
        # The first iteration includes compiling.
        speeds = self.speeds[1:] or self.speeds or [self.summary.get("steps_per_second", 0)]
        summary = dict(
            NO_SCORES | scores,
            global_step=folder.step,
            steps_per_second=harmonic_mean(speeds),
            seconds=seconds,
            device=pick_device(self.args),
            args=folder.latest["args"],
        )
        text = dumps(summary, indent=2)
        write_atomically(folder.path / "summary.json", text.encode())
        self.summary = loads(text)
        if self.args.capture_video and leads() and not self.signal:
            video = film(folder.latest, self.args, folder.eval_envs)
            write_atomically(folder.path / "video.gif", video)


def catch_signals(handler: Function, cleanup: ExitStack) -> None:
    """Until `cleanup` ends, handle Ctrl-C and the signals by which a scheduler ends a job."""
    for name in "SIGINT", "SIGTERM", "SIGHUP", "SIGUSR1", "SIGUSR2":
        with suppress(AttributeError, ValueError):  # Windows lacks some; only the main thread may
            number = getattr(signal, name)
            if signal.getsignal(number) != signal.SIG_IGN:  # as SIGHUP is under nohup
                cleanup.callback(signal.signal, number, signal.signal(number, handler))


def check_finite(iteration: Iteration, scalars: Scalars, weights: Info) -> None:
    everything = cat(list(map(torch.flatten, weights.values())))
    # An action's bounds are among them, and may be infinite.
    if everything.isnan().any() or not isfinite(sum(scalars.values())):
        rollout = iteration.rollout
        inputs = rollout.obs, rollout.reward, rollout.target
        sound = all(x[rollout.valid].isfinite().all() for x in inputs)
        cause = "the loss: lower --learning-rate" if sound else "the environment: check it"
        raise RunError(f"step {iteration.step}: NaN or infinity from {cause}. This was not saved")


class RunError(ValueError):
    """A run cannot start or go on. The message names the cause and the fix."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise RunError(message)


@contextmanager
def explained(cause: str, fix: str, kind: Any = Exception) -> Block:
    """Turn an error of this kind into a RunError of one line."""
    try:
        yield
    except RunError:
        raise
    except kind as error:
        detail = getattr(error, "strerror", None) or str(error).strip() or repr(error)
        raise RunError(f"{cause} ({detail.splitlines()[0]}): {fix}") from error


# ---- Settings: the user's, over a saved run's, over the task's defaults --------------------------

# <<< Only in this script: the defaults.
SCRIPT = "ppo_discrete"
DEFAULT_TASK = "CartPole-v1"


def default_table(args: Args, task: Task, family: str) -> list:
    """What each None in `Args` becomes, as rows of (when, values). Later rows override earlier."""
    return [
        (True, dict(num_envs=1024, batch=8192, minibatch=1024, update_epochs=4)),
        (True, dict(hidden_sizes=(64, 64), learning_rate=3e-3, adaptive_kl=0.02)),
        (True, dict(gamma=0.995, gae_lambda=0.95, vf_coef=0.5, ent_coef=0.01)),
        # One-hot states do not generalise, so each must go on trying every action by itself.
        (all(hot or "action_mask" in keys for keys, hot in task.fields), dict(ent_coef=0.1)),
        # With very many environments a run has few iterations, unless its rollouts are short.
        ((args.num_envs or 0) >= 8192 and not task.images, dict(num_steps=4, minibatch=2048)),
        # Images make each step costly, so use fewer environments and epochs.
        (task.images, dict(num_envs=64, batch=2048, minibatch=256, update_epochs=2)),
        (task.images, dict(hidden_sizes=(256,), learning_rate=5e-4, gamma=0.99)),
        (len(task.fields) == len(task.images) == 1, dict(hidden_sizes=())),  # a lone image
        # Let the critic do most to train the encoder that it shares with the actor, and trust it.
        (task.images, dict(vf_coef=4.0, gae_lambda=0.8)),
        # In these families of envpool, 1024 environments would take over 2 GB.
        (family == "craftax" and not task.images, dict(num_envs=512)),
        (family == "gfootball", dict(num_envs=32)),
        (args.learning_rate is not None, dict(adaptive_kl=0.0)),  # a given rate is used as given
        (args.algorithm == "actor_critic", dict(update_epochs=1, gae_lambda=0.0)),
    ]


# >>>


def prepare(args: Args, make_envs: MakeEnvs, eval_envs: MakeEnvs) -> Plan:
    """Check everything, and return the settings to use and the checkpoint to start from."""
    asked, saved = recall(args)
    require(
        make_envs or (args.init_from and args.env_id) or not saved.get("own_envs"),
        "the saved run had its own environments: call train with make_envs",
    )
    if make_envs and type(args) is Args:  # a subclass may hand them to make_envs itself
        require(not args.env_kwargs, "env_kwargs cannot reach make_envs: pass them in there")
        asked.env_kwargs = {}
    asked.env_id = asked.env_id or ("custom" if make_envs else DEFAULT_TASK)
    asked.run_dir = choose_folder(asked, saved)
    if isinstance(make_envs, VectorEnv):
        asked.num_envs = make_envs.num_envs * ranks()
        require(
            args.num_envs in (None, asked.num_envs)
            and (eval_envs not in (None, make_envs) or not args.eval_every),
            f"the {asked.num_envs} environments are built, and busy until the end: "
            "drop num_envs and eval_every",
        )
    task = find_task(asked, make_envs, saved)
    goes_on = asked.resume or asked.evaluate
    start = saved if goes_on else new_start(asked, make_envs, task, saved)
    used = settle(asked, task, family_of(asked, make_envs), start)
    if not asked.evaluate:
        check_device(used)
        check_sizes(used, task, make_envs)

    settings = dict(asdict(used), resume=None, init_from=None, evaluate=None)
    for name, value in saved["args"].items() if asked.resume else ():
        if value != settings[name]:
            say(f"{flag_of(name)} changes from {value!r} to {settings[name]!r}")
    start.pop("best_return", None)
    start.pop("best_episodes", None)
    start.update(
        format=FORMAT,
        script=SCRIPT,
        args=settings,
        derived=[name for name, x in asdict(asked).items() if x is None],
        task=task._asdict(),
        own_envs=bool(make_envs),
    )
    with seeded(used.seed, WEIGHTS):
        start["agent"] = restore_agent(start, add_missing=not goes_on).state_dict()
    if used.capture_video:  # find out now, not after training
        film(start, used, eval_envs or make_envs, steps=1)
    return used, start


def find_task(args: Args, make_envs: MakeEnvs, saved: Checkpoint) -> Task:
    """Build one environment to read its spaces. A saved network keeps the layout that it has."""
    known = Task(**saved["task"]) if saved else None
    with seeded(0), open_envs(args, make_envs, 1, 0, known) as envs:
        return envs.reader.task


def new_start(args: Args, make_envs: MakeEnvs, task: Task, saved: Checkpoint) -> Checkpoint:
    """The checkpoint of step 0. It has no weights yet, but for those of --init-from."""
    weights = saved.get("agent", {})
    if saved:
        require(
            task.shown() == find_task(args, make_envs, {}).shown(),
            "the saved actor saw other parts of the observation: drop --init-from",
        )
        before = saved["args"]
        if make_envs or (args.env_id, args.env_kwargs) != (before["env_id"], before["env_kwargs"]):
            # The rewards may now have another scale, and V would take very long to unlearn its own.
            stale = "networks.value_norm", "networks.critic.head"
            weights = {name: x for name, x in weights.items() if not name.startswith(stale)}
    return dict(global_step=0, gain=1.0, split_above=Optimizer.split_above, agent=weights)


def settle(asked: Args, task: Task, family: str, start: Checkpoint) -> Any:
    """Fill in what was left at None, and round the budget. No value depends on the machine."""
    values = with_defaults(asked, task, family)
    if saved := start.get("args"):  # keep each saved default, unless a changed flag moves it
        given_then = saved | dict.fromkeys(start["derived"])
        del given_then["total_timesteps"]  # a longer run keeps its sizes
        defaults_then = with_defaults(replace(asked, **given_then), task, family)
        for name in start["derived"]:
            if getattr(asked, name) is None and defaults_then.get(name) == values.get(name):
                values[name] = saved[name]
    used: Any = replace(asked, **values)
    batch = used.num_envs * used.num_steps
    step = start["global_step"]
    used.total_timesteps = step + ceil(max(0, asked.total_timesteps - step) / batch) * batch
    return used


def with_defaults(args: Args, task: Task, family: str) -> Info:
    values: Info = dict(exp_name=SCRIPT)
    for applies, row in default_table(args, task, family):
        if applies:
            values |= row
    values |= {name: value for name, value in asdict(args).items() if value is not None}
    batch = values.pop("batch")
    minibatch = values.pop("minibatch")
    envs = values["num_envs"]
    # With few environments and a small budget both shrink, so that a run has enough iterations.
    while batch > max(args.total_timesteps / 60, 16 * envs) and minibatch > 64:
        batch //= 2
        minibatch //= 2
    steps = values.setdefault("num_steps", max(8, batch // envs))
    # Past 32, minibatches grow instead: hundreds of steps on one batch can undo a learnt policy.
    values.setdefault("num_minibatches", min(ceil(envs * steps / minibatch), 32))
    return values


def recall(unchecked: Args) -> Plan:
    """The checked settings, on top of those of the saved run that they name; and its checkpoint."""
    args = checked(unchecked)
    if args.resume and args.run_dir and same_place(args.resume, args.run_dir):
        # A scheduler may run one command again and again: it starts the run, or goes on with it.
        started = exists(checkpoint_in(args.resume))
        setattr(args, "init_from" if started else "resume", None)
    source = args.evaluate or args.resume
    require(
        not (source and args.init_from),
        "--init-from starts a new run: drop it, or drop --resume and --evaluate",
    )
    if not (source or args.init_from):
        return args, {}
    saved = read_checkpoint(source or args.init_from)
    kept = saved["args"] | dict.fromkeys(saved["derived"])
    sizes = saved["args"]["hidden_sizes"]
    require(
        chosen(args).get("hidden_sizes") in (None, sizes),
        "a saved network cannot change its shape: drop --hidden-sizes",
    )
    args.hidden_sizes = sizes
    args.env_id = chosen(args).get("env_id") or kept["env_id"]
    if source or args.env_id == kept["env_id"]:
        args.env_kwargs = kept["env_kwargs"] | args.env_kwargs
    if not source:
        return args, saved
    unknown = ", ".join(kept.keys() - vars(args))
    require(
        not unknown, f"the checkpoint also has {unknown}: open it with the script that saved it"
    )
    del kept["run_dir"]  # the folder may have moved
    if args.learning_rate is not None:  # a new rate is not adapted, unless that is asked for too
        kept["adaptive_kl"] = None
    if args.evaluate:
        kept.update(eval_episodes=kept["eval_episodes"] or Args.eval_episodes, capture_video=False)
    return replace(args, **kept | chosen(args)), saved


def chosen(args: Any) -> Info:
    """The settings that override a saved run's: those that were named, or are off their default."""
    values = asdict(args)
    # To name every field, as tyro or a config file does, says nothing about any one of them.
    named = args.named if len(args.named) < len(values) else ()
    return {
        name: x
        for name, x in values.items()
        if name in named or x != getattr(type(args), name, None)
    }


def remember_names(kind: type, *_: object, **given: object) -> Any:
    """Create an `Args` that knows which settings were named, for `chosen`."""
    args: Any = object.__new__(kind)
    args.named = set(given)
    return args


Args.__new__ = remember_names  # type: ignore[method-assign, assignment]


def checked(given: Args) -> Any:
    """The one door for settings. Returns a copy with each value converted to its field's type."""
    args = copy(given)
    for name, kind in get_type_hints(type(args), include_extras=True).items():
        value = getattr(args, name)
        if name in ("hidden_sizes", "log_info") and value is not None:
            value = tuple(np.array(value, object).flat)  # so that a lone value works too
        with explained(
            f"{flag_of(name)} cannot be saved",
            "give numbers, text and lists, or build the environments in make_envs",
        ):
            value = plain(value.strip() if isinstance(value, str) else value)
        try:
            setattr(args, name, TypeAdapter(kind).validate_python(value))
        except ValidationError as error:
            rule = re.sub(r"^(Value error, )?\w+ should", "it must", error.errors()[0]["msg"])
            raise RunError(f"{flag_of(name)} is {value!r}: {rule}") from None
    return args


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def plain(value: Any) -> Any:
    """The value in Python's own types, which a checkpoint gives back exactly."""
    value = as_python(value)
    if isinstance(value, dict):
        return dict(map(plain, value.items()))
    for kind in list, tuple:
        if isinstance(value, kind):
            return kind(map(plain, value))
    if isinstance(value, PathLike):
        return fspath(value)
    if value is None or type(value) in (bool, int, float, str):
        return value
    raise TypeError(f"it holds a {type(value).__name__}")


def as_python(value: Any) -> Any:
    """A single number of NumPy's or torch's becomes Python's. All else stays as it is."""
    return value.item() if isinstance(value, np.generic | Tensor) and value.ndim == 0 else value


def parse_number(value: Any) -> Any:
    """Text such as 1e6, 1_000_000 or 1M becomes its number."""
    text = str(value).strip().lower()
    power = dict(k="e3", m="e6", b="e9").get(text[-1:])
    number = parse_value(text[:-1] + power if power else text)
    if type(number) not in (int, float):
        raise ValueError("it should be a number, such as 0.5, 1000000, 1e6 or 1M")
    return number


def parse_pairs(words: list[str]) -> Info:
    if len(words) % 2:
        raise RunError(f"--env-kwargs has no value for {words[-1]}: give KEY VALUE pairs")
    return dict(zip(words[::2], map(parse_value, words[1::2])))


# The types in `Args`. pydantic checks each Field, and tyro reads a flag's words by each spec.
WORD = Spec(1, "NUMBER", lambda words: parse_number(*words), np.isscalar, lambda x: [str(x)])
WORDS = Spec("*", "KEY VALUE ...", parse_pairs, lambda _: True, list)
Whole = Annotated[int, BeforeValidator(parse_number), WORD]
Real = Annotated[float, BeforeValidator(parse_number), WORD, Field(allow_inf_nan=False)]
Count = Annotated[Whole, Field(ge=1)]
Counts = tuple[Count, ...]
Natural = Annotated[Whole, Field(ge=0)]
Positive = Annotated[Real, Field(gt=0)]
Weight = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1)]
Pairs = Annotated[Info, WORDS]
T = TypeVar("T")
Auto = Annotated[T | None, tyro.conf.arg(help_behavior_hint="")]  # its comment gives the default


def check_sizes(args: Settings, task: Task, make_envs: MakeEnvs) -> None:
    """Refuse sizes that cannot work, or that would not fit in memory."""
    envs = args.num_envs
    steps = args.num_steps
    minibatch = envs * steps / args.num_minibatches
    require(
        minibatch >= 1, f"a batch has {envs * steps} samples: --num-minibatches must be no more"
    )
    require(
        args.hidden_sizes or task.images,
        "--hidden-sizes is empty: it must have a width for each layer, as in 64 64",
    )
    require(envs >= ranks(), f"each of {ranks()} processes needs an environment: raise --num-envs")
    room = cuda.mem_get_info()[0] if on_gpu(args) else free_memory()

    env_bytes = 0.0
    if envs > 64 and not make_envs:  # build 8 of them, to measure one
        libc("malloc_trim", 0)  # free spare memory, so that theirs shows as growth
        before = Process().memory_info().rss
        with seeded(0), open_envs(args, None, 8, 0, task):
            env_bytes = max(0, Process().memory_info().rss - before) / 8
    with torch.device("meta"):  # its tensors have shapes, but take no memory
        layout = tree_map_only(Tensor, lambda x: x.to("meta"), task)
        networks = Agent(layout, args.hidden_sizes).networks
    pixels = sum(networks.pixels)
    # The bytes of a row of the rollout, and of the copies that the normalisers work on.
    row_bytes = 20 * networks.obs_size + (2 if task.as_bytes else 8) * pixels + 128
    share = envs / ranks() * (env_bytes / free_memory() + (steps + 1) * row_bytes / room)
    fewer = int(0.4 * envs / share)  # which leaves room for the networks
    advice = f"--num-envs {fewer} --num-steps {steps} fits"
    fix = advice if fewer and steps <= max(envs, 1024) else "lower --num-steps"
    require(share <= 0.85, f"the environments and their rollout do not fit in memory: {fix}")

    # Training holds about 16 copies of each weight, and 3 of each activation of a minibatch.
    activations = sum(len(x) for x in networks.parameters() if x.ndim == 2) + 2 * pixels
    numbers = 16 * size_of(networks.parameters()) + 3 * activations * minibatch / ranks()
    require(
        share + 4 * numbers / room <= 1,
        f"the networks, with {task.obs_size:,} inputs and {networks.actor.actions.outputs:,} "
        "outputs, do not fit in memory: "
        "lower --hidden-sizes, raise --num-minibatches, or shrink the spaces",
    )


# ---- Speed: torch.compile, CUDA graphs and precision ---------------------------------------------

# Trace the gradient into the step's one graph. A sweep may try more shapes than torch's eight.
TRACING = dict(trace_autograd_ops=True, recompile_limit=256, record_runtime_overhead=False)
CPU_OPTIONS: Info = {
    "cpp_wrapper": True,  # C++ calls the kernels faster than Python does
    "cpp_cache_precompile_headers": False,  # with so few files to build, that would not pay
    "pattern_matcher": False,  # it finds nothing in these networks, and slows every cold start
    "fallback_random": True,  # generated code would draw its noise one number at a time
    "cpp.vec_isa_ok": True,  # trust the CPU's flags: probing them slows every start
    "cpp.enable_floating_point_contract_flag": "fast",  # multiply and add in one instruction
}
GPU_OPTIONS = {
    "deterministic": True,  # do not choose a sum's order by timing it, or a seed would not repeat
    "combo_kernels": True,  # independent kernels share a launch
}


FULLGRAPH = True  # refuse a step that does not compile into one graph. Without it, steps run slower
# How generated code is called. `FastEpoch` steps in here, after torch.compile has made its checks.
CALLER: Any = ContextVar("CALLER", default=call)


def accelerator(args: Settings, networks: ActorCritic, cleanup: ExitStack) -> Fast:
    """The `fast` that `ppo` takes: it compiles what runs often, and on a GPU replays every step.

    torch.compile compiles again when something it assumed changes, and the CUDA graph is then
    recorded again. So an edit has the same effect with and without compiling.
    """
    if not args.compile:
        return lambda function: function
    size = size_of(networks.parameters())
    # A thread pays off only for about 2²⁶ multiplications a step. Idle ones spin, and slow others.
    work = size * args.num_envs * args.num_steps / args.num_minibatches / ranks()
    threads = get_num_threads()
    useful = threads if networks.pixels else min(threads, ceil(work / 2**26))
    weights = weights_by_learner(networks)
    separate = weights.keys() == {"actor", "critic"} and not (on_gpu(args) or distributed())
    side_by_side = separate and FULLGRAPH and useful <= 2 <= threads
    cleanup.enter_context(torch_threads(1 if side_by_side else useful))
    cleanup.enter_context(torch._dynamo.config.patch(TRACING))
    cleanup.callback(cuda_graph_of.cache_clear)
    # Only a large network's sums are so long that they are worth a second kernel.
    wanted = dict(GPU_OPTIONS, split_reductions=size > 2**16) if on_gpu(args) else CPU_OPTIONS
    options = {name: wanted[name] for name in torch._inductor.list_options() if name in wanted}
    record = on_gpu(args) and args.cuda_graphs and FULLGRAPH

    @cache
    def fast(function: Function) -> Function:
        if function is run_epoch and FULLGRAPH:
            return FastEpoch(weights, side_by_side, cleanup)
        often = function in (act, learn)  # for the rest, generating code costs more than it saves
        # Tracing a loop over more than 128 steps would take too long.
        if often or (record and args.num_steps <= 128):
            how: Info = dict(inductor=often and options, record=record)  # False generates no code
            return torch.compile(
                function, fullgraph=FULLGRAPH, dynamic=False, backend=backend, options=how
            )
        return function

    return fast


def backend(graph: Any, examples: list, options: Info) -> Function:
    """Turns what torch.compile traced into fused kernels, into a CUDA graph, or into both."""
    if options["inductor"]:
        graph = torch._inductor.compile(graph, examples, options["inductor"])
    return lambda *x: CALLER.get()(cuda_graph_of(graph) if options["record"] else graph, *x)


class FastEpoch:
    """`run_epoch` with the same results, by two shortcuts.

    Before each call torch.compile checks all that it assumed, which costs a fifth of a small step.
    Nothing else runs during an epoch, so once a call repeats the last, the rest go unchecked.
    And generated code lets go of Python's lock, so the actor can learn beside the critic.
    """

    def __init__(self, weights: Weights, apart: bool, cleanup: ExitStack):
        self.weights = weights
        self.apart = apart  # whether the critic learns on a second thread
        self.last_calls: dict = {}  # for each set of learners: a generated function and its inputs
        self.thread = ThreadPoolExecutor(1, initializer=partial(set_num_threads, 1))
        cleanup.push(self.thread)  # which waits for it to end

    def __call__(self, gradient_step: Function, minibatches: Tensors) -> Log:
        begin = partial(self.begin, gradient_step, minibatches)
        if not self.apart:
            return begin(*self.weights)()  # all learners in one step; the second call finishes
        finish_actor = begin("actor")
        finish_critic = begin("critic")
        if self.apart:  # `begin` has found no reason against it
            finish_critic = self.thread.submit(finish_critic).result
        names, values = zip(finish_actor(), finish_critic())  # each gives a Log
        return Log(sum(names, []), cat(values))

    def begin(self, gradient_step: Function, minibatches: Tensors, *learners: str) -> Function:
        """Take the steps that need checking, and return a function that takes the others."""
        logs: list[Log] = []
        repeated: list = []  # a call like the last one, with None in place of its rows

        def call_unless_repeated(function: Function, *inputs: Tensor) -> Any:
            this = [None if x is rows else x for x in (function, *inputs)]
            if list(map(id, this)) == list(map(id, self.last_calls.get(learners, ()))):
                repeated.extend(this)
                return [None]  # `finish` takes this step, so nothing reads this result
            generator = get_rng_state()
            outputs = function(*inputs)
            others = {x for name in self.weights.keys() - learners for x in self.weights[name]}
            # Two threads would race if a step drew noise, or read the other's weights.
            self.apart &= generator.equal(get_rng_state()) and others.isdisjoint(inputs)
            if len(outputs) == 1:  # the log. Any more would be for Python code, which must run
                self.last_calls[learners] = this
            return outputs

        context = copy_context()
        context.run(CALLER.set, call_unless_repeated)
        for rows in minibatches:
            log = context.run(gradient_step, rows, learners)
            if repeated:
                break
            logs.append(log)

        @torch.no_grad()
        def finish() -> Log:
            for rows in minibatches[len(logs) :]:
                this: list = [rows if x is None else x for x in repeated]
                logs.append(Log(log.names, *call(*this)))
            return added_up(logs)

        return finish


@cache  # torch keeps compiled functions, but a run frees its graphs by clearing this
def cuda_graph_of(function: Function) -> Function:
    """Records a function's GPU kernels once, then launches them all with one call.

    Small networks wait on launches, not on arithmetic. A replay uses the memory that it recorded,
    so an input that comes from other memory is copied in, and each result is copied out.
    """
    stream = cuda.Stream()  # recording needs a stream of its own
    graph: Any = None
    inputs: Tensors = []
    outputs: Tensors = []
    written: list = []  # whether the function changes each input
    copied = set()  # the inputs that have a copy here
    calls = 0  # since an input last moved

    def replay(*given: Tensor) -> Tensors:
        nonlocal graph, inputs, outputs, written, calls
        inputs = inputs or list(given)
        for i, x in enumerate(given):
            if i in copied:
                inputs[i].copy_(x)
            elif x.data_ptr() != inputs[i].data_ptr():  # it has moved, so start again
                calls = 0
                if not written[i]:  # it may move at every call, so give it a place here
                    x = x.clone()
                    copied.add(i)
                inputs[i] = x
        calls += 1
        if calls <= 3:  # ordinary calls, as torch advises: kernels compile, libraries start
            versions = [x._version for x in inputs]
            outputs = function(*inputs)
            written = [x._version != before for x, before in zip(inputs, versions)]
        if calls == 4:  # recording runs nothing, so the replay below is this call's step
            graph = cuda.CUDAGraph()
            # "thread_local" lets other threads, such as NCCL's, use the GPU meanwhile.
            with cuda.graph(graph, None, stream, capture_error_mode="thread_local"):
                outputs = function(*inputs)
        if calls >= 4:
            graph.replay()
        return [x.clone() for x in outputs]

    return replay


def set_precision(args: Settings, cleanup: ExitStack) -> bool:
    """Choose how products are computed. Returns whether a CPU should do so in bfloat16."""

    def change(owner: object, name: str, value: object) -> None:
        cleanup.callback(setattr, owner, name, getattr(owner, name))
        setattr(owner, name, value)

    change(backends.cudnn, "deterministic", args.torch_deterministic)
    if on_gpu(args):
        matmul = backends.cuda.matmul
        if matmul.fp32_precision != "tf32":
            change(matmul, "fp32_precision", matmul.fp32_precision)
            change(matmul, "allow_tf32", True)  # sets fp32_precision too: the two must agree
        return False
    has = torch.cpu.get_capabilities().get
    if has("avx512_bf16") and not (args.bf16 or has("amx_bf16")) and args.optimizer == "adam":
        # Asking for bf16 sends products to oneDNN, which on AMD's CPUs is twice as fast as MKL.
        # Without AMX they still run in float32. Muon's many small products would get slower.
        change(backends.mkldnn.matmul, "fp32_precision", "bf16")  # type: ignore[attr-defined]
    return args.bf16 and has("avx512_bf16", False)


# ---- The machine: cores, memory, seeds and torchrun ----------------------------------------------

ONE_RUN = threading.RLock()  # runs share torch's generators and settings, so threads take turns


def enter_process(args: Args, cleanup: ExitStack) -> None:
    """Take the device and the cores, and join torchrun's other ranks, until `cleanup` ends."""
    cleanup.enter_context(ONE_RUN)
    cleanup.callback(libc, "malloc_trim", 0)  # hand back what the run has freed
    threads = get_num_threads()
    gpu = on_gpu(args)
    if gpu:
        require(
            ranks_here() <= cuda.device_count(),
            "each rank needs a GPU of its own: lower --nproc-per-node",
        )
        cleanup.enter_context(cuda.device(int(getenv("LOCAL_RANK", cuda.current_device()))))
    if int(getenv("WORLD_SIZE", 1)) > 1 and not distributed():
        store, number, world = next(dist.rendezvous("env://"))
        # After a restart the store still holds the dead ranks' addresses, so use new keys.
        starts = store.add(f"starts of rank {number}", 1)
        store = dist.PrefixStore(f"start {starts}", store)
        with polite_workers():
            wait = timedelta(days=1)  # for rank 0, while it evaluates
            dist.init_process_group("nccl" if gpu else "gloo", None, wait, world, number, store)
        # End the group, or Python's exit may crash. But not after an error on NCCL: that can hang.
        cleanup.push(lambda error, *_: None if error and gpu else dist.destroy_process_group())
        threads = cores()  # torchrun would leave each rank one thread
    cleanup.enter_context(torch_threads(min(cores(), threads)))


def prepare_together(args: Args, make_envs: MakeEnvs, eval_envs: MakeEnvs) -> Plan:
    """Rank 0 decides, and all start from its checkpoint or raise its error."""
    # Each torchrun has a log folder of a random name, and in it one for each attempt at the job.
    launch, _, attempt = getenv("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")
    launches = list(filter(None, gather(launch)))
    restarted = any(gather(attempt[:1] not in ("", "0")))
    with shared_errors():
        if leads() and restarted and args.run_dir:
            with suppress(RunError):  # nothing was saved before the restart
                if set(launches) & set(read_checkpoint(args.run_dir).get("launches", ())):
                    args = replace(args, resume=args.run_dir)  # the checkpoint is this job's own
        plan = leads() and prepare(args, make_envs, eval_envs)
    used, start = gather(plan)[0]
    return used, dict(start, launches=launches)


def gather(x: Any) -> list:
    """Every rank's x."""
    everyones = [x] * ranks()
    if distributed():
        dist.all_gather_object(everyones, x)
    return everyones


@contextmanager
def shared_errors() -> Block:
    """If one rank raises a RunError in here, all do: the others must not be left waiting for it."""
    try:
        yield
    except RunError as error:
        gather(error)
        raise
    for failure in filter(None, gather(None)):
        raise failure


def ranks() -> int:
    """How many processes train together."""
    return dist.get_world_size() if distributed() else 1


def rank() -> int:
    return dist.get_rank() if distributed() else 0


def leads() -> bool:
    """Only rank 0 prints, writes files and evaluates."""
    return not rank()


def check_device(args: Args) -> None:
    """Refuse a GPU that this torch cannot use, and a machine that lacks what compiling needs."""
    with explained("torch cannot use the GPU", "install a build for this card, or pass --no-cuda"):
        torch.ones(1, device=pick_device(args)).exp().item()
    if not args.compile:
        return

    def need(found: object, what: str) -> None:
        require(found, f"torch.compile needs {what}, or pass --no-compile")

    if on_gpu(args):
        compiler = getenv("CC") or which("clang") or "gcc"
        need(which(compiler), f"a C compiler: install {compiler}")
        need(has_triton(), "Triton, and a GPU that it supports: install triton")
    else:
        compiler = getenv("CXX", dict(darwin="clang++", win32="cl").get(sys.platform, "g++"))
        need(which(compiler), f"a C++ compiler: install {compiler}")
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    need(exists(header) or sys.platform != "linux", "Python.h: install python3-dev")
    with explained(
        "torch.compile has no cache",
        "set TORCHINDUCTOR_CACHE_DIR to a folder that you can write to, or pass --no-compile",
        OSError,
    ):
        __import__("torch._dynamo")  # which makes that folder


def on_gpu(args: Args) -> bool:
    return args.cuda and cuda.is_available()


def pick_device(args: Args) -> str:
    return "cuda" if on_gpu(args) else "cpu"


EVALUATION, TRAINING, WEIGHTS = range(3)  # each purpose draws its own seeds from the run's


@contextmanager
def seeded(seed: int, *purpose: int) -> Iterator[int]:
    """Seed the global generators for a while, and yield the seed. Environment i takes it + i."""
    drawn = int(np.random.default_rng((seed, *purpose)).integers(2**30))  # near seeds lie far apart
    gpus = range(cuda.device_count() if cuda.is_initialized() else 0)
    with fork_rng(gpus), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        random.seed(drawn)
        np.random.seed(drawn)
        manual_seed(drawn)
        yield drawn


@contextmanager
def torch_defaults() -> Block:
    """New tensors are float32 on the CPU for a while, whatever the calling program has set."""
    with torch.device("cpu"), ExitStack() as restore:
        restore.callback(torch.set_default_dtype, torch.get_default_dtype())
        torch.set_default_dtype(torch.float32)
        yield


def cores() -> int:
    """This process's share of the cores. joblib knows of affinities and of containers' quotas."""
    return max(1, joblib.cpu_count() // ranks_here())


def free_memory() -> int:
    free = virtual_memory().available
    with suppress(OSError, ValueError):  # a container may be allowed less
        allowed = int(Path("/sys/fs/cgroup/memory.max").read_text())
        ours = Process().memory_info()
        free = min(free, allowed - ours.rss + ours.shared)
    return free // ranks_here()


def ranks_here() -> int:
    """How many of torchrun's processes share this machine."""
    return int(getenv("LOCAL_WORLD_SIZE", 1))


@contextmanager
def polite_workers() -> Block:
    """Workers started in here ignore Ctrl-C, and do not preempt the main thread on waking."""
    with ExitStack() as restore:
        with suppress(AttributeError, OSError):
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
            restore.callback(signal.pthread_sigmask, signal.SIG_SETMASK, mask)
            before = os.sched_getscheduler(0), os.sched_getparam(0)
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
            restore.callback(os.sched_setscheduler, 0, *before)
        yield


def libc(name: str, *arguments: int) -> None:
    """Call glibc where there is one."""
    with suppress(AttributeError, OSError, TypeError):
        getattr(CDLL(None), name)(*arguments)


# ---- Spaces: from any observation to a row, and from a sample to any action ----------------------


Keys = list  # those that lead to one part of a nested observation
Shape = list[int]
Leaves = list[tuple[Keys, Any]]  # the parts of a nested space


class Task(NamedTuple):
    """What an agent must know of its environment. It sees each observation as one flat row."""

    fields: Leaves  # each part's keys, and its range if it is one-hot
    shapes: list[Shape]  # of each part; checkpoints of format 1 do not know them
    images: list[Info]  # the first parts, each as the arguments of `NatureCNN`
    obs_size: int  # numbers in a row
    seen: Sizes  # (start, stop): the actor sees fields[start:stop]; the critic sees all
    unseen: Sizes  # columns of a row that only the critic sees: (before, after)
    actions: Info  # the action space, as the arguments of `Actions`

    @property
    def as_bytes(self) -> bool:
        """Whether a row is stored as bytes, because it has images and they all hold bytes."""
        return {image["low"].dtype for image in self.images} == {torch.uint8}

    def for_actor(self) -> Task:
        """The layout without what only the critic may see."""
        seen = slice(*self.seen)
        parts = self.fields[seen], self.shapes[seen], self.images[seen]
        return Task(*parts, self.obs_size - sum(self.unseen), self.seen, (0, 0), self.actions)

    def shown(self) -> object:
        """Which parts the actor sees, and which kind of mask it obeys."""
        return {str(keys) for keys, _ in self.for_actor().fields}, self.actions.get("mask")


@torch_defaults()
def describe(space: Any, action_space: Any, saved: Task | None) -> Task:
    """Lay out the spaces as a row. For a new run, refuse spaces that could be read two ways."""
    everything = leaves(space, [], strict=not saved)
    hidden = [part for part in everything if {"critic", "privileged_state"} & set(part[0])]
    shown = [part for part in everything if part not in hidden]
    masks = masks_in(shown)
    others = [part for part in shown if part not in masks]
    require(
        saved or masks or (others and not masks_in(hidden)),
        "the actor needs an observation, and any action_mask: move them out to it",
    )
    # These stay plain numbers, not images or one-hot: masks, and what a saved network took as such.
    as_given = [keys for keys, _ in masks]
    if saved:
        as_given += [keys for keys, one_hot in saved.fields[len(saved.images) :] if not one_hot]
    images = [(keys, x) for keys, x in hidden + others if is_image(x) and keys not in as_given]
    parts = images + [part for part in masks + others + hidden if part not in images]  # of a row
    fields = [(keys, [] if keys in as_given else categories(part)) for keys, part in parts]
    shapes = [list(map(int, part.shape)) for _, part in parts]
    sizes = list(map(columns_of, fields, shapes))
    start = sum(part in hidden for part in images)
    stop = start + len(shown)
    unseen = sum(sizes[:start]), sum(sizes[stop:])
    encoders = [
        dict(low=tensor(x.low), high=tensor(x.high), squash=not x.is_bounded()) for _, x in images
    ]
    actions = describe_actions(action_space, [] if saved else masks)
    found = Task(fields, shapes, encoders, sum(sizes), (start, stop), unseen, actions)
    return keep_layout(saved, found) if saved else found


def masks_in(parts: Leaves) -> Leaves:
    return [part for part in parts if "action_mask" in part[0]]


def is_image(space: Any) -> bool:
    """Whether it holds bytes or has channels, and is large enough for the convolutions."""
    axes = 2 if space.dtype == np.uint8 else 3  # a plain matrix of floats is seldom a picture
    if not isinstance(space, Box) or len(space.shape) < axes:
        return False
    at = height_axis(space.shape)
    return min(space.shape[at : at + 2]) >= 36


def categories(space: Any) -> Shape:
    """The range of the values, if they are names and not amounts. Each value gets a column."""
    match space:
        case Discrete(n=counts) | MultiDiscrete(nvec=counts):
            start = np.int64(space.start)
            return [int(start.min()), int((start + counts).max())]
    return []


def columns_of(field: tuple[Keys, Shape], shape: Shape) -> int:
    first, stop = field[1] or (0, 1)
    return prod(shape) * (stop - first)


def leaves(space: Any, keys: Keys, strict: bool = False) -> Leaves:
    """The arrays in a nested space, each with the keys that lead to it."""
    if isinstance(space, Dict | Tuple):
        inner = dict(space.items() if isinstance(space, Dict) else enumerate(space))
        require(
            not strict or "critic" not in inner or inner.keys() & {"actor", "policy"},
            "an observation has `critic`, but no `actor` or `policy`: "
            "call it privileged_state to hide it from the actor, or else give it another name",
        )
        return [leaf for key, part in inner.items() for leaf in leaves(part, [*keys, key], strict)]
    require(
        isinstance(space, Space) and space.shape is not None,
        f"obs{keys or ''} is a {type(space).__name__} space: "
        "make that a gymnasium.spaces.Box, or filter it out",
    )
    return [(keys, space)]


# <<< Only in this script: its kinds of action.
def describe_actions(space: Any, masks: Leaves) -> Info:
    match space:
        case Discrete(n=counts, start=start) | MultiDiscrete(nvec=counts, start=start):
            pass
        case MultiBinary():
            start = np.zeros(space.shape, int)
            counts = start + 2
        case Box() if space.dtype.kind in "iub":
            require(
                np.max(np.float64(space.high) - space.low) < 1e9,
                "each integer in the actions' Box is a choice: give it narrow bounds, "
                "or make it a float Box for ppo_continuous.py",
            )
            start = np.int64(space.low)
            counts = np.int64(space.high) - start + 1
        case _:
            recipe = "the recipe for Dict and Tuple actions in docs/recipes.md"
            fix = "ppo_continuous.py" if isinstance(space, Box) else recipe
            raise RunError(
                f"{SCRIPT}.py cannot choose actions from {type(space).__name__}: use {fix}"
            )
    counts = counts.ravel().tolist()
    return dict(
        counts=counts,
        start=start.ravel().tolist(),
        shape=list(space.shape),
        mask=kind_of_mask(masks, counts) if masks else "",
        dtype=getattr(torch, space.dtype.name),
    )


def kind_of_mask(masks: Leaves, counts: list[int]) -> str:
    """Whether the mask has an entry for each choice of each part, or for each combination."""
    shapes = [[int(n) for n in part.shape if n > 1] for _, part in masks]
    places = {tuple(keys[: keys.index("action_mask")]) for keys, _ in masks}
    # A Dict's keys need not be in the order of the action's parts, so only sizes can pair them.
    ordered = isinstance(masks[0][0][-1], int) or len(set(counts)) == len(counts)
    if len(places) == 1 and ordered and list(map(prod, shapes)) == counts:
        return "parts"
    shape = len(shapes) == 1 and shapes[0]  # False if there are several masks
    # Each choice of each part: all in one row, or in a row for each part if they are of one size.
    rows = [len(counts), counts[0]] if len(set(counts)) == 1 else None
    parts = shape in ([sum(counts)], rows)
    joint = shape in ([prod(counts)], [n for n in counts if n > 1])
    cause = "could be read in two ways" if parts else f"does not fit choices of {counts}"
    require(
        parts != joint,
        f"action_mask of shapes {shapes} {cause}: "
        "give one Tuple with a mask for each part, or list the moves in one Discrete action",
    )
    return "parts" if parts else "joint"


# >>>


def keep_layout(task: Task, found: Task) -> Task:
    """The layout that a network was made for, if the environment still has its spaces."""

    def essence(layout: Task) -> object:
        numbers = tree_map_only(Tensor, Tensor.tolist, dict(layout.actions, mask=None))
        return sorted(map(str, layout.fields)), layout.obs_size, numbers

    task = task._replace(actions=found.actions | task.actions)
    require(
        essence(task) == essence(found),
        "the saved run has other observations or actions: keep its environment",
    )
    return task


def parts_of(task: Task, observations: Any) -> list:
    """The arrays in one observation or in a batch: all NumPy's, or all tensors if one is."""
    places = [keys for keys, _ in task.fields]
    with explained("an observation lacks a part", f"give a dict or tuple with each of {places}"):
        parts = [reduce(getitem, keys, observations) for keys in places]
    for part in parts:
        if isinstance(part, Tensor):
            return [torch.as_tensor(x, device=part.device) for x in parts]
    return list(map(np.asarray, parts))


def is_batch(task: Task, parts: list) -> bool:
    """Whether these are the parts of a batch or of one observation. All else is refused."""
    shapes = [list(x.shape) for x in parts]
    batch = shapes != task.shapes and all(shapes) and fits(task, [s[1:] for s in shapes])
    # Where the shapes are not known, one matrix cannot be told from a batch of wrong rows.
    sure = task.shapes or task.images or shapes[1:] or len(shapes[0]) < 2
    require(
        batch or (sure and fits(task, shapes)),
        f"an observation's parts have shapes {shapes}: "
        f"give {task.shapes or f'a row of {task.obs_size} numbers'}, or a batch",
    )
    for x, image in zip(parts, task.images):
        if image["low"].dtype == torch.uint8 and not is_compiling():
            require(
                not (x % 1).any(),
                "an image has fractions, but its space is uint8: leave it unscaled",
            )
    return batch


def fits(task: Task, shapes: list[Shape]) -> bool:
    """Whether the parts of one observation may have these shapes. Any may come flattened."""
    same = all(a == b or (len(a) < 2 and prod(a) == prod(b)) for a, b in zip(shapes, task.shapes))
    return same and sum(map(columns_of, task.fields, shapes)) == task.obs_size


def flatten(task: Task, parts: list, as_bytes: bool = False) -> Array:
    """The parts of a batch of observations as rows of float32 or of bytes, in their own library."""
    xp = library_of(parts[0])
    columns: list = []
    for x, (_, one_hot) in zip(parts, task.fields):
        if one_hot:
            x = x[..., None] == xp.arange(*one_hot, device=x.device)
        x = x.reshape(x.shape[0], prod(x.shape[1:]))
        dtype = xp.uint8 if as_bytes and len(columns) < len(task.images) else xp.float32
        x = x.to(dtype) if xp is torch else np.ascontiguousarray(x, dtype)
        if as_bytes and dtype == xp.float32:  # a dense copy, in which each number is 4 bytes
            x = xp.concatenate([x.reshape(-1)]).view(xp.uint8).reshape(len(x), -1)
        columns.append(x)
    return xp.concatenate(columns, 1)


def library_of(x: Array) -> Any:
    """torch or NumPy. Code that works in either calls it `xp`."""
    return torch if isinstance(x, Tensor) else np


class Agent(Module):
    """The actor and the critic, for raw observations: a batch of them, or a single one."""

    def __init__(self, task: Task, hidden_sizes: Sizes):
        super().__init__()
        self.task = task
        encoders = [NatureCNN(**image) for image in task.images]
        size = task.obs_size - sum(x.pixels for x in encoders)
        seen = slice(task.seen[0] * NatureCNN.features, -task.unseen[1] or None)
        self.networks = ActorCritic(size, Actions(**task.actions), hidden_sizes, encoders, seen)

    def forward(self, observations: Any, sample: bool = False) -> Tensor:
        """The most likely actions, ready for the environment."""
        policy, _, pick = self.judge(observations)
        action = policy.sample() if sample else policy.most_likely()
        return self.networks.actor.actions.for_env(action)[pick]

    def sample(self, observations: Any) -> Tensor:
        """Actions drawn from the policy, ready for the environment."""
        return self(observations, sample=True)

    def distribution(self, observations: Any) -> Named:
        """π(·|s): its "probabilities", or its "mean" and "std" in the environment's units."""
        policy, _, pick = self.judge(observations)
        return tree_map(itemgetter(pick), self.networks.actor.actions.describe(policy))

    def log_prob(self, observations: Any, actions: Any) -> Tensor:
        """log π(a|s) of actions as the environment takes them."""
        policy, value, pick = self.judge(observations)
        actions = torch.as_tensor(actions, device=value.device).reshape(len(value), -1)
        return self.networks.actor.actions.log_prob(policy, actions)[pick]

    def value(self, observations: Any) -> Tensor:
        """V(s), in the environment's reward units."""
        _, value, pick = self.judge(observations, acting=False)
        return self.networks.value_norm.undo(value)[pick]

    def judge(self, observations: Any, acting: bool = True) -> tuple[Policy, Tensor, Any]:
        """π and V for a batch, and the index that undoes a batch axis that had to be added."""
        task = self.task.for_actor() if acting else self.task
        parts = parts_of(task, observations)
        batch = is_batch(task, parts)
        rows = tensor_of(flatten(task, [x if batch else x[None] for x in parts]))
        if acting:  # zeros stand in for the critic's parts
            rows = pad(rows, self.task.unseen)
        policy, value = self.networks(rows)
        return policy, value, slice(None) if batch else 0


class NatureCNN(Module):
    """The image encoder of Mnih et al. (2015): rows of pixels in, features out."""

    features = 512

    def __init__(self, low: Tensor, high: Tensor, squash: bool = False, pad: bool = True):
        super().__init__()
        shape = low.shape
        at = height_axis(shape)
        height, width, *after = shape[at:]
        self.pixels = prod(shape)
        self.shape = prod(shape[:at]), height, width, prod(after)  # channels on either side
        self.squash = squash  # an image without bounds, such as one of depths, goes through asinh
        # Map each channel's bounds onto 0 and 1.
        low, high = self.as_images(stack((low, high)).flatten(1).float()).split(1)
        self.low = Buffer(low.amin((2, 3), keepdim=True), persistent=False)
        span = high.amax((2, 3), keepdim=True) - self.low
        self.scale = Buffer(1 / span.where(span > 0, 1), persistent=False)
        # The strides reach the last pixel of a side only if it has 4 more than a multiple of 8.
        self.padding = (0, (4 - width) % 8, 0, (4 - height) % 8) if pad else ()
        self.layers = Sequential()
        for sizes in (low.shape[1], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1):
            self.layers.extend((layer(nn.Conv2d(*sizes)), nn.ReLU()))  # in, out, kernel, stride
        self.layers.append(nn.Flatten())
        inputs = self(zeros(1, self.pixels)).numel()
        self.layers.extend((layer(nn.Linear(inputs, self.features)), nn.ReLU()))

    def as_images(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, self.shape).movedim(4, 2).flatten(1, 2)

    def forward(self, rows: Tensor) -> Tensor:
        images = self.as_images(rows)
        images = images.asinh() if self.squash else (images - self.low) * self.scale
        images = pad(images, self.padding)
        return self.layers(images.contiguous(memory_format=torch.channels_last))  # for speed


def height_axis(shape: Sizes) -> int:
    """An image's height and width are its largest two neighbouring axes. Others are channels."""
    return int(np.argmax(list(map(prod, pairwise(shape)))))


# ---- Environments --------------------------------------------------------------------------------

POOL_SETTINGS = {"seed", "num_envs", "batch_size"}  # envpool's, which only the run may set
FAMILY_OPTIONS: Info = {
    "atari": dict(episodic_life=True, reward_clip=True),
    "vizdoom": dict(use_combined_action=True),  # or its buttons would pose as a Box
    "metaworld": dict(partially_observable=False),  # or it would hide the goal
}


def start_pools(
    args: Settings, make_envs: MakeEnvs, agent: Agent, seed: int, cleanup: ExitStack
) -> list[Envs]:
    """This rank's training environments. envpool's form two groups, so that one is always busy."""

    def final_value(rows: Array) -> Tensor:
        _, value = agent.networks(tensor_of(rows))
        return download(args.gamma * agent.networks.value_norm.undo(value), rows)

    count = len(range(rank(), args.num_envs, ranks()))
    family = family_of(args, make_envs)
    # These step in less time than it would take to send a GPU a second batch of observations.
    instant = family in ("classic_control", "toy_text") and on_gpu(args)
    size = count // gcd(count, 2) if family and not instant else count  # half, if it is even
    build = make_envs or partial(build_envs, args, stagger=True)
    pools = []
    for first in range(0, count, size):
        envs = cleanup.enter_context(open_envs(args, build, size, seed + first, agent.task))
        envs.final_value = final_value
        pools.append(envs)
    return pools


@contextmanager
def open_envs(
    args: Args, make_envs: MakeEnvs, count: int, seed: int, task: Task | None
) -> Iterator[Envs]:
    """The one door for environments: builds and checks them, and closes them afterwards."""
    with ExitStack() as cleanup:
        env: Any = make_envs or partial(build_envs, args)
        if callable(env):  # otherwise the caller built it, and will close it
            with polite_workers():
                env = env(count, seed)
            cleanup.callback(close_env, env)
        check_env(env)
        require(
            env is make_envs or env.num_envs == count,
            f"make_envs(num_envs={count}) gave {env.num_envs} environments: obey it",
        )
        yield Envs(env, seed, task, args.log_info)


def close_env(env: Any) -> None:
    """Closing would wait for ever if a worker process has died or hangs, so they get 5 seconds."""
    with suppress(Exception), catch_warnings(action="ignore"), ExitStack() as cleanup:
        for worker in env.unwrapped.processes if isinstance(env.unwrapped, AsyncVectorEnv) else ():
            deadline = threading.Timer(5, worker.kill)
            deadline.start()
            cleanup.callback(deadline.cancel)
        env.close()


def check_env(env: Any) -> None:
    require(
        isinstance(env, VectorEnv) and hasattr(env, "num_envs"),
        f"make_envs gave a {type(env).__name__}: "
        "return a gymnasium.vector.VectorEnv with its num_envs, such as gym.make_vec(ID, n)",
    )
    if pool := envpool_in(env):
        require(
            pool.config["max_num_players"] == 1,
            "this task has several players, and this script trains one: "
            "for a board game of two, use docs/examples/self_play.py",
        )
        require(
            not pool.is_async, "this envpool is asynchronous: drop batch_size where you make it"
        )
    for name in "single_observation_space", "single_action_space":
        require(
            isinstance(getattr(env, name, None), Space),
            f"the VectorEnv's {name} is no Gymnasium space: set it to one",
        )
    require(
        reset_mode(env) in ("NextStep", "SameStep"),
        f"the environment's autoreset mode is {reset_mode(env)}: "
        'add metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}, '
        "or SAME_STEP if the step that ends an episode also resets",
    )
    if isinstance(env.unwrapped, SyncVectorEnv):
        require(
            len({id(x.unwrapped) for x in env.unwrapped.envs}) == env.unwrapped.num_envs,
            "the vector's slots share one object: make each lambda build its own",
        )
    if wrapper := re.search("Normalize(Observation|Reward)", f"{env} {ask_each(env, '__str__')}"):
        raise RunError(f"{wrapper[0]} would falsify the scores: drop it, as the agent normalises")


def reset_mode(env: VectorEnv) -> object:
    # Before Gymnasium 1.4, vectors of one class share their metadata, so ask the vector first.
    mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
    return getattr(mode, "value", mode)


def ask_each(env: VectorEnv, method: str, *arguments: object) -> Any:
    """Call each of the single environments, in a vector that is made of such."""
    if isinstance(env.unwrapped, SyncVectorEnv | AsyncVectorEnv):
        return env.unwrapped.call(method, *arguments)
    return ()


def each_has(env: VectorEnv, name: str) -> bool:
    return set(ask_each(env, "has_wrapper_attr", name)) == {True}


def envpool_in(env: VectorEnv) -> Any:
    """The pool behind the wrappers, or None if the environment is not envpool's."""
    pool = env.unwrapped
    if isinstance(pool, Pools):
        pool, _ = pool.pools[0]
    return pool if "EnvPoolMixin" in str(type(pool).__mro__) else None


def time_limit(env: VectorEnv) -> int:
    """The steps after which the task says that it ends an episode, or 0."""
    if pool := envpool_in(env):
        return pool.config["max_episode_steps"] % (2**31 - 1)  # which is its way to say never
    if each_has(env, "_max_episode_steps"):  # TimeLimit's
        return max(ask_each(env, "_max_episode_steps"))
    return getattr(env.spec, "max_episode_steps", None) or 0


class Envs:
    """A vector environment as a `Pool` whose observations are rows."""

    final_value: Function | None = None  # γV(rows), which only training needs
    seconds = 0.0  # spent in `recv`
    received_at = 0.0
    bootstrapped = 0.0  # the sum of the values that were added to rewards

    def __init__(self, env: VectorEnv, seed: int, task: Task | None, logged: Names):
        self.env = env
        self.metadata = {"autoreset_mode": AutoresetMode(reset_mode(env))}
        pool = envpool_in(env)
        match env.reset() if pool else env.reset(seed=seed):  # envpool is seeded when it is made
            case obs, dict() as info:
                self.reader = Reader(env, obs, info, task)
            case _:
                raise RunError("a VectorEnv's reset must return the observations and one info dict")
        if pool and (unknown := logged - info.keys()):
            raise RunError(f"info has no {unknown}: choose --log-info from {', '.join(info)}")
        self.obs = rows = self.reader.rows(obs, info)
        self.xp = library_of(rows)
        self.resetting = self.xp.zeros(len(rows), dtype=bool, device=rows.device)
        counter = AtariGames if type(pool).__name__.startswith("Atari") else Episodes
        self.episodes = counter(self.resetting, logged)

    def reset(self) -> Any:
        return self.obs, {}  # `__init__` has done it

    def send(self, action: Array) -> None:
        self.action = action
        if isinstance(self.env, Pools):  # other environments step in `recv`
            self.env.send(action)

    def recv(self) -> Any:
        start = perf_counter()
        obs, reward, terminated, truncated, info = self.step()
        valid = ~self.resetting
        terminated = valid & (terminated != 0)
        truncated = valid & (truncated != 0) & ~terminated
        self.episodes.add((reward, terminated, truncated, info), valid)
        if reset_mode(self.env) == "NextStep":
            self.resetting = terminated | truncated
        elif self.final_value and truncated.any():
            # The next row is another episode's, so γV(final observation) joins the reward instead.
            value = self.xp.where(truncated, self.final_value(self.final_rows(info)), 0)
            value *= 1 - 2 * info.get("opponent_is_next", False)
            self.bootstrapped += float(value.sum())
            reward = reward + value
            terminated |= truncated
        self.obs = self.reader.rows(obs, info, self.resetting)
        self.received_at = perf_counter()
        self.seconds += self.received_at - start
        return self.obs, reward, terminated, truncated, info

    def step(self) -> Any:
        """Step, and check the results' form. A later ValueError is the environment's own."""
        env = self.env
        fix = "return obs, reward, terminated, truncated and an info dict, with one number a reward"
        with explained("the first step failed", fix, () if self.received_at else ValueError):
            obs, *numbers, info = env.recv() if isinstance(env, Pools) else env.step(self.action)
            numbers = [self.xp.asarray(x, device=self.obs.device) for x in numbers]
            shapes = [x.shape for x in numbers]
            if shapes != [self.resetting.shape] * 3 or not isinstance(info, dict):
                raise ValueError(f"it gave arrays of shapes {shapes} and a {type(info).__name__}")
        return obs, *numbers, info

    def final_rows(self, info: Info) -> Array:
        """The final observations after same-step resets. If none are kept, those before serve."""
        if "final_obs" not in info:
            return self.obs
        final = unboxed(info["final_obs"], self.env.single_observation_space)
        return self.reader.rows(final, info | info.get("final_info", {}))


def unboxed(items: Any, space: Any) -> Any:
    """A batch of the space. Gymnasium may give an array of objects, with None where it has none."""
    if getattr(items, "dtype", None) != np.object_:
        return items
    some = next(x for x in items if x is not None)
    filled = [some if x is None else x for x in items]
    return concatenate(space, filled, create_empty_array(space, len(filled)))


class Reader:
    """Turns an environment's observations into rows, with any mask of legal moves in them."""

    def __init__(self, env: VectorEnv, obs: Any, info: Info, saved: Task | None):
        self.env = env
        space = env.single_observation_space
        # In envpool only legal_action_mask counts: its Taxi has action_mask, but allows every move.
        places = ["legal_action_mask"] if envpool_in(env) else ["legal_action_mask", "action_mask"]
        actions = env.single_action_space
        if masks_in(leaves(space, [])) or actions.dtype in (np.float32, np.float64):
            places = []
        given = [key for key in places if key in info]
        if places and each_has(env, "action_masks"):  # the method that sb3-contrib asks for
            given.append("action_masks()")
        self.too_late = [] if given else places  # keys that `reset` should have given
        # Where the mask comes from, or "". A saved network that had none goes on without.
        self.source = given[0] if given and (not saved or saved.actions["mask"]) else ""
        if self.source:
            self.mask = info.get(self.source)
            self.mask_space = MultiBinary(np.shape(self.read_mask(info, False)[0]))
            space = Dict(observation=space, action_mask=self.mask_space)
        self.task = task = describe(space, actions, saved)

        parts = self.parts(obs, info)
        require(
            is_batch(task, parts) and len(parts[0]) == env.num_envs,
            "reset must give an observation for each environment, along axis 0",
        )
        for x, (keys, one_hot) in zip(parts, task.fields):
            if one_hot or (task.actions.get("mask") and "action_mask" in keys):
                low, high = one_hot or (0, 2)
                require(
                    not ((x < low) | (x >= high) | (x * 1 % 1 != 0)).any(),
                    f"obs{keys or ''} must hold whole numbers from {low} to {high - 1}",
                )

    def rows(self, obs: Any, info: Info, ended: Array = True) -> Array:
        return flatten(self.task, self.parts(obs, info, ended), self.task.as_bytes)

    def parts(self, obs: Any, info: Info, ended: Array = True) -> list:
        late = info.keys() & self.too_late
        require(not late, f"step gives a mask in info{[*late]}, but reset does not: give it there")
        if self.source:
            mask = unboxed(self.read_mask(info, ended), self.mask_space)
            obs = dict(observation=obs, action_mask=mask)
        return parts_of(self.task, obs)

    def read_mask(self, info: Info, ended: Array) -> Array:
        """Only an episode that has ended may go without a mask, since it has no move to make."""
        key = self.source
        if key == "action_masks()":
            return np.stack(ask_each(self.env, "action_masks"))
        given = ended | info.get(f"_{key}", key in info)  # Gymnasium marks who gave one
        require(
            given is True or given.all(),
            f"info[{key!r}] is missing at a step: give it with each move",
        )
        self.mask = info.get(key, self.mask)
        return self.mask


class Episodes:
    """Each environment's present episode and its last: return, length, success, info's entries."""

    knows_success = False

    def __init__(self, all_false: Array, logged: Names):
        self.xp = xp = library_of(all_false)
        self.logged = logged
        self.over = all_false
        self.present = xp.zeros(
            (3 + len(logged), len(all_false)), dtype=float, device=all_false.device
        )
        self.last = self.present * nan
        self.age = all_false * 0  # steps since the environment's episodes began to count

    def add(self, step: Any, valid: Array) -> None:
        reward, terminated, truncated, info = step
        where = self.xp.where
        self.present = now = where(self.over, 0, self.present)
        self.over = terminated | truncated
        now[0] += where(valid, reward, 0)
        now[1] += valid
        for key in {"success", "is_success"} & {*info, *info.get("final_info", ())}:
            with suppress(RunError):  # the entry means something else
                now[2, valid & (self.entry(info, key) > 0)] = 1
                self.knows_success = True
        for row, key in enumerate(self.logged, 3):
            now[row] = self.entry(info, key)
        counts = info.get("past_stagger", True)
        self.age = (self.age + 1) * counts
        self.last = where(self.over & counts, now, self.last)

    def entry(self, info: Info, key: str) -> Array:
        """info[key] for each environment, with NaN where there is none."""
        xp = self.xp
        over = self.over
        with explained(f"info[{key!r}] cannot be read", "give one number for each environment"):
            x = xp.asarray(info.get(key, over * nan), dtype=float, device=over.device)
            x = x.reshape(over.shape)
            if f"_{key}" in info:  # Gymnasium marks who gave one
                x = xp.where(info[f"_{key}"], x, nan)
        final = info.get("final_info", ())  # after a same-step reset, `info` is the next episode's
        return xp.where(over, self.entry(final, key), x) if key in final else x

    def fair_sample(self) -> Tensor:
        """The last episodes as columns, or NaN. The first to end are the shortest, and mislead.

        So an environment counts only once all that started as early have ended an episode too.
        """
        age = tensor_of(self.age)
        last = tensor_of(self.last)
        waiting = last[1].isnan() & (age < EVAL_STEP_LIMIT)  # but not for ever
        sample = last.where(age > (age * waiting).max(), nan)
        if not self.knows_success:
            sample[2] = nan
        return sample.cpu()


class AtariGames(Episodes):
    """Counts whole games and their raw score, though the agent learns from lives and signs."""

    lives = 0

    def add(self, step: Any, valid: Array) -> None:
        *_, truncated, info = step
        # A game can also end while it resets after a lost life, which only the lives show.
        renewed = ~valid & ~self.over & (info["lives"] > self.lives)
        self.lives = info["lives"]
        lost = valid & (info["terminated"] != 0)
        super().add((info["reward"], lost | renewed, truncated, info), valid)


def build_envs(args: Any, num_envs: int, seed: int, stagger: bool = False, **options: Any) -> Any:
    """The vector environment that `args.env_id` and `args.env_kwargs` name."""
    options = args.env_kwargs | options
    with explained(f"cannot build {args.env_id}", "check --env-id and --env-kwargs"):
        if ":" not in args.env_id:
            return (Staggered if stagger else Pools)(args.env_id, num_envs, seed, options)
        if "" not in sys.path:
            sys.path.append("")  # the module may be in the working folder
        return gym.make_vec(args.env_id, num_envs, **options)


class Pools(VectorEnv):
    """Several envpool pools as one. The threads of a single pool would wait on its one queue."""

    def __init__(self, env_id: str, num_envs: int, seed: int, options: Info):
        family = envpool_path(env_id)
        from envpool import make_gymnasium

        taken = ", ".join(options.keys() & POOL_SETTINGS)
        require(not taken, f"--env-kwargs cannot set {taken}: use --seed and --num-envs")
        renders = options.keys() & {"render_mode", "from_pixels"}
        require(
            load_egl() or not (renders and "mujoco" in family),
            "MuJoCo cannot render: "
            "install libegl1 and libgl1-mesa-dri, and let this script import envpool",
        )
        if num_envs < 256 or "mujoco" in family:  # slow steps do not crowd a queue
            count = 1
            threads = min(cores(), num_envs)
        else:  # each pool gets at least 256 environments, to spread the cost of calling it
            half = ceil(cores() / 2)  # the other half is for the other group
            count = min(half, num_envs // 256)
            threads = ceil(half / count)
        options = dict(num_threads=threads) | FAMILY_OPTIONS.get(family[-1], {}) | options
        self.pools = []  # each with its share of the environments
        for start, stop in pairwise(num_envs * i // count for i in range(count + 1)):
            size = stop - start
            pool = make_gymnasium(
                env_id, num_envs=size, batch_size=size, seed=seed + start, **options
            )
            self.pools.append((pool, slice(start, stop)))
            with catch_warnings(action="ignore"):  # Gymnasium's, on envpool's float64 bounds
                self.single_observation_space = pool.observation_space
                self.single_action_space = pool.action_space
        self.metadata = pool.metadata
        self.render = pool.render
        self.num_envs = num_envs

    def reset(self, **_: object) -> Any:
        return join([pool.reset() for pool, _ in self.pools])

    def step(self, actions: Array) -> Any:
        self.send(actions)
        return self.recv()

    def send(self, actions: Array) -> None:
        for pool, share in self.pools:
            pool.send(actions[share])

    def recv(self) -> Any:
        return join([pool.recv() for pool, _ in self.pools])

    def close_extras(self, **_: object) -> None:
        del self.pools, self.render  # only deleting a pool frees it


class Staggered(Pools):
    """Cuts the first episodes short, at 16 different times, as a time limit would.

    Episodes of one length would otherwise run in step, and a batch would see one moment of them.
    """

    def reset(self, **_: object) -> Any:
        limit = time_limit(self) if reset_mode(self) == "NextStep" else 0
        self.steps_left = np.arange(self.num_envs) % 16 * limit // 16  # until the cut; 0 is never
        self.cut = self.steps_left < 0  # who was cut by the last step: none so far
        return super().reset()

    def recv(self) -> Any:
        obs, reward, terminated, truncated, info = super().recv()
        cut = self.cut
        if cut.any():  # they spend this step on their reset
            ids = [(pool, np.flatnonzero(cut[share])) for pool, share in self.pools]
            firsts = join([pool.reset(np.int32(x)) for pool, x in ids if len(x)])
            tree_map(lambda stale, first: setitem(stale, cut, first), (obs, info), firsts)
        steps_left = self.steps_left
        info["past_stagger"] = steps_left <= 0  # only short episodes end before their cut
        steps_left[terminated | truncated] = 0
        self.cut = steps_left == 1
        steps_left -= 1
        return obs, reward, terminated, truncated | self.cut, info


def join(parts: list) -> Any:
    """Concatenate equally nested batches."""
    return tree_map(lambda *x: np.concatenate(x), *parts) if parts[1:] else parts[0]


def family_of(args: Any, make_envs: MakeEnvs) -> str:
    """The task's family in envpool, or "" if the environments come from elsewhere."""
    return "" if make_envs or ":" in args.env_id else envpool_path(args.env_id)[-1]


def envpool_path(env_id: str) -> list[str]:
    """Where envpool keeps the task, such as ["envpool", "mujoco", "dmc"]."""
    load_egl()
    from envpool.registration import registry

    if env_id not in registry.specs:
        names = {name.lower(): name for name in registry.specs}
        typed = env_id.lower().removeprefix("ale/").replace("noframeskip", "")
        near = [f"gymnasium:{env_id}"] if env_id in gym.registry else []
        near += [names[name] for name in difflib.get_close_matches(typed, names, cutoff=0.7)]
        fix = f"did you mean {' or '.join(near)}?" if near else "see envpool.list_all_envs()."
        raise RunError(f"envpool has no task {env_id!r}: {fix} Name your own as module:Name-v0")
    return registry.specs[env_id][0].split(".")


@cache
def load_egl() -> bool:
    """Whether MuJoCo can render. On Linux it exits the process unless EGL precedes envpool."""
    with suppress(ImportError):
        __import__("triton")  # which would crash if it were loaded after Mesa has drawn
    if "envpool" not in sys.modules:
        with suppress(OSError):
            CDLL("libEGL.so.1", RTLD_GLOBAL)
    return sys.platform != "linux" or hasattr(CDLL(None), "eglGetDisplay")


# ---- Evaluation and video ------------------------------------------------------------------------

EVAL_STEP_LIMIT = 30_000  # for an episode, unless the task has a longer limit of its own
SCORES = "eval_return_mean", "eval_return_std", "eval_length_mean", "eval_success_rate"
NO_SCORES = dict(
    dict.fromkeys((*SCORES, "eval_sampled_return_mean", "eval_episodes_cut")), eval_episodes=0
)


def evaluate_saved(given: Args, make_envs: MakeEnvs) -> Info:
    """What --evaluate does."""
    with ONE_RUN:
        args, saved = prepare(given, make_envs, make_envs)
        scores = evaluate(saved, args, make_envs, args.eval_episodes, sample_too=True)
        if args.capture_video:  # beside any earlier film, which may show another environment
            films = (Path(args.run_dir, f"video{n or ''}.gif") for n in itertools.count())
            write_atomically(next(filterfalse(exists, films)), film(saved, args, make_envs))
    say(dumps(scores))
    return scores


@torch_threads(1)
def evaluate(
    saved: Checkpoint, args: Settings, make_envs: MakeEnvs, episodes: int, sample_too: bool = False
) -> Info:
    """Score the most likely actions. Sampled ones may do better, and from images often do."""
    if not episodes:
        return {}
    agent = restore_agent(saved).eval()
    images = agent.task.images
    if images:  # small networks act sooner on a CPU
        agent.to(pick_device(args))
    returns, lengths, successes, cut = play_episodes(agent, args, make_envs, episodes, False)
    success = fmean(successes)
    numbers = fmean(returns), pstdev(returns), fmean(lengths), None if isnan(success) else success
    scores = dict(zip(SCORES, numbers), eval_episodes=episodes, eval_episodes_cut=sum(cut))
    if sample_too or images:
        count = episodes if images else ceil(episodes / 4)
        returns, *_ = play_episodes(agent, args, make_envs, count, True)
        scores["eval_sampled_return_mean"] = fmean(returns)
    return scores


def play_episodes(
    agent: Agent, args: Settings, make_envs: MakeEnvs, count: int, sample: bool
) -> Iterable:
    """The returns, lengths, successes and whether they were cut, of the same episodes each time.

    Each is the first of a fresh environment: taking the first to end would favour short ones.
    """
    played: list = []
    while missing := count - len(played):
        with seeded(args.seed, EVALUATION, len(played)) as seed, ExitStack() as cleanup:
            with explained(
                "no environment for evaluation",
                "train with --eval-episodes 0, and --evaluate afterwards",
            ):
                opened = open_envs(args, make_envs, min(missing, args.num_envs), seed, agent.task)
                envs = cleanup.enter_context(opened)
            episodes = envs.episodes
            first = episodes.present
            playing = ~episodes.over
            limit = max(EVAL_STEP_LIMIT, time_limit(envs.env))
            for _ in islice(play(agent.networks, envs, sample), limit):
                first = envs.xp.where(playing, episodes.present, first)
                playing &= ~episodes.over
                if not playing[:missing].any():
                    break
            if not episodes.knows_success:
                first[2] = nan
            played += zip(*first[:3].tolist(), playing[:missing].tolist())
    return zip(*played)


@torch.no_grad()
def play(networks: ActorCritic, envs: Envs, sample: bool = False) -> Block:
    """Act in the environments without end, and yield after each step."""
    while True:
        obs = tensor_of(envs.obs)
        sound = networks.vector(obs).isfinite().all(1) | tensor_of(envs.resetting)
        policy, _ = networks(obs)
        action = networks.actor.actions.for_env(policy.sample() if sample else policy.most_likely())
        envs.send(download(action, envs.obs))
        envs.recv()
        require(
            sound.all() and isfinite(envs.episodes.present[0].sum()),
            "an evaluation got NaN or infinity from the environment: check it",
        )
        yield


def film(saved: Checkpoint, args: Settings, make_envs: MakeEnvs, steps: int = 1000) -> bytes:
    """A GIF of every other step of one episode. Your own `make_envs` chooses its render mode."""
    agent = restore_agent(saved).eval()
    build = make_envs or partial(build_envs, args, render_mode="rgb_array")
    frames = []
    with seeded(args.seed, EVALUATION) as seed, open_envs(args, build, 1, seed, agent.task) as envs:
        for _ in islice(play(agent.networks, envs), 0, steps, 2):
            with explained(
                "the environment does not render",
                'give it render_mode="rgb_array", or drop --capture-video',
            ):
                frames.append(Image.fromarray(envs.env.render()[0]))
            if envs.episodes.last[1, 0] > 0:  # the episode has ended
                break
    video = BytesIO()
    frames.pop(0).save(video, "GIF", save_all=True, append_images=frames, duration=40, loop=0)
    return video.getvalue()


# ---- Checkpoints and the run's folder ------------------------------------------------------------

FORMAT = 4
CHECKPOINT = "checkpoint.pt"
BEST = f"best/{CHECKPOINT}"
CHECKPOINT_SECONDS = 180
# What it takes to read NumPy's numbers, which format 1 may hold.
NUMPY: list = [np.int64(0).__reduce__()[0], np.dtype, *(type(np.dtype(c)) for c in "bhilqefd")]


@dataclass
class Folder:
    """A run's folder, with the checkpoint of its last whole iteration, and the best."""

    args: Settings
    latest: Checkpoint
    eval_envs: MakeEnvs
    saved_at = -inf
    unsaved = False
    spare_envs = True  # whether evaluations can play while the run trains, and so choose the best
    best_episodes = 0  # on how many the best policy was scored; 0 if not by this process

    @property
    def path(self) -> Path:
        return Path(self.args.run_dir)

    @property
    def step(self) -> int:
        return self.latest["global_step"]

    def claim(self, cleanup: ExitStack) -> None:
        """Lock the folder, and refuse it if another run has it or has saved to it meanwhile."""
        path = self.path
        with writing_to(path):
            makedirs(path, exist_ok=True)
        cause = f"another run is using {path}"
        fix = "stop it, or choose another --run-dir. If it is dead, delete the folder's .lock"
        # A cluster's file system may have no locks.
        with suppress(OSError, NotImplementedError), explained(cause, fix, Timeout):
            cleanup.enter_context(FileLock(path / ".lock", timeout=0))
        if exists(path / CHECKPOINT):
            require(read_checkpoint(path)["global_step"] == self.step, f"{cause}: {fix}")
        else:
            self.unsaved = self.step > 0  # it goes on from another folder

    def keep(self, **changes: object) -> None:
        self.unsaved = True
        self.latest = self.latest | changes

    def save(self) -> None:
        if self.unsaved:
            write_checkpoint(self.latest, self.path / CHECKPOINT)
        self.unsaved = False
        self.saved_at = perf_counter()

    def evaluate(self, closing: bool) -> Info:
        """Score the latest policy, and keep it in best/ unless the one there scores more."""
        args = self.args
        episodes = args.eval_episodes if closing else min(args.eval_episodes, 10)
        if not (leads() and episodes):
            return {}

        def score(saved: Checkpoint, sample_too: bool = False) -> Info:
            """It also notes the return in `saved`. From images, sampled actions count too."""
            scores = evaluate(saved, args, self.eval_envs, episodes, sample_too)
            sampled = scores["eval_sampled_return_mean"] if saved["task"]["images"] else -inf
            saved["best_return"] = max(scores["eval_return_mean"], sampled)
            return scores

        best = self.latest.copy()
        scores = score(best, closing)
        if not self.spare_envs:
            return scores
        path = self.path / BEST
        if exists(path):
            rival = read_checkpoint(path)
            if self.best_episodes != episodes:  # compare on the same episodes
                score(rival)
            best = max(best, rival, key=itemgetter("best_return"))
        self.best_episodes = best["best_episodes"] = episodes
        write_checkpoint(best, path)
        return scores

    def read_summary(self) -> Info:
        """The saved summary, if it is that of the latest step."""
        with suppress(OSError, ValueError, KeyError):
            summary = loads((self.path / "summary.json").read_text())
            if summary["global_step"] == self.step:
                return summary
        return {}


def choose_folder(args: Args, saved: Checkpoint) -> str:
    """The run's folder, which must not hold the work of another run."""
    source = args.evaluate or args.resume
    # A checkpoint under another name has no folder of its own.
    file = source and checkpoint_in(source)
    home = file.parent if file and file.name == CHECKPOINT else None
    name = (
        f"{args.env_id}__{args.exp_name or SCRIPT}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    )
    folder = Path(args.run_dir or home or f"runs/{file_name(name)}").expanduser()
    if args.evaluate:
        return str(folder)
    if home and same_place(folder, home):
        require(
            "best_return" not in saved,
            f"{folder} keeps a run's best policy: resume it into a new --run-dir",
        )
    else:
        taken = any(exists(folder / x) for x in (CHECKPOINT, BEST, "summary.json"))
        require(not taken, f"{folder} already holds a run: --resume it, or use another --run-dir")
    return str(folder)


def checkpoint_in(source: str | Path) -> Path:
    """The file that is meant by a run's folder, or by a checkpoint's own path."""
    path = Path(source).expanduser()
    return path if isfile(path) or path.suffix == ".pt" else path / CHECKPOINT


def same_place(*paths: str | Path) -> bool:
    return len({Path(path).expanduser().resolve() for path in paths}) == 1


def file_name(text: str) -> str:
    return re.sub(r"[/\\:]" if os.name == "nt" else "/", "-", text)


def load_agent(run_dir: str | Path) -> Agent:
    """The agent saved in a run's folder, or in a checkpoint, on the CPU. Builds no environment."""
    return restore_agent(read_checkpoint(run_dir)).eval().requires_grad_(False)


@torch_defaults()
def restore_agent(saved: Checkpoint, add_missing: bool = False) -> Agent:
    """With `add_missing`, a weight that was not saved keeps its fresh, random values."""
    with fork_rng(devices=()):
        agent = Agent(Task(**saved["task"]), saved["args"]["hidden_sizes"])
    with explained("the saved network differs", "use the code that trained it"):
        agent.load_state_dict((agent.state_dict() if add_missing else {}) | saved["agent"])
    return agent


@torch.no_grad()
@torch_defaults()
def fingerprint(saved: Checkpoint, seed: int = 0) -> Tensor:
    """What the saved weights make of some fixed rows. It tells networks of equal shapes apart."""
    with seeded(seed):  # a layer may draw noise
        agent = restore_agent(saved, add_missing=True).eval()
        rows = torch.arange(8 * agent.task.obs_size).view(8, -1) * 37 % 101
        policy, value = agent.networks(rows.float())
    likeliest = policy.most_likely()
    return stack((value, policy.log_prob(0 * likeliest), policy.log_prob(likeliest)))


@torch_defaults()
def read_checkpoint(source: str | Path) -> Checkpoint:
    """The one door for checkpoints: any format comes back as the newest."""
    path = checkpoint_in(source)
    require(isfile(path), f"there is no {path}: name the folder of an earlier run")
    try:
        with ZipFile(path) as archive, torch.serialization.safe_globals(NUMPY):
            require(not archive.testzip(), "a checksum differs")
            saved = torch.load(path, map_location="cpu", weights_only=True)
        script = saved["script"]
        version = int(saved["format"])
    except Exception as error:  # damaged bytes can raise almost anything
        raise RunError(f"{path} is damaged, cut short or no checkpoint: restore a copy") from error
    require(version <= FORMAT, f"{path} has the newer format {version}: update {SCRIPT}.py")
    require(script == SCRIPT, f"{path} was saved by {script}.py: open it with that script")
    for migrate in (from_format_1, from_format_2, from_format_3)[version - 1 :]:
        migrate(saved)
    for right, found in zip(saved.get("fingerprint", ()), fingerprint(saved)):
        if found.dist(right) > 0.02 * right.norm() + 1e-3:  # more than any rounding
            raise RunError("the saved network differs: use the code that trained it")
    return saved


def from_format_1(saved: Checkpoint) -> None:
    """It trained with plain Adam, and held NumPy's numbers, some of them as text."""
    args = saved["args"]
    args["optimizer"] = "adam"
    if hasattr(Args, "fence_coef"):
        args["fence_coef"] = 0
    for name in args.keys() - {"env_id", "env_kwargs", "exp_name", "run_dir"}:
        args[name] = plain(tree_map_only(str, parse_value, args[name]))
    saved.update(global_step=int(saved["global_step"]), gain=float(saved["gain"]))


def from_format_2(saved: Checkpoint) -> None:
    """It held settings that had no effect, and did not say which were derived."""
    args = saved["args"]
    old = saved["task"]
    saved["derived"] = ["update_epochs", "gae_lambda"]
    args["hidden_sizes"] = () if old["image"] else tuple(args["hidden_sizes"])
    for name in POOL_SETTINGS if ":" not in args["env_id"] else ():
        args["env_kwargs"].pop(name, None)
    if args["env_id"].startswith("MetaWorld/") and not saved.get("own_envs"):
        args["env_kwargs"].setdefault("partially_observable", True)
    # It had at most one image, and then no vector, and hid at most the last two parts.
    unseen = old["obs_size"] - old["actor_size"]
    black = zeros(old["image"], dtype=torch.uint8)
    images = [dict(low=black, high=black + 255, pad=False)] if old["image"] else []
    layout = old["fields"], old.get("shapes", []), images, old["obs_size"]
    sizes = list(map(columns_of, *layout[:2])) or [unseen]  # format 1 hid at most one
    hidden_parts = 2 if unseen > sizes[-1] else min(unseen, 1)
    seen = len(old["fields"]) - hidden_parts
    saved["task"] = Task(*layout, (0, seen), (0, unseen), old["actions"])._asdict()
    saved["agent"] = Normaliser(0).state_dict(prefix="networks.obs_norm.") | saved["agent"]


@torch.no_grad()
def from_format_3(saved: Checkpoint) -> None:
    """Its weights had other names and one flat optimiser, and its normalisers held sums."""
    args = saved["args"]
    args.pop("level_values", None)
    saved["derived"] = list(args.keys() & saved["derived"])
    saved["split_above"] = Optimizer.split_above if "blocks" in saved else inf
    for image in saved["task"]["images"]:  # they all held bytes
        image.update(low=image["low"].byte(), high=image["high"].byte())
    weights = {}
    for name, x in saved["agent"].items():
        for pattern, new in OLD_NAMES:
            name = re.sub(pattern, new, name)
        if not re.match(r"networks\.(outcomes|\w+_norm\.sums)", name):
            weights[name] = x
    batches = tensor(saved["global_step"] / args["num_envs"] / args["num_steps"])
    weights["networks.obs_norm.batches"] = weights["networks.value_norm.batches"] = batches
    saved["agent"] = weights
    if not fingerprint(saved).equal(fingerprint(saved, seed=1)):  # its noise had no seed
        saved.pop("fingerprint", None)

    # Lay each of the optimiser's vectors over a spare agent's weights, and read it off by learner.
    agent = restore_agent(saved, add_missing=True)
    trained = {name: x for name, x in agent.named_parameters() if x.requires_grad}
    old = saved["optimizer"]
    saved["optimizer"] = state = {"learning_rate": old["learning_rate"]}
    for key in old.keys() & {"mean", "square"}:
        vector_to_parameters(old[key], [trained[name] for name in weights if name in trained])
        for name, own in weights_by_learner(agent.networks).items():
            state[f"averages.{name}.{key}"] = parameters_to_vector(own)
            state[f"averages.{name}.steps"] = old["steps"]


OLD_NAMES = (  # of weights in formats 1 to 3, and what takes their place
    ("^value_norm", "networks.value_norm"),
    (r"\.encoder\.", ".encoders.0."),
    (r"^networks\.(actor|critic)\.", r"networks.\1.layers."),
    (r"^networks\.(actor|critic)_head", r"networks.\1.head"),
    (r"^networks\.actions", "networks.actor.actions"),
)


def write_checkpoint(checkpoint: Checkpoint, path: Path) -> None:
    data = BytesIO()
    torch.save(dict(checkpoint, fingerprint=fingerprint(checkpoint)), data)
    write_atomically(path, data.getvalue())


def write_atomically(path: Path, data: bytes) -> None:
    """Whatever happens, `path` holds either all that it held before or all of `data`."""
    if not leads():
        return
    draft = path.with_suffix(".partial")
    with writing_to(path.parent):
        makedirs(path.parent, exist_ok=True)
        with open(draft, "wb") as file:
            file.write(data)
            file.flush()
            os.fsync(file)
        draft.replace(path)


def writing_to(folder: str | Path) -> Any:
    return explained(
        f"cannot write to {folder}", "free some space or choose another --run-dir", OSError
    )


# ---- Logs ----------------------------------------------------------------------------------------


def measured(scalars: Scalars, pools: list[Envs], args: Settings, began: float) -> Scalars:
    """The algorithm's scalars, and those of the environments and the clock since `began`."""
    mine = [(envs.episodes.fair_sample(), envs.bootstrapped) for envs in pools]
    samples, bootstrapped = zip(*chain(*gather(mine)))
    tags = ["charts/episodic_return", "charts/episodic_length", "charts/success_rate"]
    tags += [f"info/{key}" for key in args.log_info]
    means = cat(samples, 1).nanmean(1).tolist()
    scalars |= {tag: x for tag, x in zip(tags, means) if not isnan(x)}
    batch = args.num_envs * args.num_steps
    scalars["charts/reward_per_step"] -= sum(bootstrapped) / batch
    stepping = 0.0
    for envs in pools:
        stepping += envs.seconds
        envs.seconds = envs.bootstrapped = 0
    collected = pools[-1].received_at
    now = perf_counter()
    return scalars | {
        "time/env": stepping,
        "time/policy": collected - began - stepping,
        "time/update": now - collected,
        "charts/SPS": batch / (now - began),
    }


class Report:
    """TensorBoard, and a progress bar or, off a terminal, plain lines."""

    shown_at = -inf

    def __init__(self, args: Settings, step: int, cleanup: ExitStack):
        @cache
        def open_writer() -> Any:
            """Called for the first number, so that a run with nothing to do leaves no file."""
            # Purging hides what a killed run logged after its last save.
            writer = SummaryWriter(args.run_dir, purge_step=step + 1)
            cleanup.callback(writing_to(args.run_dir)(writer.close))
            # Indented text is code to Markdown, so that a user's | or * stays as it is.
            text = "".join(f"    {name} = {x!r}\n" for name, x in asdict(args).items())
            writer.add_text("hyperparameters", text, step)
            return writer.file_writer

        self.args = args
        self.writer = open_writer
        self.latest: Scalars = {}  # each tag's last value
        bar = tqdm(
            total=args.total_timesteps,
            initial=step,
            disable=not (leads() and sys.stderr.isatty()),
            bar_format="{percentage:3.0f}%|{bar}| {remaining} left, {desc}",
        )
        self.bar = cleanup.push(bar)
        self.status = say if bar.disable else bar.set_description_str

    def iteration(self, step: int, scalars: Scalars, ratios: Tensor) -> None:
        ratios = ratios[:: len(ratios) // 2048 + 1]  # more would wake NumPy's threads, which spin
        charts = histogram("losses/ratio", ratios.double(), "sturges").value if len(ratios) else ()
        self.write(step, scalars, *charts)
        bar = self.bar
        bar.update(step - bar.n)
        if perf_counter() - self.shown_at < (10 if bar.disable else 1):
            return
        self.shown_at = perf_counter()
        names = {"charts/episodic_return": "return", "charts/success_rate": "success"}
        if "charts/episodic_return" not in scalars:
            names = {"eval/episodic_return": "evaluation", "charts/reward_per_step": "reward/step"}
        line = f"step {step:,}, " if bar.disable else ""
        line += f"{tqdm.format_sizeof(scalars['charts/SPS'])} steps/s"
        for tag in names:
            if tag in self.latest:
                line += f", {names[tag]} {self.latest[tag]:.4g}"
        self.status(line)

    def evaluation(self, step: int, scores: Info | None) -> Scalars:
        """Print and log an evaluation, if there was one, and return its scalars."""
        if not scores:
            return {}
        scalars = {"eval/episodic_return": scores["eval_return_mean"]}
        line = f"return {scores['eval_return_mean']:.5g} ± {scores['eval_return_std']:.3g}"
        if (success := scores["eval_success_rate"]) is not None:
            scalars["eval/success_rate"] = success
            line += f", success {success:.0%}"
        line += f" over {scores['eval_episodes']} episodes"
        if cut := scores["eval_episodes_cut"]:
            line += f", of which {cut} did not end and were cut"
        if (sampled := scores.get("eval_sampled_return_mean")) is not None:
            scalars["eval/sampled_return"] = sampled
            line += f"; {sampled:.5g} with sampled actions"
        say(f"evaluation at step {step:,}: {line}")
        self.write(step, scalars)
        return scalars

    def write(self, step: int, scalars: Scalars, *more: Any) -> None:
        self.latest |= scalars
        values = [Summary.Value(tag=tag, simple_value=x) for tag, x in scalars.items()]
        if leads():
            with writing_to(self.args.run_dir):  # as one event: each costs a checksum in Python
                self.writer().add_summary(Summary(value=chain(values, more)), step)

    def close(self, step: int, scores: Info | None) -> None:
        self.bar.close()
        self.evaluation(step, scores)
        for key in self.args.log_info:
            if "charts/episodic_length" in self.latest and f"info/{key}" not in self.latest:
                say(f"no episode ended with info[{key!r}]: check --log-info")


def say(line: str) -> None:
    if leads():
        tqdm.write(line)
        sys.stdout.flush()


# ---- The command line ----------------------------------------------------------------------------


def main() -> None:
    tune_process()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    with suppress(AttributeError):  # a pipe on Windows has no γ; a notebook has no `reconfigure`
        sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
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


def tune_process() -> None:
    """Settings for a whole process, which `train` therefore leaves to its caller."""
    # glibc would hand each minibatch's temporaries back to the kernel, and fault them in again.
    libc("mallopt", -1, 2**30)  # M_TRIM_THRESHOLD
    libc("mallopt", -4, 0)  # M_MMAP_MAX
    gc.set_threshold(100_000)  # loading the compiler makes millions of objects, and little garbage
    # Compiling for a CPU would warn that there is no CUDA, which it does not need.
    logging.getLogger("torch.utils.cpp_extension").setLevel("ERROR")


def parse(words: Names, kind: type[Args] = Args) -> Any:
    """`Args`, or a dataclass derived from it, from flags. --env-kwargs may be given many times."""
    named = set()
    name = ""  # of the flag that the present word belongs to
    for_tyro = []
    pairs = []
    for word in map(str.strip, words):
        flag, _, value = word.partition("=")
        if flag.startswith("--"):
            name = flag[2:].replace("-", "_")
            named |= {name, name.removeprefix("no_")}
        if name != "env_kwargs" or word == "-h":
            for_tyro.append(word)
        elif not flag.startswith("--"):
            pairs.append(word)
        elif value:  # as in --env-kwargs=KEY VALUE
            pairs.append(value)
    values: Info = dict(asdict(tyro.cli(kind, args=for_tyro)), env_kwargs=parse_pairs(pairs))
    return kind(**{name: x for name, x in values.items() if name in named})


def parse_value(text: str) -> Any:
    """The value that a word on the command line stands for."""
    text = text.strip()
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):  # 1e3 is a whole number, and 1000.0 is not
        number = float(text)
        return int(number) if "e" in text.lower() and number.is_integer() else number
    for read in (ast.literal_eval, loads) if text.startswith(tuple("[({'\"")) else ():
        with suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    words = dict(true=True, yes=True, on=True, false=False, no=False, off=False, none=None)
    return words.get(text.lower(), text)


if __name__ == "__main__":
    main()
