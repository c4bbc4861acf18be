"""Scores on environments that are not envpool's, beside another trainer with its own defaults.

    python benchmarks/own_envs.py few      # a few Python environments, beside Stable-Baselines3
    python benchmarks/own_envs.py mjlab    # mjlab's cartpole swing-up, beside its rsl_rl settings

Both trainers get the same environments and budget. A score is that of the most likely actions.
"""

import dataclasses
import runpy
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal

import gymnasium as gym
import numpy as np
import torch
import tyro
from common import ROOT, call, machine, require, save

import ppo_continuous
import ppo_discrete
import ppo_runner.continuous

FEW = {"Goal": (64, 60_000), "CartPole-v1": (8, 100_000), "Pendulum-v1": (8, 100_000)}
MJLAB = {"Mjlab-Cartpole-Swingup": (256, 1_024_000)}  # environments, and steps


class Goal(gym.Env):
    """A point has 25 steps to get within 0.2 of a goal, and loses 1 for each step outside."""

    observation_space = gym.spaces.Box(-1, 1, (4,))  # where it is, and where the goal is
    action_space = gym.spaces.Box(-1, 1, (2,))

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        super().reset(seed=seed)
        self.state = self.np_random.uniform(-1, 1, 4).astype(np.float32)
        return self.state.copy(), {}

    def step(self, action: np.ndarray) -> Any:
        self.state[:2] = (self.state[:2] + action / 5).clip(-1, 1)
        outside = np.hypot(*self.state[:2] - self.state[2:]) >= 0.2
        return self.state.copy(), -float(outside), False, False, {}


gym.register("Goal", Goal, max_episode_steps=25)


def few(task: str, seed: int, ours: bool) -> float:
    """Both agents play the same 100 episodes."""
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env

    num_envs, steps = FEW[task]
    envs = gym.make_vec(task, 100, vectorization_mode="sync")
    if ours:
        ppo: Any = ppo_continuous if envs.single_action_space.shape else ppo_discrete
        args = ppo.Args(num_envs=num_envs, total_timesteps=steps, seed=seed, eval_episodes=0)
        args.run_dir = "run"
        ppo.train(args, lambda count, _: gym.make_vec(task, count, vectorization_mode="sync"))
        agent = ppo.load_agent("run")
        return first_episodes(envs, lambda obs: agent(obs).numpy())
    model = PPO("MlpPolicy", make_vec_env(partial(gym.make, task), num_envs), seed=seed)
    model.learn(steps)
    return first_episodes(envs, lambda obs: model.predict(obs, deterministic=True)[0])


def mjlab(task: str, seed: int, ours: bool) -> float:
    from mjlab.rl import MjlabOnPolicyRunner, RslRlVecEnvWrapper
    from mjlab.tasks.registry import load_rl_cfg

    example = runpy.run_path(str(ROOT / "docs" / "examples" / "mjlab_adapter.py"))
    num_envs, steps = MJLAB[task]
    simulator = example["build"](task, num_envs)
    if ours:
        ppo = ppo_runner.continuous  # a script alone takes no simulator that is already built
        args = ppo.Args(total_timesteps=steps, seed=seed, eval_episodes=0, run_dir="run")
        example["train_on"](simulator, args)
        return first_episodes(simulator, ppo.load_agent("run").to(simulator.device))
    simulator.seed(seed)
    config = dataclasses.replace(load_rl_cfg(task), seed=seed, logger="tensorboard")
    wrapped = RslRlVecEnvWrapper(simulator, config.clip_actions)
    runner = MjlabOnPolicyRunner(wrapped, dataclasses.asdict(config), "run", simulator.device)
    runner.learn(steps // num_envs // config.num_steps_per_env, init_at_random_ep_len=True)
    return first_episodes(simulator, runner.get_inference_policy())


@torch.inference_mode()
def first_episodes(envs: Any, act: Callable[[Any], Any]) -> float:
    """The mean return of each environment's first episode."""
    obs, _ = envs.reset(seed=0)
    total = 0.0
    playing: Any = True
    while playing is True or playing.any():
        obs, reward, terminated, truncated, _ = envs.step(act(obs))
        total += float((reward * playing).sum())
        playing = playing & ~(terminated | truncated)
    return total / envs.num_envs


def main(kind: Literal["few", "mjlab"], /, seeds: int = 3, out: Path = Path("runs")) -> None:
    require("stable-baselines3" if kind == "few" else "mjlab")
    run, tasks, peer = (
        (few, FEW, "Stable-Baselines3") if kind == "few" else (mjlab, MJLAB, "rsl_rl")
    )
    results: dict[str, Any] = {}
    print(f"| task | environments | steps | this trainer | {peer} |\n" + "|---" * 5 + "|")
    for task, (num_envs, steps) in tasks.items():
        results[task] = {"num_envs": num_envs, "steps": steps}
        cells = [task, str(num_envs), f"{steps:,}"]
        for name in ["ours", peer]:
            scores = [call(run, task, seed, name == "ours") for seed in range(1, seeds + 1)]
            results[task][name] = scores
            each = ", ".join(f"{x:.4g}" for x in scores)
            cells.append(f"{statistics.mean(scores):.4g} ({each})")
        print(f"| {' | '.join(cells)} |", flush=True)
        save(out / f"{kind}.json", {"machine": machine(), "tasks": results})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
