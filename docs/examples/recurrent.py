"""PPO with a memory, for tasks in which one observation does not tell the state.

    python docs/examples/recurrent.py --env-id CartPole-v1 --hide 1 3 --run-dir runs/blind

    agent = load_agent("runs/blind")    # this file's, not the script's
    action, state = agent(obs, state)   # state is None at an episode's start

Every flag of the task's script works too. While playing, the memory h leaves the network beside the
action, and comes back beside the next observation. While learning, a minibatch holds whole
sequences, along which h is computed again, so that gradients flow back in time.
"""
# The base classes come from whichever script suits the task, which mypy cannot follow.
# mypy: disable-error-code="name-defined"

import signal
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from copy import copy
from dataclasses import dataclass
from functools import partial
from math import ceil, inf
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import optree
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.vector import AutoresetMode, VectorEnv, VectorWrapper
from torch import Tensor, nn

import ppo_continuous
import ppo_discrete

SIZE = 64  # of h
SCRIPTS: dict[str, Any] = {"ppo_discrete": ppo_discrete, "ppo_continuous": ppo_continuous}
PLAIN = {ppo: (ppo.ActorCritic, ppo.Actions) for ppo in SCRIPTS.values()}

Info = dict[str, Any]
MakeEnvs = Callable[[int, int], VectorEnv]  # from num_envs and a seed


@dataclass(kw_only=True)
class Options:
    hide: tuple[int, ...] = ()  # columns of the observation to blank
    remember: bool = True  # if not, the memory is wiped at every step: the run to compare with
    num_steps: ppo_discrete.Count | None = 16  # in a sequence. No gradient reaches further back


@dataclass(kw_only=True)
class DiscreteArgs(Options, ppo_discrete.Args):
    """Train a policy with a memory. These are the flags for a task with discrete actions."""


@dataclass(kw_only=True)
class ContinuousArgs(Options, ppo_continuous.Args):
    """Train a policy with a memory. These are the flags for a task with continuous actions."""


# ---- The network ---------------------------------------------------------------------------------


class MinimalGRU(nn.Module):
    """h = keep·(h before) + (1 − keep)·candidate (arXiv:2410.01201).

    Neither `keep` nor `candidate` reads h, so a whole sequence takes one parallel scan.
    """

    def __init__(self, ppo: Any, inputs: int, remember: bool) -> None:
        super().__init__()
        self.remember = nn.Buffer(torch.tensor(remember))
        self.gates = ppo.mlp(inputs, SIZE)
        self.gates.append(ppo.layer(nn.Linear(SIZE, 2 * SIZE), gain=1))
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


def recurrent_networks(ppo: Any, hide: Sequence[int], remember: bool) -> Any:
    """The script's `ActorCritic`, with a memory in front of the actor and the critic."""
    plain, _ = PLAIN[ppo]

    class Recurrent(plain):  # type: ignore[misc, valid-type]
        """What the actor sees of a row ends with [first, h before], from `CarryMemory`."""

        steps = 1  # in each sequence of a minibatch

        def __init__(self, size: int, actions: Any, sizes: Any, encoders: Any, seen: slice) -> None:
            super().__init__(size, actions, sizes, encoders, seen)
            features = sum(encoder.features for encoder in encoders)
            # These count from the end, so they fit both the vector and the networks' inputs.
            self.end = seen.stop or 0
            self.first = self.end - SIZE - 1
            self.h = slice(self.first + 1, seen.stop)
            self.observed = slice(seen.start, self.first)
            columns = range(size + self.first)
            if not set(hide) <= set(columns):
                raise ppo.RunError(f"--hide counts from 0, and there are {len(columns)} columns")
            inputs = range(features + size)
            self.shown = nn.Buffer(torch.tensor([i - features not in hide for i in inputs]))
            self.memory = MinimalGRU(ppo, len(inputs[self.observed]), remember)

        def encode(self, obs: Tensor) -> Any:
            inputs, vector = super().encode(obs)
            inputs = inputs * self.shown
            learning = self.training and torch.is_grad_enabled()
            steps = self.steps if learning else 1
            parts = inputs[:, self.observed].float(), vector[:, self.first, None], vector[:, self.h]
            h = self.memory(*[x.unflatten(0, (steps, -1)) for x in parts]).flatten(0, 1)

            # The networks read the new h in place of the old, standardised in the same way.
            std = self.obs_norm.std[self.h]
            scaled = (h - self.obs_norm.mean[self.h]) / std.where(std > 0, inf)
            scaled = scaled.clamp(-10, 10).to(inputs.dtype)
            critic_only = inputs[:, inputs.shape[1] + self.end :]
            inputs = torch.cat([inputs[:, : self.h.start], scaled, critic_only], 1)
            return ppo.State(inputs, torch.cat([vector, h], 1))  # `Actions` takes h from its end

        @classmethod
        def minibatches(cls, rollout: Any, count: int) -> list[Tensor]:
            """Each has all the rows of some environments, in order of time."""
            cls.steps, envs = rollout.valid[:-1].shape
            device = rollout.obs.device
            count = min(count, envs)
            size = ceil(envs / count)
            shuffled = torch.randperm(size * count, device=device)
            rows = envs * torch.arange(cls.steps, device=device)[:, None] + shuffled
            rows = rows.where(shuffled < envs, cls.steps * envs)  # pad with a row that is not valid
            return [share.flatten() for share in rows.split(size, 1)]

    return Recurrent


