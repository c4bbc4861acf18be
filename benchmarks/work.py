"""A piece of work that every contender does alike, and how its speed is counted."""

import dataclasses
from typing import Any

WARM_UP = 2  # iterations left out of every contender's rate


@dataclasses.dataclass(frozen=True)
class Work:
    env_id: str
    num_envs: int
    num_steps: int
    num_minibatches: int
    update_epochs: int
    iterations: int
    hidden_sizes: tuple[int, ...] = (64, 64)
    device: str = "cpu"

    @property
    def batch(self) -> int:
        return self.num_envs * self.num_steps

    @property
    def name(self) -> str:
        return f"{self.env_id}, {self.num_envs} × {self.num_steps}"

    @property
    def has_images(self) -> bool:
        """Then every contender uses the Nature network, and not `hidden_sizes`."""
        import envpool

        return len(envpool.make_spec(self.env_id).gymnasium_observation_space.shape or ()) == 3

    def rate(self, ends: list[float]) -> float:
        """Steps over wall time, from the end of the warm-up to the end of the last iteration."""
        assert len(ends) == self.iterations, f"{len(ends)} iterations were reported"
        return self.batch * (len(ends) - WARM_UP) / (ends[-1] - ends[WARM_UP - 1])


def pool_options(env_id: str, threads: int) -> dict[str, Any]:
    import envpool

    atari = hasattr(envpool.make_spec(env_id).config, "noop_max")
    return {"num_threads": threads} | dict.fromkeys(["episodic_life", "reward_clip"] * atari, True)


def make_pools(env_id: str, num_envs: int, count: int, threads: int, seed: int = 0) -> list[Any]:
    """Pools whose threads are scheduled as the trainer's are."""
    import envpool

    from ppo_discrete import polite_workers

    options = pool_options(env_id, threads)
    sizes = [len(range(i, num_envs, count)) for i in range(count)]
    with polite_workers():
        return [
            envpool.make_gymnasium(env_id, num_envs=size, seed=seed + i * num_envs, **options)
            for i, size in enumerate(sizes)
        ]
