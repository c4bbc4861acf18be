"""Agents that act at the same time. One policy plays them all, and each agent is a row.

Row `game × agents + agent` has that agent's observation, its number, and for the critic the whole
state. An agent that is not playing has a row too, which is not valid, and so counts for nothing.
"""

import dataclasses
from collections.abc import Callable
from typing import Any

import numpy as np
from gymnasium.spaces import Dict, Discrete
from gymnasium.vector import AutoresetMode, VectorEnv

from ppo_runner.distributed import world_size
from ppo_runner.extension import Info, ScriptClass

FOR_PETTINGZOO = "for PettingZoo, pass the ParallelEnv itself, or ParallelEnvs(make_env)"
TAKES_TURNS = (
    "the players take turns: docs/examples/self_play.py trains envpool's two-player games (pgx)"
)


class Games(VectorEnv):
    """Several games of one task, with a row for each agent. A game resets on the next step."""

    metadata = {"autoreset_mode": AutoresetMode.NEXT_STEP}
    is_playing: np.ndarray  # for each row, whether its agent acts in the next step
    has_ended: np.ndarray  # for each game, whether the last step ended it

    def __init__(self, count: int, agents: int, parts: Info, action_space: Any):
        """`parts` has the spaces of observation, and of any action_mask and privileged_state."""
        self.num_envs = count * agents
        self.numbers = np.tile(np.arange(agents), count)
        self.single_observation_space = Dict(agent=Discrete(agents), **parts)
        self.single_action_space = action_space
        self.has_ended = np.zeros(count, bool)


@dataclasses.dataclass
class MakeGames:
    """A `make_envs` that counts games, and not rows."""

    build: Callable[[int, int], Games]
    agents: list[str]
    time_limit: int  # in steps, or 0 if it is not known

    def __call__(self, count: int, seed: int) -> Games:
        return self.build(count, seed)


class TeamEnvs(ScriptClass):
    """The runner's `Envs`, for `Games`. An episode is a whole game."""

    def __init__(self, make_games: MakeGames, count: int, seed: int, task: Any, **options: Any):
        self.agents = make_games.agents
        self.limit = make_games.time_limit
        rows = count * len(self.agents)
        super().__init__(lambda *_: make_games(count, seed), rows, seed, task, **options)
        self.resetting = ~self.env.is_playing  # the script ignores these rows' next step

    def recv(self) -> dict[str, np.ndarray]:
        outcome = super().recv()
        self.resetting = ~self.env.is_playing
        return outcome

    def track_episodes(self, amounts: Info, ended: np.ndarray, info: Info) -> None:
        super().track_episodes(amounts, self.env.has_ended.repeat(len(self.agents)), info)

    def last_episodes(self) -> Info:
        return by_game(super().last_episodes(), self.agents)

    def time_limit(self) -> int:
        return self.limit


def by_game(episodes: Info, agents: list[str]) -> Info:
    """From each row's sums, each game's: the mean over those who played, and each one's return."""
    lengths = episodes["length"].reshape(-1, len(agents))
    players = np.maximum((lengths > 0).sum(axis=1), 1)
    games = {}
    for name, x in episodes.items():
        is_a_sum = not name.startswith("info/")  # those are kept only where `info` had them
        games[name] = x.reshape(lengths.shape).sum(axis=1) / players if is_a_sum else x
    games["length"] = lengths.max(axis=1)
    returns = episodes["return"].reshape(lengths.shape).T
    return games | {f"agent/{name}": x for name, x in zip(agents, returns, strict=True)}


class OneEpisodeEachGame:
    """`TeamEnvs` for the script's evaluation, which counts the episodes of its first few rows."""

    def __init__(self, envs: TeamEnvs):
        self.envs = envs

    def __getattr__(self, name: str) -> Any:
        return getattr(self.envs, name)

    @property
    def current_episode(self) -> Info:
        games = by_game(self.envs.current_episode, self.envs.agents)
        return {name: np.resize(x, len(self.envs.obs)) for name, x in games.items()}

    @property
    def ended(self) -> np.ndarray:
        return np.resize(self.envs.env.has_ended, len(self.envs.obs))


def with_defaults(script: Any, asked: Any, task: Any, family: str, games: MakeGames) -> Any:
    """A new run's settings, with the defaults of teams, and with whole games for each rank."""
    usual = script.with_defaults(asked, task, family)
    multiple = len(games.agents) * world_size()
    defaults: Info = {"num_envs": max(1, usual.num_envs // multiple) * multiple}
    if not task.images:  # one network must play every part
        defaults["hidden_sizes"] = (128, 128)
    if games.time_limit:  # V cannot learn of a future far beyond the limit, which it never sees
        defaults["gamma"] = min(usual.gamma, max(0.9, 1 - 2.5 / games.time_limit))
    missing = {name: x for name, x in defaults.items() if getattr(asked, name) is None}
    args = dataclasses.replace(asked, **missing)
    script.require(
        args.num_envs % multiple == 0,
        f"--num-envs counts agents, and a game has {len(games.agents)}: "
        f"give a multiple of {multiple}",
    )
    return args
