"""Self-play on envpool's two-player board and card games. docs/self_play.md explains it.

python docs/examples/self_play.py --env-id ConnectFour-v1 --run-dir runs/four
python docs/examples/self_play.py --evaluate runs/four --opponent random

One network plays both sides, and sees each position from the side that is to move. Where the
opponent moves next, V(s') and the later advantages are the opponent's, so they count with a minus.
The environment only has to say where that is, in info["opponent_is_next"].
"""

import sys
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import opponents
from gymnasium.spaces import Box, Dict, MultiBinary
from gymnasium.vector import AutoresetMode, VectorEnv
from torch import nn
from tqdm import tqdm

import ppo_runner.discrete as ppo
from ppo_runner.cli import command_line
from ppo_runner.distributed import is_leader

Observations = dict[str, np.ndarray]
Step = tuple[Observations, np.ndarray, np.ndarray, np.ndarray, dict[str, Any]]


@dataclass(kw_only=True)
class Args(ppo.Args):
    """Train by self-play. DEFAULTS, in this file, replaces some of the defaults named below."""

    total_timesteps: float = 5e6  # moves of both sides together
    eval_episodes: int = 200  # games against the opponent; 0 turns all evaluation off
    # Whom evaluations play against. Default: the strongest that knows the game
    opponent: opponents.Opponent | None = None


# What a new run takes where no flag says otherwise.
DEFAULTS = {
    "env_id": "ConnectFour-v1",
    "num_envs": 1024,  # as for any envpool task: environments from `make_envs` would get only 128
    "hidden_sizes": (128, 128),
    "update_epochs": 2,
    "ent_coef": 0.6,  # a policy that stops exploring never learns to answer the moves it avoids
    "gae_lambda": 0.5,  # with so much exploration, later moves are noisy evidence
    "gamma": 0.98,  # prefer to win soon, and to lose late
}


