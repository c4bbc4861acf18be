"""PPO with a memory, for tasks in which one observation does not tell the state.

    python docs/examples/recurrent.py --env-id CartPole-v1 --hide 1 3 --run-dir runs/blind

    agent = load_agent("runs/blind")    # this file's, not the runner's
    action, state = agent(obs, state)   # state is None at an episode's start

The flags of ppo-discrete or ppo-continuous work too. While playing, the memory h leaves the network
beside the action, and comes back beside the next observation. While learning, a minibatch holds
whole sequences, along which h is computed again, so that gradients flow back in time.
"""

import copy
import math
import sys
from collections.abc import Callable, Sequence
from contextlib import closing
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from torch import Tensor, nn

import ppo_continuous
import ppo_discrete
import ppo_runner.continuous
import ppo_runner.discrete
from ppo_runner.cli import command_line
from ppo_runner.extension import ScriptClass, extended
from ppo_runner.teams import Games

SIZE = 64  # of h

Info = dict[str, Any]
MakeEnvs = Callable[[int, int], VectorEnv]  # from num_envs and a seed


@dataclass(kw_only=True)
class Options:
    hide: tuple[int, ...] = ()  # columns of the observation to blank
    remember: bool = True  # if not, the memory is wiped at every step: the run to compare with
    num_steps: int | None = 16  # in a sequence. No gradient reaches further back


@dataclass(kw_only=True)
class DiscreteArgs(Options, ppo_runner.discrete.Args):
    """Train a policy with a memory. These are the flags for a task with discrete actions."""


@dataclass(kw_only=True)
class ContinuousArgs(Options, ppo_runner.continuous.Args):
    """Train a policy with a memory. These are the flags for a task with continuous actions."""


class RecurrentRunner(ppo_runner.Runner):
    """Passes the script three parts with a memory: the networks, the actions and the environments.

    Each must suit either script. So it derives from the placeholder `ScriptClass`, and `extended`
    puts the real base class in its place.
    """

    def build_networks(self, args: Any, task: Any) -> Any:
        kind = extended(RecurrentNetworks, self.script.ActorCritic, self.script, self.module)
        return kind(args, task, self.Actions(task.actions), task.visible())

    @property
    def Actions(self) -> Any:
        return extended(ActionsWithMemory, super().Actions, self.script, self.module)

    @property
    def Envs(self) -> Any:
        return extended(EnvsWithMemory, super().Envs, self.script, self.module)

    def restore_agent(self, checkpoint: Info) -> Any:
        self.require_memory(checkpoint)
        return super().restore_agent(checkpoint)

    def require_memory(self, checkpoint: Info) -> None:
        if "remember" not in checkpoint["args"]:
            command = "ppo-discrete" if self.is_discrete else "ppo-continuous"
            raise self.script.RunError(f"the saved run has no memory: open it with {command}")


DISCRETE = RecurrentRunner(ppo_discrete, __name__)
CONTINUOUS = RecurrentRunner(ppo_continuous, __name__)


# ---- The network ---------------------------------------------------------------------------------


class MinimalGRU(nn.Module):
    """h = keep·(h before) + (1 − keep)·candidate (arXiv:2410.01201).

    Neither `keep` nor `candidate` reads h, so a whole sequence takes one parallel scan.
    """

    def __init__(self, script: Any, inputs: int, remember: bool) -> None:
        super().__init__()
        self.remember = nn.Buffer(torch.tensor(remember))
        self.gates = script.mlp(inputs, SIZE)
        self.gates.append(script.initialised(nn.Linear(SIZE, 2 * SIZE), gain=1))
        # At the start, the units remember for anything from one step to about twenty.
        self.gates[-1].bias.data[:SIZE] = torch.linspace(-3, 3, SIZE)

    def forward(self, x: Tensor, first: Tensor, before: Tensor) -> Tensor:
        """Each is (steps, envs, columns). `first` is 1 where an episode begins."""
        gate, candidate = self.gates(x).chunk(2, 2)
        keep = gate.sigmoid() * (1 - first) * self.remember
        new = (1 - keep) * candidate
        start = keep[:1] * before[:1] + new[:1]  # only the first step needs the h that was stored
        return scan(keep, torch.cat([start, new[1:]]))


def scan(keep: Tensor, new: Tensor) -> Tensor:
    """h[t] = keep[t]·h[t−1] + new[t], with h[0] = new[0], for all t in log₂(steps) passes."""
    span = 1
    while span < len(new):  # each entry already sums up `span` steps; join it to those before
        new = torch.cat([new[:span], new[span:] + keep[span:] * new[:-span]])
        keep = torch.cat([keep[:span], keep[span:] * keep[:-span]])
        span *= 2
    return new


