"""The worked example in docs/examples/recurrent.py."""

import copy
import json
import re
import shutil
import signal
import sys
from pathlib import Path

import gymnasium as gym
import numpy as np
import onnxruntime
import pytest
import torch
from helpers import ROOT, assert_same, checkpoint, curve, python, wait_for

import ppo_continuous
import ppo_discrete
import ppo_runner.continuous
import ppo_runner.discrete

EXAMPLES = ROOT / "docs" / "examples"
FIXTURES = ROOT / "tests" / "fixtures"
sys.path += [str(EXAMPLES), str(FIXTURES)]
import recurrent  # noqa: E402
import recurrent_stacking  # noqa: E402
from recurrent import SIZE, load_agent  # noqa: E402

CUE = "--env-id recurrent_envs:Cue-v0"
SAME_STEP = """--env-kwargs vector_kwargs {"autoreset_mode":"SameStep"}"""
QUICK = "--no-compile --no-cuda --no-bf16"
SMALL = f"{QUICK} --num-envs 16 --num-steps 8 --num-minibatches 2 --total-timesteps 384"
ERRORS = ppo_discrete.RunError, ppo_continuous.RunError


def command(flags):
    return recurrent.train(recurrent.parse(flags.split()))


def train(flags):
    """A short run in the folder `run`. Later flags override earlier ones."""
    return command(f"{SMALL} --eval-episodes 0 --run-dir run {flags}")


@pytest.fixture
def play(monkeypatch):
    """Returns the rollouts of a frozen policy, in which a wrong memory would show."""
    kept = []
    for ppo in (ppo_discrete, ppo_continuous):

        def keep(rollout, args, estimate=ppo.estimate_advantages):
            estimate(rollout, args)
            kept.append(copy.deepcopy(rollout))

        monkeypatch.setattr(ppo, "estimate_advantages", keep)
        monkeypatch.setattr(ppo, "initialised", lambda x, gain=1, old=ppo.initialised: old(x, 1))
        monkeypatch.setattr(ppo.ActorCritic, "update_obs_norm", lambda *_: None)
        monkeypatch.setattr(ppo.Critic, "rescale", lambda *_: None)

    def run(flags):
        train(f"--learning-rate 0 {flags}")
        return kept

    return run


@pytest.fixture(scope="module")
def blind(tmp_path_factory):
    """A short run on Gymnasium's Pendulum without its velocity: its folder and its summary."""
    folder = tmp_path_factory.mktemp("blind")
    task = "--env-id gymnasium:Pendulum-v1 --hide 2 --env-kwargs g 5.0 max_episode_steps 30"
    return folder, train(f"{task} --total-timesteps 2048 --eval-episodes 4 --run-dir {folder}")


# ---- Learning ------------------------------------------------------------------------------------


@pytest.mark.parametrize("length", [1, 2, 5, 16])
def test_the_scan_is_the_recurrence(length):
    keep, new = torch.rand(2, length, 3)
    h = [new[0]]
    for t in range(1, length):
        h.append(keep[t] * h[-1] + new[t])
    torch.testing.assert_close(recurrent.scan(keep, new), torch.stack(h))


@pytest.mark.parametrize(
    "flags",
    [
        "--env-kwargs max_episode_steps 20 --num-minibatches 3",  # which needs padding
        "--env-id Pendulum-v1 --env-kwargs max_episode_steps 20 --num-minibatches 20",
        "--env-id MiniGrid-MemoryS7-v0",
        "--env-id gymnasium:CartPole-v1 --num-steps 5",
        f"{CUE} --env-kwargs image true mask info secret true",
        f"{CUE} --env-kwargs image true mask obs {SAME_STEP}",
    ],
)
def test_learning_finds_the_memory_that_acting_had(play, flags):
    play(flags)
    assert max(curve("run", "losses/approx_kl")) < 1e-7


