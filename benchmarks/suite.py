"""The tasks on which the defaults are judged."""

from typing import NamedTuple


class Goal(NamedTuple):
    steps: float
    target: float
    seeds: int = 99  # at most
    by_success: bool = False  # the target is a success rate, not a return


SUITE = {
    "CartPole-v1": Goal(1e6, 500),
    "Acrobot-v1": Goal(2e6, -65),
    "MountainCar-v0": Goal(3e6, -100),
    "LunarLander-v3": Goal(1.5e6, 275),
    "Taxi-v3": Goal(2e6, 7.5),
    "MiniGrid-DoorKey-5x5-v0": Goal(1.5e6, 0.96),
    "MiniGrid-KeyCorridorS3R1-v0": Goal(1.5e6, 0.94),
    "Pendulum-v1": Goal(1.5e6, -150),
    "MountainCarContinuous-v0": Goal(2e6, 90),
    "MetaWorld/Reach-v3": Goal(2e6, 0.9, by_success=True),
    "BipedalWalker-v3": Goal(3e6, 300),
    "HalfCheetah-v4": Goal(3e6, 8500),
    "Hopper-v4": Goal(3e6, 3500),
    "Walker2d-v4": Goal(6e6, 5500),
    "CartpoleSwingup-v1": Goal(2e6, 850),
    "FingerSpin-v1": Goal(3e6, 700),
    "WalkerWalk-v1": Goal(5e6, 900),
    "Ant-v4": Goal(5e6, 5000, seeds=1),
    "Humanoid-v4": Goal(10e6, 5500, seeds=1),
    "Pong-v5": Goal(1e6, 19, seeds=1),
}
