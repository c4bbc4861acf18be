"""Saving, stopping, resuming, scoring and recording a video."""

import errno
import json
import os
import random
import re
import shutil
import signal
import threading
from pathlib import Path

import gymnasium as gym
import numpy as np
import pytest
import torch
from helpers import (
    ROOT,
    SMALL,
    assert_same,
    both,
    checkpoint,
    command,
    curve,
    events,
    python,
    wait_for,
)
from PIL import Image
from toys import samplers, toys

import ppo_runner.continuous as ppo_continuous


def logged_steps(folder):
    return [event.step for event in events(folder).Scalars("charts/SPS")]


@pytest.mark.parametrize(
    ("version", "optimizer"), [(1, "adam"), (2, "muon"), (3, "muon"), (4, "muon"), (5, "muon")]
)
@both
def test_a_checkpoint_of_each_format_opens_and_resumes(ppo, version, optimizer):
    shutil.copytree(ROOT / "tests" / "fixtures" / f"{ppo.SCRIPT}_format_{version}", "run")
    expected, agent = json.loads(Path("run/expected.json").read_text()), ppo.load_agent("run")
    obs = torch.tensor(expected["observations"])
    torch.testing.assert_close(agent(obs), torch.tensor(expected["actions"]))
    torch.testing.assert_close(agent.value(obs), torch.tensor(expected["values"]))
    torch.testing.assert_close(agent(obs[0]), agent(obs)[0])
    with pytest.raises(ppo.RunError, match="or a batch"):
        agent(obs[0, :, None])  # the right count of numbers, in a wrong shape
    before = checkpoint("run")
    ppo.train(ppo.Args(resume="run", total_timesteps=before["global_step"] + 1))
    steps = before["optimizer"]["steps" if version < 4 else "averages.actor.steps"]
    assert checkpoint("run")["optimizer"]["averages.actor.steps"] > steps > 0
    assert checkpoint("run")["args"]["optimizer"] == optimizer
    if version < 5:  # no constant is removed from its rewards, so V keeps its meaning
        assert checkpoint("run")["agent"]["networks.rewards.lengths_differ"]
    same = before["args"].keys() - {"total_timesteps", "run_dir", "hidden_sizes", "level_values"}
    assert all(checkpoint("run")["args"][name] == before["args"][name] for name in same)


@pytest.mark.parametrize("version", [1, 2, 3])
@both
def test_each_weight_of_an_earlier_format_keeps_its_own_averages(ppo, version):
    """They were one vector, in the order of the weights. A weight is known here by its values."""
    folder = ROOT / "tests" / "fixtures" / f"{ppo.SCRIPT}_format_{version}"
    old = checkpoint(folder)
    weights = [x for name, x in old["agent"].items() if re.search("weight|bias|log_std", name)]
    with ppo.training(ppo.Args(resume=folder, run_dir="run", total_timesteps=1e4)) as run:
        for key in ["mean", "square"]:
            parts = old["optimizer"][key].split([x.numel() for x in weights])
            for name, own in run.optimizer.weights.items():
                right = [next(y for w, y in zip(weights, parts) if w.equal(x)) for x in own]  # noqa: B905
                assert_same(getattr(run.optimizer.averages[name], key), torch.cat(right))


def test_a_run_keeps_the_muon_that_it_began_with(ppo, small):
    def limit(args):
        with ppo.training(args) as run:
            next(iter(run))
        return run.optimizer.split_above, run.optimizer.newton_schulz_steps

    shutil.copytree(ROOT / "tests" / "fixtures" / "ppo_discrete_format_2", "old")
    assert limit(small(ppo, init_from="old", hidden_sizes=None, run_dir="new")) == (2**20, 3)
    for folder, right in [("old", (np.inf, 5)), ("old", (np.inf, 5)), ("new", (2**20, 3))]:
        assert limit(ppo.Args(resume=folder, total_timesteps=1e4)) == right


