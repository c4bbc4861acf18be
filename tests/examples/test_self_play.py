"""The worked example in docs/examples/self_play.py, its opponents and its terminal game."""

import importlib
import io
import json
import re
import signal
import sys
import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from envpool.registration import registry
from gymnasium.spaces import Box, Discrete
from helpers import ROOT
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import ppo_discrete
import ppo_runner.discrete as ppo

DOCS = ROOT / "docs"
with pytest.MonkeyPatch.context() as patch:
    patch.syspath_prepend(DOCS / "examples")
    opponents = importlib.import_module("opponents")
    play_against = importlib.import_module("play_against")
    self_play = importlib.import_module("self_play")

EAGER = "--no-compile --no-cuda --no-bf16"
TINY = f"{EAGER} --num-envs 4 --num-steps 8 --hidden-sizes 8 --total-timesteps 64"
PGX = {name for name, spec in registry.specs.items() if "pgx" in spec[0]}
GAMES = sorted(PGX - {"Play2048-v1", "SparrowMahjong-v1"})


@pytest.fixture
def command(monkeypatch, capsys):
    """Runs a file's `main` with these words and this input, and returns what it printed."""
    # `main` makes these settings for the whole process, and they would outlast the test.
    monkeypatch.setattr(ppo_discrete, "tune_process", lambda: None)
    monkeypatch.setattr(threading, "excepthook", threading.excepthook)

    def run(words, module=self_play, typed=""):
        monkeypatch.setattr(sys, "argv", ["example", *words.split()])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        module.main()
        return capsys.readouterr().out

    return run


def summary(folder):
    return json.loads(Path(folder, "summary.json").read_text())


def position(*rows):
    """A batch of one board, on which X is to move."""
    marks = np.array([list(row) for row in rows])
    legal = (marks == ".").flatten() if len(rows) == 3 else marks[0] == "."
    board = np.stack([marks == "X", marks == "O"], 2)
    return {"observation": board[None], "action_mask": legal[None]}


def choices(opponent, obs):
    rng = np.random.default_rng(0)
    return {int(opponents.choose(opponent, obs, rng)[0]) for _ in range(60)}


class Scripted:
    """A game in envpool's layout. Player 0 moves twice, then player 1, then player 0, who wins."""

    single_observation_space = Box(-9, 9, (1,))
    single_action_space = Discrete(2)
    movers = [0, 0, 1, 0, 1]
    values = [0.1, 0.2, -0.4, 0.6, 9.0]  # what the mover sees; the other player sees 7

    def reset(self):
        self.time = 0
        return self.look()

    def look(self):
        views = np.full((2, 1), 7, np.float32)
        views[self.movers[self.time]] = self.values[self.time]
        mover = np.array([self.movers[self.time]])
        return views, {"current_player": mover, "legal_action_mask": np.ones((1, 2), bool)}

    def step(self, actions):
        self.time = (self.time + 1) % 5
        over = np.array([self.time == 4])
        views, info = self.look()
        return views, np.array([1.0, -1.0]) * over, over, np.array([False]), info

    def close(self):
        pass


def test_the_advantages_of_a_game_with_a_double_move_are_those_worked_out_by_hand(monkeypatch):
    def estimate_and_keep(rollout, args):
        rollout.value.copy_(rollout.obs[:, :, -1])  # a critic whose V is what the mover sees
        estimate(rollout, args)
        kept.append(rollout.advantage[:5, 0].tolist())

    kept = []
    estimate = ppo_discrete.estimate_advantages
    monkeypatch.setattr(ppo_discrete, "estimate_advantages", estimate_and_keep)
    monkeypatch.setattr(ppo, "build_envs", lambda *_, **options: Scripted())
    flags = "--num-envs 1 --total-timesteps 8 --gamma 0.9 --gae-lambda 0.5 --no-norm-adv"
    self_play.train(ppo.parse(f"{TINY} {flags} --eval-episodes 0".split(), self_play.Args))
    # move  player  next   δ                                A = δ ± 0.45 A'
    # 3     0       ends   1 − 0.6               =  0.4     0.4
    # 2     1       other  −0.9 × 0.6 + 0.4      = −0.14    −0.14 − 0.45 × 0.4      = −0.32
    # 1     0       other  −0.9 × −0.4 − 0.2     =  0.16    0.16 − 0.45 × −0.32     = 0.304
    # 0     0       same   +0.9 × 0.2 − 0.1      =  0.08    0.08 + 0.45 × 0.304     = 0.2168
    assert kept == [pytest.approx([0.2168, 0.304, -0.32, 0.4, 0], abs=1e-6)]


@pytest.mark.parametrize("game, low, high", [("TicTacToe-v1", 0, 0), ("Backgammon-v1", 0.45, 0.65)])
def test_the_share_of_moves_after_which_the_same_player_goes_on(game, low, high):
    envs = self_play.SelfPlay(self_play.Args(env_id=game), 32, seed=0)
    rng = np.random.default_rng(0)
    obs, _ = envs.reset()
    again = []
    for _ in range(100):
        obs, _, over, _, info = envs.step(opponents.choose("random", obs, rng))
        again.extend(~info["opponent_is_next"][~over & (info["elapsed_step"] > 0)])
    assert low <= np.mean(again) <= high


