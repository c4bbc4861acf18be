"""benchmarks/compare.py: its statistics on made-up scores, and its runs on a made-up trainer."""

import json
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import ROOT, python, wait_for
from torch.utils.tensorboard import SummaryWriter

sys.path.insert(0, str(ROOT / "benchmarks"))
import compare  # noqa: E402
from compare_report import difference, mean_of, plot, table, verdict  # noqa: E402

import ppo_discrete  # noqa: E402

KINDS = {
    "normal": lambda rng, n: rng.normal(100, 10, n),
    "capped": lambda rng, n: np.minimum(500, rng.normal(470, 60, n)),
    "skewed": lambda rng, n: -rng.exponential(50, n),
}


@pytest.mark.parametrize("seeds", [3, 10])
@pytest.mark.parametrize("kind", KINDS)
def test_equal_variants_differ_in_about_one_comparison_of_twenty(seeds, kind):
    rng = np.random.default_rng(0)
    pairs = [[KINDS[kind](rng, seeds).tolist() for _ in "ab"] for _ in range(1000)]
    claims = [verdict(difference(*pair)) in ("better", "worse") for pair in pairs]
    assert 0.01 < np.mean(claims) < 0.07


def test_an_interval_holds_the_true_mean_95_times_in_100_and_a_real_gain_is_seen():
    rng = np.random.default_rng(0)
    assert (
        0.93 < np.mean([x[1] < 0 < x[2] for x in map(mean_of, rng.normal(size=(1000, 3)))]) < 0.97
    )
    high, low = rng.normal(3, 1, 5).tolist(), rng.normal(0, 1, 5).tolist()
    assert [verdict(difference(high, low)), verdict(difference(low, high))] == ["better", "worse"]


def test_the_table_of_ties_failures_and_single_seeds():
    scores = {"base": [500, 500], "tie": [500, 500], "a|$b_$": [9], "broken": [500, None]}
    runs = [
        {"task": "T", "variant": name}
        | ({"score": x, "curve": [[1000, 1, 9], [2000, 2, x]]} if x else {"error": "NaN"})
        for name, each in scores.items()
        for x in each
    ]
    results = {"runs": runs, "targets": {"T": 475}}
    assert [" ".join(line.split()) for line in table(results).splitlines()[2:]] == [
        "| T | `base` | 500.0 (500.0 to 500.0) | | | 2k steps; 2 of 2 reach 475 |",
        "| | `tie` | 500.0 (500.0 to 500.0) | +0 (+0 to +0) | these seeds cannot tell"
        " | 2k steps; 2 of 2 reach 475 |",
        r"| | `a\|$b_$` | 9.000 (one seed) | -491.0 (one seed) | these seeds cannot tell"
        " | 0 of 1 reach 475 |",
        "| | `broken` | 1 of 2 runs failed | | | |",
    ]
    plot(results, Path("curves.png"))
    assert Path("curves.png").stat().st_size > 10_000


FAKE = """
import os, sys, time, bonus
from tensorboard.summary.writer.event_file_writer import EventFileWriter
from tensorboard.compat.proto.event_pb2 import Event
flags = dict(word[2:].split("=") for word in sys.argv[1:])
open("started", "a").write(flags["seed"])
while flags["seed"] == "2" and os.path.exists("hold"):
    print("step 1", flush=True); time.sleep(0.05)
if flags["seed"] == flags.get("fail"):
    sys.exit("error: NaN")
writer = EventFileWriter(flags["run-dir"])
for step, speed in [(10, 1), (20, 5), (30, 5)]:
    values = {"charts/SPS": speed, "eval/episodic_return": int(flags["seed"]) + bonus.SIZE}
    values["final/sampled_return"] = step / 4
    values = [dict(tag=tag, simple_value=x) for tag, x in values.items()]
    writer.add_event(Event(step=step, summary=dict(value=values)))
writer.close()
"""


@pytest.fixture
def fake():
    """Compares fake.py, and returns the seeds that it trained and the results."""
    Path("fake.py").write_text(FAKE)
    Path("bonus.py").write_text("SIZE = 10")

    def run(*variants, **changes):
        Path("started").write_text("")
        options = dict(tasks=("T",), seeds=2, total_timesteps=30, out=Path("out")) | changes
        compare.main(compare.Options(variants=variants, **options))
        results = json.loads((options["out"] / "results.json").read_text())
        return sorted(Path("started").read_text()), results["runs"]

    return run