def as_format_2(folder, **args):
    """For a run that had one image or a vector. Its optimiser's averages are not kept in order."""
    saved = checkpoint(folder)
    task = saved["task"]
    del saved["derived"], saved["fingerprint"], saved["launches"], task["seen"]
    task["actor_size"] = task["obs_size"] - task.pop("unseen")[1]
    task["actions"].pop("dtype", None)
    task["image"] = tuple(task["shapes"][0]) if task.pop("images") else ()
    names = {"encoders.0": "encoder", "actor.actions": "actions", ".head": "_head"}
    names |= {"actor.layers": "actor", "critic.layers": "critic"}
    for new, old in names.items():
        saved["agent"] = {k.replace(new, old): x for k, x in saved["agent"].items() if x.numel()}
    state = saved["optimizer"]
    flat = {key: torch.cat([state[k] for k in state if key in k]) for key in ["mean", "square"]}
    rest = {"steps": state["averages.actor.steps"], "learning_rate": state["learning_rate"]}
    saved["gain"] = saved.pop("lr_scale")
    saved |= {"format": 2, "args": saved["args"] | args, "optimizer": flat | rest}
    torch.save(saved, f"{folder}/checkpoint.pt")


def test_format_2_keeps_an_image_and_categories_in_its_vector(ppo, small):
    """It was saved by format 2's own script, which took both as plain numbers."""
    shutil.copytree(ROOT / "tests" / "fixtures" / "ppo_discrete_format_2_dict", "run")
    camera = gym.spaces.Box(0, 255, (36, 36), np.uint8)
    kinds = gym.spaces.MultiDiscrete([3, 5])
    space = gym.spaces.Dict(camera=camera, kinds=kinds, privileged_state=gym.spaces.Box(0, 1, (2,)))
    obs = {"camera": np.arange(4 * 36 * 36).reshape(4, 36, 36) % 251, "kinds": np.eye(4, 2)}
    expected, agent = json.loads(Path("run/expected.json").read_text()), ppo.load_agent("run")
    assert agent(obs).tolist() == expected["actions"]
    values = agent.value(obs | {"privileged_state": np.eye(4, 2)})
    torch.testing.assert_close(values, torch.tensor(expected["values"]))
    make_envs = samplers(space, gym.spaces.Discrete(4))
    ppo.train(ppo.Args(resume="run", total_timesteps=128), make_envs)
    ppo.train(small(ppo, init_from="run", num_envs=2, run_dir="new"), make_envs)
    for name in "run", "new":
        assert vars(ppo.load_agent(name).task) | {"actions": 0} == vars(agent.task) | {"actions": 0}


def test_format_2_acts_without_either_of_two_hidden_parts(ppo, small):
    names = {"actor": 3, "critic": 5, "privileged_state": 2}
    space = gym.spaces.Dict({name: gym.spaces.Box(0, 1, (n,)) for name, n in names.items()})
    ppo.train(small(ppo, num_envs=2, run_dir="run"), samplers(space, gym.spaces.Discrete(9)))
    obs = {"actor": torch.rand(20, 3)}
    before = ppo.load_agent("run")(obs)
    as_format_2("run")
    assert torch.equal(ppo.load_agent("run")(obs), before)


def test_a_run_that_missed_a_mask_is_resumed_but_starts_no_new_one(ppo, small, monkeypatch):
    taxi = "gymnasium:" + next(name for name in gym.registry if name.startswith("Taxi"))
    with monkeypatch.context() as patch:
        patch.setattr(gym.vector.VectorEnv, "_add_info", lambda self, infos, *_: infos)
        ppo.train(small(ppo, env_id=taxi, num_envs=2, total_timesteps=16, run_dir="run"))
    assert ppo.train(ppo.Args(resume="run", total_timesteps=32))["global_step"] == 32
    with pytest.raises(ppo.RunError, match="saw other parts"):
        ppo.train(small(ppo, init_from="run"))


