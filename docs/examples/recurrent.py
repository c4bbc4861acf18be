"""PPO with a memory, for tasks in which one observation does not tell the state.

    python docs/examples/recurrent.py --env-id CartPole-v1 --hide 1 3    # without its velocities
    python docs/examples/recurrent.py --env-id Pendulum-v1 --hide 2
    python docs/examples/recurrent.py --env-id MiniGrid-MemoryS7-v0

Memory changes two things. While playing, a state h is appended to each observation. While learning,
a minibatch holds whole sequences, along which h is computed again, so that gradients flow back in
time. The rest is the scripts' own: environments, rollout, advantages, loss, optimiser and logs.
"""

import dataclasses
import io
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from types import ModuleType
from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro
from torch import Tensor, nn

import ppo_continuous
import ppo_discrete


@dataclasses.dataclass
class Options:
    """Train a recurrent policy. All that is not here has the default of the task's script."""

    env_id: str = "CartPole-v1"  # an envpool task, or module:Name-v0 for a Gymnasium one
    hide: tuple[int, ...] = ()  # columns of the observation to blank
    remember: bool = True  # if not, the memory is wiped at every step: the run to compare with
    total_timesteps: float = 1e6
    num_envs: int = 1024
    num_steps: int = 16  # also how far back in time a gradient reaches
    num_minibatches: int = 16  # must divide num_envs
    learning_rate: float | None = None
    seed: int = 1
    compile: bool = True
    eval_episodes: int = 100
    eval_every: float | None = None  # steps between evaluations. None: only at the end
    run_dir: str | None = None  # the run's folder. None: a new one under runs/


MEMORY_SIZE = 64


def scan(keep: Tensor, new: Tensor) -> Tensor:
    """h[t] = keep[t]·h[t−1] + new[t], with h[0] = new[0], for all t in log₂(steps) passes."""
    span = 1
    while span < len(new):  # each entry already sums up `span` steps; join it to those before
        new = torch.cat([new[:span], new[span:] + keep[span:] * new[:-span]])
        keep = torch.cat([keep[:span], keep[span:] * keep[:-span]])
        span *= 2
    return new


