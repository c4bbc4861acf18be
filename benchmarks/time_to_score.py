"""Wall time from a command's start to a score, against Stable-Baselines3 with its Zoo's settings.

    python benchmarks/time_to_score.py

Both are scored the same way: now and then the clock stops, and the most likely actions play 10
episodes in fresh environments. Ours runs on an empty compile cache, and again on a filled one.
The peer gets one thread or two, whichever is faster, and stops at `patience` times our slower time.
"""

import math
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import psutil
import tyro
from common import CORES, call, import_script, load, machine, require, save
from contenders import make_pools

GOALS = {"LunarLander-v3": 200, "Pendulum-v1": -200, "Hopper-v4": 2500, "HalfCheetah-v4": 3000}
BUDGETS = {"LunarLander-v3": 1.5e6, "Pendulum-v1": 1.5e6, "Hopper-v4": 3e6, "HalfCheetah-v4": 3e6}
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
    "Hopper-v4": (
        1,
        True,
        dict(n_steps=512, batch_size=32, gamma=0.999, learning_rate=9.80828e-05, n_epochs=5)
        | dict(ent_coef=0.00229519, gae_lambda=0.99, max_grad_norm=0.7, vf_coef=0.835671),
    ),
    "HalfCheetah-v4": (
        1,
        True,
        dict(n_steps=512, gamma=0.98, learning_rate=2.0633e-05, ent_coef=0.000401762)
        | dict(clip_range=0.1, n_epochs=20, gae_lambda=0.92, max_grad_norm=0.8, vf_coef=0.58096),
    ),
}


def ours(task: str, seed: int, goal: float, compile: bool) -> dict[str, Any]:
    """The script alone, with its defaults and the task's budget."""
    ppo = import_script(task)
    ppo.tune_process()
    sizes = {"total_timesteps": BUDGETS[task], "eval_every": BUDGETS[task] / 40}
    result: dict[str, Any] = {}

    def check(numbers: dict[str, float]) -> bool:
        steps = numbers["global_step"]
        if result:  # an iteration's own time leaves out the evaluation after it
            result["seconds"] += (steps - result["steps"]) / numbers["charts/SPS"]
        else:
            result["seconds"] = time.time() - psutil.Process().create_time()
        result["steps"] = steps
        result["score"] = numbers.get("eval/episodic_return", result.get("score"))
        result["reached"] = result["score"] is not None and result["score"] >= goal
        return result["reached"]

    args = ppo.Args(env_id=task, seed=seed, compile=compile, eval_episodes=10, **sizes)
    ppo.train(args, on_iteration=check)
    return result


def score(task: str, model: Any, env: Any) -> float:
    (pool,) = make_pools(task, 10, 1, 1, seed=10**6)
    obs = pool.reset()[0]
    total = np.zeros(10)
    alive = np.ones(10, bool)
    while alive.any():
        seen = env.normalize_obs(obs) if ZOO[task][1] else obs
        obs, reward, terminated, truncated, _ = pool.step(
            model.predict(seen, deterministic=True)[0]
        )
        total += reward * alive
        alive &= ~(terminated | truncated)
    return float(total.mean())


def zoo_model(task: str, seed: int, threads: int) -> Any:
    import torch
    from peers import sb3_envs
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import VecNormalize

    import_script(task).tune_process()
    torch.set_num_threads(threads)
    torch.manual_seed(seed)
    count, normalise, settings = ZOO[task]
    env = sb3_envs(task, count, min(threads, count), seed=1000 * seed)
    if normalise:
        env = VecNormalize(env, gamma=settings["gamma"])
        network = {"log_std_init": -2, "ortho_init": False, "activation_fn": torch.nn.ReLU}
        settings = settings | {"policy_kwargs": network | {"net_arch": [256, 256]}}
    return PPO("MlpPolicy", env, device="cpu", **settings)


def trial_seconds(task: str, threads: int) -> float:
    model = zoo_model(task, 0, threads)
    model.learn(1)  # the first iteration also loads torch's optimisers
    started = time.time()
    model.learn(2048, reset_num_timesteps=False)
    return time.time() - started


def stable_baselines3(task: str, seed: int, goal: float, limit: float, threads: int) -> Any:
    model = zoo_model(task, seed, threads)
    seconds = time.time() - psutil.Process().create_time()
    while True:
        started = time.time()
        while time.time() - started < max(1, seconds / 20):
            model.learn(1, reset_num_timesteps=False)  # one iteration; the Zoo's rates are constant
        seconds += time.time() - started
        result = score(task, model, model.env)
        if result >= goal or seconds > limit:
            progress = {"seconds": seconds, "steps": model.num_timesteps, "threads": threads}
            return progress | {"score": result, "reached": result >= goal}


def table(results: dict[str, Any]) -> str:
    def cell(run: dict[str, Any]) -> str:
        seconds = f"{run['seconds']:.0f} s"
        return seconds if run["reached"] else f"only {run['score']:.0f} at {seconds}"

    def lead(run: dict[str, Any], peer: dict[str, Any]) -> str:
        ratio = math.floor(10 * peer["seconds"] / run["seconds"]) / 10  # never rounded up
        return f"{'' if peer['reached'] else 'over '}{ratio}" if run["reached"] else ""

    lines = [
        "| task | goal | cold | warm | Stable-Baselines3 | ÷ cold | ÷ warm |",
        "|---" * 7 + "|",
    ]
    for name, runs in sorted(results["tasks"].items()):
        times = [cell(runs[who]) for who in ["cold", "warm", "stable_baselines3"]]
        leads = [lead(runs[who], runs["stable_baselines3"]) for who in ["cold", "warm"]]
        lines.append(f"| {name} | {runs['goal']:g} | {' | '.join(times + leads)} |")
    return "\n".join(lines)


def main(
    tasks: tuple[str, ...] = tuple(GOALS),
    seed: int = 1,
    patience: float = 4,
    goal: float | None = None,  # in place of each task's own
    compile: bool = True,
    out: Path = Path("runs/time_to_score.json"),
) -> None:
    require("stable-baselines3")
    results: dict[str, Any] = {"tasks": {}} | load(out) | {"machine": machine()}
    for task in tasks:
        job = task, seed, GOALS[task] if goal is None else goal
        with tempfile.TemporaryDirectory() as cache:
            env = {"TORCHINDUCTOR_CACHE_DIR": cache}
            times = {name: call(ours, *job, compile, env=env) for name in ["cold", "warm"]}
        limit = patience * max(run["seconds"] for run in times.values())
        _, threads = min((call(trial_seconds, task, n), n) for n in range(1, min(CORES, 2) + 1))
        times["stable_baselines3"] = call(stable_baselines3, *job, limit, threads)
        results["tasks"][f"{task}, seed {seed}"] = {"goal": job[2]} | times
        save(out, results)
        print(task, times, flush=True)
    print(table(results))


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
