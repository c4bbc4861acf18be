"""Wall time from a command's start to a score, against Stable-Baselines3 with its Zoo's settings.

    python benchmarks/time_to_score.py

Both are scored the same way: every few seconds of training the clock stops, and the most likely
actions play 10 episodes in fresh environments. The peer is stopped at `patience` times our time.
"""

import importlib
import json
import os
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from common import load, machine, run, save, script_for

GOALS = {"LunarLander-v3": 200, "Pendulum-v1": -200, "HalfCheetah-v4": 3000}
OURS = {  # a budget that suits the goal
    "LunarLander-v3": "--total-timesteps 1.5e6 --ent-coef 0.003",
    "Pendulum-v1": "--total-timesteps 1.5e6 --gamma 0.97",
    "HalfCheetah-v4": "--total-timesteps 2e6 --gamma 0.98 --gae-lambda 0.9",
}
# From hyperparams/ppo.yml of DLR-RM/rl-baselines3-zoo: environments, normalised, the rest.
ZOO: dict[str, tuple[int, bool, dict[str, Any]]] = {
    "LunarLander-v3": (
        16,
        False,
        dict(n_steps=1024, gae_lambda=0.98, gamma=0.999, n_epochs=4, ent_coef=0.01),
    ),
    "Pendulum-v1": (
        4,
        False,
        dict(n_steps=1024, gamma=0.9, learning_rate=1e-3, use_sde=True, sde_sample_freq=4),
    ),
    "HalfCheetah-v4": (
        1,
        True,
        dict(n_steps=512, gamma=0.98, learning_rate=2.0633e-05, ent_coef=0.000401762)
        | dict(clip_range=0.1, n_epochs=20, gae_lambda=0.92, max_grad_norm=0.8, vf_coef=0.58096),
    ),
}


class Stopwatch:
    """Scores a policy now and then, off the clock. Ends the process at the goal or the limit."""

    def __init__(self, task: str, started: float, limit: float) -> None:
        self.task, self.started, self.limit, self.checked = task, started, limit, 0.0
        self.result: dict[str, Any] = {}

    def check(self, policy: Callable[[Any], Any], steps: int) -> None:
        seconds = time.time() - self.started
        if seconds - self.checked < max(1, seconds / 20):
            return
        score, self.checked = self.score(policy), seconds
        reached = score >= GOALS[self.task]
        self.result = {"reached": reached, "seconds": seconds, "steps": steps, "score": score}
        if reached or seconds > self.limit:
            self.finish()
        self.started = time.time() - seconds

    def score(self, policy: Callable[[Any], Any]) -> float:
        import envpool
        import numpy as np

        pool = envpool.make_gymnasium(self.task, num_envs=10, num_threads=1, seed=10**6)
        obs, total, alive = pool.reset()[0], np.zeros(10), np.ones(10, bool)
        while alive.any():
            obs, reward, terminated, truncated, _ = pool.step(policy(obs))
            total, alive = total + reward * alive, alive & ~(terminated | truncated)
        return float(total.mean())

    def finish(self) -> None:
        print("\n" + json.dumps(self.result), flush=True)
        os._exit(0)


def ours(watch: Stopwatch, seed: int) -> None:
    ppo = importlib.import_module(script_for(watch.task))
    log = ppo.Run.log

    def log_and_check(run: Any, *numbers: Any) -> Any:
        scalars = log(run, *numbers)
        with ppo.torch_threads(1):
            watch.check(lambda obs: run.agent(obs).cpu().numpy(), run.step)
        return scalars

    ppo.Run.log = log_and_check
    flags = ["--env-id", watch.task, f"--seed={seed}", "--eval-episodes=0", "--run-dir=run"]
    sys.argv[1:] = [*flags, *OURS[watch.task].split()]
    ppo.main()


def stable_baselines3(watch: Stopwatch, seed: int) -> None:
    import torch
    from peers import sb3_envs
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)  # its minibatches of 64 are too small to share
    count, normalise, settings = ZOO[watch.task]
    env = sb3_envs(watch.task, count, threads=1, seed=1000 * seed)
    if normalise:
        env = VecNormalize(env, gamma=settings["gamma"])
        network = {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.ReLU}
        settings = settings | {"policy_kwargs": network | {"net_arch": [256, 256]}}

    class Watched(PPO):
        def train(self) -> None:
            super().train()
            seen = env.normalize_obs if normalise else lambda obs: obs
            watch.check(
                lambda obs: self.predict(seen(obs), deterministic=True)[0], self.num_timesteps
            )

    model = Watched("MlpPolicy", env, device="cpu", **settings)
    torch.manual_seed(seed)
    model.learn(10**7)


def race(who: str, task: str, seed: int, limit: float, cache: str) -> dict[str, Any]:
    job = json.dumps([who, task, seed, time.time(), limit])
    with tempfile.TemporaryDirectory() as folder:
        env = os.environ | {"TORCHINDUCTOR_CACHE_DIR": cache, "TIME_TO_SCORE_JOB": job}
        return json.loads(run([Path(__file__).resolve()], cwd=folder, env=env).splitlines()[-1])


def main(
    tasks: tuple[str, ...] = tuple(GOALS),
    seed: int = 1,
    patience: float = 4,
    out: Path = Path("runs/time_to_score.json"),
) -> None:
    results: dict[str, Any] = {"tasks": {}} | load(out) | {"machine": machine()}
    for task in tasks:
        with tempfile.TemporaryDirectory() as cache:
            times = {name: race("ours", task, seed, 1e9, cache) for name in ["cold", "warm"]}
            limit = patience * times["warm"]["seconds"]
            times["stable_baselines3"] = race("stable_baselines3", task, seed, limit, cache)
        about = {"goal": GOALS[task], "flags": OURS[task], "seed": seed}
        results["tasks"][task] = about | times
        save(out, results)
        print(task, json.dumps(times), flush=True)


if __name__ == "__main__":
    if job := os.environ.get("TIME_TO_SCORE_JOB"):
        who, task, seed, started, limit = json.loads(job)
        watch = Stopwatch(task, started, limit)
        (ours if who == "ours" else stable_baselines3)(watch, seed)
        watch.finish()
    import tyro

    tyro.cli(main, description=__doc__)
