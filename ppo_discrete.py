"""PPO for discrete actions, on thousands of envpool environments, in one file.

python ppo_discrete.py                              # CartPole-v1
python ppo_discrete.py --env-id Pong-v5             # any task with discrete actions
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import cache, partial, reduce
from itertools import islice, pairwise
from typing import Annotated, Any, Literal, NamedTuple, TypeAlias, get_type_hints

import torch
import torch.distributed as dist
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
# Part 1 is the loop, then each step. It is all that you need to learn PPO, or to change its `loss`.
# Part 2, Components, is what they call: the networks, the optimiser and the normalisers.
# Part 3, Running, is defaults, speed, environments, evaluation, checkpoints and logs.


@dataclasses.dataclass(kw_only=True)
class Args:
    """Train a policy with PPO. Images and a few tasks have other defaults: see `default_table`."""

    # Each field is a flag, such as --clip-coef. A type such as Weight is a number with a range.
    total_timesteps: Positive = 5e6  # environment steps, rounded up to whole batches
    clip_coef: Weight = 0.2  # ε: stop pushing an action once its ratio is beyond 1 ± ε
    norm_adv: bool = True  # standardise each batch's advantages, to mean 0 and deviation 1
    max_grad_norm: Positive = 1.0  # longer gradients are shortened to this
    anneal_lr: bool = True  # lower the learning rate linearly to 0

    # <<< Only in this script, down to >>>. Each None gets the default for the task.
    env_id: Name | None = None  # envpool's name, or module:Name-v0 for Gymnasium. Default: CartPole
    num_envs: Count | None = None  # environments that play in parallel. Default: 1024
    num_steps: Count | None = None  # steps per environment in a batch. Default: 8192 ÷ num_envs
    update_epochs: Count | None = None  # passes over a batch. Default: 4
    num_minibatches: Count | None = None  # gradient steps per pass. Default: one per 1024 samples
    hidden_sizes: Counts | None = None  # widths of the networks' hidden layers. Default: 64 64
    gamma: Fraction | None = None  # γ: rewards count for about 1 / (1 − γ) steps. Default: 0.995
    gae_lambda: Fraction | None = None  # λ: how far ahead an action gets credit. Default: 0.95
    vf_coef: Weight | None = None  # weight of the critic's loss. Default: 0.5
    ent_coef: Weight | None = None  # weight of a bonus for π's randomness. Default: 0.01
    learning_rate: Weight | None = None  # the optimiser's step size at the start. Default: 0.003

    # A first reading can skip from here to `ppo`.

    adaptive_kl: Weight | None = None  # adapt the learning rate to this KL; 0 is off. Default: 0.02
    level_values: Switch = None  # add a constant to V if it was too low on average. Default: off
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
    env_kwargs: Pairs = dataclasses.field(default_factory=dict)  # for the environment's constructor
    exp_name: str | None = None  # part of the default folder's name. Default: the script's name
    run_dir: str | None = None  # the run's folder. Default: a new one under runs/
    eval_episodes: Natural = 100  # episodes in the closing evaluation; 0 turns all evaluation off
    eval_every: Positive | None = None  # steps between short evaluations. None: a fifth of the run
    log_info: tuple[Name, ...] = ()  # entries of `info` to log at the end of each episode
    capture_video: bool = False  # film an episode into video.gif at the end
    resume: Name | None = None  # go on with the run in this folder; flags override its settings
    init_from: Name | None = None  # start a new run from the weights in this folder
    evaluate: Name | None = None  # score the policy in this folder, without training
    _named: dataclasses.InitVar[Named] = None  # not a flag: see `__new__`

    def __new__(cls, _named: Named = None, **given: object) -> Args:
        """Note which settings were passed. On a resume, those override the saved ones."""
        args = super().__new__(cls)
        vars(args)["_named"] = frozenset(given) if _named is None else _named
        return args


@torch.no_grad()  # only `learn` needs gradients, and it turns them on
def ppo(
    args: Settings,  # an `Args` whose defaults have been filled in
    networks: ActorCritic,  # networks(obs) gives π(·|s) and V(s)
    optimizer: Optimizer,
    pools: Sequence[Pool],  # each is a set of environments that step together
    fast: Fast = lambda function: function,  # fast(f) does what f does, but compiled
    step: int = 0,  # environment steps so far
    rate_factor: float = 1.0,  # multiplies the learning rate
) -> Generator[Iteration, None, None]:
    """The training loop. It yields after each iteration, so that its caller can log and save."""
    # The rollout holds one batch of play. It is allocated once, on the networks' device.
    rollout, groups = allocate(networks, pools, args.num_steps)  # a group wraps a pool
    args = TensorArgs(args, rollout.obs.device)  # lets a coefficient change without recompiling
    while step < args.total_timesteps:
        args.progress = step / args.total_timesteps  # from 0 to 1, for schedules in the loss
        learning_rate = annealed(args.learning_rate, step, args) * rate_factor
        optimizer.learning_rate.fill_(learning_rate)

        collect(networks, groups, rollout, fast)  # 1. play π, which from here on is π_old
        # Beyond PPO: if nothing in this batch could have gone better, set the rate to 0.
        learns = fast(pause_if_flawless)(networks, optimizer, rollout) if args.adaptive_kl else True
        if args.level_values:  # an option beyond PPO: raise V everywhere if it was too low
            fast(level_values)(networks, rollout, args)
        fast(estimate_advantages)(rollout, args)  # 2. judge each action
        fast(update_value_normaliser)(networks, rollout)  # V's network works in standardised units
        losses, ratio = update(networks, optimizer, rollout, args, fast)  # 3. move π, but not far
        fast(update_obs_normaliser)(networks, rollout, learns)  # inputs are standardised too

        scalars = as_scalars(losses, fast(rollout_stats)(rollout), optimizer.learning_rate)
        # Raise the learning rate if π moved too little, and lower it if π moved too much.
        rate_factor = adapt_to_kl(rate_factor, scalars, step, args)
        step += args.num_envs * args.num_steps
        yield Iteration(step, rate_factor, scalars, ratio, rollout)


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
    valid: Tensor  # other rows stay in, so that shapes never change, but they count for nothing
    advantage: Tensor  # A, how much better the action did than V(s) expected
    target: Tensor  # what V(s) should have been

    def flat(self) -> Rollout:
        """The same memory as one long table, in which step t of environment e is row t·envs + e."""
        return Rollout(*[x.flatten(0, 1) for x in self])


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
    rollout.reward[:-1], rollout.terminated[:-1], rollout.valid[:-1] = outcomes_of(groups)


def act(networks: ActorCritic, table: Rollout, rows: Tensor, obs: Tensor) -> Tensor:
    """Sample a from π(·|s), record it in these rows of the table, and return it for the envs."""
    policy, value = networks(obs)
    action = policy.sample()
    table.obs[rows] = obs
    table.action[rows] = action
    table.log_prob[rows] = policy.log_prob(action)
    table.value[rows] = networks.value_norm.undo(value)  # from standardised units to the reward's
    return networks.actions.for_env(action)


# ---- Step 2. Estimate the advantages -------------------------------------------------------------


def estimate_advantages(rollout: Rollout, args: Settings) -> None:
    """Generalised advantage estimation (arXiv:1506.02438): A[t] = δ[t] + γλ·A[t+1].

    δ is by how much one step beat V's forecast. An action also gets credit for the δ of later
    steps. A larger λ reaches further ahead, which relies less on V, but is noisier.
    """
    delta = td_error(rollout, args.gamma)
    goes_on = rollout.valid & ~rollout.terminated  # the sum stops where an episode does
    decay = args.gamma * args.gae_lambda * goes_on
    advantage = rollout.advantage  # its last row stays 0
    for t in reversed(range(len(delta))):
        advantage[t] = delta[t] + decay[t] * advantage[t + 1]
    rollout.target.copy_(rollout.value + advantage)  # V's label: its forecast, corrected by A
    if args.norm_adv:
        mean, std = mean_and_std(moments(advantage, rollout.valid))
        advantage[:-1] = (advantage[:-1] - mean) / std


def td_error(rollout: Rollout, gamma: Tensor) -> Tensor:
    """The temporal-difference error of each step: δ = r + γV(s') − V(s)."""
    # At a time limit the game could have gone on, so only a termination drops V(s').
    next_value = rollout.value[1:].where(~rollout.terminated[:-1], 0)
    delta = rollout.reward[:-1] + gamma * next_value - rollout.value[:-1]
    return delta.where(rollout.valid[:-1], 0)


# ---- Step 3. Update the networks -----------------------------------------------------------------


def update(
    networks: ActorCritic, optimizer: Optimizer, rollout: Rollout, args: Settings, fast: Fast
) -> tuple[dict[str, Tensor], Tensor]:
    """Learn from the rollout. Returns the last epoch's mean losses and last minibatch's ratios."""
    table = rollout.flat()
    for _ in range(args.update_epochs):
        minibatches = shuffled_minibatches(rollout, args.num_minibatches)
        logs = [fast(learn)(networks, optimizer, table, rows, args) for rows in minibatches]
        if args.target_kl and mean_of_logs(logs, rollout.valid)["approx_kl"] > args.target_kl:
            break
    return mean_of_logs(logs, rollout.valid), logs[-1].ratio


def learn(
    networks: ActorCritic, optimizer: Optimizer, table: Rollout, rows: Tensor, args: Settings
) -> Log:
    """One gradient step on these rows of the table."""
    batch = minibatch(table, rows, networks.value_norm)  # standardises `value` and `target`
    with torch.enable_grad():
        total, logged = loss(networks, batch, args)
        gradient = gradient_of_mean(total, batch.valid, optimizer.weights)  # as one long vector
    shorten = (args.max_grad_norm / (gradient.norm() + 1e-6)).clamp(max=1)  # as clip_grad_norm_
    optimizer.step(gradient * shorten)
    return log_of(logged, batch.valid)


def loss(networks: ActorCritic, batch: Rollout, args: Settings) -> tuple[Tensor, dict[str, Tensor]]:
    """What to minimise, and what to log as losses/NAME. Each tensor has one number per sample."""
    policy, value = networks(batch.obs)  # `value` is standardised, as batch.target is
    log_prob = policy.log_prob(batch.action)
    log_ratio = (log_prob - batch.log_prob).where(batch.valid, 0)
    ratio = log_ratio.exp()  # π(a|s) / π_old(a|s): how much likelier a has become
    policy_loss = -objective(log_prob, ratio, batch.advantage, args)
    entropy = policy.entropy()  # how random π is. A bonus for it keeps π exploring
    value_loss = 0.5 * (value - batch.target) ** 2
    if args.clip_vloss:
        clipped = value.clamp(batch.value - args.clip_coef, batch.value + args.clip_coef)
        value_loss = torch.maximum(value_loss, 0.5 * (clipped - batch.target) ** 2)
    total = policy_loss + args.vf_coef * value_loss - args.ent_coef * entropy
    total = total + policy.penalty(args)  # keeps continuous actions in range; 0 for discrete ones
    logged = {
        "policy_loss": policy_loss,
        "value_loss": value_loss,
        "entropy": entropy,
        "approx_kl": ratio - 1 - log_ratio,  # its mean estimates the KL: joschu.net/blog/kl-approx
        "old_approx_kl": -log_ratio,  # a simpler, noisier estimate
        "clipfrac": ((ratio - 1).abs() > args.clip_coef).float(),  # the share beyond 1 ± ε
        "ratio": ratio,
    }
    return total, logged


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

# ---- The actor and the critic --------------------------------------------------------------------


class ActorCritic(nn.Module):
    """A row of numbers for each observation in; π(·|s) and the standardised V(s) out.

    A row holds any images, then a vector. Each image goes through its encoder, and the vector is
    standardised. The actor and the critic are separate networks on top of these inputs.
    """

    def __init__(
        self,
        obs_size: int,  # of the vector
        actions: Actions,
        hidden_sizes: Sequence[int],
        encoders: Sequence[Any] = (),  # one per image; each has .pixels inputs, .features outputs
        seen: slice = slice(None),  # the inputs that the actor sees; the critic sees them all
    ) -> None:
        super().__init__()
        self.obs_size = obs_size
        self.seen = seen
        self.pixels = [encoder.pixels for encoder in encoders]
        self.bf16 = False  # whether a CPU runs the hidden layers in the faster, coarser bfloat16
        self.actions = actions
        self.encoders = nn.ModuleList(encoders)
        self.obs_norm = Normaliser(obs_size)
        inputs = range(sum(encoder.features for encoder in encoders) + obs_size)
        actor_sizes = len(inputs[seen]), *hidden_sizes
        critic_sizes = len(inputs), *hidden_sizes
        self.actor = mlp(*actor_sizes)
        self.critic = mlp(*critic_sizes)
        # Small weights make π start almost the same in every state. V starts at 0, so that all
        # advantages are 0 until the first reward, and π does not follow the noise of a random V.
        self.actor_head = layer(Linear(actor_sizes[-1], actions.outputs), gain=0.01)
        # With images V starts random: a zero head would pass no gradient to the shared encoder.
        self.critic_head = layer(Linear(critic_sizes[-1], 1), gain=1 if encoders else 0)
        self.value_norm = Normaliser(1)  # so that rewards of any size are learnt alike
        self.outcomes = Normaliser(2)  # tracks rewards and terminations, for `pause_if_flawless`

    def forward(self, obs: Tensor) -> tuple[Policy, Tensor]:
        actor, critic = self.features(obs)
        policy = self.actions(self.actor_head(actor), self.vector(obs))
        return policy, self.critic_head(critic).squeeze(1)

    def features(self, obs: Tensor) -> tuple[Tensor, Tensor]:
        """The outputs of the actor's last hidden layer, and of the critic's."""
        images = obs[:, : sum(self.pixels)].split(self.pixels, 1) if self.pixels else ()
        vector = self.obs_norm(self.vector(obs)).clamp(-10, 10)  # no outlier may swamp the rest
        with torch.autocast("cpu", torch.bfloat16, enabled=self.bf16):
            encoded = [encoder(x) for encoder, x in zip(self.encoders, images, strict=True)]
            x = torch.cat([*encoded, vector], 1)
            return self.actor(x[:, self.seen]).float(), self.critic(x).float()

    def vector(self, obs: Tensor) -> Tensor:
        """The row's vector as floats. In a uint8 row, each float is stored as its 4 raw bytes."""
        x = obs[..., sum(self.pixels) :]
        if x.dtype == torch.uint8 and self.obs_size:
            return x.clone(memory_format=torch.contiguous_format).view(torch.float32)
        return x.float()


def mlp(*sizes: int) -> nn.Sequential:
    layers = nn.Sequential()
    for inputs, outputs in pairwise(sizes):
        layers.extend([layer(Linear(inputs, outputs)), ACTIVATION()])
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
            return (x[..., None, :] * self.weight).sum(-1) + self.bias  # compiles to faster code
        # Storing the weights column by column gives the same result, and a faster backward pass.
        weight = self.weight.T.contiguous().T if self.in_features <= 32 else self.weight
        return nn.functional.linear(x, weight, self.bias)


# <<< Only in this script: the policy.
ACTIVATION = nn.Tanh
HIGHEST_RATE = 0.01  # `adapt_to_kl` stops here: at higher rates one update can wreck a solved task


class Actions(nn.Module):
    """Turns the actor's outputs into a policy, and its samples into the environment's actions."""

    def __init__(
        self,
        counts: Sequence[int],  # of choices in each part of an action; most tasks have one part
        start: Sequence[int] = (0,),  # the number of each part's first choice
        shape: Sequence[int] = (),  # of an action
        mask: str = "",  # if observations begin with the legal moves: "parts" or "joint"
        dtype: torch.dtype = torch.int64,
    ) -> None:
        super().__init__()
        # A joint mask has an entry per combination: pick one, and `for_env` splits it into parts.
        joint = mask == "joint"
        strides = [math.prod(counts[i + 1 :]) if joint else 1 for i in range(len(counts))]
        self.choices = [math.prod(counts)] if joint else counts
        self.outputs = sum(self.choices)  # how many numbers the actor must give
        self.shape = shape
        self.masked = bool(mask)
        self.dtype = dtype
        self.start = nn.Buffer(torch.tensor(start))
        self.counts = nn.Buffer(torch.tensor(counts))
        self.strides = nn.Buffer(torch.tensor(strides))

    def forward(self, outputs: Tensor, obs: Tensor) -> Policy:
        if self.masked:
            outputs = outputs.masked_fill(obs[:, : self.outputs] == 0, -1e9)
        if len(set(self.choices)) == 1:
            return Policy(outputs.unflatten(1, (len(self.choices), -1)))
        pad = partial(nn.functional.pad, value=-1e9)  # shorter parts get choices of probability 0
        parts = outputs.split(self.choices, 1)
        return Policy(torch.stack([pad(x, (0, max(self.choices) - x.shape[1])) for x in parts], 1))

    def for_env(self, action: Tensor) -> Tensor:
        action = self.start + action // self.strides % self.counts
        return action.reshape(-1, *self.shape).to(self.dtype)


class Policy:
    """π(·|s) for a batch of states: a softmax for each part of an action, such as move and fire."""

    def __init__(self, logits: Tensor) -> None:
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

# ---- Minibatches, their gradient and their logs --------------------------------------------------

Settings: TypeAlias = Any  # has the fields of `Args`, and a value for each that needs one
Fast: TypeAlias = Callable[[Callable[..., Any]], Callable[..., Any]]  # see `accelerator`


class TensorArgs:
    """A copy of `Args` whose coefficients are tensors, which compiled code reads at every call."""

    def __init__(self, args: Args, device: torch.device) -> None:
        self._device = device
        for field in dataclasses.fields(args):
            setattr(self, field.name, getattr(args, field.name))

    def __setattr__(self, name: str, value: Any) -> None:
        others = "gamma", "gae_lambda", "max_grad_norm", "progress"
        if value is not None and (name.endswith("_coef") or name in others):
            value = torch.zeros((), device=self._device).fill_(value)
        vars(self)[name] = value


def shuffled_minibatches(rollout: Rollout, count: int) -> Sequence[Tensor]:
    """Shuffled row numbers in equal parts, padded with a row that is never valid."""
    samples = rollout.valid[:-1].numel()
    size = math.ceil(samples / count)
    return torch.randperm(size * count, device=rollout.obs.device).clamp(max=samples).split(size)


def minibatch(table: Rollout, rows: Tensor, value_norm: Normaliser) -> Rollout:
    """These rows, with V and its target standardised as the critic's output is."""
    batch = Rollout(*[x[rows] for x in table])
    batch = batch._replace(value=value_norm(batch.value), target=value_norm(batch.target))
    # Rows that are not valid may hold NaN, which would survive a weight of 0, so they are zeroed.
    unused = ~batch.valid
    return Rollout(*[x.masked_fill(unused.view(-1, *[1] * (x.ndim - 1)), 0) for x in batch])


def gradient_of_mean(losses: Tensor, valid: Tensor, weights: Sequence[Tensor]) -> Tensor:
    """The gradient of the valid rows' mean loss: that of each weight, end to end."""
    total = losses.expand_as(valid).where(valid, 0).sum()  # expand_as refuses a wrong shape
    gradients = torch.autograd.grad(total, weights, materialize_grads=True)  # 0 if a weight is idle
    return mean_over_valid(torch.cat([x.detach().flatten() for x in gradients]), valid)


def mean_over_valid(sums: Tensor, valid: Tensor) -> Tensor:
    """Divide sums by the number of valid rows. Under torchrun, one exchange adds up both."""
    summed = sum_over_processes(torch.cat([sums, valid.sum().float()[None]]))
    return summed[:-1] / summed[-1].clamp(min=1)


def sum_over_processes(x: Tensor) -> Tensor:
    """x, or its sum over all processes if several train together under torchrun."""
    if dist.get_pg_count():  # the processes form a group, which torch names "0"
        # Compiled code gets the name: given the group itself, it would never let go of it.
        name: Any = "0" if torch.compiler.is_dynamo_compiling() else None
        dist.all_reduce(x, group=name)
    return x


class Log(NamedTuple):
    """What `loss` logged for one minibatch."""

    names: list[str]
    sums: Tensor  # one for each name, over the valid rows
    ratio: Tensor  # of each row, for a histogram; NaN in rows that are not valid


def log_of(logged: dict[str, Tensor], valid: Tensor) -> Log:
    names = [name for name in logged if name != "ratio"]
    table = torch.stack([logged[name].expand_as(valid) for name in names])
    return Log(names, table.where(valid, 0).sum(1), logged["ratio"].where(valid, torch.nan))


def mean_of_logs(logs: Sequence[Log], valid: Tensor) -> dict[str, Tensor]:
    means = mean_over_valid(reduce(torch.add, [log.sums for log in logs]), valid)
    return dict(zip(logs[0].names, means, strict=True))


def rollout_stats(rollout: Rollout) -> dict[str, Tensor]:
    columns = torch.stack([rollout.reward, rollout.target, rollout.target - rollout.value], 2)
    mean, std = mean_and_std(moments(columns, rollout.valid))
    explained = 1 - (std[2] / std[1]) ** 2  # 1 if V predicted the targets, 0 if it knew nothing
    return {"charts/reward_per_step": mean[0], "losses/explained_variance": explained}


def as_scalars(losses: dict[str, Tensor], more: dict[str, Tensor], lr: Tensor) -> dict[str, float]:
    """Plain numbers by their tags in TensorBoard, with one read from the device."""
    tensors = more | {f"losses/{name}": x for name, x in losses.items()}
    tensors["charts/learning_rate"] = lr
    return dict(zip(tensors, torch.stack([*tensors.values()]).tolist(), strict=True))


class Iteration(NamedTuple):
    """One iteration's results. To resume, pass its `step` and `rate_factor` to `ppo`."""

    step: int
    rate_factor: float
    scalars: dict[str, float]
    ratio: Tensor  # of the last minibatch
    rollout: Rollout  # which the next turn overwrites


# ---- The optimiser and its learning rate ---------------------------------------------------------


class Optimizer(nn.Module):
    """Adam (arXiv:1412.6980), and Muon (kellerjordan.github.io/posts/muon) for matrices if asked.

    Unlike those of torch.optim, it compiles into one graph with the loss.
    """

    def __init__(self, networks: nn.Module, muon: bool) -> None:
        super().__init__()
        self.weights: list[Tensor] = [x for x in networks.parameters() if x.requires_grad]
        self.bf16 = False  # whether a CPU orthogonalises large matrices in bfloat16
        self.blocks = True  # whether matrices of over a million weights are cut into blocks of rows
        # A small product costs more to start than to compute, most of all on a GPU. So matrices of
        # about the same size share a batch.
        grain = 256 if self.weights[0].is_cuda else 8
        self.batches: dict[tuple[int, ...], list[int]] = {}  # Muon's weights, by index
        for i, weight in enumerate(self.weights):
            if muon and weight.ndim > 1 and 1 < len(weight) < weight.numel():
                short, long = sorted(weight.flatten(1).shape)  # a convolution has a row per filter
                size = math.ceil(short / grain), math.ceil(long / grain / 16)
                self.batches.setdefault(size, []).append(i)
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
        changes = [*(mean / (square.sqrt() + 1e-5)).split(self.sizes)]  # 1e-5 damps tiny gradients
        # Muon uses Nesterov's momentum: the running mean, moved once more toward this gradient.
        momentum = gradient.lerp(self.mean, 0.9).split(self.sizes)
        for batch in self.batches.values():
            blocks = [self.cut(momentum[i].view(len(self.weights[i]), -1)) for i in batch]
            # A few directions dominate a matrix's gradient. Muon steps equally far in all.
            even = orthogonalise([x for matrix in blocks for x in matrix], self.bf16)
            # This factor gives the step the usual size of Adam's (arXiv:2502.16982).
            scaled = iter([0.2 * max(x.shape) ** 0.5 * x for x in even])
            for i, matrix in zip(batch, blocks, strict=True):
                changes[i] = torch.cat([next(scaled) for _ in matrix])
        pairs = zip(self.weights, changes, strict=True)
        torch._foreach_sub_(self.weights, [self.learning_rate * x.reshape_as(w) for w, x in pairs])

    def cut(self, matrix: Tensor) -> Sequence[Tensor]:
        """A very large matrix in blocks of rows, which are much quicker to orthogonalise."""
        return matrix.split(128) if self.blocks and matrix.numel() > 2**20 else [matrix]


def orthogonalise(matrices: Sequence[Tensor], bf16: bool = False) -> list[Tensor]:
    """Each matrix with its singular values all brought near 1, by five Newton–Schulz steps."""
    # Transposing a tall matrix and padding with zeros change no result, and make one wide batch.
    wide = [m.T if len(m) > len(m.T) else m for m in matrices]
    rows = max(len(m) for m in wide)
    columns = max(len(m.T) for m in wide)
    x = torch.stack([nn.functional.pad(m, (0, columns - len(m.T), 0, rows - len(m))) for m in wide])
    x = x / (x.norm(dim=(1, 2), keepdim=True) + 1e-7)
    x = x.bfloat16() if bf16 and rows * columns > 2**14 else x
    for _ in range(5):
        # x ← ax + b(xxᵀ)x + c(xxᵀ)²x, where a, b and c are tuned to lift small values fastest.
        gram = x @ x.mT
        x = x.baddbmm(gram.baddbmm(gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    pairs = zip(matrices, x.float(), strict=True)
    return [(y.T if len(m) > len(m.T) else y)[: len(m), : len(m.T)] for m, y in pairs]


def annealed(value: float, step: int, args: Settings) -> float:
    return value * (1 - step / args.total_timesteps) if args.anneal_lr else value


def adapt_to_kl(factor: float, scalars: dict[str, float], step: int, args: Settings) -> float:
    """The next factor on the learning rate: larger while π moves by less KL than is wanted."""
    if not (args.adaptive_kl and scalars["charts/learning_rate"]):
        return factor
    wanted = annealed(args.adaptive_kl, step, args)
    # KL grows as the rate squared, so a square root would reach the goal at once. But KL is noisy,
    # so take the fourth root. The factor grows at most 1.5× a call, and stays within 0.01 to 10.
    change = min((wanted / max(scalars["losses/approx_kl"], 1e-12)) ** 0.25, 1.5)
    ceiling = min(max(HIGHEST_RATE / args.learning_rate, 1), 10)
    return min(max(factor * change, 0.01), ceiling)


def pause_if_flawless(networks: ActorCritic, optimizer: Optimizer, rollout: Rollout) -> Tensor:
    """Whether to learn: not if the task only pays for surviving, and this whole batch survived.

    Such a batch shows no action to be better than another, so the rate is set to 0. Its advantages
    are only V's errors, which would make π drift away from a solved task such as CartPole.
    """
    past = networks.outcomes
    before = past.sums[1, 1].clone()  # how many episodes terminated in earlier batches
    past.update(torch.stack([rollout.reward, rollout.terminated.float()], 2), rollout.valid)
    constant = past.std[0] < 1e-5 * past.mean[0]  # every step so far paid the same positive reward
    learns = ~constant | (before == 0) | (past.sums[1, 1] > before)
    optimizer.learning_rate.mul_(learns)
    return learns


# ---- Normalisers ---------------------------------------------------------------------------------


def update_obs_normaliser(networks: ActorCritic, rollout: Rollout, learns: Tensor | bool) -> None:
    """Rescaling inputs changes π. So it waits until after `update`, and pauses when that does."""
    networks.obs_norm.update(networks.vector(rollout.obs), rollout.valid & learns)


def update_value_normaliser(networks: ActorCritic, rollout: Rollout) -> None:
    """Fit it to the targets, and adjust the critic's head to keep V (PopArt, arXiv:1602.07714)."""
    head = networks.critic_head
    norm = networks.value_norm
    weight = head.weight * norm.std
    bias = norm.undo(head.bias)
    trained = norm.sums[0] > 0  # if not, a bias of 0 starts V near the targets' mean
    norm.update(rollout.target, rollout.valid)
    head.weight.copy_(weight / norm.std)
    head.bias.copy_(trained * norm(bias))


def level_values(networks: ActorCritic, rollout: Rollout, args: Settings) -> None:
    """Raise V by one amount in every state, toward the level at which δ averages 0.

    A short rollout shows V only a few steps of reward, so its level would trail the policy by tens
    of iterations. Until it caught up, ending an episode would look cheaper than it is.
    """
    # Raising V by 1 lowers a step's δ by 1 − γ, or by the whole 1 if the task ended there.
    slope = (1 - args.gamma * ~rollout.terminated[:-1]) * rollout.valid[:-1]
    sums = sum_over_processes(torch.stack([td_error(rollout, args.gamma).sum(), slope.sum()]))
    shift = sums[0] / (sums[1] + 10)  # the 10 damps the shift if a batch is too small to trust
    shift = shift.clamp(min=0)  # never lower V: an optimistic V makes π explore
    rollout.value.add_(shift)
    networks.value_norm.shift(shift)  # shifts V without changing a weight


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
        mean, std = mean_and_std(self.sums.add_(moments(x, valid)))
        self.mean.copy_(mean)
        self.std.copy_(std)

    def shift(self, amount: Tensor) -> None:
        """Move the statistics as if every row shown so far had been larger by this much."""
        count, total, squares = self.sums
        squares.add_(amount * (2 * total + count * amount))
        total.add_(count * amount)
        self.mean.add_(amount)


def moments(x: Tensor, valid: Tensor) -> Tensor:
    """Σ1, Σx and Σx² of each column over the valid rows, as (3, columns)."""
    parts = []
    columns = x.reshape(valid.numel(), math.prod(x.shape[valid.ndim :]))
    # float64 keeps a small deviation beside a large mean. Blocks of rows keep its copy small.
    block = math.ceil(2**22 / (len(columns.T) + 1))  # rows in 32 MB
    for rows, counted in zip(columns.split(block), valid.flatten().split(block), strict=True):
        rows = rows.where(counted[:, None], 0).double()
        weight = counted.double()
        count = weight.sum().expand(len(rows.T))
        parts.append(torch.stack([count, weight @ rows, weight @ rows**2]))
    return sum_over_processes(torch.stack(parts).sum(0))


def mean_and_std(sums: Tensor) -> tuple[Tensor, Tensor]:
    _, mean, square = sums / sums[0].clamp(min=1)
    std = (square - mean**2).clamp(min=0).sqrt()
    # A deviation below float32's seven digits is only rounding. The floor also avoids ÷ 0.
    return mean.float(), std.maximum(1e-6 * mean.abs() + 1e-12).float()


# ---- From the pools to the rollout ---------------------------------------------------------------

Array: TypeAlias = Any  # a NumPy array; or a tensor, from environments that are written in torch
Pool: TypeAlias = Any  # a batch of environments, with envpool's `metadata`, `reset`, `send`, `recv`


def allocate(
    networks: ActorCritic, pools: Sequence[Pool], steps: int
) -> tuple[Rollout, list[Group]]:
    """Reset the pools, which are of equal size, and give each its columns of an empty rollout."""
    firsts = [pool.reset()[0] for pool in pools]
    envs, columns = firsts[0].shape
    number = networks.value_norm.mean.new_zeros(steps + 1, len(pools) * envs)
    dtype = torch.uint8 if networks.pixels else torch.float32
    obs = number.new_zeros(*number.shape, columns, dtype=dtype)
    example = networks(obs[0, :1])[0].most_likely()[0]
    fields = {name: number.clone() for name in Rollout._fields}  # one float a row, but for these:
    fields["obs"] = obs
    fields["action"] = example.new_zeros(*number.shape, *example.shape)
    fields["terminated"] = number.bool()
    fields["valid"] = number.bool()
    rows = torch.arange(number.numel(), device=obs.device).view_as(number)
    shares = zip(pools, firsts, rows.chunk(len(pools), 1), strict=True)
    return Rollout(**fields), [Group(*share, like=obs) for share in shares]


class Group:
    """A pool whose rewards and end flags stay on its own device until the rollout is full."""

    def __init__(self, pool: Pool, obs: Array, rows: Tensor, like: Tensor) -> None:
        self.pool = pool
        self.obs = obs
        self.rows = rows.unbind()  # of the flat rollout, for each step
        self.dtype = like.dtype
        self.device = like.device
        # The reward, terminated and truncated of the step that led to each row.
        self.outcomes = torch.as_tensor(obs).new_zeros(3, *rows.shape, dtype=torch.float32)
        self.pin = like.is_cuda and self.outcomes.is_cpu
        self.numpy = not isinstance(obs, Tensor)
        self.slots: Array = self.outcomes.numpy() if self.numpy else self.outcomes

    def start_step(self, action: Tensor) -> None:
        self.pool.send(action.numpy(force=True) if self.numpy else action.to(self.outcomes.device))

    def observe(self, t: int) -> Tensor:
        """Wait for step t − 1, and return the observations that it led to."""
        if t == 0:  # this rollout begins where the last one ended
            self.slots[:, 0] = self.slots[:, -1]
        else:
            self.obs, self.slots[0, t], self.slots[1, t], self.slots[2, t], _ = self.pool.recv()
        return self.upload(self.obs, self.dtype)

    def upload(self, x: Array, dtype: torch.dtype) -> Tensor:
        x = torch.as_tensor(x, dtype=dtype, device=None if self.pin else self.device)
        # A copy to a GPU makes the CPU wait, unless it comes from pinned memory.
        return x.pin_memory().to(self.device, non_blocking=True) if self.pin else x


def outcomes_of(groups: Sequence[Group]) -> tuple[Tensor, Tensor, Tensor]:
    """Reward, terminated and valid, each as (steps, envs)."""
    outcomes = torch.cat([group.outcomes for group in groups], 2)
    reward, terminated, truncated = groups[0].upload(outcomes, torch.float32)
    # Most pools spend the step after an end on a reset. Others must call every end a termination.
    next_step = groups[0].pool.metadata["autoreset_mode"].value == "NextStep"
    return reward[1:], terminated[1:], ~(terminated.logical_or(truncated)[:-1] & next_step)


@contextmanager
def torch_threads(count: int) -> Iterator[None]:
    with ExitStack() as restore:
        restore.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(count)
        yield


# ==== End of the algorithm. Nothing above needs anything below to train. ==========================

# ==== Part 3. Running =============================================================================
# ruff: noqa: E402

import ast
import ctypes
import difflib
import gc
import importlib
import inspect
import io
import json
import os
import random
import re
import shutil
import signal
import statistics
import sys
import sysconfig
import threading
import time
import warnings
import zipfile
from copy import copy
from dataclasses import asdict, make_dataclass, replace
from datetime import datetime, timedelta
from operator import getitem
from pathlib import Path

import filelock
import gymnasium as gym
import joblib
import numpy as np
import optree
import psutil
import torch.distributed.nn  # if imported later, it would keep torchrun's group alive for ever
import tyro
from PIL import Image
from pydantic import BeforeValidator, Field, TypeAdapter, ValidationError
from tensorboard.compat.proto.summary_pb2 import Summary
from torch.utils._pytree import tree_map_only
from torch.utils._triton import has_triton
from torch.utils.tensorboard import SummaryWriter
from torch.utils.tensorboard.summary import histogram
from tqdm import tqdm
from tyro.constructors import PrimitiveConstructorSpec as Spec

__all__ = ["Args", "RunError", "load_agent", "train"]


class RunError(ValueError):
    """A run cannot start or go on. The message names the cause and the fix."""


def train(args: Args, make_envs: MakeEnvs = None, on_iteration: Callback = None) -> dict[str, Any]:
    """Train an agent, and return what summary.json holds. Bad input raises RunError.

    `make_envs(num_envs, seed)` may supply Gymnasium vector environments in place of `env_id`. It
    may also be one such environment, which stays open, and is evaluated only after training.
    `on_iteration(numbers)` gets each iteration's scalars, and ends the run by returning True.
    """
    started = time.perf_counter()
    args = checked(args)
    if args.evaluate:
        run = Run(*prepare(args, make_envs), make_envs)
        scores = run.score(run.latest, run.args.eval_episodes, sample_too=True)
        run.film()
        print(json.dumps(scores))
        return scores
    with ExitStack() as cleanup:
        enter_process(args, cleanup)
        run = Run(*prepare_together(args, make_envs), make_envs)
        if summary := gather(run.leads and run.summary_if_finished())[0]:
            return summary
        run.begin(cleanup)
        try:
            run.train(on_iteration)
            scores = run.evaluate(closing=True)
        except KeyboardInterrupt:  # `on_signal` raises it for any signal
            run.save()  # in case the signal came during a save
            run.signal = run.signal or signal.SIGINT
            scores = {}
        summary = run.finish(scores, time.perf_counter() - started)
    if run.signal:  # the work is saved, so the signal may now take its usual course
        signal.raise_signal(run.signal)
    run.film()
    return summary


class Run:
    """A run's settings, its folder, and `latest`: the checkpoint of its last whole iteration."""

    def __init__(self, args: Settings, start: Checkpoint, make_envs: MakeEnvs) -> None:
        self.args = args
        self.latest = start
        self.make_envs = make_envs
        self.prebuilt = isinstance(make_envs, gym.vector.VectorEnv)  # so none is spare to evaluate
        self.folder = Path(args.run_dir)
        self.device = pick_device(args)
        self.leads = ranks()[0] == 0  # only rank 0 saves, evaluates and films
        self.signal = 0  # the signal that asked the run to stop, or 0
        self.speeds: list[float] = []
        self.saved_at = -math.inf
        self.saved_step = 0
        self.first_step = self.step
        self.best: Checkpoint = {}  # what best/ holds

    @property
    def step(self) -> int:
        return self.latest["global_step"]

    def train(self, on_iteration: Callback) -> None:
        """After each iteration: save and evaluate if it is time, and ask whether to go on."""
        every = self.args.eval_every or self.args.total_timesteps / 5
        with ExitStack() as environments, ExitStack() as first:
            first.callback(self.save)  # however the run ends, and before the environments close
            before = self.step
            for scalars in self.iterate(environments):
                due = before // every < self.step // every and self.step < self.args.total_timesteps
                before = self.step
                with shared_errors():
                    if due or time.perf_counter() - self.saved_at > CHECKPOINT_SECONDS:
                        self.save()
                    if due and not self.prebuilt:
                        scalars |= self.report.evaluation(self.step, self.evaluate(closing=False))
                answer = on_iteration(scalars) if on_iteration and self.leads else None
                answer = answer.item() if isinstance(answer, np.bool_ | Tensor) else answer
                if any(gather(answer is True or self.signal)):
                    break

    def iterate(self, cleanup: ExitStack) -> Iterator[dict[str, float]]:
        """Run `ppo` from `latest`. Check, log and keep each iteration, and yield its scalars."""
        args = self.args
        agent = restore_agent(self.latest).to(self.device)
        networks = agent.networks
        optimizer = Optimizer(networks, muon=args.optimizer == "muon")
        optimizer.load_state_dict(self.latest.get("optimizer", optimizer.state_dict()))
        optimizer.blocks = "blocks" in self.latest  # older runs lack the key, and go on without
        seed = cleanup.enter_context(seeded(args.seed, TRAINING, ranks()[0], self.step))
        networks.bf16 = optimizer.bf16 = set_precision(args, cleanup)
        sizes = f"{args.num_envs} environments × {args.num_steps} steps on {self.device}"
        self.report.say(f"{args.env_id}: {sizes}{' in bfloat16' * networks.bf16}: {self.folder}")
        self.report.status(f"building environments{', then compiling' * args.compile}")
        pools = start_pools(args, self.make_envs, agent, seed, cleanup)
        fast = accelerator(args, self.device, bool(agent.task.images), cleanup)
        factor = self.latest["gain"] if args.adaptive_kl else 1.0
        began = time.perf_counter()
        for iteration in ppo(args, networks, optimizer, pools, fast, self.step, factor):
            live = {"agent": agent.state_dict(), "optimizer": optimizer.state_dict()}
            state = tree_map_only(Tensor, lambda x: x.to("cpu", copy=True, non_blocking=True), live)
            iteration = iteration._replace(ratio=iteration.ratio.cpu())  # this waits for all copies
            check_finite(iteration, state["agent"])
            self.latest |= state | {"global_step": iteration.step, "gain": iteration.rate_factor}
            scalars = self.report.iteration(iteration, pools, began)
            self.speeds.append(scalars["charts/SPS"])
            yield scalars | {"global_step": self.step}
            began = time.perf_counter()

    def save(self) -> None:
        if self.leads and self.step > self.saved_step:
            write_checkpoint(self.latest, self.folder)
        self.saved_step = self.step
        self.saved_at = time.perf_counter()

    def evaluate(self, closing: bool) -> dict[str, Any]:
        """Score the latest policy, and keep it in best/ unless the one there scores more."""
        episodes = self.args.eval_episodes if closing else min(self.args.eval_episodes, 10)
        scores = {} if self.signal else self.score(self.latest, episodes, sample_too=closing)
        if self.prebuilt or not scores:
            return scores
        if self.best and self.best["best_episodes"] != episodes:  # compare on the same episodes
            self.best["best_return"] = self.score(self.best, episodes)["eval_return_mean"]
        if scores["eval_return_mean"] >= self.best.get("best_return", -math.inf):
            self.best = self.latest | {"best_return": scores["eval_return_mean"]}
        self.best["best_episodes"] = episodes
        write_checkpoint(self.best, self.folder / "best")
        return scores

    def score(self, saved: Checkpoint, episodes: int, sample_too: bool = False) -> dict[str, Any]:
        if not (self.leads and episodes):
            return {}
        agent = restore_agent(saved).eval()
        agent.to(self.device if agent.task.images else "cpu")  # small networks act sooner on a CPU
        scores = evaluate(agent, self.args, self.make_envs, episodes)
        if sample_too:  # some tasks can only be solved by acting at random
            drawn = evaluate(agent, self.args, self.make_envs, math.ceil(episodes / 4), sample=True)
            scores["eval_sampled_return_mean"] = drawn["eval_return_mean"]
        return scores

    def film(self) -> None:
        if self.leads and self.args.capture_video and not self.signal:
            video = film(restore_agent(self.latest).eval(), self.args, self.make_envs)
            write_atomically(self.folder / "video.gif", video)

    def summary_if_finished(self) -> dict[str, Any]:
        """The saved summary, if there is nothing left to train or to score."""
        with suppress(OSError, ValueError, KeyError):
            summary = json.loads((self.folder / "summary.json").read_text())
            if summary["global_step"] == self.step >= self.args.total_timesteps:
                self.speeds = [summary["steps_per_second"]]  # in case only the score is missing
                if summary["eval_episodes"] >= self.args.eval_episodes:
                    fix = "raise --total-timesteps, or start anew with --init-from"
                    print(f"{self.folder} is finished at step {self.step:,}: {fix}")
                    return summary
        return {}

    def begin(self, cleanup: ExitStack) -> None:
        """Take the folder and the signals, until `cleanup` ends."""
        with shared_errors():
            if self.leads:
                self.saved_step = claim(self.folder, self.step, cleanup)
                if (self.folder / "best" / "checkpoint.pt").exists():  # it will be scored anew
                    self.best = read_checkpoint(self.folder / "best") | {"best_episodes": 0}
            self.report = Report(self.args, self.step, cleanup)
        for name in ["SIGINT", "SIGTERM", "SIGHUP"]:
            with suppress(AttributeError, ValueError):  # no SIGHUP on Windows; main thread only
                number = getattr(signal, name)
                if signal.getsignal(number) != signal.SIG_IGN:  # as it is under nohup
                    cleanup.callback(signal.signal, number, signal.signal(number, self.on_signal))

    def on_signal(self, number: int, frame: object) -> None:
        """Stop at once, even if an environment hangs. Under torchrun, stop after the iteration."""
        saving = self.signal and self.saved_step < self.step  # a second signal lets the save end
        self.signal = number
        if not (saving or dist.is_initialized()):
            raise KeyboardInterrupt

    def finish(self, scores: dict[str, Any], seconds: float) -> dict[str, Any]:
        self.report.close(self.step, scores)
        speeds = self.speeds[1:] or self.speeds or [0]  # the first iteration includes compiling
        summary = NO_SCORES | scores | {"device": self.device.type, "seconds": seconds}
        summary |= {"global_step": self.step, "steps_per_second": statistics.harmonic_mean(speeds)}
        text = json.dumps(summary | {"args": self.latest["args"]}, indent=2)
        if self.leads and (self.step > self.first_step or not self.signal):
            write_atomically(self.folder / "summary.json", text.encode())
        if self.signal and self.step:
            self.report.say(f"stopped at step {self.step:,}: go on with --resume {self.folder}")
        return json.loads(text)


def check_finite(iteration: Iteration, weights: dict[str, Tensor]) -> None:
    broken = any(x.isnan().any() for x in weights.values())  # not isfinite: bounds may be infinite
    if broken or not math.isfinite(sum(iteration.scalars.values())):
        rollout = iteration.rollout
        inputs = [rollout.obs, rollout.reward, rollout.advantage]
        sound = all(x[rollout.valid].isfinite().all() for x in inputs)
        cause = "the loss: lower --learning-rate" if sound else "the environment: check it"
        raise RunError(f"step {iteration.step}: NaN or infinity from {cause}. This was not saved")


# ---- Settings: the user's, over a saved run's, over the task's defaults --------------------------

# <<< Only in this script: the defaults.
SCRIPT = "ppo_discrete"
DEFAULT_TASK = "CartPole-v1"


def default_table(args: Args, task: Task, family: str) -> list[tuple[object, dict[str, Any]]]:
    """What each None in `Args` becomes, as rows of (when, values). Later rows override earlier."""
    return [
        (True, dict(num_envs=1024, batch=8192, minibatch=1024, update_epochs=4)),
        (True, dict(hidden_sizes=(64, 64), learning_rate=3e-3, adaptive_kl=0.02)),
        (True, dict(gamma=0.995, gae_lambda=0.95, vf_coef=0.5, ent_coef=0.01, level_values=False)),
        # One-hot states do not generalise, so explore more.
        (all(hot or "action_mask" in keys for keys, hot in task.fields), dict(ent_coef=0.03)),
        # With very many environments a run has few iterations, unless its rollouts are short.
        ((args.num_envs or 0) >= 8192 and not task.images, dict(num_steps=4, minibatch=2048)),
        # Images make each step costly, so use fewer environments and epochs.
        (task.images, dict(num_envs=64, batch=2048, minibatch=256, update_epochs=2)),
        (task.images, dict(hidden_sizes=(256,), learning_rate=5e-4, gamma=0.99)),
        (len(task.fields) == len(task.images) == 1, dict(hidden_sizes=())),  # a lone image
        # Let the critic do most to train the encoder that it shares with the actor, and trust it.
        (task.images and args.optimizer == "muon", dict(vf_coef=4.0, gae_lambda=0.8)),
        (task.images and args.optimizer == "adam", dict(update_epochs=4, adaptive_kl=0.0)),
        # In these families of envpool, 1024 environments would take over 2 GB.
        (family == "craftax" and not task.images, dict(num_envs=512)),
        (family == "gfootball", dict(num_envs=32)),
        (args.learning_rate is not None, dict(adaptive_kl=0.0)),  # a given rate is used as given
        (args.algorithm == "actor_critic", dict(update_epochs=1, gae_lambda=0.0)),
    ]


# >>>


def settle(asked: Args, task: Task, family: str, start: Checkpoint) -> Settings:
    """Fill in what was left at None, and round the budget. No value depends on the machine."""
    values = with_defaults(asked, task, family)
    if saved := start.get("args"):  # keep each saved default, unless a changed flag moves it
        earlier = replace(asked, **saved | dict.fromkeys(start["derived"]))
        earlier.total_timesteps = asked.total_timesteps  # a longer run keeps its sizes
        before = with_defaults(earlier, task, family)
        unset = [name for name in start["derived"] if getattr(asked, name) is None]
        values |= {name: saved[name] for name in unset if before.get(name) == values.get(name)}
    batch = values["num_envs"] * values["num_steps"]
    left = max(0, asked.total_timesteps - start["global_step"])
    values["total_timesteps"] = start["global_step"] + math.ceil(left / batch) * batch
    return replace(asked, **values)


def with_defaults(args: Args, task: Task, family: str) -> dict[str, Any]:
    values: dict[str, Any] = {"exp_name": SCRIPT}
    for applies, row in default_table(args, task, family):
        values |= row if applies else {}
    values |= {name: value for name, value in asdict(args).items() if value is not None}
    batch = values.pop("batch")
    minibatch = values.pop("minibatch")
    # With few environments and a small budget both shrink, so that a run has enough iterations.
    while batch > max(args.total_timesteps / 60, 16 * values["num_envs"]) and minibatch > 64:
        batch //= 2
        minibatch //= 2
    values.setdefault("num_steps", max(8, batch // values["num_envs"]))
    minibatches = math.ceil(values["num_envs"] * values["num_steps"] / minibatch)
    # Past 32, minibatches grow instead: hundreds of steps on one batch can undo a learnt policy.
    return {"num_minibatches": min(minibatches, 32)} | values


def prepare(args: Args, make_envs: MakeEnvs) -> tuple[Settings, Checkpoint]:
    """Check everything, and return the settings to use and the checkpoint to start from."""
    source = args.evaluate or args.resume or args.init_from
    saved = read_checkpoint(source) if source else {}
    if saved.get("own_envs") and not (make_envs or (args.init_from and args.env_id)):
        raise RunError(f"{source} ran on its own environments: call train with make_envs")
    asked = with_saved(args, saved) if saved else replace(args)
    asked.env_id = asked.env_id or ("custom" if make_envs else DEFAULT_TASK)
    asked.run_dir = choose_folder(args, asked.env_id, saved)
    if make_envs and args.env_kwargs:
        raise RunError("env_kwargs cannot reach make_envs: drop them, and pass them in there")
    asked.env_kwargs = {} if make_envs else asked.env_kwargs
    if not args.evaluate:
        check_device(asked)
    goes_on = args.resume or args.evaluate
    known = Task(**saved["task"]) if saved else None
    with seeded(0), open_envs(asked, make_envs, 1, 0, known) as envs:
        task = envs.task
        if args.init_from and is_outdated(envs):
            raise RunError(f"{source}'s actor saw other parts of the observation: drop --init-from")
    if envs.env is make_envs:
        asked.num_envs = count = len(envs.obs) * ranks()[1]
        if args.num_envs not in (None, count) or args.eval_every:
            fix = "drop num_envs and eval_every"
            raise RunError(f"the {count} environments are built, and busy until the end: {fix}")

    new = {"global_step": 0, "gain": 1.0, "blocks": True, "agent": saved.get("agent", {})}
    start = saved if goes_on else new
    used = settle(asked, task, family_of(asked, make_envs), start)
    if not args.evaluate:
        check_sizes(used, task, own_envs=bool(make_envs))
    settings = asdict(used) | dict.fromkeys(["resume", "init_from", "evaluate"])
    for name, value in saved["args"].items() if args.resume else []:
        if value != settings[name]:
            print(f"{flag_of(name)} changes from {value!r} to {settings[name]!r}")
    start = {key: x for key, x in start.items() if not key.startswith("best_")}
    start |= {"format": FORMAT, "script": SCRIPT, "args": settings, "task": task._asdict()}
    start["own_envs"] = bool(make_envs)
    start["derived"] = [name for name, value in asdict(asked).items() if value is None]
    with seeded(used.seed, WEIGHTS):
        agent = restore_agent(start, add_missing=not goes_on)
    if used.capture_video:  # find out now, not after training
        film(agent, used, make_envs, steps=1)
    return used, start | {"agent": agent.state_dict()}


def is_outdated(envs: Envs) -> bool:
    """Whether a saved layout misses a mask or shows the actor too much, as older ones may."""
    saved = envs.task.for_actor()
    right = describe(*envs.spaces, envs.task, new=True).for_actor()
    same = right.fields == saved.fields and right.actions.get("mask") == saved.actions.get("mask")
    return not same or mask_in_info(envs.env, envs.info, None) != envs.mask_key


def with_saved(args: Args, saved: Checkpoint) -> Args:
    """What was asked of the saved run, changed by what is asked now."""
    kept = saved["args"] | dict.fromkeys(saved["derived"])
    base = {"hidden_sizes": saved["args"]["hidden_sizes"], "env_id": args.env_id or kept["env_id"]}
    if args.hidden_sizes not in (None, base["hidden_sizes"]):
        raise RunError("a saved network cannot change its shape: drop --hidden-sizes")
    if base["env_id"] == kept["env_id"] or not args.init_from:
        base["env_kwargs"] = kept["env_kwargs"] | args.env_kwargs
    if args.init_from:
        return replace(args, **base)
    if unknown := ", ".join(kept.keys() - vars(args).keys()):
        raise RunError(f"the checkpoint also has {unknown}: open it with the script that saved it")
    if args.learning_rate is not None:  # a new rate is not adapted, unless that is asked for too
        kept["adaptive_kl"] = None
    if args.evaluate and not kept["eval_episodes"]:
        del kept["eval_episodes"]
    # If every field was passed, as by tyro or a config file, count only those off their default.
    fields = dataclasses.fields(args)
    named = vars(args)["_named"] if len(vars(args)["_named"]) < len(fields) else ()
    chosen = [f.name for f in fields if f.name in named or vars(args)[f.name] != f.default]
    return replace(args, **kept | {name: vars(args)[name] for name in chosen} | base)


def checked(args: Args) -> Args:
    """Validate all settings. Returns a copy with each value converted to its type in `Args`."""
    types = get_type_hints(type(args), include_extras=True)
    values = {}
    for field in dataclasses.fields(args):
        flag = flag_of(field.name)
        value = getattr(args, field.name)
        if field.name in ("hidden_sizes", "log_info") and value is not None:
            value = tuple(np.array(value, object).flat)
        value = plain(value.strip() if isinstance(value, str) else value, flag)
        try:
            values[field.name] = plain(TypeAdapter(types[field.name]).validate_python(value), flag)
        except ValidationError as error:
            rule = re.sub(r"^(Value error, )?\w+ should", "it must", error.errors()[0]["msg"])
            raise RunError(f"{flag} is {value!r}: {rule}") from None
    if args.init_from and (args.resume or args.evaluate):
        raise RunError("--init-from starts a new run: drop it, or drop --resume and --evaluate")
    return replace(args, **values)


def flag_of(name: str) -> str:
    return f"--{name.replace('_', '-')}"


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


def parse_number(value: Any) -> Any:
    """Text such as 1e6, 1_000_000 or 1M becomes its number."""
    text = str(value).strip().lower()
    power = {"k": "e3", "m": "e6", "b": "e9"}.get(text[-1:])
    if type(number := parse_value(text[:-1] + power if power else text)) not in (int, float):
        raise ValueError("it should be a number, such as 0.5, 1000000, 1e6 or 1M")
    return number


# The types in `Args`. pydantic checks each Field, and tyro reads a flag's words by each spec.
WORD = Spec(1, "NUMBER", lambda words: parse_number(words[0]), np.isscalar, lambda x: [str(x)])
WORDS = Spec("*", "KEY VALUE ...", lambda words: parse_pairs(words), lambda _: True, list)
Whole = Annotated[int, BeforeValidator(parse_number), WORD]
Real = Annotated[float, BeforeValidator(parse_number), WORD, Field(allow_inf_nan=False)]
Count = Annotated[Whole, Field(ge=1)]
Counts = tuple[Count, ...]
Natural = Annotated[Whole, Field(ge=0)]
Positive = Annotated[Real, Field(gt=0)]
Weight = Annotated[Real, Field(ge=0)]
Fraction = Annotated[Real, Field(ge=0, le=1)]
Name = Annotated[str, Field(min_length=1)]
Pairs = Annotated[dict[str, Any], WORDS]
Switch = tyro.conf.DisallowNone[bool | None]
Named = tyro.conf.Suppress[frozenset[str] | None]


def check_sizes(args: Settings, task: Task, own_envs: bool) -> None:
    """Refuse sizes that cannot work or fit. Above 64 environments, build 8 to measure them."""
    if args.num_minibatches > (batch := args.num_envs * args.num_steps):
        raise RunError(f"a batch has {batch} samples: --num-minibatches must be at most that")
    if not (args.hidden_sizes or task.images):
        raise RunError("--hidden-sizes is empty: it must have a width for each layer, as in 64 64")
    if args.num_envs < ranks()[1]:
        raise RunError(f"each of {ranks()[1]} processes needs an environment: raise --num-envs")
    env_bytes = 0.0
    if not own_envs and args.num_envs > 64:
        libc("malloc_trim", 0)  # free spare memory, so that theirs shows as growth
        before = psutil.Process().memory_info().rss
        with seeded(0), open_envs(args, None, 8, 0, task):
            env_bytes = max(0, psutil.Process().memory_info().rss - before) / 8
    device = pick_device(args)
    room = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else free_memory()
    pixels = sum(image["low"].numel() for image in task.images)
    row = 2 * (4 * task.obs_size - 3 * pixels) + 128  # bytes, and as many again to work in
    share = (env_bytes / free_memory() + (args.num_steps + 1) * row / room) / ranks()[1]
    if args.num_envs * share > 0.85:
        fits = int(0.6 / share)  # with room to spare, so that it still fits next time
        long = not fits or args.num_steps > max(args.num_envs, 1024)
        fix = "lower --num-steps" if long else f"--num-envs {fits} fits"
        raise RunError(f"the environments and their rollout do not fit in memory: {fix}")
    # Two networks of float32, with about eight copies of each weight and two of each activation.
    outputs = Actions(**task.actions).outputs
    widths = [task.obs_size - pixels, *args.hidden_sizes, outputs]
    rows = batch / args.num_minibatches / ranks()[1]
    if 64 * sum(a * b for a, b in pairwise(widths)) + 16 * rows * sum(widths[1:]) > room:
        fix = "lower --hidden-sizes, or raise --num-minibatches"
        fix = f"offer fewer than {outputs:,} actions" if outputs == max(widths) else fix
        raise RunError(f"the networks do not fit in memory: {fix}")


# ---- Speed: torch.compile, CUDA graphs and precision ---------------------------------------------

CPU_OPTIONS: dict[str, Any] = {
    "cpp_wrapper": True,  # C++ calls the kernels faster than Python does
    "cpp_cache_precompile_headers": False,  # with only two files to build, that would not pay
    "cpp.use_decompose_tanh": True,  # tanh is faster by way of exp
    "fallback_random": True,  # generated code would draw its noise one number at a time
    "cpp.vec_isa_ok": True,  # trust the CPU's flags: probing them slows every start
    "cpp.enable_floating_point_contract_flag": "fast",  # multiply and add in one instruction
}


def accelerator(args: Settings, device: torch.device, images: bool, cleanup: ExitStack) -> Fast:
    """The `fast` that `ppo` takes: it compiles what runs often, and on a GPU replays every step.

    torch.compile compiles again when something it assumed changes, and the CUDA graph is then
    recorded again. So an edit has the same effect with and without compiling.
    """
    if not args.compile:
        return lambda function: function
    # Trace the gradient into the step's one graph. A sweep may try more shapes than torch's eight.
    tracing = dict(trace_autograd_ops=True, recompile_limit=256, record_runtime_overhead=False)
    cleanup.enter_context(torch._dynamo.config.patch(tracing))
    cleanup.callback(cuda_graph_of.cache_clear)
    # On a GPU, do not choose a sum's order by timing it, or a seed would not repeat. And only a
    # convolution's sums are so long that they are worth a second kernel.
    on_gpu = {"deterministic": True, "split_reductions": images}
    wanted = on_gpu if device.type == "cuda" else CPU_OPTIONS
    options = {name: x for name, x in wanted.items() if name in torch._inductor.list_options()}

    @cache
    def fast(function: Callable[..., Any]) -> Callable[..., Any]:
        often = function in (act, learn)  # for the rest, generating code costs more than it saves
        compiled = partial(torch.compile, function, fullgraph=True, dynamic=False)
        short = args.num_steps <= 128  # tracing a longer loop over the steps would take too long
        if device.type == "cuda" and args.cuda_graphs and (often or short):
            return compiled(backend=replay, options=options if often else None)
        return compiled(options=options) if often else function

    return fast


def replay(graph: Any, examples: list[Any], options: Any = None) -> Callable[..., Any]:
    """A backend for torch.compile. With options, it first fuses the graph into fewer kernels."""
    function = torch._inductor.compile(graph, examples, options) if options else graph
    return lambda *inputs: cuda_graph_of(function)(*inputs)


class CudaGraph:
    """Records a function's GPU kernels once, then launches them all with one call.

    Small networks wait on launches, not on arithmetic. A replay uses the memory that it recorded,
    so an input that comes from other memory is copied in, and each result is copied out.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function
        self.stream = torch.cuda.Stream()  # recording needs a stream of its own
        self.inputs: list[Tensor] = []
        self.written: list[bool] = []  # whether the function changes each input
        self.copied: set[int] = set()  # the inputs that have a copy here
        self.calls = 0  # since an input last moved

    def __call__(self, *inputs: Tensor) -> list[Tensor]:
        self.inputs = self.inputs or list(inputs)
        for i, x in enumerate(inputs):
            if i in self.copied:
                self.inputs[i].copy_(x)
            elif x.data_ptr() != self.inputs[i].data_ptr():  # it has moved, so start again
                self.inputs[i] = x if self.written[i] else x.clone()
                self.copied |= set() if self.written[i] else {i}
                self.calls = 0
        self.calls += 1
        if self.calls <= 3:  # ordinary calls, as torch advises: kernels compile, libraries start
            versions = [x._version for x in self.inputs]
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                self.outputs = self.function(*self.inputs)
            torch.cuda.current_stream().wait_stream(self.stream)
            self.written = [x._version != v for x, v in zip(self.inputs, versions, strict=True)]
        if self.calls == 4:  # recording runs nothing, so the replay below is this call's step
            self.graph = torch.cuda.CUDAGraph()
            # "thread_local" lets other threads, such as NCCL's, use the GPU meanwhile.
            with torch.cuda.graph(self.graph, None, self.stream, capture_error_mode="thread_local"):
                self.outputs = self.function(*self.inputs)
        if self.calls >= 4:
            self.graph.replay()
        return [x.clone() for x in self.outputs]


cuda_graph_of = cache(CudaGraph)  # torch keeps compiled functions, but a run frees its graphs


def set_precision(args: Settings, cleanup: ExitStack) -> bool:
    """Choose how products are computed. Returns whether a CPU should do so in bfloat16."""
    backends: Any = torch.backends
    cpu = torch.cpu.get_capabilities()
    cleanup.callback(setattr, backends.cudnn, "deterministic", backends.cudnn.deterministic)
    backends.cudnn.deterministic = args.torch_deterministic
    for matmul in (backends.mkldnn.matmul, backends.cuda.matmul):
        cleanup.callback(setattr, matmul, "fp32_precision", matmul.fp32_precision)
    if pick_device(args).type == "cuda":
        if backends.cuda.matmul.fp32_precision != "tf32":
            cleanup.callback(setattr, backends.cuda.matmul, "allow_tf32", False)
            backends.cuda.matmul.allow_tf32 = True  # sets fp32_precision too: the two must agree
        return False
    bf16 = bool(cpu.get("avx512_bf16"))
    if bf16 and not (args.bf16 or cpu.get("amx_bf16")) and args.optimizer == "adam":
        # Asking for bf16 sends products to oneDNN, which on AMD's CPUs is twice as fast as MKL.
        # Without AMX they still run in float32. Muon's many small products would get slower.
        backends.mkldnn.matmul.fp32_precision = "bf16"
    return bf16 and args.bf16


# ---- The machine: cores, memory, seeds and torchrun ----------------------------------------------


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
        nccl = device.type == "cuda"
        with polite_workers():
            patience = timedelta(days=1)  # the others wait while rank 0 evaluates
            dist.init_process_group("nccl" if nccl else "gloo", None, patience, world, rank, store)
        # End the group, or Python's exit may crash. But not after an error on NCCL: that can hang.
        cleanup.push(lambda error, *_: None if error and nccl else dist.destroy_process_group())
        threads = cores()  # torchrun would leave each rank one thread
    cleanup.enter_context(torch_threads(min(cores(), threads)))


def prepare_together(args: Args, make_envs: MakeEnvs) -> tuple[Settings, Checkpoint]:
    """Rank 0 decides, and all start from its checkpoint or raise its error."""
    # Each torchrun has a log folder of a random name, and in it one for each attempt at the job.
    launch, _, attempt = os.environ.get("TORCHELASTIC_ERROR_FILE", "").rpartition("attempt_")
    launches = [*filter(None, gather(launch))]
    restarted = any(gather(attempt[:1] not in ("", "0")))
    path = Path(args.run_dir or "", "checkpoint.pt").expanduser()
    with shared_errors():
        if ranks()[0] == 0 and restarted and args.run_dir and path.exists():
            ours = set(launches) & set(read_checkpoint(path).get("launches", []))
            args = replace(args, resume=args.run_dir, init_from=None) if ours else args
        plan = prepare(args, make_envs) if ranks()[0] == 0 else None
    used, start = gather(plan)[0]
    return used, start | {"launches": launches}


def gather(x: Any) -> list[Any]:
    """Every rank's x."""
    everyones = [x] * ranks()[1]
    if dist.is_initialized():
        dist.all_gather_object(everyones, x)
    return everyones


@contextmanager
def shared_errors() -> Iterator[None]:
    """If one rank raises a RunError in here, all do: the others must not be left waiting for it."""
    try:
        yield
    except RunError as error:
        gather(error)
        raise
    if errors := [*filter(None, gather(None))]:
        raise errors[0]


def ranks() -> tuple[int, int]:
    """This process's rank, and how many processes train together."""
    return (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)


def check_device(args: Args) -> None:
    """Refuse a GPU that this torch cannot use, and a machine that lacks what compiling needs."""
    device = pick_device(args)
    try:
        torch.ones(1, device=device).exp().item()
    except RuntimeError as error:
        fix = "install a build of torch for this card, or pass --no-cuda"
        raise RunError(f"torch cannot use the GPU ({gist(error)}): {fix}") from error
    cxx = os.environ.get("CXX", {"darwin": "clang++", "win32": "cl"}.get(sys.platform, "g++"))
    found: dict[str, object] = {f"a C++ compiler: install {cxx}": shutil.which(cxx)}
    if device.type == "cuda":
        cc = os.environ.get("CC") or shutil.which("clang") or "gcc"
        found = {f"a C compiler: install {cc}": shutil.which(cc)}
        found["Triton, and a GPU that it supports: install triton"] = has_triton()
    header = Path(sysconfig.get_path("include", "posix_prefix"), "Python.h")
    found["Python.h: install python3-dev"] = header.exists() or sys.platform != "linux"
    if args.compile and (missing := [need for need in found if not found[need]]):
        raise RunError(f"torch.compile needs {missing[0]}, or pass --no-compile")


def pick_device(args: Args) -> torch.device:
    if not (args.cuda and torch.cuda.is_available()):
        return torch.device("cpu")
    if int(os.environ.get("LOCAL_WORLD_SIZE", 1)) > (gpus := torch.cuda.device_count()):
        raise RunError(f"each rank needs a GPU, and there are {gpus}: lower --nproc-per-node")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", torch.cuda.current_device())))


EVALUATION, TRAINING, WEIGHTS = range(3)  # each purpose draws its own seeds from the run's


@contextmanager
def seeded(seed: int, *purpose: int) -> Iterator[int]:
    """Seed the global generators for a while, and yield the seed. Environment i takes it + i."""
    drawn = int(np.random.default_rng([seed, *purpose]).integers(2**30))  # near seeds lie far apart
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else []
    with torch.random.fork_rng(gpus), ExitStack() as restore:
        restore.callback(random.setstate, random.getstate())
        restore.callback(np.random.set_state, np.random.get_state())
        for set_seed in (random.seed, np.random.seed, torch.manual_seed):
            set_seed(drawn)
        yield drawn


def cores() -> int:
    """This process's share of the cores. joblib knows of affinities and of containers' quotas."""
    return max(1, joblib.cpu_count() // int(os.environ.get("LOCAL_WORLD_SIZE", 1)))


def free_memory() -> int:
    limits = [psutil.virtual_memory().available]
    with suppress(OSError, ValueError):  # a container may be allowed less
        allowed = int(Path("/sys/fs/cgroup/memory.max").read_text())
        ours = psutil.Process().memory_info()
        limits.append(allowed - (ours.rss - ours.shared))
    return min(limits) // int(os.environ.get("LOCAL_WORLD_SIZE", 1))


@contextmanager
def polite_workers() -> Iterator[None]:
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
        getattr(ctypes.CDLL(None), name)(*arguments)


# ---- Spaces: from any observation to a row, and from a sample to any action ----------------------


class Task(NamedTuple):
    """What an agent must know of its environment. It sees each observation as one flat row."""

    fields: list[tuple[list[Any], list[int]]]  # each part's keys, and its range if it is one-hot
    shapes: list[list[int]]  # of each part; checkpoints of format 1 do not know them
    images: list[dict[str, Any]]  # the first parts, each as the arguments of `NatureCNN`
    obs_size: int  # numbers in a row
    seen: tuple[int, int]  # the actor sees fields[start:stop]; the critic sees all
    unseen: tuple[int, int]  # columns of a row that only the critic sees: (before, after)
    actions: dict[str, Any]  # the action space, as the arguments of `Actions`

    def for_actor(self) -> Task:
        """The layout without what only the critic may see."""
        seen = slice(*self.seen)
        parts = self.fields[seen], self.shapes[seen], self.images[seen]
        return Task(*parts, self.obs_size - sum(self.unseen), self.seen, (0, 0), self.actions)


def describe(space: gym.Space, action_space: gym.Space, saved: Task | None, new: bool) -> Task:
    """Lay out the spaces as a row. For a `new` run, refuse spaces that could be read two ways."""
    everything = leaves(space, [], new)
    hidden = [part for part in everything if {"critic", "privileged_state"} & {*part[0]}]
    masks = [part for part in everything if "action_mask" in part[0] and part not in hidden]
    others = [part for part in everything if part not in masks + hidden]
    if new and not masks and (not others or any("action_mask" in keys for keys, _ in hidden)):
        raise RunError("the actor needs an observation, and any action_mask: move them out to it")
    # Keep as plain numbers, not images or one-hot: masks, and what a saved network took as such.
    as_given = [keys for keys, hot in saved.fields[len(saved.images) :] if not hot] if saved else []
    as_given += [keys for keys, _ in masks]
    images = [(keys, x) for keys, x in hidden + others if is_image(x) and keys not in as_given]
    parts = images + [part for part in masks + others + hidden if part not in images]  # of a row
    fields = [(keys, [] if keys in as_given else categories(part)) for keys, part in parts]
    shapes = [[int(n) for n in part.shape] for _, part in parts]
    sizes = [columns_of(field, shape) for field, shape in zip(fields, shapes, strict=True)]
    start = sum(part in hidden for part in images)
    stop = start + len(masks + others)
    bounds = [{"low": torch.tensor(x.low), "high": torch.tensor(x.high)} for _, x in images]
    unseen = sum(sizes[:start]), sum(sizes[stop:])
    actions = describe_actions(action_space, masks if new else [])
    return Task(fields, shapes, bounds, sum(sizes), (start, stop), unseen, actions)


def is_image(space: gym.Space) -> bool:
    """Whether it holds bytes, and is large enough for the convolutions."""
    pixels = isinstance(space, gym.spaces.Box) and space.dtype == np.uint8 and len(space.shape) > 1
    return pixels and min(space.shape[height_axis(space.shape) :][:2]) >= 36


def categories(space: gym.Space) -> list[int]:
    """The range of the values, if they are names and not amounts. Each value gets a column."""
    if not isinstance(space, gym.spaces.Discrete | gym.spaces.MultiDiscrete):
        return []
    counts = space.n if isinstance(space, gym.spaces.Discrete) else space.nvec
    return [int(np.min(space.start)), int(np.max(np.int64(space.start) + counts))]


def columns_of(field: tuple[list[Any], list[int]], shape: list[int]) -> int:
    return math.prod(shape) * (len(range(*field[1])) if field[1] else 1)


def leaves(space: Any, keys: list[Any], new: bool) -> list[tuple[list[Any], Any]]:
    """The arrays in a nested space, each with the keys that lead to it."""
    if isinstance(space, gym.spaces.Dict | gym.spaces.Tuple):
        inner = dict(space.items() if isinstance(space, gym.spaces.Dict) else enumerate(space))
        if new and "critic" in inner and not inner.keys() & {"actor", "policy"}:
            fix = "call it privileged_state to hide it from the actor, or else give it another name"
            raise RunError(f"an observation has `critic`, but no `actor` or `policy`: {fix}")
        return [leaf for key, part in inner.items() for leaf in leaves(part, [*keys, key], new)]
    if not isinstance(space, gym.Space) or space.shape is None:
        raise RunError(f"observations are {type(space).__name__}: give a gymnasium.spaces.Box")
    return [(keys, space)]


# <<< Only in this script: its kinds of action.
def describe_actions(space: Any, masks: list[Any]) -> dict[str, Any]:
    dtype = space.dtype
    if isinstance(space, gym.spaces.Discrete):
        space = gym.spaces.MultiDiscrete(np.array(space.n), start=np.array(space.start))
    elif isinstance(space, gym.spaces.MultiBinary):
        space = gym.spaces.MultiDiscrete(np.full(space.shape, 2))
    elif isinstance(space, gym.spaces.Box) and space.low.dtype.kind in "iub":
        low = space.low.astype(np.int64)
        space = gym.spaces.MultiDiscrete(space.high - low + 1, start=low)
    if not isinstance(space, gym.spaces.MultiDiscrete):
        recipe = "the recipe for Dict and Tuple actions in docs/recipes.md"
        fix = "ppo_continuous.py" if isinstance(space, gym.spaces.Box) else recipe
        raise RunError(f"{SCRIPT}.py cannot choose actions from {type(space).__name__}: use {fix}")
    counts = space.nvec.ravel().tolist()
    layout = {"counts": counts, "start": space.start.ravel().tolist(), "shape": list(space.shape)}
    mask = kind_of_mask(masks, counts) if masks else ""
    return layout | {"mask": mask, "dtype": getattr(torch, dtype.name)}


def kind_of_mask(masks: list[Any], counts: list[int]) -> str:
    """Whether the mask has an entry for each choice of each part, or for each combination."""
    shapes = [[int(n) for n in part.shape if n > 1] for _, part in masks]
    places = {tuple(keys[: keys.index("action_mask")]) for keys, _ in masks}
    # A Dict's keys need not be in the order of the action's parts, so only sizes can pair them.
    ordered = isinstance(masks[0][0][-1], int) or len(set(counts)) == len(counts)
    if len(places) == 1 and ordered and [*map(math.prod, shapes)] == counts:
        return "parts"
    rows = [len(counts), counts[0]] if len(set(counts)) == 1 else None  # one for each part
    parts = shapes in ([[sum(counts)]], [rows])
    joint = shapes in ([[math.prod(counts)]], [[n for n in counts if n > 1]])
    if parts == joint:
        cause = "could be read in two ways" if parts else f"does not fit choices of {counts}"
        fix = "give one Tuple with a mask for each part, or list the moves in one Discrete action"
        raise RunError(f"action_mask of shapes {shapes} {cause}: {fix}")
    return "parts" if parts else "joint"


# >>>


def keep_layout(task: Task, found: Task) -> Task:
    """The layout that a network was made for, if the environment still has its spaces."""
    lists = partial(tree_map_only, Tensor, Tensor.tolist)
    same = lists(found.actions | task.actions | {"mask": 0}) == lists(found.actions | {"mask": 0})
    same &= sorted(task.fields, key=str) == sorted(found.fields, key=str)
    if not same or task.obs_size != found.obs_size:
        raise RunError("the saved run has other observations or actions: keep its environment")
    return task._replace(actions=found.actions | task.actions)


def parts_of(task: Task, observations: Any) -> list[Array]:
    """The arrays in one observation or in a batch: all NumPy's, or all tensors if one is."""
    try:
        parts = [reduce(getitem, keys, observations) for keys, _ in task.fields]
    except (LookupError, TypeError, ValueError) as error:
        wanted = [keys for keys, _ in task.fields]
        raise RunError(f"an observation lacks a part ({error}): give all of {wanted}") from None
    if tensors := [x for x in parts if isinstance(x, Tensor)]:
        return [torch.as_tensor(x, device=tensors[0].device) for x in parts]
    return [np.asarray(x) for x in parts]


def is_batch(task: Task, parts: list[Array]) -> bool:
    """Whether these are the parts of a batch or of one observation. All else is refused."""
    shapes = [list(x.shape) for x in parts]
    batch = shapes != task.shapes and all(shapes) and fits(task, [s[1:] for s in shapes])
    # Format 1 kept no shapes, so there one matrix cannot be told from a batch of wrong rows.
    unsure = not (task.shapes or task.images or shapes[1:]) and len(shapes[0]) > 1
    if not batch and (unsure or not fits(task, shapes)):
        right = task.shapes or f"a row of {task.obs_size} numbers"
        raise RunError(f"an observation's parts have shapes {shapes}: give {right}, or a batch")
    floats = [x for x in parts[: len(task.images)] if "float" in str(x.dtype)]
    if not torch.compiler.is_compiling() and any((x % 1 != 0).any() for x in floats):
        raise RunError("observations are fractions, but their space is uint8: leave them unscaled")
    return batch


def fits(task: Task, shapes: list[list[int]]) -> bool:
    """Whether the parts of one observation may have these shapes. Any may come flattened."""
    pairs = zip(shapes, task.shapes, strict=False)
    same = all(a == b or (len(a) < 2 and math.prod(a) == math.prod(b)) for a, b in pairs)
    return same and sum(map(columns_of, task.fields, shapes)) == task.obs_size


def flatten(task: Task, parts: list[Array], as_bytes: bool = False) -> Array:
    """The parts of a batch of observations as rows of float32 or of bytes, in their own library."""
    xp: Any = torch if isinstance(parts[0], Tensor) else np
    columns = []
    for i, (x, (_, one_hot)) in enumerate(zip(parts, task.fields, strict=True)):
        x = x[..., None] == xp.arange(*one_hot, device=x.device) if one_hot else x
        x = x.reshape(x.shape[0], math.prod(x.shape[1:]))
        dtype = xp.uint8 if as_bytes and i < len(task.images) else xp.float32
        x = x.to(dtype) if xp is torch else np.ascontiguousarray(x, dtype)
        if as_bytes and dtype == xp.float32:  # a dense copy, in which each number is 4 bytes
            x = xp.concatenate([x.reshape(-1)]).view(xp.uint8).reshape(len(x), -1)
        columns.append(x)
    return xp.concatenate(columns, 1)


class Agent(nn.Module):
    """The actor and the critic, for raw observations: a batch of them, or a single one."""

    def __init__(self, task: Task, hidden_sizes: Sequence[int]) -> None:
        super().__init__()
        self.task = task
        encoders = [NatureCNN(**image) for image in task.images]
        size = task.obs_size - sum(encoder.pixels for encoder in encoders)
        seen = slice(task.seen[0] * NatureCNN.features, -task.unseen[1] or None)
        self.networks = ActorCritic(size, Actions(**task.actions), hidden_sizes, encoders, seen)

    def forward(self, observations: Any) -> Tensor:
        """The most likely actions, ready for the environment."""
        policy, _, pick = self.judge(observations, acting=True)
        return self.networks.actions.for_env(policy.most_likely())[pick]

    def sample(self, observations: Any) -> Tensor:
        """Actions drawn from the policy, ready for the environment."""
        policy, _, pick = self.judge(observations, acting=True)
        return self.networks.actions.for_env(policy.sample())[pick]

    def value(self, observations: Any) -> Tensor:
        """V(s), in the environment's reward units."""
        _, value, pick = self.judge(observations, acting=False)
        return self.networks.value_norm.undo(value)[pick]

    def judge(self, observations: Any, acting: bool) -> tuple[Policy, Tensor, int | slice]:
        """π and V for a batch, and the index that undoes a batch axis that had to be added."""
        task = self.task.for_actor() if acting else self.task
        parts = parts_of(task, observations)
        batch = is_batch(task, parts)
        rows = torch.as_tensor(flatten(task, [x if batch else x[None] for x in parts]))
        if acting:  # zeros stand in for the critic's parts
            rows = nn.functional.pad(rows, self.task.unseen)
        policy, value = self.networks(rows.to(self.networks.value_norm.mean.device))
        return policy, value, slice(None) if batch else 0


class NatureCNN(nn.Module):
    """The image encoder of Mnih et al. (2015): rows of pixels in, features out."""

    features = 512

    def __init__(self, low: Tensor, high: Tensor, pad: bool = True) -> None:
        super().__init__()
        at = height_axis(low.shape)
        self.pixels = low.numel()
        self.shape = low.shape[:at].numel(), *low.shape[at : at + 2], low.shape[at + 2 :].numel()
        # Map each channel's bounds onto 0 and 1.
        low, high = self.as_images(torch.stack([low, high]).flatten(1).float()).split(1)
        self.low = nn.Buffer(low.amin((2, 3), keepdim=True), persistent=False)
        span = high.amax((2, 3), keepdim=True) - self.low
        self.scale = nn.Buffer(1 / span.clamp(min=1), persistent=False)
        # The strides reach the last pixel of a side only if it has 4 more than a multiple of 8.
        self.padding = 0, (4 - self.shape[2]) % 8 * pad, 0, (4 - self.shape[1]) % 8 * pad
        self.layers = nn.Sequential()
        for sizes in [(low.shape[1], 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1)]:
            self.layers.extend([layer(nn.Conv2d(*sizes)), nn.ReLU()])  # in, out, kernel, stride
        self.layers.append(nn.Flatten())
        inputs = self(torch.zeros(1, self.pixels)).numel()
        self.layers.extend([layer(nn.Linear(inputs, self.features)), nn.ReLU()])

    def as_images(self, rows: Tensor) -> Tensor:
        return rows.unflatten(1, self.shape).movedim(4, 2).flatten(1, 2)

    def forward(self, rows: Tensor) -> Tensor:
        images = (self.as_images(rows) - self.low) * self.scale
        images = nn.functional.pad(images, self.padding)
        return self.layers(images.contiguous(memory_format=torch.channels_last))  # for speed


def height_axis(shape: Sequence[int]) -> int:
    """An image's height and width are its largest two neighbouring axes. Others are channels."""
    return int(np.argmax([a * b for a, b in pairwise(shape)]))


# ---- Environments --------------------------------------------------------------------------------

MakeEnvs: TypeAlias = Callable[[int, int], gym.vector.VectorEnv] | gym.vector.VectorEnv | None
Callback: TypeAlias = Callable[[dict[str, float]], object] | None
POOL_SETTINGS = {"seed", "num_envs", "batch_size"}  # envpool's, which only the run may set
FAMILY_OPTIONS: dict[str, dict[str, Any]] = {
    "atari": {"episodic_life": True, "reward_clip": True},
    "vizdoom": {"use_combined_action": True},  # or its buttons would pose as a Box
    "metaworld": {"partially_observable": False},  # or it would hide the goal
}


def start_pools(
    args: Settings, make_envs: MakeEnvs, agent: Agent, seed: int, cleanup: ExitStack
) -> list[Envs]:
    """This rank's training environments. An even number of envpool's is split into two groups."""
    count = len(range(ranks()[0], args.num_envs, ranks()[1]))
    size = count // math.gcd(count, 2) if family_of(args, make_envs) else count
    opened = [open_envs(args, make_envs, size, seed + i, agent.task) for i in range(0, count, size)]
    return [cleanup.enter_context(envs).for_training(agent.networks, args) for envs in opened]


@contextmanager
def open_envs(
    args: Settings, make_envs: MakeEnvs, count: int, seed: int, task: Task | None = None
) -> Iterator[Envs]:
    """The one door for environments: builds and checks them, and closes them afterwards."""
    if make_envs and not callable(make_envs):  # the caller built it, and will close it
        check_env(make_envs)
        if (pool := envpool_in(make_envs)) and pool.config.get("episodic_life"):
            raise RunError("this pool's reset would not start new games: build it in make_envs")
        yield Envs(make_envs, seed, task, args.log_info)
        return
    with polite_workers():
        env = make_envs(count, seed) if make_envs else build_envs(args, count, seed)
    try:
        check_env(env)
        if env.num_envs != count:
            cause = f"make_envs(num_envs={count}) gave {env.num_envs} environments"
            raise RunError(f"{cause}: build num_envs")
        yield Envs(env, seed, task, args.log_info)
    finally:
        # Closing would wait for ever if a worker process has died, or hangs.
        inner = getattr(env, "unwrapped", None)
        workers = inner.processes if isinstance(inner, gym.vector.AsyncVectorEnv) else []
        deadline = threading.Timer(5, lambda: [worker.kill() for worker in workers])
        deadline.start()
        with suppress(Exception), warnings.catch_warnings(action="ignore"):
            env.close()
        deadline.cancel()


def check_env(env: Any) -> None:
    if not (isinstance(env, gym.vector.VectorEnv) and hasattr(env, "num_envs")):
        fix = "return a gymnasium.vector.VectorEnv with its num_envs, such as gym.make_vec(ID, n)"
        raise RunError(f"make_envs gave a {type(env).__name__}: {fix}")
    if (pool := envpool_in(env)) and pool.config["max_num_players"] > 1:
        raise RunError("this task has several players, and PPO trains one: choose another")
    if pool and pool.is_async:
        raise RunError("this envpool is asynchronous: drop batch_size where you make it")
    for name in ("single_observation_space", "single_action_space"):
        if not isinstance(getattr(env, name, None), gym.Space):
            raise RunError(f"the VectorEnv's {name} is no Gymnasium space: set it to one")
    mode = env.metadata.get("autoreset_mode")
    if getattr(mode, "value", mode) not in ("NextStep", "SameStep"):
        line = 'metadata = {"autoreset_mode": gym.vector.AutoresetMode.NEXT_STEP}'
        fix = f"add {line}, or SAME_STEP if the step that ends an episode also resets"
        raise RunError(f"the environment's autoreset mode is {mode}: {fix}")
    inner = env.unwrapped.envs if isinstance(env.unwrapped, gym.vector.SyncVectorEnv) else []
    if len({id(x.unwrapped) for x in inner}) < len(inner):
        raise RunError("the vector's slots share one object: make each lambda build its own")
    if wrapper := re.search("Normalize(Observation|Reward)", f"{env} {ask_each(env, '__str__')}"):
        raise RunError(f"{wrapper[0]} would falsify the scores: drop it, as the agent normalises")


def ask_each(env: gym.vector.VectorEnv, method: str, *arguments: object) -> Sequence[Any]:
    """Call each of the single environments, in a vector that is made of such."""
    singles = isinstance(env.unwrapped, gym.vector.SyncVectorEnv | gym.vector.AsyncVectorEnv)
    return env.unwrapped.call(method, *arguments) if singles else []


def envpool_in(env: gym.vector.VectorEnv) -> Any:
    """The pool behind the wrappers, or None if the environment is not envpool's."""
    pool = env.pools[0] if isinstance(env, Pools) else env.unwrapped
    return pool if any(kind.__name__ == "EnvPoolMixin" for kind in type(pool).__mro__) else None


def time_limit(env: gym.vector.VectorEnv) -> int:
    """The steps after which the task says that it ends an episode, or 0."""
    if pool := envpool_in(env):
        return pool.config["max_episode_steps"] % (2**31 - 1)  # which is its way to say never
    if set(ask_each(env, "has_wrapper_attr", "_max_episode_steps")) == {True}:  # TimeLimit's
        return max(ask_each(env, "_max_episode_steps"))
    return getattr(env.spec, "max_episode_steps", None) or 0


def mask_in_info(env: gym.vector.VectorEnv, info: dict[str, Any], task: Task | None) -> str:
    """The key of the action mask in `info`, or "" if there is none or it must not be used."""
    own = any("action_mask" in keys for keys, _ in leaves(env.single_observation_space, [], False))
    taken = task.actions.get("mask") if task else "float" not in str(env.single_action_space.dtype)
    # In envpool, only legal_action_mask counts: its Taxi has action_mask, but allows every move.
    key = "legal_action_mask" if "legal_action_mask" in info or envpool_in(env) else "action_mask"
    return key if key in info and taken and not own else ""


class Envs:
    """A vector environment as a `Pool` whose observations are rows. It tallies its episodes."""

    def __init__(self, env: Any, seed: int, task: Task | None, info_keys: Sequence[str]) -> None:
        self.env = env
        self.metadata = {"autoreset_mode": gym.vector.AutoresetMode(env.metadata["autoreset_mode"])}
        self.same_step = self.metadata["autoreset_mode"].value == "SameStep"
        pool = envpool_in(env)
        self.atari = type(pool).__name__.startswith("Atari")
        first = env.reset() if pool else env.reset(seed=seed)  # envpool is seeded when it is made
        if not (isinstance(first, tuple) and len(first) == 2 and isinstance(first[1], dict)):
            raise RunError("a VectorEnv's reset must return the observations and one info dict")
        obs, self.info = first
        if pool and (unknown := set(info_keys) - self.info.keys()):
            raise RunError(f"info has no {unknown}: choose --log-info from {', '.join(self.info)}")
        space = env.single_observation_space
        self.mask_key = mask_in_info(env, self.info, task)
        if self.mask_key:
            mask = gym.spaces.MultiBinary(self.info[self.mask_key].shape[1:])
            space = gym.spaces.Dict(observation=space, action_mask=mask)
        self.spaces = space, env.single_action_space
        found = describe(*self.spaces, task, new=not task)
        self.task = keep_layout(task, found) if task else found
        self.obs = self.as_rows(obs, self.info, check=True)
        self.xp: Any = torch if isinstance(self.obs, Tensor) else np
        self.resetting = self.xp.zeros(env.num_envs, dtype=bool, device=self.obs.device)
        self.tally = Tally(self.xp, self.resetting, info_keys)
        self.networks: ActorCritic | None = None  # only in training
        self.steps = self.last_cut = 0
        self.waited = self.bootstrapped = 0.0  # seconds spent in here, and V added to rewards

    def for_training(self, networks: ActorCritic, args: Settings) -> Envs:
        self.networks = networks
        self.gamma = args.gamma
        # Episodes of one length would all start together, and a batch would see one moment of them.
        # So the first ones are cut, at 16 different times. Atari's reset would not restart a game.
        if isinstance(self.env, Pools) and not (self.same_step or self.atari):
            self.cut_at = np.arange(self.env.num_envs) % 16 * time_limit(self.env) // 16
            self.last_cut = int(self.cut_at.max()) + 1
        return self

    def as_rows(self, obs: Any, info: dict[str, Any], check: bool = False) -> Array:
        if self.mask_key in info:
            obs = {"observation": obs, "action_mask": info[self.mask_key]}
        parts = parts_of(self.task, obs)
        if check and (not is_batch(self.task, parts) or len(parts[0]) != self.env.num_envs):
            raise RunError("reset must give an observation for each environment, along axis 0")
        for x, (keys, one_hot) in zip(parts, self.task.fields, strict=True) if check else []:
            low, high = one_hot or (0, 2)
            whole = one_hot or (self.task.actions.get("mask") and "action_mask" in keys)
            if whole and ((x < low) | (x >= high) | (x * 1 % 1 != 0)).any():
                raise RunError(f"obs{keys or ''} must hold whole numbers from {low} to {high - 1}")
        return flatten(self.task, parts, as_bytes=bool(self.task.images))

    def reset(self) -> tuple[Array, dict[str, Any]]:
        return self.obs, self.info  # `__init__` has done it

    def send(self, action: Array) -> None:
        start = time.perf_counter()
        self.action = action
        if isinstance(self.env, Pools):
            self.env.send(action)
        self.waited += time.perf_counter() - start

    def recv(self) -> tuple[Array, ...]:
        start = time.perf_counter()
        obs, reward, terminated, truncated, info = self.step()
        valid = ~self.resetting
        terminated = valid & (terminated != 0)
        truncated = valid & (truncated != 0) & ~terminated
        rows = self.as_rows(obs, info)
        counted: Array = True
        if self.steps <= self.last_cut:
            if len(cut := np.flatnonzero(self.resetting & (self.cut_at == self.steps - 1))):
                rows[cut] = self.as_rows(*self.env.restart(cut))
            counted = self.cut_at < self.steps  # only short ones end before their cut: skip them
            self.cut_at[terminated | truncated] = 0
            truncated |= self.cut_at == self.steps
        done = terminated | truncated
        if self.atari:  # count whole games, and their raw score
            # A game can also end while it resets after a lost life, which only the lives show.
            renewed = self.resetting & ~self.tally.over & (info["lives"] > self.info["lives"])
            over = truncated | (valid & (info["terminated"] != 0)) | renewed
            self.tally.add(info["reward"], over, valid, counted, info)
        else:
            self.tally.add(reward, done, valid, counted, info)
        if not self.same_step:
            self.resetting = done
        elif self.networks and truncated.any():
            reward = reward + self.bootstrap(self.networks, truncated, info)
            terminated = done  # the next row is another episode's, so its V must not count
        self.obs = rows
        self.info = info
        self.received_at = time.perf_counter()
        self.waited += self.received_at - start
        return rows, reward, terminated, truncated, info

    def step(self) -> tuple[Any, ...]:
        """The results of the last action. The first step shows whether they have the right form."""
        self.steps += 1
        try:
            sent = isinstance(self.env, Pools)
            obs, *numbers, info = self.env.recv() if sent else self.env.step(self.action)
            numbers = [self.xp.asarray(x, device=self.obs.device) for x in numbers]
            shapes = [tuple(x.shape) for x in numbers]
            if shapes != [(self.env.num_envs,)] * 3 or not isinstance(info, dict):
                raise ValueError(f"it gave arrays of shapes {shapes} and a {type(info).__name__}")
        except ValueError as error:
            if self.steps > 1:
                raise
            form = "obs, reward, terminated, truncated and an info dict, with one number a reward"
            raise RunError(f"the first step failed ({gist(error)}): return {form}") from error
        return obs, *numbers, info

    def bootstrap(self, networks: ActorCritic, truncated: Array, info: dict[str, Any]) -> Array:
        """γV(final observation) where time ran out. If none is kept, the one before it serves."""
        final = info.get("final_obs")
        if isinstance(final, np.ndarray) and final.dtype == object:  # None where nothing ended
            items = [final[truncated][0] if item is None else item for item in final]
            space = self.env.single_observation_space
            empty = gym.vector.utils.create_empty_array(space, len(items))
            final = gym.vector.utils.concatenate(space, items, empty)
        rows = self.obs if final is None else self.as_rows(final, info | info.get("final_info", {}))
        _, value = networks(torch.as_tensor(rows, device=networks.value_norm.mean.device))
        value = self.gamma * networks.value_norm.undo(value).to(self.obs.device)
        value = self.xp.where(truncated, self.xp.asarray(value), 0)
        self.bootstrapped += float(value.sum())
        return value


class Tally:
    """Adds up each environment's episode, in the library of their arrays."""

    def __init__(self, xp: Any, nothing: Array, info_keys: Sequence[str]) -> None:
        self.xp = xp
        self.info_keys = info_keys
        self.returns = self.lengths = xp.asarray(nothing, dtype=xp.float64)
        self.succeeded = self.over = nothing
        self.knows_success = False
        self.recent: list[list[Array]] = []  # the tally after each step since the last `release`
        # Sums and counts of the ended episodes not yet released, by the step at which they began.
        self.held = torch.zeros(0, 2, 3 + len(info_keys), dtype=torch.float64)

    def add(self, reward: Array, over: Array, valid: Array, counted: Array, info: Any) -> None:
        going = ~self.over
        self.over = over
        self.counted = counted
        self.returns = self.xp.where(going, self.returns, 0) + self.xp.where(valid, reward, 0)
        self.lengths = going * self.lengths + valid
        self.succeeded = going & self.succeeded
        for key in {"success", "is_success"} & {*info, *info.get("final_info", ())}:
            with suppress(RunError):  # the entry means something else
                self.succeeded |= valid & (self.entry(info, key) > 0)
                self.knows_success = True
        entries = [self.entry(info, key) for key in self.info_keys]
        self.recent.append([over & counted, self.returns, self.lengths, self.succeeded, *entries])

    def entry(self, info: dict[str, Any], key: str) -> Array:
        """info[key] for each environment, with NaN where there is none."""
        try:
            x = info.get(key, self.lengths * math.nan)
            x = self.xp.asarray(x, dtype=self.xp.float64, device=self.over.device)
            x = x.reshape(self.over.shape)
            x = self.xp.where(info.get(f"_{key}", x == x), x, math.nan)  # _key marks who has it
        except (TypeError, ValueError, RuntimeError) as error:
            raise RunError(f"info[{key!r}] must be one number for each environment") from error
        final = info.get("final_info", {})  # after a same-step reset, `info` is the next episode's
        return self.xp.where(self.over, self.entry(final, key), x) if key in final else x

    def release(self) -> Tensor:
        """Sums and counts of return, length, success and the entries of `info`, as (2, columns).

        The first episodes to end are the shortest, so their mean would mislead. An episode is
        therefore held back until all that began as early as it did have ended too.
        """
        over, *columns = (torch.as_tensor(self.xp.stack(x)) for x in zip(*self.recent, strict=True))
        step, env = over.nonzero(as_tuple=True)
        numbers = torch.stack([column[step, env] for column in columns], 1).cpu()
        began = len(self.held) + step.cpu() + 1 - numbers[:, 1].long()
        held = torch.cat([self.held, self.held.new_zeros(len(over), *self.held.shape[1:])])
        amounts = torch.stack([numbers.nan_to_num(), ~numbers.isnan()], 1)
        held.index_add_(0, began.clamp(min=0), amounts)
        longest = int((self.lengths * (~self.over & self.counted)).max())  # of those that go on
        oldest = len(held) - min(longest, EVAL_STEP_LIMIT)  # do not wait for an endless one
        self.held = held[oldest:]
        self.recent.clear()
        return held[:oldest].sum(0)


def build_envs(args: Settings, num_envs: int, seed: int, **options: Any) -> gym.vector.VectorEnv:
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


def gist(error: Exception) -> str:
    return str(error).strip().partition("\n")[0] or type(error).__name__


class Pools(gym.vector.VectorEnv):
    """Several envpool pools as one. The threads of a single pool would wait on its one queue."""

    def __init__(self, env_id: str, num_envs: int, seed: int, options: dict[str, Any]) -> None:
        family = envpool_path(env_id)
        import envpool

        if taken := ", ".join(options.keys() & POOL_SETTINGS):
            raise RunError(f"--env-kwargs cannot set {taken}: use --seed and --num-envs")
        draws = options.keys() & {"render_mode", "from_pixels"}
        if "mujoco" in family and draws and not load_egl():
            fix = "install libegl1 and libgl1-mesa-dri, and let this script import envpool"
            raise RunError(f"MuJoCo cannot render: {fix}")
        # Fast tasks get pools of at least 256 environments, on half of the cores for each group.
        # MuJoCo and small batches get one pool, with all the cores.
        slow = num_envs < 256 or "mujoco" in family
        count = 1 if slow else min(math.ceil(cores() / 2), num_envs // 256)
        threads = cores() if slow else math.ceil(cores() / 2 / count)
        defaults = {"num_threads": min(threads, num_envs)} | FAMILY_OPTIONS.get(family[-1], {})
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


def join(parts: list[Any]) -> Any:
    """Concatenate equally nested batches."""
    return optree.tree_map(lambda *x: np.concatenate(x), *parts) if parts[1:] else parts[0]


def family_of(args: Settings, make_envs: MakeEnvs) -> str:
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
    importlib.import_module("torch._dynamo")  # loads Triton, which crashes once Mesa has drawn
    if "envpool" not in sys.modules:
        with suppress(OSError):
            ctypes.CDLL("libEGL.so.1", ctypes.RTLD_GLOBAL)
    return sys.platform != "linux" or hasattr(ctypes.CDLL(None), "eglGetDisplay")


# ---- Evaluation and video ------------------------------------------------------------------------

EVAL_STEP_LIMIT = 30_000  # for an episode, unless the task has a longer limit of its own
SCORES = ["eval_return_mean", "eval_return_std", "eval_length_mean", "eval_success_rate"]
NO_SCORES = dict.fromkeys([*SCORES, "eval_sampled_return_mean"]) | {"eval_episodes": 0}


@torch_threads(1)
def evaluate(
    agent: Agent, args: Settings, make_envs: MakeEnvs, episodes: int, sample: bool = False
) -> dict[str, Any]:
    """Score the most likely actions, or sampled ones, on fresh environments: the same each time."""
    played: list[list[float]] = []
    while missing := episodes - len(played):
        with seeded(args.seed, EVALUATION, len(played)) as seed, ExitStack() as cleanup:
            try:
                opened = open_envs(args, make_envs, min(missing, args.num_envs), seed, agent.task)
                envs = cleanup.enter_context(opened)
            except Exception as error:
                fix = "train with --eval-episodes 0, and --evaluate afterwards"
                raise RunError(f"no environment for evaluation ({gist(error)}): {fix}") from error
            for ended in play(agent.networks, envs, missing, sample):
                played += ended
    returns, lengths, successes = np.transpose(played)
    success = float(successes.mean()) if envs.tally.knows_success else None
    scores = float(returns.mean()), float(returns.std()), float(lengths.mean()), success
    return dict(zip(SCORES, scores, strict=True)) | {"eval_episodes": episodes}


@torch.no_grad()
def play(networks: ActorCritic, envs: Envs, episodes: int, sample: bool = False) -> Iterator[Any]:
    """For each step, yields [return, length, success] of the episodes that it ended.

    Each environment's share of them is fixed: taking the first to end would favour short ones.
    """
    tally = envs.tally
    limit = max(EVAL_STEP_LIMIT, time_limit(envs.env))
    left = [len(range(i, episodes, len(envs.obs))) for i in range(len(envs.obs))]
    while any(left):
        obs = torch.as_tensor(envs.obs)
        sound = envs.xp.asarray(networks.vector(obs).isfinite().all(1)) | envs.resetting
        policy, _ = networks(obs.to(networks.value_norm.mean.device))
        action = networks.actions.for_env(policy.sample() if sample else policy.most_likely())
        envs.send(action.to(envs.obs.device) if envs.xp is torch else action.cpu().numpy())
        envs.recv()
        if not (sound & envs.xp.isfinite(tally.returns)).all():
            raise RunError("an evaluation got NaN or infinity from the environment: check it")
        ended = envs.xp.where(tally.over | (tally.lengths == limit))[0].tolist()
        ended = [i for i in ended if left[i]]
        for i in ended:
            left[i] = left[i] - 1 if tally.over[i] else 0  # one that never ends can play no more
        columns = tally.recent.pop()[1:4]
        yield [[float(x[i]) for x in columns] for i in ended]


def film(agent: Agent, args: Settings, make_envs: MakeEnvs, steps: int = 1000) -> bytes:
    """A GIF of every other step of one episode. Your own `make_envs` chooses its render mode."""
    build = make_envs or partial(build_envs, args, render_mode="rgb_array")
    frames = []
    with seeded(args.seed, EVALUATION) as seed, open_envs(args, build, 1, seed, agent.task) as envs:
        for _ in islice(play(agent.networks, envs, 1), 0, steps, 2):
            try:
                frames.append(Image.fromarray(envs.env.render()[0]))
            except Exception as error:  # every environment has its own way to say so
                fix = 'give it render_mode="rgb_array", or drop --capture-video'
                raise RunError(f"the environment does not render ({gist(error)}): {fix}") from error
    video = io.BytesIO()
    frames[0].save(video, "GIF", save_all=True, append_images=frames[1:], duration=40, loop=0)
    return video.getvalue()


# ---- Checkpoints and the run's folder ------------------------------------------------------------

FORMAT = 3  # of checkpoint.pt
CHECKPOINT_SECONDS = 180
Checkpoint: TypeAlias = dict[str, Any]
# What it takes to read NumPy's numbers, which format 1 may hold.
NUMPY: list[Any] = [np.int64(0).__reduce__()[0], np.dtype, *(type(np.dtype(c)) for c in "bhilqefd")]


def load_agent(run_dir: str | os.PathLike[str]) -> Agent:
    """The agent saved in a run's folder, or in a checkpoint, on the CPU. Builds no environment."""
    return restore_agent(read_checkpoint(run_dir)).eval().requires_grad_(False)


def restore_agent(saved: Checkpoint, add_missing: bool = False) -> Agent:
    """With `add_missing`, a weight that was not saved keeps its fresh, random values."""
    with torch.random.fork_rng(devices=[]):
        agent = Agent(Task(**saved["task"]), saved["args"]["hidden_sizes"])
    try:
        agent.load_state_dict((agent.state_dict() if add_missing else {}) | saved["agent"])
    except RuntimeError as error:
        raise RunError("the saved network differs: use the code that trained it") from error
    return agent


@torch.no_grad()
def fingerprint(saved: Checkpoint) -> Tensor:
    """What the saved weights make of some fixed rows. It tells networks of equal shapes apart."""
    agent = restore_agent(saved, add_missing=True).eval()
    rows = torch.arange(8 * agent.task.obs_size).view(8, -1) * 37 % 101
    policy, value = agent.networks(rows.float())
    return torch.stack([value, policy.log_prob(torch.zeros_like(policy.most_likely()))])


def read_checkpoint(source: str | os.PathLike[str]) -> Checkpoint:
    """The one door for checkpoints: any format comes back as the newest."""
    path = Path(source).expanduser()
    path = path if os.path.isfile(path) or path.suffix == ".pt" else path / "checkpoint.pt"
    if not os.path.isfile(path):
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
    untracked = Normaliser(2).state_dict(prefix="networks.outcomes.")  # for older checkpoints
    saved["agent"] = untracked | saved["agent"]
    if saved["format"] < FORMAT:
        return migrated(saved)
    gap = (fingerprint(saved) - saved["fingerprint"]).norm(dim=1)
    if (gap > 0.02 * saved["fingerprint"].norm(dim=1) + 1e-3).any():  # more than any rounding
        raise RunError("the saved network differs: use the code that trained it")
    return saved


def migrated(saved: Checkpoint) -> Checkpoint:
    args = saved["args"]
    if saved["format"] == 1:  # it trained with plain Adam, and held NumPy's numbers, some as text
        plain_ppo = {"optimizer": "adam", "level_values": False, "fence_coef": 0.0}
        args |= {name: x for name, x in plain_ppo.items() if hasattr(Args, name)}
        for name in args.keys() - {"env_id", "env_kwargs", "exp_name", "run_dir"}:
            args[name] = plain(tree_map_only(str, parse_value, args[name]), name)
        rename = partial(re.sub, "^value_norm", "networks.value_norm")
        saved["agent"] = {rename(key): x for key, x in saved["agent"].items()}
        saved |= {"global_step": int(saved["global_step"]), "gain": float(saved["gain"])}
    # Formats 1 and 2 held settings that had no effect, and did not say which were derived.
    old = saved["task"]
    args["hidden_sizes"] = () if old["image"] else tuple(args["hidden_sizes"])
    if ":" not in args["env_id"]:
        args["env_kwargs"] = {k: x for k, x in args["env_kwargs"].items() if k not in POOL_SETTINGS}
    if args["env_id"].startswith("MetaWorld/") and not saved.get("own_envs"):
        args["env_kwargs"].setdefault("partially_observable", True)
    # They had at most one image, and then no vector, and hid at most the last two parts.
    unseen = old["obs_size"] - old["actor_size"]
    black = torch.zeros(old["image"])
    images = [{"low": black, "high": black + 255, "pad": False}] if old["image"] else []
    layout = old["fields"], old.get("shapes", []), images, old["obs_size"]
    sizes = [*map(columns_of, *layout[:2])] or [unseen]  # format 1 hid at most one
    seen = len(old["fields"]) - (unseen > 0) - (unseen > sizes[-1])
    task = Task(*layout, (0, seen), (0, unseen), old["actions"])
    saved["agent"] = {k.replace(".encoder.", ".encoders.0."): x for k, x in saved["agent"].items()}
    saved["agent"] = Normaliser(0).state_dict(prefix="networks.obs_norm.") | saved["agent"]
    saved |= {"task": task._asdict(), "derived": ["update_epochs", "gae_lambda"]}
    return saved | {"format": FORMAT}


def write_checkpoint(checkpoint: Checkpoint, folder: Path) -> None:
    data = io.BytesIO()
    torch.save(checkpoint | {"fingerprint": fingerprint(checkpoint)}, data)
    write_atomically(folder / "checkpoint.pt", data.getvalue())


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


@contextmanager
def writing_to(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        fix = "free some space or choose another --run-dir"
        raise RunError(f"cannot write to {folder} ({error.strerror}): {fix}") from error


def choose_folder(args: Args, env_id: str, saved: Checkpoint) -> str:
    """The run's folder, which must not hold the work of another run."""
    source = args.evaluate or args.resume
    home = Path(source).expanduser() if source else None
    if home and home.is_file():  # a checkpoint under another name has no folder of its own
        home = home.parent if home.name == "checkpoint.pt" else None
    name = f"{env_id}__{args.exp_name or SCRIPT}__{args.seed}__{datetime.now():%Y%m%d-%H%M%S-%f}"
    name = re.sub("[/:]" if os.name == "nt" else "/", "-", name)
    folder = Path(args.run_dir or home or f"runs/{name}").expanduser()
    at_home = home and os.path.realpath(folder) == os.path.realpath(home)
    work = ["checkpoint.pt", "best/checkpoint.pt", "summary.json"]
    if not (args.evaluate or at_home) and any(os.path.exists(folder / x) for x in work):
        raise RunError(f"{folder} already holds a run: --resume it, or use another --run-dir")
    if at_home and "best_return" in saved and not args.evaluate:
        raise RunError(f"{folder} keeps a run's best policy: resume it into a new --run-dir")
    return str(folder)


def claim(folder: Path, step: int, cleanup: ExitStack) -> int:
    """Lock the folder. Returns its saved step, and refuses one that is neither `step` nor 0."""
    lock = filelock.FileLock(folder / ".lock", timeout=0)
    with writing_to(folder), suppress(filelock.Timeout):
        folder.mkdir(parents=True, exist_ok=True)
        cleanup.enter_context(lock)
    saved = read_checkpoint(folder)["global_step"] if (folder / "checkpoint.pt").exists() else 0
    if not lock.is_locked or saved not in (0, step):
        raise RunError(f"another run is using {folder}: stop it, or choose another --run-dir")
    return saved


# ---- Logs ----------------------------------------------------------------------------------------


class Report:
    """TensorBoard, and a progress bar or, off a terminal, plain lines. Rank 0 alone speaks."""

    def __init__(self, args: Settings, step: int, cleanup: ExitStack) -> None:
        self.args = args
        self.folder = Path(args.run_dir)
        self.speaks = ranks()[0] == 0
        layout = "{percentage:3.0f}%|{bar}| {remaining} left, {desc}"
        quiet = not (self.speaks and sys.stderr.isatty())
        self.bar = tqdm(total=args.total_timesteps, initial=step, disable=quiet, bar_format=layout)
        cleanup.callback(self.bar.close)
        self.tags = ["charts/episodic_return", "charts/episodic_length", "charts/success_rate"]
        self.tags += [f"info/{key}" for key in args.log_info]
        self.episodes = torch.zeros(2, len(self.tags), dtype=torch.float64)  # not yet logged
        self.latest: dict[str, float] = {}  # each tag's last value; a return goes once it is shown
        self.shown_at = -math.inf
        if self.speaks:
            with writing_to(self.folder):  # purging hides what a killed run logged after its save
                self.writer = SummaryWriter(str(self.folder), purge_step=step + 1)
                cleanup.callback(writing_to(self.folder)(self.writer.close))
                # Indented text is code to Markdown, so that a user's | or * stays as it is.
                text = "".join(f"    {name} = {x!r}\n" for name, x in asdict(args).items())
                self.writer.add_text("hyperparameters", text, step)

    def iteration(self, iteration: Iteration, pools: list[Envs], began: float) -> dict[str, float]:
        """Log and show an iteration that began at this time, and return all of its scalars."""
        mine = [(x.tally.release(), x.tally.knows_success, x.bootstrapped) for x in pools]
        episodes, knows_success, bootstrapped = zip(*sum(gather(mine), []), strict=True)
        scalars = iteration.scalars | self.episode_means(torch.stack(episodes), any(knows_success))
        batch = self.args.num_envs * self.args.num_steps
        now = time.perf_counter()
        scalars["charts/reward_per_step"] -= sum(bootstrapped) / batch
        scalars["charts/SPS"] = batch / (now - began)
        scalars["time/env"] = sum(envs.waited for envs in pools)
        scalars["time/policy"] = pools[-1].received_at - began - scalars["time/env"]
        scalars["time/update"] = now - pools[-1].received_at
        for envs in pools:
            envs.waited = envs.bootstrapped = 0
        with shared_errors():
            self.write(iteration.step, scalars, iteration.ratio)
        self.bar.update(iteration.step - self.bar.n)
        if now - self.shown_at > (10 if self.bar.disable else 1):
            self.status(f"step {iteration.step:,}, " * self.bar.disable + self.progress())
            self.shown_at = now
        return scalars

    def episode_means(self, released: Tensor, knows_success: bool) -> dict[str, float]:
        """Nothing until there is an episode for every eighth environment, and then their means."""
        sums, counts = self.episodes.add_(released.sum(0)).tolist()
        if counts[0] < self.args.num_envs / 8:
            return {}
        self.episodes.zero_()
        counts[2] *= knows_success
        return {tag: x / n for tag, x, n in zip(self.tags, sums, counts, strict=True) if n}

    def progress(self) -> str:
        """The speed and a new training return, or else the latest evaluation and the reward."""
        names = {"eval/episodic_return": "evaluation", "charts/reward_per_step": "reward/step"}
        if "charts/episodic_return" in self.latest:
            names = {"charts/episodic_return": "return", "charts/success_rate": "success"}
        words = [f"{names[tag]} {self.latest[tag]:.4g}" for tag in names if tag in self.latest]
        self.latest.pop("charts/episodic_return", None)
        return ", ".join([f"{tqdm.format_sizeof(self.latest['charts/SPS'])} steps/s", *words])

    def evaluation(self, step: int, scores: dict[str, Any]) -> dict[str, float]:
        """Print and log an evaluation, if there was one, and return its scalars."""
        if not scores:
            return {}
        scalars = {"eval/episodic_return": scores["eval_return_mean"]}
        line = f"return {scores['eval_return_mean']:.5g} ± {scores['eval_return_std']:.3g}"
        if scores["eval_success_rate"] is not None:
            scalars["eval/success_rate"] = scores["eval_success_rate"]
            line += f", success {scores['eval_success_rate']:.0%}"
        line += f" over {scores['eval_episodes']} episodes"
        if "eval_sampled_return_mean" in scores:
            line += f"; {scores['eval_sampled_return_mean']:.5g} with sampled actions"
        self.say(f"evaluation at step {step:,}: {line}")
        self.write(step, scalars)
        return scalars

    def write(self, step: int, scalars: dict[str, float], ratio: Tensor | None = None) -> None:
        self.latest |= scalars
        if not self.speaks:
            return
        values = [Summary.Value(tag=tag, simple_value=x) for tag, x in scalars.items()]
        if ratio is not None and len(ratio := ratio[ratio.isfinite()]):
            values += histogram("losses/ratio", ratio.double(), bins="sturges").value
        assert self.writer.file_writer
        with writing_to(self.folder):  # as one event, since each costs a checksum in Python
            self.writer.file_writer.add_summary(Summary(value=values), step)

    def say(self, line: str) -> None:
        if self.speaks:
            tqdm.write(line)
            sys.stdout.flush()

    def status(self, text: str) -> None:
        (self.say if self.bar.disable else self.bar.set_description_str)(text)

    def close(self, step: int, scores: dict[str, Any]) -> None:
        self.bar.close()
        self.evaluation(step, scores)
        for key in self.args.log_info:
            if "charts/episodic_length" in self.latest and f"info/{key}" not in self.latest:
                self.say(f"no episode ended with info[{key!r}]: check --log-info")


# ---- The command line ----------------------------------------------------------------------------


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


def tune_process() -> None:
    """Settings that speed up a whole process, which `train` therefore leaves to its caller."""
    # glibc would hand each minibatch's temporaries back to the kernel, and fault them in again.
    libc("mallopt", -1, 2**30)  # M_TRIM_THRESHOLD
    libc("mallopt", -4, 0)  # M_MMAP_MAX
    gc.set_threshold(100_000)  # loading the compiler makes millions of objects, and little garbage


def parse(words: list[str]) -> Args:
    """Parse the flags with tyro, except --env-kwargs, which may be repeated."""
    flags = [""]
    rest: list[str] = []
    pairs: list[str] = []
    for word in map(str.strip, words):
        if word.startswith("--"):
            flags.append(word[2:].partition("=")[0].replace("-", "_").removeprefix("no_"))
        if flags[-1] != "env_kwargs" or word == "-h":
            rest.append(word)
        else:
            pairs += word.split("=", 1)[1:] if word.startswith("--") else [word]
    config = [tyro.conf.OmitArgPrefixes]
    groups = asdict(tyro.cli(grouped_args(), args=rest, description=Args.__doc__, config=config))
    values = {name: x for group in groups.values() for name, x in group.items() if name in flags}
    return replace(Args(**values), env_kwargs=parse_pairs(pairs))


def grouped_args() -> Any:
    """`Args` as nested dataclasses, each of which gets a box in --help."""
    titles = {"env_id": "task", "adaptive_kl": "variant", "cuda": "speed", "seed": "run"}
    comments = dict(re.findall(r"(\w+): .*?  # (.*)", inspect.getsource(Args)))
    types = get_type_hints(Args, include_extras=True)
    groups: dict[str, list[Any]] = {}
    title = "PPO"
    for field in dataclasses.fields(Args):
        title = titles.get(field.name, title)  # a group goes on until the next one's first field
        hint = "" if field.default is None else None  # the comment says what None stands for
        about = tyro.conf.arg(help=comments.get(field.name), help_behavior_hint=hint)
        entry = field.name, Annotated[types[field.name], about], copy(field)
        groups.setdefault(title, []).append(entry)
    return make_dataclass("All", [(name, make_dataclass(name, x)) for name, x in groups.items()])


def parse_pairs(words: list[str]) -> dict[str, Any]:
    if len(words) % 2:
        raise RunError(f"--env-kwargs has no value for {words[-1]}: give KEY VALUE pairs")
    return dict(zip(words[::2], map(parse_value, words[1::2]), strict=True))


def parse_value(text: str) -> Any:
    """The value that a word on the command line stands for."""
    text = text.strip()
    with suppress(ValueError):
        return int(text)
    with suppress(ValueError):  # 1e3 is a whole number, and 1000.0 is not
        number = float(text)
        return int(number) if "e" in text.lower() and number.is_integer() else number
    for read in (ast.literal_eval, json.loads) if text.startswith(tuple("[({'\"")) else ():
        with suppress(ValueError, SyntaxError, TypeError):
            return read(text)
    words = dict(true=True, yes=True, on=True, false=False, no=False, off=False, none=None)
    return words.get(text.lower(), text)


if __name__ == "__main__":
    main()