class RecurrentNetworks(ScriptClass):
    """The script's `ActorCritic`, with a memory in front of the actor and the critic.

    What the actor sees of a row ends with [first, h before], from `CarryMemory`.
    """

    def __init__(self, args: Any, task: Any, actions: Any, visible: slice) -> None:
        super().__init__(args, task, actions, visible)
        self.sequence_length = args.num_steps
        # These count from the end, so they fit both the vector and the networks' features.
        self.end = visible.stop or 0
        self.first = self.end - SIZE - 1
        self.h = slice(self.first + 1, visible.stop)
        self.observed = slice(visible.start, self.first)

        columns = task.vector_size + self.first
        if not set(args.hide) <= set(range(columns)):
            raise self.script.RunError(f"--hide counts from 0, and there are {columns} columns")
        from_images = sum(encoder.features for encoder in self.encoders)
        features = range(from_images + task.vector_size)
        self.shown = nn.Buffer(torch.tensor([i - from_images not in args.hide for i in features]))
        self.memory = MinimalGRU(self.script, len(features[self.observed]), args.remember)

    def encode(self, obs: Tensor) -> Any:
        state = super().encode(obs)
        features = state.features * self.shown
        vector = state.vector
        # Only learning needs gradients, and its rows are sequences. Acting takes a single step.
        is_learning = self.training and torch.is_grad_enabled()
        steps = self.sequence_length if is_learning else 1
        parts = features[:, self.observed].float(), vector[:, self.first, None], vector[:, self.h]
        h = self.memory(*[x.unflatten(0, (steps, -1)) for x in parts]).flatten(0, 1)

        # The networks read the new h in place of the old, standardised in the same way.
        std = self.obs_norm.std[self.h]
        scaled = (h - self.obs_norm.mean[self.h]) / torch.where(std > 0, std, math.inf)
        scaled = scaled.clamp(-10, 10).to(features.dtype)
        critic_only = features[:, features.shape[1] + self.end :]
        features = torch.cat([features[:, : self.h.start], scaled, critic_only], dim=1)
        # `ActionsWithMemory` takes h from the vector's end.
        return self.script.State(features, torch.cat([vector, h], dim=1))

    def shuffled_minibatches(self, rollout: Any, count: int) -> list[Tensor]:
        """Each has all the rows of some environments, in order of time."""
        steps, envs = rollout.valid[:-1].shape
        count = min(count, envs)
        size = math.ceil(envs / count)
        shuffled = torch.randperm(size * count, device=self.device)
        rows = envs * torch.arange(steps, device=self.device)[:, None] + shuffled
        rows = torch.where(shuffled < envs, rows, steps * envs)  # pad with a row that is not valid
        return [share.flatten() for share in rows.split(size, dim=1)]


class ActionsWithMemory(ScriptClass):
    """The runner's `Actions`, which lets h pass through."""

    def forward(self, outputs: Tensor, state: Any) -> "PolicyWithMemory":
        policy = super().forward(outputs, state)
        return PolicyWithMemory(policy, state.vector[:, -SIZE:], self.without_memory)

    def for_env(self, action: Tensor) -> Tensor:
        return with_memory(super().for_env(self.without_memory(action)), action[:, -SIZE:])

    def without_memory(self, action: Tensor) -> Tensor:
        """The action as the plain policy drew it. A single softmax draws one number, not a row."""
        is_one_softmax = self.script.SCRIPT == "ppo_discrete" and len(self.choices) == 1
        return action[:, 0] if is_one_softmax else action[:, :-SIZE]


def with_memory(action: Tensor, h: Tensor) -> Tensor:
    return torch.cat([action.reshape(h.shape[0], -1), h], dim=1)


class PolicyWithMemory:
    """The script's policy, with h appended to each action."""

    def __init__(self, policy: Any, h: Tensor, without_memory: Callable[[Tensor], Tensor]) -> None:
        self.policy = policy
        self.h = h
        self.without_memory = without_memory

    def sample(self) -> Tensor:
        return with_memory(self.policy.sample(), self.h)

    def deterministic(self) -> Tensor:
        return with_memory(self.policy.deterministic(), self.h)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.policy.log_prob(self.without_memory(action))

    def entropy(self) -> Tensor:
        return self.policy.entropy()

    def penalty(self, args: Any) -> Tensor:
        return self.policy.penalty(args)


# ---- The environments ----------------------------------------------------------------------------