class PolicyWithMemory:
    """The script's policy, with h appended to each action."""

    def __init__(self, policy: Any, h: Tensor) -> None:
        self.policy = policy
        self.h = h

    def sample(self) -> Tensor:
        return torch.cat([self.policy.sample(), self.h], 1)

    def most_likely(self) -> Tensor:
        return torch.cat([self.policy.most_likely(), self.h], 1)

    def log_prob(self, action: Tensor) -> Tensor:
        return self.policy.log_prob(action[:, :-SIZE])

    def entropy(self) -> Tensor:
        return self.policy.entropy()

    def penalty(self, args: Any) -> Tensor:
        return self.policy.penalty(args)


def recurrent_actions(ppo: Any) -> Any:
    """The script's `Actions`, which lets h pass through."""
    _, plain = PLAIN[ppo]

    class Actions(plain):  # type: ignore[misc, valid-type]
        def forward(self, outputs: Tensor, vector: Tensor) -> PolicyWithMemory:
            return PolicyWithMemory(super().forward(outputs, vector), vector[:, -SIZE:])

        def for_env(self, action: Tensor) -> Tensor:
            real = super().for_env(action[:, :-SIZE])
            return torch.cat([real.reshape(action.shape[0], -1), action[:, -SIZE:]], 1)

    return Actions


@contextmanager
def memory_in(ppo: Any, hide: Sequence[int] = (), remember: bool = True) -> Iterator[None]:
    """Replace three parts of the script for a while. A saved network brings its own options."""
    networks = recurrent_networks(ppo, hide, remember)
    parts = {
        "ActorCritic": networks,
        "Actions": recurrent_actions(ppo),
        "shuffled_minibatches": networks.minibatches,
    }
    with ExitStack() as restore:
        for name, part in parts.items():
            restore.callback(setattr, ppo, name, getattr(ppo, name))
            setattr(ppo, name, part)
        yield


# ---- The environments ----------------------------------------------------------------------------