def test_metaworld_shows_its_goal_but_not_to_an_older_run(small):
    def sees_the_goal(args):
        ppo_continuous.train(args)
        return ppo_continuous.load_agent("run").networks.obs_norm.mean[-3:].any()

    sizes = {"num_envs": 1, "total_timesteps": 8, "run_dir": "run"}
    assert sees_the_goal(small(ppo_continuous, env_id="MetaWorld/Reach-v3", **sizes))
    as_format_2("run")
    # The second batch replaces the statistics of the first.
    assert not sees_the_goal(ppo_continuous.Args(resume="run", total_timesteps=16))


def test_format_2_loses_the_settings_that_had_no_effect(ppo, small):
    """An image's network had 512 features whatever was asked, and envpool's seed was the run's."""
    ppo.train(small(ppo, env_id="Pong-v5", num_envs=1, total_timesteps=1, run_dir="run"))
    as_format_2(
        "run", hidden_sizes=(64, 64), env_kwargs={"seed": 3, "batch_size": 1, "noop_max": 5}
    )
    used = ppo.train(ppo.Args(resume="run", total_timesteps=16))["args"]
    assert (used["hidden_sizes"], used["env_kwargs"]) == ([], {"noop_max": 5})


def test_an_older_run_keeps_its_layout_but_does_not_pass_it_on(ppo, small):
    """Format 2 let the actor see `critic` beside `policy`, as the first columns."""
    space = gym.spaces.Dict(critic=gym.spaces.Box(0, 1, (2,)), other=gym.spaces.Box(0, 1, (3,)))
    named = lambda *keys: samplers(  # noqa: E731
        gym.spaces.Dict(dict(zip(keys, space.values(), strict=True))), gym.spaces.Discrete(2)
    )
    ppo.train(small(ppo, num_envs=2, total_timesteps=16, run_dir="run"), named("a", "policy"))
    saved = checkpoint("run")
    saved["task"]["fields"][0] = (["critic"], [])
    torch.save(saved, "run/checkpoint.pt")
    as_format_2("run")
    ppo.train(ppo.Args(resume="run", total_timesteps=32), named("critic", "policy"))
    task = ppo.load_agent("run").task
    assert (task.fields[0][0], task.unseen) == (["critic"], (0, 0))
    with pytest.raises(ppo.RunError, match="saw other parts"):
        ppo.train(small(ppo, init_from="run"), named("critic", "policy"))


def test_a_renamed_checkpoint_opens_and_goes_on_in_a_new_folder(ppo, small):
    ppo.train(small(ppo, run_dir="run"))
    shutil.copy("run/checkpoint.pt", "run/pole.bak")
    before = files("run")
    assert ppo.load_agent("run/pole.bak").task.obs_size == 4
    summary = ppo.train(ppo.Args(resume="run/pole.bak", total_timesteps=640))
    assert summary["args"]["run_dir"].startswith("runs") and files("run") == before


def test_an_empty_summary_and_a_policy_copied_into_best(ppo, small):
    ppo.train(small(ppo, run_dir="run", eval_episodes=2))
    Path("run/summary.json").write_text("")
    shutil.copy("run/checkpoint.pt", "run/best")
    assert ppo.train(ppo.Args(resume="run"))["eval_episodes"] == 2
    assert ppo.train(ppo.Args(resume="run", total_timesteps=640))["global_step"] == 640


@both
def test_format_1_opens_with_numpys_numbers_in_it(ppo):
    """It kept some as they were, and turned others into text."""
    saved = checkpoint(ROOT / "tests" / "fixtures" / f"{ppo.SCRIPT}_format_1")
    args = saved["args"]
    args |= {"num_envs": str(args["num_envs"]), "hidden_sizes": [*map(str, args["hidden_sizes"])]}
    Path("run").mkdir()
    step = saved["global_step"]
    torch.save(
        saved | {"gain": np.float64(1.5), "global_step": np.int64(step)}, "run/checkpoint.pt"
    )
    with pytest.raises(ppo.RunError, match="needs the runner"):
        ppo.runner.script.load_agent("run")
    assert ppo.train(ppo.Args(resume="run", total_timesteps=step + 1))["global_step"] > step
    assert type(checkpoint("run")["lr_scale"]) is float
    assert checkpoint("run")["args"].get("fence_coef", 0) == 0  # as it was trained