class EnvsWithMemory(ScriptClass):
    """The runner's `Envs`, which wraps whatever environments it is given in `CarryMemory`."""

    def __init__(self, make_envs: MakeEnvs, *arguments: Any, **options: Any) -> None:
        if not callable(make_envs):
            raise self.script.RunError(
                "the environments are built: give a function that builds them"
            )

        def make_wrapped(num_envs: int, seed: int) -> CarryMemory:
            env = make_envs(num_envs, seed)
            if isinstance(env, Games):
                raise self.script.RunError("a team cannot have a memory: train it without one")
            return CarryMemory(env)

        super().__init__(make_wrapped, *arguments, **options)

    def reset(self, seed: int) -> tuple[Any, Info]:
        obs, info = super().reset(seed)
        if self.device is not None:
            raise self.script.RunError("the observations are tensors: give NumPy arrays")
        return obs, info

    def send(self, action: Tensor) -> None:
        super().send(action.clone())  # h must outlast the other pool's turn to act
        if isinstance(self.env.env, self.script.EnvPool):
            self.env.send(self.action)


class CarryMemory(VectorWrapper):
    """Takes h off each action, and puts [first, h] beside the observation that follows.

    The action space stays the task's own, since the script builds the policy from it.
    """

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        memory = Box(-math.inf, math.inf, (1 + SIZE,))
        parts = [("observation", env.single_observation_space), ("memory", memory)]
        self.single_observation_space = Dict(parts)  # as pairs, which keep their order
        self.fresh = np.eye(1, 1 + SIZE, dtype=np.float32)  # first = 1 and h = 0
        self.was_sent = False  # whether `send` has begun the next step

    def reset(self, **options: Any) -> tuple[Info, Info]:
        obs, info = self.env.reset(**options)
        self.ends = Ends(self.env)
        return {"observation": obs, "memory": self.fresh.repeat(self.num_envs, 0)}, info

    def send(self, actions: np.ndarray) -> None:
        """Let envpool begin a step while the caller works. `step` then waits for its end."""
        self.env.send(self.without_memory(actions))
        self.was_sent = True

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        result = self.env.recv() if self.was_sent else self.env.step(self.without_memory(actions))
        self.was_sent = False
        obs, reward, terminated, truncated, info = result
        kept = np.zeros((self.num_envs, 1 + SIZE), np.float32)
        kept[:, 1:] = actions[:, -SIZE:]
        if "final_obs" in info:  # a time limit needs its value, and so the memory that led to it
            info = info | {"final_obs": beside(info["final_obs"], kept)}
        first = self.ends.begun(terminated, truncated)
        memory = np.where(first[:, None], self.fresh, kept)
        return {"observation": obs, "memory": memory}, reward, terminated, truncated, info

    def without_memory(self, actions: np.ndarray) -> np.ndarray:
        space = self.single_action_space
        return actions[:, :-SIZE].reshape(-1, *space.shape).astype(space.dtype)


def beside(final: Any, memory: np.ndarray) -> Any:
    """Final observations come as a batch, or as an array of objects with None for the others."""
    if not (isinstance(final, np.ndarray) and final.dtype == object):
        return {"observation": final, "memory": memory}
    pairs = zip(final, memory, strict=True)
    return np.array([None if x is None else {"observation": x, "memory": m} for x, m in pairs])


class Ends:
    """Follows a vector environment's end flags, to tell which observations begin an episode."""

    def __init__(self, env: VectorEnv) -> None:
        mode = getattr(env.unwrapped, "autoreset_mode", env.metadata.get("autoreset_mode"))
        self.same_step = mode in (AutoresetMode.SAME_STEP, "SameStep")
        self.resetting = np.zeros(env.num_envs, bool)

    def begun(self, terminated: np.ndarray, truncated: np.ndarray) -> np.ndarray:
        ended = np.logical_or(terminated, truncated)
        if self.same_step:
            return ended
        first = self.resetting  # this step was spent on a reset, so its own flags mean nothing
        self.resetting = ended & ~first
        return first


# ---- Training ------------------------------------------------------------------------------------


def train(
    args: DiscreteArgs | ContinuousArgs,
    make_envs: MakeEnvs | None = None,
    on_iteration: Callable[[dict[str, float]], object] | None = None,
) -> Info:
    """The runner's `train`, with a memory. `make_envs` must build NumPy environments."""
    runner = CONTINUOUS if isinstance(args, ContinuousArgs) else DISCRETE
    asked, saved = runner.recall(args)
    if saved:
        runner.require_memory(saved)
        check_options(runner, asked, saved["args"])
        args = copy.copy(args)
        args.hide = saved["args"]["hide"]
        args.remember = saved["args"]["remember"]
    return runner.train(args, make_envs, on_iteration)


def check_options(runner: RecurrentRunner, asked: Any, saved: Info) -> None:
    """A saved network keeps its --hide and --no-remember, so refuse others."""
    other_columns = asked.hide and set(asked.hide) != set(saved["hide"])
    is_unnamed = asked.init_from and asked.remember
    if other_columns or (asked.remember != saved["remember"] and not is_unnamed):
        raise runner.script.RunError("the saved run has another --hide or --no-remember: drop them")


# ---- Using a trained agent -----------------------------------------------------------------------