def test_a_result_is_used_again_only_for_the_same_code_and_flags(fake):
    trained, runs = fake("fake.py")
    assert trained == ["1", "2"] and runs[0]["curve"] == [[10, 2, 11], [20, 4, 11], [30, 6, 11]]
    assert fake("fake.py") == ([], runs)
    assert fake("fake.py", seeds=3)[0] == ["3"]
    assert fake("fake.py", seeds=2, first_seed=3)[0] == ["4"]
    assert fake("fake.py", "fake.py --more=1", seeds=1)[0] == ["1"]
    assert fake("fake.py", seeds=1, total_timesteps=31)[0] == ["1"]
    Path("fake.py").write_text(FAKE + "# edited")
    assert fake("fake.py", seeds=1)[0] == ["1"]
    Path("bonus.py").write_text("SIZE = 200")
    assert fake("fake.py", seeds=1)[1][0]["score"] == 201


def test_the_scores_are_also_saved_without_curves_and_with_those_of_sampled_actions(fake):
    fake("fake.py", seeds=1)
    run = dict(task="T", variant="fake.py", seed=1, score=11, sampled_return=7.5)
    assert json.loads(Path("out/scores.json").read_text())["runs"] == [run]


def test_another_program_may_log_its_speed_and_its_score_at_any_steps(tmp_path):
    with SummaryWriter(tmp_path) as writer:
        writer.add_scalar("eval/episodic_return", 7, 25)
        writer.flush()
        assert "charts/SPS" in compare.read_run(tmp_path, "T")["error"]
        for step in 10, 40:
            writer.add_scalar("charts/SPS", 5, step)
    assert compare.read_run(tmp_path, "T") == {"score": 7, "curve": [[25, 5, 7]]}


def test_a_new_torch_trains_again_and_a_new_peer_does_not(fake, monkeypatch):
    about = compare.machine()
    monkeypatch.setattr(compare, "machine", lambda: about)
    fake("fake.py", seeds=1)
    for package, trained in [("stable_baselines3", []), ("torch", ["1"])]:
        about["versions"][package] = "99"
        assert fake("fake.py", seeds=1)[0] == trained


def test_a_failed_run_is_shown_and_tried_again(fake, capsys):
    for trained in ["1122", "2"]:
        with pytest.raises(SystemExit, match="1 of the runs failed: see .*output.txt"):
            fake("fake.py", "fake.py --fail=2")
        assert "".join(sorted(Path("started").read_text())) == trained
        out = capsys.readouterr().out
        assert "seed 2: failed: status 1, error: NaN" in out and "1 of 2 runs failed" in out


def test_a_comparison_that_is_killed_goes_on_to_the_same_result(fake, spawn):
    Path("hold").touch()
    Path("started").touch()
    flags = "--tasks T --variants fake.py --seeds 3 --total-timesteps 0.03k --jobs 1 --out out"
    process = spawn(compare.__file__, *flags.split())
    wait_for(lambda: Path("started").read_text() == "12")
    with pytest.raises(SystemExit, match="another comparison is using out"):
        fake("fake.py")
    process.kill()
    process.wait()
    Path("hold").unlink()
    trained, runs = fake("fake.py", seeds=3)
    _, whole = fake("fake.py", seeds=3, out=Path("whole"))
    assert trained == ["2", "3"] and [x["curve"] for x in runs] == [x["curve"] for x in whole]


@pytest.mark.parametrize(
    ("variants", "changes", "message"),
    [
        (["nothing.py"], {}, "there is no nothing.py"),
        (["fake.py 'open"], {}, "check its quotes"),
        ([""], {}, "a script and its flags"),
        (["fake.py --seed=3"], {}, "sets --seed itself"),
        (["python"], {}, "a script and its flags"),
        (["ppo_discrete.py --script fake.py"], {}, "sets --script itself"),
        (["fake.py"], {"total_timesteps": -5}, "at least 1"),
        (["fake.py", "fake.py"], {}, "none twice"),
        (["auto"], {}, "envpool has no task 'T'"),
        (["fake.py"], {"seeds": 0}, "at least 1"),
        (["fake.py"], {"targets": (1, 2)}, "one score for each"),
        (["fake.py"], {"total_timesteps": None}, "give --total-timesteps"),
    ],
)
def test_bad_input_is_refused_before_any_run(fake, variants, changes, message):
    with pytest.raises(SystemExit, match=message):
        fake(*variants, **changes)
    assert not Path("out").exists()


def planned(variant, task="CartPole-v1"):
    (job,) = compare.plan(compare.Options(tasks=(task,), variants=(variant,), seeds=1), {})
    return job