def test_the_players_rows_stay_in_order_on_many_cores(monkeypatch):
    monkeypatch.setattr(ppo_discrete, "cores", lambda: 8)
    envs = self_play.SelfPlay(self_play.Args(env_id="TicTacToe-v1"), 200, seed=0)
    rng = np.random.default_rng(0)
    obs, _ = envs.reset()
    for _ in range(40):
        obs, _, over, _, _ = envs.step(opponents.choose("random", obs, rng))
        free = ~obs["observation"].any(3).reshape(-1, 9)
        assert (free == obs["action_mask"])[~over].all()


def test_a_match_gives_the_agent_each_side_in_turn_and_its_own_reward():
    match = self_play.Match(self_play.Args(env_id="TicTacToe-v1", opponent="random"), 64, seed=0)
    rng = np.random.default_rng(0)
    obs, _ = match.reset()
    lengths = [set(), set()]
    for _ in range(40):  # several games in each environment
        obs, reward, _, _, info = match.step(opponents.choose("perfect", obs, rng))
        assert reward.min() >= 0
        for game in np.flatnonzero(reward):
            lengths[game % 2].add(int(info["elapsed_step"][game]))
    assert lengths == [{5, 7, 9}, {6, 8}]  # the first player wins on an odd move


def test_lookahead_wins_or_else_blocks_or_else_moves_at_random():
    assert choices("lookahead", position("XX.", "OO.", "...")) == {2}
    assert choices("lookahead", position("X..", "OO.", "X..")) == {5}
    assert choices("lookahead", position("XO.", "...", "...")) == set(range(2, 9))
    top = ["......."] * 3
    assert choices("lookahead", position(*top, "X.....O", "X.....O", "X.....O")) == {0}
    assert choices("lookahead", position(*top, "..OX...", ".OXX...", "OXOX..O")) == {3}
    assert choices("lookahead", position(*top, ".......", "XX.....", "OO.OX..")) == {2}
    # A stone in column 3 would fall past the gap in O's row.
    assert choices("lookahead", position(*top, ".......", "OOO....", "XXO.X.X")) == set(range(7))


def test_exact_search_knows_the_only_replies_that_do_not_lose():
    assert choices("perfect", position("O..", "...", "...")) == {4}
    assert choices("perfect", position("...", ".O.", "...")) == {0, 2, 6, 8}
    assert choices("perfect", position("O..", ".X.", "..O")) == {1, 3, 5, 7}


@pytest.mark.parametrize("game", GAMES)
def test_every_game_of_two_trains(command, game):
    command(f"{TINY} --env-id {game} --run-dir run --eval-episodes 0 --optimizer adam")
    assert summary("run")["global_step"] == 64
    assert ppo.load_agent("run").networks.actor.head.bias.abs().max() > 0  # it began at 0


def test_a_new_run_has_the_sizes_of_any_other_envpool_task(command):
    command(f"{EAGER} --total-timesteps 1 --eval-episodes 0 --run-dir run")
    args = summary("run")["args"]
    assert (args["num_envs"], args["num_steps"]) == (1024, 8)


def test_self_play_learns_and_its_curves_show_it(command):
    sizes = "--num-envs 256 --num-steps 8 --num-minibatches 4 --hidden-sizes 64 64"
    game = "--env-id TicTacToe-v1 --opponent random --total-timesteps 100k"
    printed = command(f"{EAGER} {sizes} {game} --run-dir run")
    events = EventAccumulator("run").Reload()
    kinds = ["wins", "draws", "losses"]
    wins, draws, losses = [[x.value for x in events.Scalars(f"eval/{kind}")] for kind in kinds]
    assert np.sum([wins, draws, losses], 0) == pytest.approx([1] * 5)
    assert wins[-1] > 0.8 and losses[-1] < 0.05  # random moves win 44%, and lose as many
    assert f"against random: {wins[-1]:.1%} wins" in printed
    assert summary("run")["eval_return_mean"] == pytest.approx(wins[-1] - losses[-1], abs=0.1)


def test_resume_and_evaluate_need_nothing_repeated(command):
    game = "--env-id TicTacToe-v1 --opponent lookahead --ent-coef 0.2 --eval-episodes 20"
    command(f"{TINY} {game} --run-dir run")
    before = summary("run")["args"]
    command("--resume run --total-timesteps 128")
    assert summary("run")["global_step"] == 128
    assert summary("run")["args"] == before | {"total_timesteps": 128}
    scores, shares = command("--evaluate run").splitlines()
    assert json.loads(scores)["eval_return_mean"] == summary("run")["eval_return_mean"]
    assert re.fullmatch("against lookahead: .* losses in 20 games", shares)
    assert "against perfect: 0.0% wins" in command("--evaluate run/best --opponent perfect")
    command(f"{EAGER} --init-from run --run-dir next --total-timesteps 1 --num-envs 4")
    assert summary("next")["args"]["env_id"] == "TicTacToe-v1"


