"""The benchmarks still run. No test here checks a speed."""

import importlib.util
import json
import os
import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest
from helpers import ROOT, SMALL, python, wait_for
from toys import Toy

BENCHMARKS = ROOT / "benchmarks"


def test_the_gpu_check_in_its_cpu_form():
    done = python(BENCHMARKS / "gpu_check.py", "--device", "cpu", "--out", "report.json")
    checks = json.loads(Path("report.json").read_text())["checks"]
    assert len(checks) == 7 and all(f"| {name} |" in done.stdout for name in checks)
    assert "differ by 0.0e+00" in checks["CartPole-v1 with and without graphs"]["found"]
    assert "bare_pool" in checks["CartPole-v1, 1024 × 8"]["found"]


def test_the_gpu_check_tells_a_failure_from_a_missed_target(monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    check = importlib.import_module("gpu_check")
    for name in ["cuda_tests", "learns", "ranks_learn", "graphs_change_nothing"]:
        monkeypatch.setattr(check, name, lambda *_: (True, ""))

    def call(who, *arguments, time_limit=None):
        if who in (check.ours, check.peer):
            return {"steps_per_second": 2 - (who is check.ours)}
        return who(*arguments)

    monkeypatch.setattr(check, "call", call)
    check.main("cpu")
    assert "missed its target" in capsys.readouterr().out
    monkeypatch.setattr(check, "ranks_learn", lambda _: (False, ""))
    with pytest.raises(SystemExit, match="failed: ranks"):
        check.main("cpu")


CHECKS = """
import os, subprocess, sys
from pathlib import Path

def passes(*_):
    return True, "fine"

def hangs(_):
    # As torchrun does, it starts a process outside its own group.
    sleep = [sys.executable, "-c", "import time; time.sleep(300)"]
    rank = subprocess.Popen(sleep, start_new_session=True)
    Path(__file__).with_name("pids").write_text(f"{os.getpid()} {rank.pid}")
    rank.wait()
"""
HANGING_CHECK = """
import checks, gpu_check
for name in ["cuda_tests", "learns", "graphs_change_nothing", "speed"]:
    setattr(gpu_check, name, checks.passes)
gpu_check.ranks_learn = checks.hangs
gpu_check.main("cpu", time_limit=10)
"""


def has_ended(pid):
    try:
        return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_a_gpu_check_that_hangs_is_killed_and_the_others_are_shown(monkeypatch, spawn):
    Path("checks.py").write_text(CHECKS)
    monkeypatch.setenv("PYTHONPATH", os.pathsep.join([str(BENCHMARKS), str(Path.cwd())]))
    process = spawn("-c", HANGING_CHECK)
    first = next(line for line in process.stdout if "| ok | fine |" in line)
    wait_for(lambda: Path("pids").exists() and Path("pids").read_text())
    pids = [int(pid) for pid in Path("pids").read_text().split()]
    assert not any(map(has_ended, pids))  # so that row came before the hanging check ended

    output = first + process.stdout.read()
    assert process.wait() == 1 and "failed: ranks" in output
    row = "| ranks | FAILED | it did not end within 10 s, so its processes were killed |"
    assert row in output and output.count("| ok | fine |") == 6
    wait_for(lambda: all(map(has_ended, pids)), seconds=10)
    saved = json.loads(Path("runs/gpu_check.json").read_text())["checks"]
    assert len(saved) == 7 and "time.sleep(300)" in saved["ranks"]["output"]


def test_a_score_is_the_mean_of_first_episodes(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    envs = Toy(2, None, lengths=(3, 8), filler_reward=100)
    assert importlib.import_module("own_envs").first_episodes(envs, lambda obs: obs) == 5.5


def run(name, *flags):
    python(BENCHMARKS / f"{name}.py", *flags, "--out=out.json")
    return json.loads(Path("out.json").read_text())


def test_throughput_runs_every_contender_that_is_installed():
    sizes = ["--num-envs=8", "--num-steps=4", "--num-minibatches=2", "--iterations=3"]
    results = run(
        "throughput", "--env-id=Pendulum-v1", *sizes, "--peers", "--repeats=1", "--no-compile"
    )
    contenders = results["tasks"]["Pendulum-v1, 8 × 4"]["contenders"]
    peers = filter(importlib.util.find_spec, ["stable_baselines3", "rl_games"])
    assert contenders.keys() == {"adam", "given", "pool", *peers}
    assert all(result["steps_per_second"] > 0 for result in contenders.values())
    assert Path("out.png").exists()


def test_throughput_times_a_tasks_real_defaults_and_prints_each_row_as_it_ends():
    flags = ["--env-id=Pendulum-v1", "--iterations=3", "--no-compile", "--out=out.json"]
    printed = python(BENCHMARKS / "throughput.py", *flags).stdout
    assert printed.index("steps/s  ours, defaults, --no-compile") < printed.index("steps/s  bare")
    work = json.loads(Path("out.json").read_text())["tasks"]["Pendulum-v1, 1024 × 16"]["work"]
    assert (work["num_minibatches"], work["update_epochs"], work["hidden_sizes"]) == (
        16,
        6,
        [128, 64],
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [("--env-id=Pendulun-v1", "did you mean Pendulum-v1"), ("--num-envs=0", "--num-envs is 0")],
)
def test_throughput_refuses_bad_input_in_a_line(flag, message):
    refused = python(BENCHMARKS / "throughput.py", flag, check=False)
    assert (
        refused.returncode == 1 and message in refused.stderr and "Traceback" not in refused.stderr
    )


def test_throughput_times_the_runner_and_another_folder_beside_the_script(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    Path("other").mkdir()
    note = f"open({str(Path('ran').resolve())!r}, 'a').write(__name__ + ' ')\nFORMAT = "
    text = (ROOT / "ppo_discrete.py").read_text("utf-8")
    Path("other/ppo_discrete.py").write_text(text.replace("\nFORMAT = ", "\n" + note), "utf-8")
    sizes = ["--num-envs=8", "--num-steps=4", "--num-minibatches=2", "--iterations=3"]
    rows = ["--runner", "--processes=2", "--against=other", "--no-peers"]
    flags = ["--env-id=CartPole-v1", *sizes, *rows, "--repeats=1", "--no-compile", "--out=out.json"]
    printed = python(BENCHMARKS / "throughput.py", *flags).stdout
    results = json.loads(Path("out.json").read_text())["tasks"]["CartPole-v1, 8 × 4"]["contenders"]
    assert results.keys() == {
        "adam",
        "given",
        "pool",
        "runner",
        "torchrun",
        "other",
        "other_torchrun",
    }
    assert all(result["steps_per_second"] > 0 for result in results.values())
    assert "| the first row, by the runner |" in printed
    # The other script ran once alone, and then each of two ranks imported it.
    assert Path("ran").read_text().split() == ["__main__", "ppo_discrete", "ppo_discrete"]


def test_a_script_is_timed_alone_unless_the_runner_is_asked_for_or_needed(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from contenders import Work, program

    work = Work("Pendulum-v1", 8, 4, 1, 1, iterations=3)
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2"]
    assert program(work) == [ROOT.resolve() / "ppo_continuous.py"]
    assert program(work, runner=True) == ["-m", "ppo_runner.continuous"]
    assert program(work, 2) == [*torchrun, "-m", "ppo_runner.continuous"]
    Path("ppo_continuous.py").write_text('SCRIPT = "ppo_continuous"\nFORMAT = 4')
    assert program(work, 2, Path()) == [*torchrun, Path("ppo_continuous.py")]


def test_runs_that_share_a_machine_are_timed_while_all_of_them_train(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    contenders = importlib.import_module("contenders")
    times = {"run0": [0, 1, 2, 4, 6, 8], "run1": [1, 2, 4, 6, 8, 8.5]}  # slow from 2 to 8
    log = lambda x: {"charts/SPS": [SimpleNamespace(wall_time=t) for t in times[x]]}  # noqa: E731
    monkeypatch.setattr(contenders, "python", lambda *_: "")
    monkeypatch.setattr(contenders, "scalars", log)
    work = contenders.Work("CartPole-v1", 10, 10, 1, 1, iterations=3)
    assert contenders.at_once(work, [], 2)["steps_per_second"] == 50


def test_start_up():
    times = run("start_up", "--tasks", "CartPole-v1", "--no-compile")["tasks"]["CartPole-v1"]
    assert times.keys() == {"cold", "warm", "second"} and times["second"]["seconds"] > 0


def test_start_up_refuses_a_folder_that_lacks_the_script():
    shutil.copy(ROOT / "ppo_discrete.py", ".")
    refused = python(BENCHMARKS / "start_up.py", "--scripts", ".", check=False)
    assert refused.stderr.startswith("error: . has no ppo_continuous.py")


def test_time_to_score():
    flags = ["--tasks", "LunarLander-v3", "--goal=-100000", "--no-compile"]
    times = run("time_to_score", *flags)["tasks"]["LunarLander-v3, seed 1"]
    assert all(times[who]["reached"] for who in ["cold", "warm", "stable_baselines3"])


@pytest.mark.parametrize(("name", "words"), [("time_to_score", []), ("own_envs", ["few"])])
def test_a_missing_peer_is_named_before_any_training(monkeypatch, name, words):
    monkeypatch.syspath_prepend(BENCHMARKS)
    benchmark = importlib.import_module(name)
    monkeypatch.delattr(benchmark, "call")
    monkeypatch.setitem(sys.modules, "stable_baselines3", None)
    with pytest.raises(SystemExit, match="pip install stable-baselines3"):
        benchmark.main(*words)


def test_a_time_that_did_not_reach_the_goal_is_not_shown_as_one(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    from time_to_score import table

    reached = {"seconds": 20.4, "score": 210.0, "reached": True}
    stopped = {"seconds": 61.0, "score": -35.2, "reached": False}
    tasks = {
        "A": {"goal": 200, "cold": reached, "warm": reached, "stable_baselines3": stopped},
        "B": {"goal": 200, "cold": stopped, "warm": reached, "stable_baselines3": reached},
    }
    assert table({"tasks": tasks}).splitlines()[2:] == [
        "| A | 200 | 20 s | 20 s | only -35 at 61 s | over 2.9 | over 2.9 |",
        "| B | 200 | only -35 at 61 s | 20 s | 20 s |  | 1.0 |",
    ]


def test_coverage_tells_training_from_refusal():
    flags = ["--only", "pgx", "classic_control", "--all", "--out", "coverage.json"]
    printed = python(BENCHMARKS / "coverage.py", *flags).stdout
    families = json.loads(Path("coverage.json").read_text())["families"]
    outcomes = families["pgx"]
    assert outcomes["Play2048-v1"] == "trains" and "take turns" in outcomes["Chess-v1"]
    assert set(families["classic_control"].values()) == {"trains"}  # with either kind of action
    games = len(outcomes)
    single = list(outcomes.values()).count("trains")
    assert f"| pgx | {games} | {games} | {single} | {games - single} | 0 | 0 |" in printed


def test_a_run_is_scored_in_gymnasium_and_an_unfinished_one_is_named():
    python(ROOT / "ppo_discrete.py", *SMALL, "--total-timesteps", "128", "--run-dir", "run")
    refused = python(BENCHMARKS / "in_gymnasium.py", "run", "unfinished", check=False)
    assert refused.returncode == 1 and refused.stderr.startswith("error: unfinished has no")
    python(BENCHMARKS / "in_gymnasium.py", "run", "--episodes", "2", "--out", "gymnasium.json")
    (score,) = json.loads(Path("gymnasium.json").read_text())["scores"]
    assert score["run"] == "run" and 8 <= score["gymnasium"] <= 500
    summary = Path("run/summary.json")
    summary.write_text(summary.read_text().replace("CartPole-v1", "Play2048-v1"))
    refused = python(BENCHMARKS / "in_gymnasium.py", "run", check=False)
    assert refused.returncode == 1 and "error: Gymnasium cannot build Play2048" in refused.stderr


def test_features_times_each_input_beside_its_plain_path():
    flags = ["--only", "teams", "loading", "--seconds=0.01", "--no-compile"]
    rows = run("features", *flags)["features"]
    assert [row["input"] for row in rows["teams"]] == ["2 agents", "32 agents"]
    assert all(row["rate"] > 0 < row["other_rate"] for row in rows["teams"] + rows["loading"])


def test_versions_counts_only_iterations_within_a_turn(monkeypatch):
    monkeypatch.syspath_prepend(BENCHMARKS)
    versions = importlib.import_module("versions")
    times = [0.1, 0.3, 0.5, 2.2, 2.4]  # it was suspended from 1 to 2
    events = [SimpleNamespace(wall_time=t, step=100 * n) for n, t in enumerate(times, 1)]
    monkeypatch.setattr(versions, "scalars", lambda _: {"charts/SPS": events})
    assert versions.rate("run", [(0, 1), (2, 3)]) == pytest.approx(500)