def test_acting_and_learning_each_trace_into_one_graph(play, monkeypatch):
    graphs = []  # generating code for them would take most of a minute
    monkeypatch.setattr("torch._inductor.compile", lambda graph, *_: graphs.append(graph) or graph)
    args = recurrent.parse(f"{SMALL} --learning-rate 0 --eval-episodes 0 --run-dir run".split())
    args.compile = True
    torch.compiler.reset()
    recurrent.train(args)
    torch.compiler.reset()
    assert len(graphs) == 2 and max(curve("run", "losses/approx_kl")) < 1e-7


def test_an_epoch_has_each_row_once_and_in_order_of_time(play):
    rollout = play("")[0]
    minibatches = load_agent("run").inner.networks.shuffled_minibatches(rollout, 3)
    rows = torch.cat([x.view(8, -1) for x in minibatches], 1)
    real = rows[:, rows[0] < 16]
    assert torch.equal(real.sort(1).values, torch.arange(128).view(8, 16))
    assert (real.diff(dim=0) == 16).all()
    assert rollout.valid.flatten()[rows[:, rows[0] >= 16]].tolist() == [[False] * 2] * 8


def test_the_memory_crosses_rollouts_and_is_wiped_only_when_an_episode_begins(play):
    rollouts = play("--env-kwargs max_episode_steps 20 --total-timesteps 768")
    obs, action, valid = (
        torch.cat([getattr(x, name)[:-1] for x in rollouts]) for name in ["obs", "action", "valid"]
    )
    first = obs[1:, :, 4] == 1
    assert torch.equal(first, ~valid[:-1]) and first.sum() > 32  # after ends, time limits and cuts
    assert torch.equal(obs[1:, :, 5:], action[:-1, :, 1:] * ~first[..., None])


def test_a_same_step_reset_wipes_at_once_and_values_the_final_observation_with_its_memory(play):
    rollout = play(f"{CUE} {SAME_STEP} --gamma 0.5 --total-timesteps 128")[0]
    assert torch.equal(rollout.obs[..., 2] == 1, rollout.obs[..., 1] == 0)
    assert not rollout.obs[3, :, 3:].any()
    final = torch.cat([torch.tensor([[0, 3, 0]] * 16), rollout.action[2, :, 1:]], 1)
    _, value = load_agent("run").inner.networks(final)
    won = rollout.action[2, :, 0] == (rollout.obs[0, :, 0] > 0)
    torch.testing.assert_close(rollout.reward[2], won + 0.5 * value, atol=1e-4, rtol=0)


@pytest.mark.parametrize("remember", [True, False])
def test_a_cue_is_learnt_with_a_memory_and_not_without(remember):
    flags = f"{CUE} --env-kwargs mask info secret true {SAME_STEP} --total-timesteps 2560"
    score = train(f"{flags} --eval-episodes 32 {'' if remember else '--no-remember'}")
    assert score["eval_return_mean"] == 1 if remember else score["eval_return_mean"] < 0.75


def test_hidden_columns_change_nothing(blind):
    agent = load_agent(blind[0])
    obs = torch.randn(5, 3)
    _, state = agent(obs, None)
    moved = [not torch.equal(agent(obs + shift, None)[1], state) for shift in torch.eye(3)]
    assert moved == [True, True, False]
    assert_same(agent(obs + torch.eye(3)[2], state), agent(obs, state))


@pytest.mark.parametrize(("task", "envs"), [("CartPole-v1", 1024), ("CheetahRun-v1", 128)])
def test_heavy_tasks_get_fewer_environments(task, envs):
    sizes = "--total-timesteps 1 --update-epochs 1 --hidden-sizes 8 --eval-episodes 0"
    args = command(f"{QUICK} {sizes} --env-id {task}")["args"]
    assert (args["num_envs"], args["num_steps"]) == (envs, 16)