def test_ctrl_c_saves_a_run_that_then_resumes(command, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(SystemExit) as stop:
        patch.setattr(self_play, "play_match", lambda *_: signal.raise_signal(signal.SIGINT))
        command(f"{TINY} --run-dir run --eval-episodes 2")
    assert stop.value.code == 130
    assert summary("run")["global_step"] == 32
    command("--resume run")
    assert summary("run")["global_step"] == 64


@pytest.mark.parametrize(
    "words, message",
    [
        ("--env-id SparrowMahjong-v1", "has 3 players"),
        ("--env-id Play2048-v1", "has one player: use ppo-discrete"),
        ("--env-id CartPole-v1", "has one player: use ppo-discrete"),
        ("--env-id gymnasium:CartPole-v1", "has one player: use ppo-discrete"),
        ("--env-id Pendulum-v1", "has one player: use ppo-continuous"),
        ("--total-timesteps 0", "--total-timesteps is 0"),
        ("--eval-episodes -1", "--eval-episodes is -1"),
        ("--env-id ConnectFour", "did you mean ConnectFour-v1"),
        ("--env-id Hex-v1 --opponent lookahead", "cannot play Hex-v1: choose random"),
        ("--env-kwargs colour red", "check --env-id and --env-kwargs"),
        ("--env-id IntersectionMultiAgent-v0", "(same time: use ppo-discrete|envpool 1.2.5)"),
        ("--resume nowhere", "there is no nowhere"),
    ],
)
def test_bad_input_is_refused_in_one_line(command, words, message):
    with pytest.raises(SystemExit, match=f"^error: .*{message}.*$"):
        command(f"{TINY} {words}")
    assert not list(Path().iterdir())


def test_a_game_of_three_is_not_sent_back_to_the_runner(command):
    with pytest.raises(SystemExit) as stop:
        command(f"{TINY} --env-id SparrowMahjong-v1")
    message = stop.value.code
    assert "has 3 players: choose a game of two" in message
    assert "ppo-" not in message and "ppo_" not in message and "\n" not in message


def test_the_runner_points_to_the_example():
    with pytest.raises(ppo.RunError, match="docs/examples/self_play.py"):
        ppo.train(ppo.parse(f"{TINY} --env-id TicTacToe-v1".split()))


@pytest.mark.parametrize(
    "game, flags, typed, ending",
    [
        ("TicTacToe-v1", "", "7 8 9", "O O 3\n4 5 6\nX X X\nYou win."),
        ("TicTacToe-v1", "--second", "7 8", "O O O\n4 5 6\nX X 9\nThe agent wins."),
        ("TicTacToe-v1", "", "2 5 6 7 9", "O X O\nO X X\nX O X\nIt is a draw."),
        ("ConnectFour-v1", "", "7 7 7 7", "O . . . . . X\n1 2 3 4 5 6 7\nYou win."),
    ],
)
def test_a_person_plays_in_the_terminal(command, monkeypatch, game, flags, typed, ending):
    command(f"{TINY} --env-id {game} --run-dir run --eval-episodes 0")
    monkeypatch.setattr(ppo, "load_agent", lambda _: lambda obs: obs["action_mask"].argmax())
    assert command(f"run {flags}", play_against, typed.replace(" ", "\n")).endswith(f"{ending}\n")


def test_the_terminal_game_answers_bad_input(command, capsys):
    command(f"{TINY} --env-id TicTacToe-v1 --run-dir run --eval-episodes 0")
    with pytest.raises(SystemExit, match="the input ended before the game did"):
        command("run", play_against, "0\nten\n\n5\n5\n")
    printed = capsys.readouterr().out
    assert re.findall("'(.*)' is not a free cell", printed) == ["0", "ten", "", "5"]
    assert printed.count("The agent takes cell") == 1
    with pytest.raises(SystemExit, match="there is no nowhere"):
        command("nowhere", play_against)
    command(f"{TINY} --env-id KuhnPoker-v1 --run-dir poker --eval-episodes 0")
    with pytest.raises(SystemExit, match="poker plays KuhnPoker-v1"):
        command("poker", play_against)


def test_the_search_in_the_docs_tells_a_weak_agent_from_a_perfect_one(command, monkeypatch, capsys):
    def perfect(obs):
        batch = {name: x[None] for name, x in obs.items()}
        return torch.tensor(opponents.choose("perfect", batch, np.random.default_rng(0))[0])

    [code] = re.findall("```python\n(.*?)```", (DOCS / "self_play.md").read_text(), re.S)
    command(f"{TINY} --env-id TicTacToe-v1 --run-dir runs/three1 --eval-episodes 0")
    exec(code, {})
    monkeypatch.setattr(ppo, "load_agent", lambda _: perfect)
    exec(code, {})
    assert capsys.readouterr().out.splitlines() == ["True True", "False False"]