class Recurrent(nn.Module):
    """A minimal GRU (arXiv:2410.01201) in front of the script's actor and critic.

    They read rows of [observation, first, h], where `first` is 1 at an episode's first step, and h
    is the memory once it has read that observation.
    """

    def __init__(self, ppo: ModuleType, task: Any, args: Any) -> None:
        super().__init__()
        self.task = task
        self.steps = args.num_steps
        self.seen = task.actor_size  # columns that only a critic may see are left out
        actions = ppo.Agent(task, args.hidden_sizes).networks.actions
        self.networks = ppo.ActorCritic(self.seen + 1 + MEMORY_SIZE, actions, args.hidden_sizes)
        self.value_norm = self.networks.value_norm  # where `learn` looks for it
        self.features = ppo.mlp(self.seen, MEMORY_SIZE)
        self.gates = ppo.layer(nn.Linear(MEMORY_SIZE, 2 * MEMORY_SIZE), gain=1)
        # At the start, the units remember for anything from one step to about twenty.
        self.gates.bias.data[:MEMORY_SIZE] = torch.linspace(-3, 3, MEMORY_SIZE)

    def read(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """How much of h to keep, and what to add. Neither depends on h, which allows `scan`."""
        x = self.networks.obs_norm(rows)[..., : self.seen].clamp(-10, 10)
        gate, candidate = self.gates(self.features(x)).chunk(2, -1)
        keep = gate.sigmoid() * (1 - rows[..., self.seen, None])  # a new episode keeps nothing
        return keep, (1 - keep) * candidate

    def step(self, obs: Tensor, first: Tensor, before: Tensor) -> Tensor:
        """The rows that follow the rows `before`."""
        h = before[:, -MEMORY_SIZE:].where(first == 0, 0)  # a final observation may have left NaN
        keep, new = self.read(torch.cat([obs, first, h], 1))
        return torch.cat([obs, first, keep * h + new], 1)

    def forward(self, rows: Tensor) -> tuple[Any, Tensor]:
        """π and V for the rows of some environments' whole rollout, in order of time."""
        rows = rows.unflatten(0, (self.steps, -1))
        keep, new = self.read(rows)
        # Start from the h that the rollout started from. It holds all that came before.
        h = scan(keep, torch.cat([rows[:1, :, -MEMORY_SIZE:], new[1:]]))
        return self.networks(torch.cat([rows[..., :-MEMORY_SIZE], h], 2).flatten(0, 1))


class Remembering:
    """The script's `Envs`, whose observations become rows for `Recurrent`."""

    def __init__(self, envs: Any, agent: Recurrent, options: Options, step: Callable) -> None:
        self.envs = envs
        self.options = options
        self.seen = agent.seen
        self.step = step  # the agent's, perhaps compiled
        self.rows = agent.value_norm.mean.new_zeros(len(envs.obs), agent.networks.obs_size)
        self.observe(first=np.ones(len(envs.obs)))

    def __getattr__(self, name: str) -> Any:
        return getattr(self.envs, name)

    @torch.no_grad()
    def observe(self, first: np.ndarray) -> None:
        obs = self.rows.new_tensor(self.envs.obs[:, : self.seen])
        obs[:, list(self.options.hide)] = 0
        first = np.logical_or(first, not self.options.remember)
        self.rows = self.step(obs, self.rows.new_tensor(first[:, None]), self.rows)
        self.obs = self.rows.numpy(force=True)

    def reset(self) -> tuple[np.ndarray, dict[str, Any]]:
        return self.obs, {}

    def recv(self) -> tuple[Any, ...]:
        # The step after an end or a cut is spent on a reset, and returns the next episode's first
        # observation. The final observation before it keeps the memory, since its V is needed.
        first = self.envs.resetting
        _, *outcomes = self.envs.recv()
        self.observe(first)
        return self.obs, *outcomes


@torch.no_grad()
def iterate(
    ppo: ModuleType, args: Any, agent: Recurrent, pools: list[Remembering], fast: Callable
) -> Iterator[Any]:
    """The script's `ppo`, but its update shuffles environments."""
    networks = agent.networks
    optimizer = ppo.Optimizer(agent, muon=True)
    rollout, groups = ppo.allocate(networks, pools, args.num_steps)
    table = rollout.flat()
    device = rollout.obs.device
    args = ppo.TensorArgs(args, device)
    starts = args.num_envs * torch.arange(args.num_steps, device=device)  # each step's first row
    batch = args.num_envs * args.num_steps
    factor = 1.0
    for step in range(0, args.total_timesteps, batch):
        args.progress = step / args.total_timesteps
        rate = ppo.annealed(args.learning_rate, step, args) * factor
        optimizer.learning_rate.fill_(rate)
        ppo.collect(networks, groups, rollout, fast)
        ppo.estimate_advantages(rollout, args)
        ppo.update_value_normaliser(networks, rollout)
        for _ in range(args.update_epochs):
            order = torch.randperm(args.num_envs, device=device).chunk(args.num_minibatches)
            minibatches = [(starts[:, None] + envs).flatten() for envs in order]
            logs = [fast(ppo.learn)(agent, optimizer, table, rows, args) for rows in minibatches]
        ppo.update_obs_normaliser(networks, rollout)
        scalars = ppo.as_scalars(
            ppo.mean_of_logs(logs, rollout.valid), ppo.rollout_stats(rollout), rate
        )
        factor = ppo.adapt_to_kl(factor, scalars["losses/approx_kl"], step, args)
        yield ppo.Iteration(step + batch, factor, scalars, logs[-1].ratio, rollout)


def evaluate(ppo: ModuleType, args: Any, agent: Recurrent, options: Options) -> dict[str, Any]:
    """Score the most likely actions, with one fresh environment for each episode."""
    count = options.eval_episodes
    with ppo.seeded(args.seed, 0) as seed, ppo.open_envs(args, None, count, seed) as envs:
        remembering = Remembering(envs, agent, options, agent.step)
        returns = [x[0] for ended in ppo.play(agent.networks, remembering, count) for x in ended]
    spread = {"eval_return_std": statistics.pstdev(returns), "eval_success_rate": None}
    return {"eval_return_mean": statistics.mean(returns), "eval_episodes": count} | spread


def set_up(options: Options) -> tuple[ModuleType, Any, Recurrent]:
    """The script that suits the task's actions, its checked arguments, and a new agent."""
    with closing(ppo_discrete.build_envs(ppo_discrete.Args(env_id=options.env_id), 1, 0)) as env:
        space = env.single_action_space
        same_step = env.metadata.get("autoreset_mode") == gym.vector.AutoresetMode.SAME_STEP
    ppo: ModuleType = ppo_continuous if np.dtype(space.dtype).kind == "f" else ppo_discrete
    shared = {k: x for k, x in vars(options).items() if k not in ("hide", "remember")}
    args, start = ppo.prepare(ppo.checked(ppo.Args(exp_name="recurrent", **shared)), None)
    task = ppo.Task(**start["task"])
    if task.image or same_step:
        raise ppo.RunError("this example needs vectors and next-step resets: choose another task")
    if args.num_envs % args.num_minibatches:
        raise ppo.RunError("a minibatch holds whole environments: --num-envs must be a multiple")
    if not all(0 <= column < task.actor_size for column in options.hide):
        raise ppo.RunError(f"there is no such column: --hide takes 0 to {task.actor_size - 1}")
    with ppo.seeded(args.seed, 2):
        return ppo, args, Recurrent(ppo, task, args).to(ppo.pick_device(args))


def train(options: Options) -> dict[str, Any]:
    """Train, keep the agent's state_dict in agent.pt, and return the closing evaluation."""
    ppo, args, agent = set_up(options)
    folder = Path(args.run_dir)
    if (folder / "agent.pt").exists():
        raise ppo.RunError(f"{folder} already holds a run: use another --run-dir")
    with ExitStack() as cleanup:
        ppo.claim(folder, 0, cleanup)
        report = ppo.Report(args, 0, cleanup)
        seed = cleanup.enter_context(ppo.seeded(args.seed, 1))
        step_memory = torch.compile(agent.step, dynamic=False, disable=not args.compile)
        plain = ppo.start_pools(args, None, agent, seed, cleanup)
        pools = [Remembering(envs, agent, options, step_memory) for envs in plain]
        fast = ppo.accelerator(args, ppo.pick_device(args), cleanup)
        began = time.perf_counter()
        every = args.eval_every or args.total_timesteps
        evaluated = 0
        scores = {}
        for iteration in iterate(ppo, args, agent, pools, fast):
            report.iteration(iteration, plain, began)
            weights = io.BytesIO()
            torch.save(agent.state_dict(), weights)
            ppo.write_atomically(folder / "agent.pt", weights.getvalue())
            due = iteration.step // every > evaluated // every
            if options.eval_episodes and (due or iteration.step == args.total_timesteps):
                scores = evaluate(ppo, args, agent, options)
                report.evaluation(iteration.step, scores)
                evaluated = iteration.step
            began = time.perf_counter()
    return scores


if __name__ == "__main__":
    ppo_discrete.tune_process()
    try:
        train(tyro.cli(Options))
    except (ppo_discrete.RunError, ppo_continuous.RunError) as error:
        sys.exit(f"error: {error}")
