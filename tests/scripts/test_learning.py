"""Real tasks are learnt."""

import json
import shutil
from pathlib import Path

import pytest
from helpers import both, curve, python

import ppo_discrete


@both
def test_a_script_copied_alone_learns_on_the_compiled_path(ppo):
    name = Path(shutil.copy(ppo.__file__, ".")).name
    done = python(name, "--total-timesteps", "1.5M", "--run-dir", "run", env={"PYTHONPATH": ""})
    summary = json.loads(Path("run/summary.json").read_text())
    assert summary["eval_return_mean"] > (450 if ppo is ppo_discrete else -250)
    assert summary["args"]["num_envs"] >= 1024
    assert "compiling" in done.stdout and "Traceback" not in done.stderr


@pytest.mark.parametrize("algorithm", ["actor_critic", "importance_sampling", "ppo"])
def test_each_algorithm_learns_cartpole(algorithm):
    rest = {"compile": False, "bf16": False, "eval_episodes": 10, "run_dir": "run"}
    ppo_discrete.train(ppo_discrete.Args(algorithm=algorithm, total_timesteps=5e5, **rest))
    assert max(curve("run", "eval/episodic_return")) > 60