class CarryMemory(VectorWrapper):
    """Takes h off each action, and puts [first, h] beside the observation that follows.

    The action space stays the task's own, since the script builds the policy from it.
    """

    def __init__(self, env: VectorEnv) -> None:
        super().__init__(env)
        memory = Box(-inf, inf, (1 + SIZE,))
        parts = [("observation", env.single_observation_space), ("memory", memory)]
        self.single_observation_space = Dict(parts)  # as pairs, which keep their order
        self.fresh = np.eye(1, 1 + SIZE, dtype=np.float32)  # first = 1 and h = 0

    def reset(self, **options: Any) -> tuple[Info, Info]:
        obs, info = self.env.reset(**options)
        if any(isinstance(part, Tensor) for part in optree.tree_leaves(obs)):
            raise ppo_discrete.RunError("the observations are tensors: give NumPy arrays")
        self.ends = Ends(self.env)
        return {"observation": obs, "memory": self.fresh.repeat(self.num_envs, 0)}, info

    def step(self, actions: np.ndarray) -> tuple[Any, ...]:
        space = self.single_action_space
        real = actions[:, :-SIZE].reshape(-1, *space.shape).astype(space.dtype)
        obs, reward, terminated, truncated, info = self.env.step(real)
        kept = np.zeros((self.num_envs, 1 + SIZE), np.float32)
        kept[:, 1:] = actions[:, -SIZE:]
        if "final_obs" in info:  # a time limit needs its value, and so the memory that led to it
            info = info | {"final_obs": beside(info["final_obs"], kept)}
        first = self.ends.begun(terminated, truncated)
        memory = np.where(first[:, None], self.fresh, kept)
        return {"observation": obs, "memory": memory}, reward, terminated, truncated, info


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

# A script sizes a run by the task's family only if it builds the environments itself. In these
# families of envpool, its 1024 environments would take over 2 GB.
FEWER_ENVS = {"dmc": 128, "metaworld": 64, "robotics": 64, "gfootball": 32}
FEWER_ENVS |= dict.fromkeys(["locomotion", "mjlab", "myosuite", "playground"], 16)


def train(
    args: DiscreteArgs | ContinuousArgs,
    make_envs: MakeEnvs | None = None,
    on_iteration: Callable[[dict[str, float]], object] | None = None,
) -> Info:
    """The script's `train`, with a memory. `make_envs` must build NumPy environments."""
    ppo: Any = ppo_continuous if isinstance(args, ContinuousArgs) else ppo_discrete
    with opened(args) as args:
        with memory_in(ppo):
            asked, saved = ppo.recall(args)
        if saved:
            args.hide, args.remember = saved_options(ppo, asked, saved["args"])
        if make_envs:
            training = evaluating = make_envs
        else:
            training, evaluating = builders(ppo, args, asked)
        with memory_in(ppo, asked.hide, asked.remember):
            return ppo.train(args, carrying(training), on_iteration, carrying(evaluating))


def carrying(make_envs: MakeEnvs) -> MakeEnvs:
    return lambda num_envs, seed: CarryMemory(make_envs(num_envs, seed))


def saved_options(ppo: Any, asked: Any, saved: Info) -> tuple[tuple[int, ...], bool]:
    """A saved network keeps its --hide and --no-remember, so refuse others."""
    other_columns = asked.hide and set(asked.hide) != set(saved["hide"])
    unnamed = asked.init_from and asked.remember
    if other_columns or (asked.remember != saved["remember"] and not unnamed):
        raise ppo.RunError("the saved run has another --hide or --no-remember: drop them")
    return saved["hide"], saved["remember"]


def builders(ppo: Any, args: Any, asked: Any) -> tuple[MakeEnvs, MakeEnvs]:
    """The task's environments, for training and for evaluation. Completes `args` for that task."""
    default = "Pendulum-v1" if ppo is ppo_continuous else "CartPole-v1"
    args.env_id = asked.env_id = asked.env_id or default
    if not (asked.num_envs or asked.resume or asked.evaluate or ":" in asked.env_id):
        ppo.build_envs(asked, 1, 0).close()  # the script must be the one that imports envpool
        from envpool.registration import registry

        family = registry.specs[asked.env_id][0].rpartition(".")[2]
        args.num_envs = FEWER_ENVS.get(family)
    film = {"render_mode": "rgb_array"} if asked.capture_video else {}
    return partial(ppo.build_envs, asked, stagger=True), partial(ppo.build_envs, asked, **film)


# ---- Using a trained agent -----------------------------------------------------------------------


