"""The benchmarks still run. Nothing here judges a speed."""

import json
from pathlib import Path

from helpers import ROOT, SMALL, python

BENCHMARKS = ROOT / "benchmarks"


def test_the_gpu_check_in_its_cpu_form():
    python(BENCHMARKS / "gpu_check.py", "--device", "cpu", "--out", "report.json")
    report = json.loads(Path("report.json").read_text())
    assert (
        report["ppo_discrete"]["eval_episodes"] == report["ppo_continuous"]["eval_episodes"] == 100
    )
    assert "deselected" in report["cuda_tests"]["result"]
    assert set(report["learner"]["eager"]["seconds_per_iteration"]) == {"env", "policy", "update"}
    assert report["end_to_end"]["share_of_pool"] > 0


def test_coverage_tells_training_from_refusal():
    python(BENCHMARKS / "coverage.py", "--only", "pgx", "--all", "--out", "coverage.json")
    outcomes = json.loads(Path("coverage.json").read_text())["families"]["pgx"]
    assert outcomes["Play2048-v1"] == "trains" and "several players" in outcomes["Chess-v1"]


def test_a_run_is_scored_in_gymnasium_and_an_unfinished_one_is_named():
    python(ROOT / "ppo_discrete.py", *SMALL, "--total-timesteps", "128", "--run-dir", "run")
    refused = python(BENCHMARKS / "in_gymnasium.py", "run", "unfinished", check=False)
    assert refused.returncode == 1 and refused.stderr.startswith("error: unfinished has no")
    python(BENCHMARKS / "in_gymnasium.py", "run", "--episodes", "2", "--out", "gymnasium.json")
    (score,) = json.loads(Path("gymnasium.json").read_text())["scores"]
    assert score["run"] == "run" and 8 <= score["gymnasium"] <= 500