@both
def test_a_fresh_process_scores_a_saved_policy_the_same(ppo, small):
    summary = ppo.train(small(ppo, eval_episodes=3, run_dir="run"))
    before = files("run")
    scores = json.loads(python(*command(ppo), "--evaluate", "run").stdout)
    assert scores.items() <= summary.items() and scores["eval_episodes"] == 3
    assert files("run") == before


def test_a_resumed_run_goes_on(ppo, small):
    ppo.train(small(ppo, learning_rate=0.008, gamma=0.9, norm_adv=False, run_dir="run"))
    summary = ppo.train(ppo.Args(resume="run", total_timesteps=1024, norm_adv=True))
    assert summary["args"]["gamma"] == 0.9 and summary["args"]["norm_adv"]
    assert logged_steps("run") == list(range(128, 1025, 128))
    assert curve("run", "charts/learning_rate")[4:] == pytest.approx([0.004, 0.003, 0.002, 0.001])
    assert (
        checkpoint("run")["optimizer"]["averages.actor.steps"]
        == 8 * 2 * summary["args"]["update_epochs"]
    )


def files(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("budget", [{}, {"total_timesteps": 100}])
def test_resuming_a_finished_run_says_so_and_changes_nothing(ppo, small, capsys, budget):
    summary = ppo.train(small(ppo, run_dir="run"))
    before = files("run")
    assert ppo.train(ppo.Args(resume="run", **budget)) == summary and files("run") == before
    assert re.search("is finished.*--total-timesteps.*--init-from", capsys.readouterr().out)


@pytest.mark.parametrize(
    ("number", "status"),
    [(signal.SIGINT, 130), (signal.SIGTERM, -15), (signal.SIGHUP, -1), (signal.SIGUSR1, -10)],
)
def test_a_signal_saves_the_run(ppo, spawn, number, status):
    handler = signal.signal(number, signal.SIG_DFL)  # under nohup, the run would ignore SIGHUP too
    process = spawn(*command(ppo), *SMALL, "--total-timesteps", "1e9", "--run-dir", "run")
    signal.signal(number, handler)
    wait_for(Path("run/checkpoint.pt").exists)
    wait_for(lambda: len(logged_steps("run")) > 3)
    process.send_signal(number)
    output = process.communicate(timeout=60)[0]
    assert process.returncode == status and "--resume run" in output and "Traceback" not in output
    assert (
        logged_steps("run")[-1] + 128 >= checkpoint("run")["global_step"] >= logged_steps("run")[-1]
    )


def test_a_run_killed_while_saving_resumes_from_its_previous_checkpoint(ppo, spawn):
    """The second save goes into a pipe, so that it is half written when the kill arrives."""
    code = f"""
import sys; sys.path.insert(0, {str(ROOT)!r})
import os, {ppo.__name__} as ppo
def save_into_a_pipe(numbers):
    if numbers["global_step"] == 512:
        os.mkfifo("run/checkpoint.partial")
ppo.runner.train = lambda args: ppo.train(args, None, save_into_a_pipe)
ppo.main()
"""
    process = spawn(
        "-c", code, *SMALL, "--total-timesteps=512", "--eval-episodes=0", "--run-dir=run"
    )
    wait_for((partial := Path("run/checkpoint.partial")).is_fifo)  # the first save uses a file
    with partial.open("rb", buffering=0) as pipe:
        beginning = pipe.read(1000)
        process.kill()
        assert process.wait() == -9
    partial.unlink()
    partial.write_bytes(beginning)
    assert checkpoint("run")["global_step"] < 512 and logged_steps("run")[-1] == 512
    python(*command(ppo), "--resume", "run", "--total-timesteps", "640")
    assert logged_steps("run") == [128, 256, 384, 512, 640]


def test_a_full_disk_spares_the_last_checkpoint(ppo, small, monkeypatch):
    ppo.train(small(ppo, run_dir="run"))

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(ppo.RunError, match="No space left.*free some space"):
        ppo.train(ppo.Args(resume="run", total_timesteps=1024))
    assert checkpoint("run")["global_step"] == 512


def test_nan_from_the_environment_stops_the_run(ppo, small):
    envs = toys(ppo, reward=lambda toy, actions: np.nan if len(toy.actions) > 16 else 1.0)
    with pytest.raises(ppo.RunError, match="step 384: NaN or infinity from the environment"):
        ppo.train(small(ppo, run_dir="run"), envs)
    assert checkpoint("run")["global_step"] == 256
    assert all(x.isfinite().all() for x in checkpoint("run")["agent"].values())


def test_nan_in_the_loss_stops_the_run(ppo, small):
    with pytest.raises(ppo.RunError, match="step 128: NaN or infinity from the loss"):
        ppo.train(small(ppo, learning_rate=1e30), toys(ppo))


def test_train_leaves_the_process_as_it_found_it(ppo, small):
    def state():
        handlers = [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)]
        settings = torch.get_num_threads(), torch.backends.cudnn.deterministic
        draws = torch.get_rng_state().tolist(), random.getstate(), repr(np.random.get_state())
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join(1)  # a cancelled one takes a moment to end
        return handlers, settings, draws, threading.active_count()

    ppo.train(small(ppo))  # tqdm starts one thread, once
    torch.set_num_threads(3)
    args, before = small(ppo, num_minibatches=None), state()
    ppo.train(args)
    with pytest.raises(ppo.RunError):
        ppo.train(small(ppo, learning_rate=1e30), toys(ppo))
    assert state() == before and args.num_minibatches is None


