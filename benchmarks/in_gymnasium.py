"""Score trained policies in Gymnasium's own version of their tasks, beside their envpool scores.

pip install "gymnasium[box2d,mujoco]"
python benchmarks/in_gymnasium.py runs/scores/CartPole-v1_*_seed1_*
"""

import json
import statistics
from pathlib import Path
from typing import Any

import gymnasium as gym
import tyro
from common import import_runner, machine, save


def play(agent: Any, env: gym.Env, seed: int) -> float:
    obs, total, done = env.reset(seed=seed)[0], 0.0, False
    while not done:
        obs, reward, terminated, truncated, _ = env.step(agent(obs[None])[0].numpy())
        total, done = total + float(reward), terminated or truncated
    return total


def main(
    folders: list[Path], /, episodes: int = 30, out: Path = Path("runs/in_gymnasium.json")
) -> None:
    if unfinished := [folder for folder in folders if not (folder / "summary.json").exists()]:
        raise SystemExit(
            f"error: {unfinished[0]} has no summary.json: name a finished run's folder"
        )
    scores = []
    for folder in folders:
        summary = json.loads((folder / "summary.json").read_text())
        task = summary["args"]["env_id"]
        agent = import_runner(task).load_agent(folder)  # the runner opens runs of every format
        try:
            env = gym.make(task)
        except gym.error.Error as error:  # it names any package that the task needs
            raise SystemExit(f"error: Gymnasium cannot build {task}: {error}") from error
        score = statistics.mean(play(agent, env, seed) for seed in range(episodes))
        scores.append(
            {"run": folder.name, "envpool": summary["eval_return_mean"], "gymnasium": score}
        )
        print(scores[-1], flush=True)
    save(out, {"machine": machine(), "episodes": episodes, "scores": scores})


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
