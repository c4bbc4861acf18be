"""Train on a task of mjlab, a GPU simulator that also runs on a CPU. It needs `pip install mjlab`.

    python docs/examples/mjlab_adapter.py --task Mjlab-Cartpole-Swingup --num-envs 256

Such a simulator is slow to build and allows one instance, so `train` gets it ready-made.
"""

from typing import Any

import gymnasium as gym
import numpy as np
import torch
import tyro

from ppo_runner.continuous import Args, train


class Adapter(gym.vector.VectorEnv):
    """Declares mjlab's spaces and resets as Gymnasium does. The tensors pass through untouched."""

    metadata = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}

    def __init__(self, simulator: Any) -> None:
        self.simulator = simulator
        self.num_envs = simulator.num_envs
        self.single_observation_space = as_gymnasium(simulator.single_observation_space)
        self.single_action_space = as_gymnasium(simulator.single_action_space)

    def reset(self, *, seed: int | None = None, options: Any = None) -> Any:
        return self.simulator.reset(seed=seed)

    def step(self, actions: torch.Tensor) -> Any:
        return self.simulator.step(actions)


def as_gymnasium(space: Any) -> gym.Space:
    if hasattr(space, "spaces"):
        return gym.spaces.Dict({key: as_gymnasium(part) for key, part in space.spaces.items()})
    return gym.spaces.Box(space.low, space.high, space.shape, np.float32)


def train_on(simulator: Any, args: Args) -> dict[str, Any]:
    def stagger(numbers: dict[str, float]) -> None:
        """Episodes of one length would run in step, and each batch would see one moment of them."""
        if not staggered:
            simulator.episode_length_buf.random_(simulator.max_episode_length)
            staggered.append(True)

    staggered: list[bool] = []
    return train(args, Adapter(simulator), on_iteration=stagger)


def build(task: str, num_envs: int) -> Any:
    from mjlab.envs import ManagerBasedRlEnv
    from mjlab.tasks.registry import load_env_cfg

    config = load_env_cfg(task)
    config.scene.num_envs = num_envs
    return ManagerBasedRlEnv(config, device="cuda:0" if torch.cuda.is_available() else "cpu")


def main(task: str = "Mjlab-Cartpole-Swingup", num_envs: int = 256, steps: float = 1e6) -> None:
    simulator = build(task, num_envs)
    train_on(simulator, Args(env_id=task, total_timesteps=steps))
    simulator.close()


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