@pytest.mark.parametrize("asked", [False, True])
def test_cudnn_is_as_deterministic_as_was_asked(ppo, small, monkeypatch, asked):
    monkeypatch.setattr(torch.backends.cudnn, "deterministic", not asked)
    seen = set()
    note = lambda numbers: seen.add(torch.backends.cudnn.deterministic)  # noqa: E731
    ppo.train(small(ppo, torch_deterministic=asked), on_iteration=note)
    assert seen == {asked}


def test_a_run_ends_with_its_video(ppo, small):
    ppo.train(small(ppo, run_dir="run", capture_video=True, env_kwargs={"max_episode_steps": 8}))
    with Image.open("run/video.gif") as video:
        assert video.n_frames > 1


def test_a_video_of_an_evaluation_spares_the_runs_own(ppo, small):
    ppo.train(small(ppo, run_dir="run", capture_video=True, env_kwargs={"max_episode_steps": 8}))
    before = Path("run/video.gif").read_bytes()
    shorter = {"max_episode_steps": 3}
    ppo.train(ppo.Args(evaluate="run", capture_video=True, env_kwargs=shorter, eval_episodes=1))
    assert Path("run/video.gif").read_bytes() == before != Path("run/video1.gif").read_bytes()


def test_a_policy_is_recorded(ppo, small):
    ppo.train(small(ppo, run_dir="run", env_kwargs={"max_episode_steps": 8}))
    assert ppo.train(ppo.Args(evaluate="run", capture_video=True))["eval_episodes"] == 100
    with Image.open("run/video.gif") as video:
        assert video.n_frames > 1 and np.asarray(video.convert("L")).std() > 0


@pytest.mark.parametrize("change", [{"learning_rate": 0.001}, {"adaptive_kl": 0}])
def test_a_resume_that_ends_the_steering_forgets_its_factor(ppo, small, change):
    ppo.train(small(ppo, learning_rate=0.001, adaptive_kl=10, anneal_lr=False, run_dir="run"))
    assert checkpoint("run")["lr_scale"] > 2
    ppo.train(ppo.Args(resume="run", total_timesteps=768, **change))
    assert curve("run", "charts/learning_rate")[4:] == pytest.approx([0.001, 0.001])