class Pair(gym.Env):
    """Each action has two parts."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.MultiDiscrete([2, 3], start=[1, -1])

    def reset(self, *, seed=None, options=None):
        return self.observation_space.sample(), {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.observation_space.sample(), float(action.sum()), False, False, {}


def test_own_environments_with_actions_of_several_parts_train_and_are_asked_for_again(play):
    def make_envs(num_envs, seed):
        return gym.vector.SyncVectorEnv([Pair] * num_envs)

    flags = f"{SMALL} --env-id CartPole-v1 --learning-rate 0 --eval-episodes 0 --run-dir run"
    recurrent.train(recurrent.parse(flags.split()), make_envs)
    assert max(curve("run", "losses/approx_kl")) < 1e-7
    action, _ = load_agent("run")(np.zeros(2, np.float32), None)
    assert Pair.action_space.contains(action.numpy())
    more = recurrent.DiscreteArgs(resume="run", total_timesteps=512)
    with pytest.raises(ERRORS, match="call train with make_envs"):
        recurrent.train(more)
    assert recurrent.train(more, make_envs)["global_step"] == 512


# ---- Using an agent ------------------------------------------------------------------------------


def test_plain_gymnasium_gives_the_score_of_the_evaluation(blind, monkeypatch):
    folder, summary = blind
    seeds = []
    reset = recurrent.CarryMemory.reset
    monkeypatch.setattr(
        recurrent.CarryMemory, "reset", lambda x, seed: seeds.append(seed) or reset(x, seed=seed)
    )
    assert command(f"--evaluate {folder}")["eval_return_mean"] == summary["eval_return_mean"]

    def score(remember):
        total = 0
        for seed in range(seeds[-1], seeds[-1] + 4):
            obs, _ = env.reset(seed=seed)
            state = None
            for _ in range(30):
                action, state = agent(obs, state if remember else None)
                assert env.action_space.contains(action.numpy())
                obs, reward, *_ = env.step(action.numpy())
                total += reward
        return total / 4

    agent = load_agent(folder)
    env = gym.make("Pendulum-v1", g=5.0)
    assert score(True) == pytest.approx(summary["eval_return_mean"], rel=1e-5)
    assert score(False) != pytest.approx(summary["eval_return_mean"], rel=1e-3)


def test_zeros_wipe_single_rows(blind):
    agent = load_agent(blind[0])
    before, obs = torch.randn(2, 3, 3)
    _, state = agent(before, None)
    kept, fresh = agent(obs, state)[0], agent(obs, None)[0]
    state[1] = 0
    assert_same(agent(obs.numpy(), state.numpy())[0], torch.stack([kept[0], fresh[1], kept[2]]))
    assert kept[1] != fresh[1]
    assert not torch.equal(agent.sample(obs, None)[0], fresh)


@pytest.mark.parametrize("mask", ["info", "obs"])
def test_an_agent_takes_images_and_obeys_masks_without_the_critics_part(mask):
    train(f"{CUE} --env-kwargs image true mask {mask} secret true --total-timesteps 1")
    agent = load_agent("run")
    env = gym.make("recurrent_envs:Cue-v0", image=True, mask=mask, length=40)
    obs, info = env.reset(seed=0)
    state = None
    taken = set()
    for _ in range(40):
        action, state = agent.sample({"observation": obs, **info} if info else obs, state)
        obs, *_, info = env.step(action.item())  # which fails if it is illegal
        taken.add(action.item())
    assert taken == {0, 1, 2, 3}


@pytest.mark.parametrize("task", ["CartPole-v1", "Pendulum-v1"])
def test_the_pages_export_acts_as_the_agent_does(play, task):
    play(f"--env-id {task} --hide 1 --run-dir runs/blind")
    page = (ROOT / "docs" / "recurrent.md").read_text()
    (code,) = [x for x in re.findall(r"```python\n(.*?)```", page, re.S) if "onnx" in x]
    size = 4 if task == "CartPole-v1" else 3
    exec(code.replace(", 4)", f", {size})"), {})
    agent = load_agent("runs/blind")
    session = onnxruntime.InferenceSession("policy.onnx")
    state, carried = None, np.zeros((7, 1 + SIZE), np.float32)
    for obs in torch.randn(5, 7, size):
        action, state = agent(obs, state)
        exported, carried = session.run(None, {"obs": obs.numpy(), "state": carried})
        torch.testing.assert_close(torch.tensor(exported), action, atol=1e-4, rtol=0)
        state[2] = carried[2] = 0
    torch.testing.assert_close(torch.tensor(carried), state, atol=1e-4, rtol=0)


def test_no_way_of_loading_forgets_in_silence(blind):
    folder, _ = blind
    obs = torch.zeros(2, 3)
    agent = load_agent(folder)
    with pytest.raises(TypeError, match="state"):
        agent(obs)
    with pytest.raises(ERRORS, match="the state has shape"):
        agent(obs, torch.zeros(3, 1 + SIZE))
    with pytest.raises(ERRORS, match="an observation has shape"):
        agent(torch.zeros(4), None)
    with pytest.raises(ERRORS, match="lacks a part"):
        agent.inner(obs.numpy())
    with pytest.raises(ERRORS, match="saved network differs"):
        ppo_continuous.load_agent(folder)
    with pytest.raises(ERRORS, match="saved network differs"):
        ppo_runner.continuous.load_agent(folder)


@pytest.mark.parametrize("kind", ["discrete", "continuous"])
@pytest.mark.parametrize("version", [3, 4])
def test_a_plain_load_agent_refuses_an_old_run_with_a_memory(kind, version):
    folder = FIXTURES / f"recurrent_{kind}_format_{version}"
    ppo = getattr(ppo_runner, kind)
    with pytest.raises(ERRORS, match="saved network differs"):
        ppo.load_agent(folder)
    with pytest.raises(ERRORS, match="saved network differs|needs the runner"):
        ppo.runner.script.load_agent(folder)


@pytest.mark.parametrize("name", ["ppo_discrete_format_1", "ppo_continuous_format_4"])
def test_the_examples_load_agent_refuses_a_run_without_a_memory(name):
    with pytest.raises(ERRORS, match="has no memory"):
        load_agent(FIXTURES / name)


# ---- Saved runs ----------------------------------------------------------------------------------


@pytest.mark.parametrize("start", ["--resume", "--init-from"])
def test_a_saved_run_needs_nothing_repeated(blind, start):
    folder, summary = blind
    sizes = SMALL if start == "--init-from" else "--total-timesteps 2176"
    args = command(f"{start} {folder} {sizes} --run-dir next")["args"]
    for name in ["env_id", "env_kwargs", "hide", "remember", "num_steps"]:
        assert args[name] == summary["args"][name]
    assert checkpoint("next")["global_step"] == (384 if start == "--init-from" else 2176)


@pytest.mark.parametrize("start", ["--resume", "--init-from", "--evaluate"])
@pytest.mark.parametrize("other", ["--hide 0", "--no-remember"])
def test_a_saved_run_refuses_other_options(blind, start, other):
    with pytest.raises(ERRORS, match="another --hide or --no-remember"):
        command(f"{start} {blind[0]} {other} --run-dir next")


@pytest.mark.parametrize("kind", ["discrete", "continuous"])
def test_format_3_acts_and_scores_as_it_did(kind):
    folder = FIXTURES / f"recurrent_{kind}_format_3"
    expected = json.loads((folder / "expected.json").read_text())
    networks = load_agent(folder).inner.networks
    memory = torch.eye(1, 1 + SIZE)
    for row, right in zip(expected["rows"], expected["value_log_prob_and_sum_of_h"], strict=True):
        policy, value = networks(torch.cat([torch.tensor([row]), memory], 1))
        found = value, policy.log_prob(0 * policy.deterministic()), policy.h.sum()
        assert [x.item() for x in found] == pytest.approx(right, abs=1e-4)
        memory = torch.cat([torch.zeros(1, 1), policy.h], 1)
    score = command(f"--evaluate {folder}")["eval_return_mean"]
    assert score == pytest.approx(expected["score"], rel=1e-4)
    assert sorted(x.name for x in folder.iterdir()) == ["checkpoint.pt", "expected.json"]


@pytest.mark.parametrize(("kind", "to"), [("discrete", "old"), ("continuous", "new")])
def test_format_3_resumes_with_its_settings_and_its_optimiser(kind, to):
    shutil.copytree(FIXTURES / f"recurrent_{kind}_format_3", "old")
    old = checkpoint("old")
    Path("old/best").mkdir()
    torch.save(old | {"best_return": 0.0}, "old/best/checkpoint.pt")
    steps = old["global_step"] + old["args"]["num_envs"] * old["args"]["num_steps"]
    command(f"--resume old --run-dir {to} --total-timesteps {steps}")
    new = checkpoint(to)
    assert new["global_step"] == steps
    assert new["args"]["hide"] == ((5,) if kind == "discrete" else (2,))
    for name in ["num_steps", "num_minibatches", "ent_coef", "env_kwargs"]:
        assert new["args"][name] == old["args"][name]
    more = new["args"]["update_epochs"] * new["args"]["num_minibatches"]
    assert new["optimizer"]["averages.shared.steps"] == old["optimizer"]["steps"] + more
    if to == "new":
        assert_same(checkpoint("old")["agent"], old["agent"])
    load_agent(f"{to}/best")


@pytest.mark.parametrize("kind", ["discrete", "continuous"])
def test_format_4_acts_and_scores_as_it_did(kind):
    folder = FIXTURES / f"recurrent_{kind}_format_4"
    expected = json.loads((folder / "expected.json").read_text())
    args = checkpoint(folder)["args"]
    agent = load_agent(folder)
    env = gym.make(args["env_id"], **args["env_kwargs"])
    obs, info = env.reset(seed=0)
    state = None
    for right_action, right_sum in expected["action_and_sum_of_state"]:
        action, state = agent({"observation": obs, **info} if info else obs, state)
        assert action.tolist() == pytest.approx(right_action, abs=1e-5)
        assert state.sum().item() == pytest.approx(right_sum, abs=1e-4)
        obs, *_, info = env.step(action.numpy())
    score = command(f"--evaluate {folder}")["eval_return_mean"]
    assert score == pytest.approx(expected["score"], rel=1e-4)
    assert sorted(x.name for x in folder.iterdir()) == ["checkpoint.pt", "expected.json"]


@pytest.mark.parametrize("kind", ["discrete", "continuous"])
def test_format_4_resumes_again_and_again_and_starts_a_new_run(kind):
    shutil.copytree(FIXTURES / f"recurrent_{kind}_format_4", "old")
    old = checkpoint("old")
    command(f"--init-from old {SMALL} --eval-episodes 0 --run-dir next")
    assert checkpoint("next")["args"]["hide"] == old["args"]["hide"]
    for iterations in [1, 2]:
        steps = old["global_step"] + iterations * 32
        summary = command(f"--resume old --total-timesteps {steps}")
        new = checkpoint("old")
        assert new["global_step"] == steps
        assert new["agent"].keys() - old["agent"].keys() <= ppo_discrete.ADDED_LATER.keys()
        kept = old["args"] | {"total_timesteps": steps, "run_dir": "old"}
        assert kept.items() <= new["args"].items()
        more = iterations * new["args"]["update_epochs"] * new["args"]["num_minibatches"]
        name = "averages.shared.steps"
        assert new["optimizer"][name] == old["optimizer"][name] + more
    assert command("--evaluate old")["eval_return_mean"] == summary["eval_return_mean"]


def test_a_video_is_recorded():
    train(f"{CUE} --capture-video --total-timesteps 1")
    assert Path("run/video.gif").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--hide 4", "there are 4 columns"),
        ("--hide -1", "counts from 0"),
        ("--num-steps 0", "--num-steps is 0"),
        ("--env-id CartPol-v1", "did you mean"),
        ("--env-id TicTacToe-v1", "take turns.*self_play.py"),
        ("--resume nowhere", "there is no"),
        ("--resume damaged.pt", "is damaged"),
        (f"--resume {FIXTURES / 'ppo_continuous_format_3'}", "has no memory"),
        (f"--init-from {FIXTURES / 'ppo_discrete_format_4'}", "has no memory"),
    ],
)
def test_bad_input_is_refused_and_nothing_leaks(flags, message):
    Path("damaged.pt").write_text("no checkpoint")
    before = dict(vars(ppo_discrete))
    with pytest.raises(ERRORS, match=message) as raised:
        train(flags)
    assert "\n" not in str(raised.value) and not Path("run").exists()
    assert all(vars(ppo_discrete)[name] is x for name, x in before.items())


def test_tensor_observations_are_refused():
    def make_envs(num_envs, seed):
        env = gym.make_vec("CartPole-v1", num_envs)
        return gym.wrappers.vector.TransformObservation(env, torch.from_numpy)

    with pytest.raises(ERRORS, match="give NumPy arrays"):
        recurrent.train(recurrent.DiscreteArgs(), make_envs)


def test_environments_that_are_already_built_are_refused():
    with pytest.raises(ERRORS, match="give a function"):
        recurrent.train(recurrent.DiscreteArgs(), gym.make_vec("CartPole-v1", 2))


def test_the_command_saves_at_ctrl_c_and_refuses_in_one_line(spawn, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    flags = f"{SMALL} --hide 1 3 --total-timesteps 1e9 --eval-every 256 --run-dir run"
    process = spawn(EXAMPLES / "recurrent.py", *flags.split())
    wait_for(Path("run/checkpoint.pt").exists)
    process.send_signal(signal.SIGINT)
    output, _ = process.communicate(timeout=60)
    assert process.returncode == 130 and "--resume run" in output and "Traceback" not in output
    done = python(EXAMPLES / "recurrent.py", "--resume", "run", "--hide", "0", check=False)
    assert done.returncode == 1 and re.fullmatch("error: the saved run has .*\n", done.stderr)


# ---- Stacking ------------------------------------------------------------------------------------


def test_a_stack_is_what_gymnasiums_wrapper_gives():
    def vector(*wrappers):
        return gym.make_vec("CartPole-v1", 3, "sync", wrappers=wrappers, max_episode_steps=5)

    ours = recurrent_stacking.Stack(vector(), 4, hide=(1,))
    theirs = vector(lambda env: gym.wrappers.FrameStackObservation(env, 4))
    shown = np.float32([1, 0, 1, 1])
    np.testing.assert_array_equal(ours.reset(seed=0)[0], theirs.reset(seed=0)[0] * shown)
    for actions in np.random.default_rng(0).integers(2, size=(14, 3)):
        np.testing.assert_array_equal(ours.step(actions)[0], theirs.step(actions)[0] * shown)


def test_a_stack_learns_a_cue_within_its_reach_and_the_script_opens_it():
    flags = f"{SMALL} {CUE} --stack 3 --total-timesteps 2560 --eval-episodes 32 --run-dir run"
    kinds = recurrent_stacking.DiscreteArgs, recurrent_stacking.ContinuousArgs
    assert recurrent_stacking.train(recurrent.parse(flags.split(), *kinds))["eval_return_mean"] == 1
    for ppo in (ppo_discrete, ppo_runner.discrete):
        assert ppo.load_agent("run")({"vector": np.float32([[1, 0], [0, 1], [0, 2]])}) == 1


def test_an_empty_stack_is_refused_in_one_line():
    words = ["--env-id", "Pendulum-v1", "--stack", "0"]
    done = python(EXAMPLES / "recurrent_stacking.py", *words, check=False)
    assert done.returncode == 1 and done.stderr == "error: --stack is 0: it must be at least 1\n"
