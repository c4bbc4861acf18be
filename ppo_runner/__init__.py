"""Everything around a run of ppo_discrete.py or ppo_continuous.py, or of an edited copy of one.

`ppo_runner.discrete` and `ppo_runner.continuous` drive the two scripts, and `load` drives a copy.
"""

from ppo_runner.parallel_envs import ParallelEnvs, Team
from ppo_runner.runner import Runner
from ppo_runner.scripts import load

__all__ = ["ParallelEnvs", "Runner", "Team", "load"]