def test_a_resume_with_another_algorithm_gets_its_epochs_back(ppo, small):
    ppo.train(small(ppo, algorithm="actor_critic", run_dir="run"))
    same = ppo.train(ppo.Args(resume="run", total_timesteps=640))["args"]
    assert (same["update_epochs"], same["gae_lambda"]) == (1, 0)
    other = ppo.train(ppo.Args(resume="run", total_timesteps=768, algorithm="ppo"))["args"]
    assert (other["update_epochs"], other["gae_lambda"]) == (4, 0.95)


def test_a_resume_keeps_the_defaults_that_the_run_began_with(ppo, small, monkeypatch):
    ppo.train(small(ppo, run_dir="run"))
    usual = ppo.action_defaults
    later = dict(optimizer="adam", vf_coef=9.0, gae_lambda=0.1)
    monkeypatch.setattr(ppo, "action_defaults", lambda *task: usual(*task) | later)
    used = ppo.train(ppo.Args(resume="run", total_timesteps=768))["args"]
    assert (used["optimizer"], used["vf_coef"], used["gae_lambda"]) == ("muon", 0.5, 0.95)
    assert checkpoint("run")["global_step"] == 768


def test_a_policy_is_scored_where_its_training_would_not_fit(ppo, small, monkeypatch):
    ppo.train(small(ppo, run_dir="run"))
    monkeypatch.setattr("ppo_runner.memory.free_memory", lambda: 1)
    assert ppo.train(ppo.Args(evaluate="run", eval_episodes=2))["eval_episodes"] == 2


def test_a_video_goes_into_a_new_folder(ppo, small):
    ppo.train(small(ppo, run_dir="run", env_kwargs={"max_episode_steps": 4}))
    ppo.train(ppo.Args(evaluate="run", capture_video=True, run_dir="videos/one"))
    assert [path.name for path in Path("videos/one").iterdir()] == ["video.gif"]


def test_an_older_run_goes_on_where_a_new_one_would_be_refused(ppo, small):
    """Format 2 read a mask of four as one entry for each choice of each part."""
    bits, actions = gym.spaces.MultiBinary, gym.spaces.MultiDiscrete([2, 2])
    clear = gym.spaces.Dict(action_mask=gym.spaces.Tuple([bits(2), bits(2)]))
    ppo.train(small(ppo, num_envs=2, total_timesteps=16, run_dir="run"), samplers(clear, actions))
    saved = checkpoint("run")
    saved["task"] |= {"fields": [(["action_mask"], [])], "shapes": [[4]]}
    torch.save(saved, "run/checkpoint.pt")
    as_format_2("run")
    ambiguous = samplers(gym.spaces.Dict(action_mask=bits(4)), actions)
    assert ppo.train(ppo.Args(resume="run", total_timesteps=32), ambiguous)["global_step"] == 32
    assert checkpoint("run")["task"]["actions"]["mask"] == "parts"


def test_a_resume_that_is_stopped_at_once_leaves_the_summary(ppo, small):
    def interrupt(toy, actions):
        raise KeyboardInterrupt

    ppo.train(small(ppo, eval_episodes=2, run_dir="run"), toys(ppo))
    before = Path("run/summary.json").read_text()
    with pytest.raises(KeyboardInterrupt):
        ppo.train(ppo.Args(resume="run", total_timesteps=1e4), toys(ppo, reward=interrupt))
    assert Path("run/summary.json").read_text() == before


def test_saved_env_kwargs_do_not_stand_in_the_way_of_make_envs(ppo, small):
    ppo.train(small(ppo, env_kwargs={"max_episode_steps": 9}, run_dir="run"))
    own = lambda num_envs, seed: gym.make_vec("CartPole-v1", num_envs)  # noqa: E731
    assert ppo.train(small(ppo, init_from="run"), own)["args"]["env_kwargs"] == {}