class SelfPlay(VectorEnv):
    """Shows each game from the side that is to move, and pays the side that has just moved."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}

    def __init__(self, args: Args, num_envs: int, seed: int, **options: Any) -> None:
        # A pool with several threads would give the players' rows in the order that games finish.
        self.games = ppo.build_envs(args, num_envs, seed, num_threads=1, **options)
        self.num_envs = num_envs
        self.single_action_space = self.games.single_action_space
        self.single_observation_space = Dict(
            observation=self.games.single_observation_space,
            action_mask=MultiBinary(int(self.single_action_space.n)),
        )

    def reset(self, **_: object) -> tuple[Observations, dict[str, Any]]:
        views, info = self.games.reset()
        return self.observe(views, info), info

    def step(self, actions: np.ndarray) -> Step:
        moved = self.mover
        views, rewards, terminated, truncated, info = self.games.step(actions)
        obs = self.observe(views, info)
        info["opponent_is_next"] = self.mover != moved  # in some games a player moves twice
        return obs, self.of_player(rewards, moved), terminated, truncated, info

    def observe(self, views: np.ndarray, info: dict[str, Any]) -> Observations:
        self.mover = info["current_player"]
        view = self.of_player(views, self.mover)
        return {"observation": view, "action_mask": info["legal_action_mask"]}

    def of_player(self, rows: np.ndarray, player: np.ndarray) -> np.ndarray:
        """envpool gives a row for each player of each game. This picks one for each game."""
        return rows[2 * np.arange(self.num_envs) + player]

    def render(self) -> Any:
        return self.games.render()

    def close_extras(self, **_: object) -> None:
        self.games.close()


class Match(SelfPlay):
    """The agent against `args.opponent`, whose move replaces the agent's when it is its turn.

    Every reward is the agent's. The agent begins every other game.
    """

    def __init__(self, args: Args, num_envs: int, seed: int) -> None:
        options = {"render_mode": "rgb_array"} if args.capture_video else {}
        super().__init__(args, num_envs, seed, **options)
        self.opponent = args.opponent or "random"
        self.rng = np.random.default_rng(seed)
        self.begins = (seed + np.arange(num_envs)) % 2 == 0
        self.agents_turn = self.begins

    def reset(self, **_: object) -> tuple[Observations, dict[str, Any]]:
        self.obs, info = super().reset()
        self.agents_turn = self.begins
        return self.obs, info

    def step(self, actions: np.ndarray) -> Step:
        replies = opponents.choose(self.opponent, self.obs, self.rng)
        moves = np.where(self.agents_turn, actions, replies)
        self.obs, reward, terminated, truncated, info = super().step(moves)
        reward = np.where(self.agents_turn, reward, -reward)  # one's gain is the other's loss
        next_turn = self.agents_turn ^ info.pop("opponent_is_next")
        self.agents_turn = np.where(info["elapsed_step"] == 0, self.begins, next_turn)
        return self.obs, reward, terminated, truncated, info


def play_match(agent: nn.Module, args: Args) -> dict[str, float]:
    """The shares of wins, draws and losses, when the agent makes its most likely moves."""
    match = Match(args, args.eval_episodes, args.seed % 2**30)  # envpool's seeds have 31 bits
    obs, _ = match.reset()
    results = np.zeros(match.num_envs)
    playing = np.ones(match.num_envs, bool)
    while playing.any():  # only each environment's first game counts
        obs, reward, terminated, truncated, _ = match.step(agent(obs).numpy(force=True))
        results += reward * playing
        playing &= ~(terminated | truncated)
    match.close()
    kinds = {"wins": results > 0, "draws": results == 0, "losses": results < 0}
    return {name: float(games.mean()) for name, games in kinds.items()}


def report(shares: dict[str, float], args: Args) -> None:
    words = ", ".join(f"{share:.1%} {name}" for name, share in shares.items())
    tqdm.write(f"against {args.opponent}: {words} in {args.eval_episodes} games")


def train(args: Args) -> None:
    """Train, or with --evaluate only score. Bad input raises RunError."""
    asked = resolve(args)
    make_envs = partial(SelfPlay, asked)
    eval_envs = partial(Match, asked)  # an agent's score against itself would say nothing
    if asked.evaluate:
        ppo.train(args, make_envs, eval_envs=eval_envs)
        if asked.eval_episodes:
            report(play_match(ppo.load_agent(asked.evaluate), asked), asked)
        return
    with ppo.training(args, make_envs, eval_envs) as run:
        plays_matches = asked.eval_episodes > 0 and is_leader()  # one process, under torchrun
        for numbers in run:
            is_last = numbers["global_step"] >= run.args.total_timesteps
            if plays_matches and (is_last or "eval/episodic_return" in numbers):
                shares = play_match(run.agent, asked)
                report(shares, asked)
                for name, share in shares.items():
                    run.log(f"eval/{name}", share)


def resolve(args: Args) -> Args:
    """Fill in the defaults, and check the game. Returns `args` on top of any saved run's."""
    asked, _ = ppo.recall(args)
    if not (asked.resume or asked.evaluate):
        for name, value in DEFAULTS.items():
            if getattr(asked, name) is None:
                setattr(args, name, value)
        asked, _ = ppo.recall(args)
    check_game(asked)
    known: list[opponents.Opponent] = opponents.KNOWN.get(asked.env_id, ["random"])
    args.opponent = asked.opponent = asked.opponent or known[-1]
    if asked.opponent not in known:
        fix = f"choose {' or '.join(known)}"
        raise ppo.RunError(f"--opponent {asked.opponent} cannot play {asked.env_id}: {fix}")
    return asked


def check_game(args: Args) -> None:
    game = ppo.build_envs(args, 1, 0)
    views, info = game.reset()
    game.close()
    takes_turns = "current_player" in info
    envpool_config = getattr(game, "config", {})
    players = len(views) if takes_turns else envpool_config.get("max_num_players", 1)
    if takes_turns and "legal_action_mask" not in info:
        raise ppo.RunError(f"{args.env_id} is not one of pgx's games: see docs/self_play.md")
    if takes_turns and players == 2:
        return
    if takes_turns:
        fix = "choose a game of two from docs/self_play.md"
        raise ppo.RunError(f"{args.env_id} has {players} players: {fix}")
    space = game.single_action_space
    is_continuous = isinstance(space, Box) and space.dtype.kind == "f"
    command = "ppo-continuous" if is_continuous else "ppo-discrete"
    cause = "has one player" if players == 1 else "has agents that act at the same time"
    raise ppo.RunError(f"{args.env_id} {cause}: use {command}")


def main() -> None:
    with command_line(ppo.runner):
        train(ppo.parse(sys.argv[1:], Args))


if __name__ == "__main__":
    main()