def load_agent(run_dir: str | Path) -> "Agent":
    """The agent saved in a run's folder, or in a checkpoint, on the CPU."""
    runner = runner_that_saved(run_dir) or DISCRETE
    return Agent(runner, runner.load_agent(run_dir)).eval()


class Agent(nn.Module):
    """`action, state = agent(obs, state)`, for one observation or a batch of them.

    A state of None or of zeros begins an episode, so `state[rows] = 0` wipes those rows alone.
    """

    state_size = 1 + SIZE  # whether the episode has begun, then h

    def __init__(self, runner: RecurrentRunner, inner: Any) -> None:
        super().__init__()
        self.inner = inner  # the runner's agent, which takes what `CarryMemory` gives
        self.error = runner.script.RunError
        task = inner.task
        # A mask from `info` stands beside the whole observation, and so beside the memory too.
        self.mask_apart = any(keys == ["action_mask"] for keys, _ in task.fields)
        self.keys, _ = task.fields[task.seen[0]]  # of one part, whose shape tells a batch
        self.shape = tuple(task.shapes[task.seen[0]])
        actions = inner.networks.actor.actions
        like = actions if runner.is_discrete else actions.low
        self.action_shape = tuple(like.shape)
        self.action_dtype = like.dtype

    def forward(self, obs: Any, state: Any, sample: bool = False) -> tuple[Tensor, Tensor]:
        """The most likely action, ready for the environment, and the state for the next step."""
        part = self.one_part(obs)
        batch = np.shape(part)[: np.ndim(part) - len(self.shape)]
        shape = (*batch, self.state_size)
        state = torch.zeros(shape) if state is None else torch.as_tensor(state)
        if state.shape != shape:
            raise self.error(f"the state has shape {tuple(state.shape)}: give {shape}, or None")
        memory: Any = torch.cat([1 - state[..., :1], state[..., 1:]], -1)
        if not isinstance(part, Tensor):
            memory = memory.numpy(force=True)
        joined = self.inner(self.nested(obs, memory), sample=sample)
        action = joined[..., :-SIZE].reshape((*batch, *self.action_shape))
        state = nn.functional.pad(joined[..., -SIZE:].float(), (1, 0), value=1)
        return action.to(self.action_dtype), state

    def sample(self, obs: Any, state: Any) -> tuple[Tensor, Tensor]:
        """An action drawn from the policy, and the state for the next step."""
        return self(obs, state, sample=True)

    def nested(self, obs: Any, memory: Any) -> Info:
        if self.mask_apart:
            inner = {"observation": obs["observation"], "memory": memory}
            return {"observation": inner, "action_mask": obs["action_mask"]}
        return {"observation": obs, "memory": memory}

    def one_part(self, obs: Any) -> Any:
        try:
            part: Any = self.nested(obs, None)
            for key in self.keys:
                part = part[key]
        except (LookupError, TypeError) as error:
            form = '{"observation": obs, "action_mask": mask}' if self.mask_apart else "all of it"
            raise self.error(f"the observation lacks a part ({error}): give {form}") from None
        if self.shape not in (np.shape(part), np.shape(part)[1:]):
            found = tuple(np.shape(part))
            raise self.error(f"an observation has shape {found}: give {self.shape}, or a batch")
        return part


# ---- The command line ----------------------------------------------------------------------------


def parse(
    words: Sequence[str], discrete: Any = DiscreteArgs, continuous: Any = ContinuousArgs
) -> Any:
    """The settings for the script that saved the named run, or else for the task's actions."""
    # The continuous script has every flag that the other has, so it can read which task is meant.
    draft = CONTINUOUS.parse([x for x in words if x not in ("-h", "--help")], continuous)
    runner = None
    for source in draft.evaluate, draft.resume, draft.init_from:
        if source and not runner:
            runner = runner_that_saved(source)
    if not runner and draft.env_id:
        with closing(CONTINUOUS.build_envs(draft, 1, 0)) as env:
            space = env.single_action_space
        if isinstance(space, Box) and space.dtype.kind == "f":
            runner = CONTINUOUS
    if runner is CONTINUOUS:
        return CONTINUOUS.parse(words, continuous)
    return DISCRETE.parse(words, discrete)


def runner_that_saved(source: str | Path) -> RecurrentRunner | None:
    """The runner for a saved run's script, or None if it cannot be read. Opening it says why."""
    try:
        path = ppo_discrete.checkpoint_in(source)
        script = torch.load(path, map_location="cpu", weights_only=True)["script"]
    except Exception:  # damaged bytes can raise almost anything
        return None
    return CONTINUOUS if script == "ppo_continuous" else DISCRETE


if __name__ == "__main__":
    with command_line(DISCRETE, CONTINUOUS):
        train(parse(sys.argv[1:]))