@pytest.mark.parametrize(
    ("text", "runner"),
    [
        ('SCRIPT = "ppo_discrete"\nFORMAT = 5', "ppo_runner.discrete"),
        ('SCRIPT: str = "ppo_continuous"\nFORMAT = 6', "ppo_runner.continuous"),
        ('SCRIPT = "ppo_discrete"\nFORMAT = 4', None),
        ('SCRIPT = "dqn"\nFORMAT = 5', None),
        ("from ppo_discrete import FORMAT, SCRIPT", None),
        ("def broken(", None),
    ],
)
def test_what_a_file_declares_decides_whether_the_runner_drives_it(text, runner):
    Path("mine.py").write_text(text)
    assert planned("mine.py").runner == runner
    assert planned("python mine.py").runner is None


def test_the_runner_is_part_of_the_code_of_the_variants_that_use_it(monkeypatch):
    shutil.copytree(ROOT / "ppo_runner", "checkout/ppo_runner")
    for name in "ppo_discrete.py", "ppo_continuous.py":
        shutil.copy(ROOT / name, "checkout")
    monkeypatch.setattr(compare, "ROOT", Path("checkout").resolve())
    shutil.copy(ROOT / "ppo_discrete.py", "mine.py")
    Path("program.py").write_text("from ppo_runner import discrete")
    variants = ["auto", "mine.py", "python mine.py", "program.py"]

    def stale_after_editing(name):
        before = {variant: planned(variant).folder for variant in variants}
        with Path("checkout", name).open("a") as file:
            file.write("# edited\n")
        return [variant for variant in variants if planned(variant).folder != before[variant]]

    assert stale_after_editing("ppo_runner/envs.py") == ["auto", "mine.py", "program.py"]
    assert stale_after_editing("ppo_discrete.py") == ["auto", "program.py"]


def test_a_number_of_threads_that_the_user_has_set_is_kept(monkeypatch):
    monkeypatch.setattr(compare, "CORES", 8)
    monkeypatch.setenv("OMP_NUM_THREADS", "3")
    assert compare.share_of(0, 2)["OMP_NUM_THREADS"] == "3"
    monkeypatch.delenv("OMP_NUM_THREADS")
    assert compare.share_of(0, 2)["OMP_NUM_THREADS"] == "4"


MASKED = """
import gymnasium as gym
import numpy as np

class Masked(gym.Env):
    observation_space = gym.spaces.Box(0, 1, (1,))
    action_space = gym.spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        return np.zeros(1, np.float32), {"action_mask": np.array([0, 1], np.int8)}

    def step(self, action):
        obs, info = self.reset()
        return obs, 7.0, True, False, info | {"success": action == 1}

gym.register("Masked-v0", Masked)
"""


def test_a_copy_gets_masks_and_success_rates_and_can_be_evaluated_later(fake, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")
    monkeypatch.setitem(compare.SUITE, "masked:Masked-v0", {"success": True})
    Path("masked.py").write_text(MASKED)
    Path("ppo_runner.py").write_text("raise SystemExit('this is not the runner')")
    shutil.copy(ppo_discrete.__file__, "mine.py")
    flags = "--no-compile --num-envs 4 --num-steps 8 --eval-episodes 2"
    _, (run,) = fake("mine.py", tasks=("masked:Masked-v0",), seeds=1, flags=flags)
    assert run["score"] == 1

    Path("mine.py").unlink()
    Path("masked.py").unlink()
    words = ["-m", "ppo_runner.discrete", "--script", "mine.py", "--evaluate", "."]
    done = python(*words, cwd=run["folder"], env={"PYTHONPATH": str(ROOT)})
    assert json.loads(done.stdout)["eval_return_mean"] == 7


def test_real_scripts_are_compared_and_each_run_keeps_its_own(fake, ppo):
    text = Path(ppo_discrete.__file__).read_text("utf-8")
    assert text.count("Activation()") == 1
    Path("mine.py").write_text(text.replace("Activation()", "nn.ReLU()"), "utf-8")
    flags = "--no-compile --num-envs 16 --num-steps 8 --num-minibatches 2 --eval-episodes 2"
    variants = "auto", "mine.py", "docs/examples/recurrent.py --hide 1 3"
    sizes = {"tasks": ("CartPole-v1",), "seeds": 1, "total_timesteps": 512, "evaluations": 2}
    _, runs = fake(*variants, flags=flags, **sizes)
    assert [[point[0] for point in run["curve"]] for run in runs] == [[0, 256, 512]] * 3
    assert Path(runs[1]["folder"], "mine.py").read_text() == Path("mine.py").read_text()
    assert Path(runs[2]["folder"], "ppo_continuous.py").exists() and Path("out/curves.png").exists()
    for layer in ppo_discrete, ppo:
        with pytest.raises(layer.RunError, match="saved network differs"):
            layer.load_agent(runs[1]["folder"])
