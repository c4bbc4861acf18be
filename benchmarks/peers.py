"""Stable-Baselines3 and rl_games on envpool, set to the same work as our trainer."""

import tempfile
import time
from typing import Any

import envpool
import numpy as np
import torch
from contenders import Work, make_pools, pool_options


def sb3_envs(env_id: str, num_envs: int, threads: int, seed: int = 0) -> Any:
    from stable_baselines3.common.vec_env import VecEnv

    (pool,) = make_pools(env_id, num_envs, 1, threads, seed)

    class Adapter(VecEnv):
        """SB3 wants a dict for each environment, and a reset within the step that ends."""

        def reset(self) -> Any:
            return pool.reset()[0]

        def step_async(self, actions: np.ndarray) -> None:
            pool.send(actions)

        def step_wait(self) -> Any:
            obs, reward, terminated, truncated, _ = pool.recv()
            done, infos = terminated | truncated, [dict[str, Any]()] * num_envs
            if len(ended := np.flatnonzero(done)):
                for i in ended:
                    final = obs[i].copy()
                    infos[i] = {"terminal_observation": final, "TimeLimit.truncated": truncated[i]}
                obs[ended] = pool.reset(ended)[0]
            return obs, reward, done, infos

        def get_attr(self, *_: Any, **__: Any) -> Any:
            return [None] * num_envs

        def unused(self, *_: Any, **__: Any) -> Any:
            return [False] * num_envs

        close = set_attr = env_method = env_is_wrapped = unused

    return Adapter(num_envs, pool.observation_space, pool.action_space)


def stable_baselines3(work: Work, threads: int) -> list[float]:
    """Train, and return the time at which each iteration ended."""
    from stable_baselines3 import PPO

    ends, env = [], sb3_envs(work.env_id, work.num_envs, threads)

    class Timed(PPO):
        def train(self) -> None:
            super().train()
            ends.append(time.time())

    activation = torch.nn.ELU if env.action_space.dtype.kind == "f" else torch.nn.Tanh  # as ours
    network = {"net_arch": list(work.hidden_sizes), "activation_fn": activation}
    Timed(
        "CnnPolicy" if work.has_images else "MlpPolicy",
        env,
        n_steps=work.num_steps,
        batch_size=work.batch // work.num_minibatches,
        n_epochs=work.update_epochs,
        policy_kwargs={} if work.has_images else network,
        device=work.device,
    ).learn(work.batch * work.iterations)
    return ends


def rl_games_network(work: Work, image: bool, continuous: bool) -> dict[str, Any]:
    default, activation = {"initializer": {"name": "default"}}, "elu" if continuous else "tanh"
    gaussian = {
        "mu_activation": "None",
        "sigma_activation": "None",
        "mu_init": {"name": "default"},
        "sigma_init": {"name": "const_initializer", "val": 0},
        "fixed_sigma": True,
    }
    network = {
        "name": "actor_critic",
        "separate": not image,
        "space": {"continuous": gaussian} if continuous else {"discrete": None},
        "mlp": default | {"units": list(work.hidden_sizes), "activation": activation},
    }
    if image:
        layers = [(32, 8, 4), (64, 4, 2), (64, 3, 1)]
        convs = [{"filters": f, "kernel_size": k, "strides": s, "padding": 0} for f, k, s in layers]
        cnn = {"type": "conv2d", "activation": "relu", "permute_input": False, "convs": convs}
        network |= {"cnn": default | cnn, "mlp": default | {"units": [512], "activation": "relu"}}
    return network


def rl_games(work: Work, threads: int, compile: bool) -> list[float]:
    """Train, and return the time at which each iteration ended."""
    from rl_games.common.algo_observer import DefaultAlgoObserver
    from rl_games.torch_runner import Runner
    from torch.jit._script import script

    from ppo_discrete import background_workers

    vars(torch.jit).setdefault("script", script)  # rl_games needs it, and torch 2.16 hides it
    ends, spec = {}, envpool.make_spec(work.env_id)
    image = work.has_images
    continuous = spec.action_array_spec["action"].dtype.kind == "f"

    class Timed(DefaultAlgoObserver):
        def after_print_stats(self, frame: int, epoch: int, seconds: float) -> None:
            ends[epoch] = time.time()  # the discrete agent reports each iteration twice

    config = {
        "name": "benchmark",
        "env_name": "envpool",
        "env_config": {"env_name": work.env_id} | pool_options(work.env_id, threads),
        "device": work.device,
        "torch_compile": compile,
        "num_actors": work.num_envs,
        "horizon_length": work.num_steps,
        "minibatch_size": work.batch // work.num_minibatches,
        "mini_epochs": work.update_epochs,
        "max_epochs": work.iterations,
        "normalize_input": not image,
        "normalize_value": True,
        "normalize_advantage": True,
        "reward_shaper": {},
        "gamma": 0.99,
        "tau": 0.95,
        "learning_rate": 3e-4,
        "lr_schedule": None,
        "e_clip": 0.2,
        "clip_value": False,
        "critic_coef": 1,
        "bounds_loss_coef": 0.0,
        "entropy_coef": 0.0,
        "truncate_grads": True,
        "grad_norm": 1.0,
        "print_stats": False,
        "save_best_after": 10**9,
    }
    params = {
        "algo": {"name": "a2c_continuous" if continuous else "a2c_discrete"},
        "model": {"name": "continuous_a2c_logstd" if continuous else "discrete_a2c"},
        "network": rl_games_network(work, image, continuous),
        "torch_threads": torch.get_num_threads(),
        "seed": 1,
    }
    with tempfile.TemporaryDirectory() as folder:
        runner = Runner(Timed())
        runner.load({"params": params | {"config": config | {"train_dir": folder}}})
        factory = runner.algo_factory
        factory.create = background_workers()(factory.create)  # this call makes the pool
        runner.run({"train": True})
    return list(ends.values())
