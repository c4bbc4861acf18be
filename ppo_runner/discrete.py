"""The runner, on ppo_discrete.py. Any other name, such as `mlp`, is that of the script."""

import dataclasses

import ppo_discrete
from ppo_runner.runner import Runner
from ppo_runner.scripts import stand_in_for_script
from ppo_runner.settings import Options

__all__ = ["Args", "RunError", "build_envs", "load_agent", "parse", "recall", "train", "training"]


@dataclasses.dataclass(kw_only=True)
class Args(Options, ppo_discrete.Args):
    """Train a policy with PPO. A setting that is None gets a value that suits the task.

    With --script FILE, this runs your edited copy of ppo_discrete.py.
    """


runner = Runner(ppo_discrete, __name__, Args)
RunError = ppo_discrete.RunError
build_envs = runner.build_envs
load_agent = runner.load_agent
main = runner.main
parse = runner.parse
recall = runner.recall
train = runner.train
training = runner.training
tune_process = ppo_discrete.tune_process
stand_in_for_script(__name__)

if __name__ == "__main__":
    main()