def load_agent(run_dir: str | Path) -> "Agent":
    """The agent saved in a run's folder, or in a checkpoint, on the CPU."""
    with opened(DiscreteArgs(evaluate=str(run_dir))) as args:
        ppo = SCRIPTS[peek(args.evaluate).get("script", "ppo_discrete")]
        with memory_in(ppo):
            return Agent(ppo, ppo.load_agent(args.evaluate)).eval()


class Agent(nn.Module):
    """`action, state = agent(obs, state)`, for one observation or a batch of them.

    A state of None or of zeros begins an episode, so `state[rows] = 0` wipes those rows alone.
    """

    state_size = 1 + SIZE  # whether the episode has begun, then h

    def __init__(self, ppo: Any, inner: Any) -> None:
        super().__init__()
        self.inner = inner  # the script's agent, which takes what `CarryMemory` gives
        self.error = ppo.RunError
        task = inner.task
        # A mask from `info` stands beside the whole observation, and so beside the memory too.
        self.mask_apart = any(keys == ["action_mask"] for keys, _ in task.fields)
        self.keys, _ = task.fields[task.seen[0]]  # of one part, whose shape tells a batch
        self.shape = tuple(task.shapes[task.seen[0]])
        actions = inner.networks.actor.actions
        like = actions.low if ppo is ppo_continuous else actions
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


# ---- Saved runs and the command line -------------------------------------------------------------


@contextmanager
def opened(given: Any) -> Iterator[Any]:
    """A copy of the settings, in which a saved run is one with a memory, in today's layout."""
    args = copy(given)
    with TemporaryDirectory() as spare:
        for flag in ["evaluate", "resume", "init_from"]:
            source = getattr(args, flag)
            saved = peek(source)
            if saved and "networks.memory.remember" not in saved["agent"]:
                if "networks.remember" not in saved["agent"]:
                    ppo = SCRIPTS[saved["script"]]
                    raise ppo.RunError(f"{source} has no memory: open it with {saved['script']}.py")
                from recurrent_upgrade import redirect  # only format 3 needs that file

                redirect(args, flag, checkpoint_in(source), Path(spare))
        yield args


def checkpoint_in(source: str | Path) -> Path:
    path = Path(source).expanduser()
    return path if path.is_file() else path / "checkpoint.pt"


def peek(source: str | None) -> Info:
    """A run's checkpoint, or {} if it has none that can be read. The script will then say why."""
    if not source:
        return {}
    try:
        saved = torch.load(checkpoint_in(source), map_location="cpu", weights_only=True)
        return saved if saved["script"] in SCRIPTS and saved["agent"] else {}
    except Exception:  # damaged bytes can raise almost anything
        return {}


def parse(
    words: Sequence[str], discrete: Any = DiscreteArgs, continuous: Any = ContinuousArgs
) -> Any:
    """The settings for the script that saved the named run, or else for the task's actions."""
    # The continuous script has every flag that the other has, so it can read which task is meant.
    draft = ppo_continuous.parse([x for x in words if x not in ("-h", "--help")], continuous)
    if saved := peek(draft.evaluate) or peek(draft.resume) or peek(draft.init_from):
        is_continuous = saved["script"] == "ppo_continuous"
    elif draft.env_id:
        with closing(ppo_continuous.build_envs(draft, 1, 0)) as env:
            space = env.single_action_space
        is_continuous = isinstance(space, Box) and space.dtype.kind == "f"
    else:
        is_continuous = False
    if is_continuous:
        return ppo_continuous.parse(words, continuous)
    return ppo_discrete.parse(words, discrete)


@contextmanager
def command_line() -> Iterator[None]:
    """As in the scripts, bad input ends the program with one line, and Ctrl-C with none."""
    ppo_discrete.tune_process()
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would ignore it
    try:
        yield
    except (ppo_discrete.RunError, ppo_continuous.RunError) as error:
        sys.exit(f"error: {error}")
    except BrokenPipeError:
        sys.exit("error: a pipe was closed: go on with --resume, since the run was saved")
    except KeyboardInterrupt:
        sys.exit(130)


if __name__ == "__main__":
    with command_line():
        train(parse(sys.argv[1:]))
