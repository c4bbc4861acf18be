"""envpool's tasks in which several agents act at once."""

import warnings
from functools import partial
from typing import Any

import numpy as np
import optree
from gymnasium.spaces import Box, Discrete, MultiBinary

from ppo_runner.extension import Info
from ppo_runner.teams import TAKES_TURNS, Games, MakeGames


def games_of(script: Any, args: Any, options: Info) -> MakeGames | None:
    """What builds the games of envpool's task `args.env_id`, or None if that has one player."""
    import envpool

    options = args.env_kwargs | options
    with script.explained(f"cannot build {args.env_id}", "check --env-id and --env-kwargs"):
        spec = envpool.make_spec(args.env_id, **options)
    players = spec.config.max_num_players
    if players == 1:
        return None
    script.require("info:current_player" not in spec.state_array_spec, TAKES_TURNS)
    build = partial(EnvPoolGames, script, args.env_id, options)
    names = [str(number) for number in range(players)]
    return MakeGames(build, names, script.envpool_time_limit(spec.config._asdict()))


class EnvPoolGames(Games):
    def __init__(self, script: Any, env_id: str, options: Info, count: int, seed: int):
        import envpool

        options = {"num_threads": min(script.cores(), count)} | options
        with script.explained(f"cannot build {env_id}", "check --env-id and --env-kwargs"):
            self.pool = pool = envpool.make_gymnasium(env_id, num_envs=count, seed=seed, **options)
        with warnings.catch_warnings(action="ignore"):  # Gymnasium's, on envpool's float64 bounds
            parts: Info = {"observation": pool.observation_space}
            actions = pool.action_space
        given = pool.spec.state_array_spec
        if "info:state" in given:
            parts["privileged_state"] = Box(-np.inf, np.inf, tuple(given["info:state"].shape))
        if "info:players.action_mask" in given and isinstance(actions, Discrete):
            parts["action_mask"] = MultiBinary(int(actions.n))
        players = pool.config["max_num_players"]
        super().__init__(count, players, parts, actions)
        self.games = np.arange(count, dtype=np.int32).repeat(players)  # of each row
        *_, (self.action_name, self.action_spec) = pool.spec.action_array_spec.items()

    def reset(self, **_: object) -> tuple[Info, Info]:
        obs, info = self.pool.reset()
        obs, info = self.in_rows(obs, info)
        self.is_playing = info.get("active", np.ones(self.num_envs)).astype(bool)
        return self.observe(obs, info), numbers_in(info)

    def step(self, actions: np.ndarray) -> tuple:
        actions = np.ascontiguousarray(actions, self.action_spec.dtype)
        results = self.pool.step({"players.env_id": self.games, self.action_name: actions})
        obs, reward, game_terminated, game_truncated, info = results
        info |= {"game_terminated": game_terminated, "game_truncated": game_truncated}
        (obs, reward), info = self.in_rows((obs, reward), info)

        # Some families have end flags for each agent, besides those of its game.
        terminated = info.get("terminated", info.get("done", False)) | info["game_terminated"]
        truncated = info.get("truncated", False) | info["game_truncated"]
        was_reset = self.has_ended[self.games]
        is_present = info.get("active", self.is_playing | was_reset)  # MarlGrid's may join late
        self.is_playing = np.logical_and(is_present, ~(terminated | truncated))
        ended = info["game_terminated"] | info["game_truncated"]
        self.has_ended = ended[self.numbers == 0]
        return self.observe(obs, info), reward, terminated, truncated, numbers_in(info)

    def in_rows(self, of_players: Any, info: Info) -> tuple[Any, Info]:
        """envpool gives the games in the order that they finished, and some entries once a game."""
        players = info.pop("players")
        order = np.argsort(players["env_id"], kind="stable")
        places = np.argsort(info["env_id"])[self.games]
        of_players, players = optree.tree_map(lambda x: x[order], (of_players, players))
        return of_players, optree.tree_map(lambda x: x[places], info) | players

    def observe(self, obs: Any, info: Info) -> Info:
        parts = {"observation": obs, "agent": self.numbers}
        return parts | {
            "action_mask": info.get("action_mask"),
            "privileged_state": info.get("state"),
        }

    def render(self) -> Any:
        return self.pool.render()

    def close_extras(self, **_: object) -> None:
        del self.pool  # only deleting a pool frees it


def numbers_in(info: Info) -> Info:
    """The entries that have one number for each row."""
    return {key: x for key, x in info.items() if getattr(x, "ndim", 0) == 1}
