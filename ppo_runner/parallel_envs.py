"""Training on a PettingZoo `ParallelEnv`, and playing in one. This does not import PettingZoo."""

import copy
import inspect
from collections.abc import Callable
from functools import partial
from numbers import Real
from typing import Any

import numpy as np
import optree
import torch
from gymnasium.spaces import Discrete, MultiBinary
from gymnasium.vector.utils import concatenate, create_empty_array

from ppo_runner.extension import Info
from ppo_runner.parallel_spaces import SharedSpaces, SpaceError
from ppo_runner.teams import FOR_PETTINGZOO, TAKES_TURNS, Games, MakeGames


def games_of(script: Any, env: Any, name: str) -> Any:
    """What builds the games of a `ParallelEnv` or `ParallelEnvs`. All else stays as it is."""
    if hasattr(env, "possible_agents") and not callable(env):
        env = ParallelEnvs(partial(copy_of, script, env))
    if not isinstance(env, ParallelEnvs):
        check_takes_count_and_seed(script, env, name)
        return env
    script.require(
        callable(env.make_env), "ParallelEnvs takes a function that builds a ParallelEnv"
    )
    first, second = env.make_env(), env.make_env()
    script.require(hasattr(first, "possible_agents"), "make_env must return a ParallelEnv")
    script.require(
        not hasattr(first, "agent_iter"), f"{TAKES_TURNS}. For others, use parallel_env()"
    )
    is_shared = first.unwrapped is second.unwrapped
    script.require(not is_shared, "the environments share one object: build each its own")
    first.close()
    second.close()
    names = list(map(str, first.possible_agents))
    time_limit = getattr(first.unwrapped, "max_cycles", None) or 0  # PettingZoo's name for it
    return MakeGames(partial(ParallelGames, script, env), names, time_limit)


def check_takes_count_and_seed(script: Any, make_envs: Any, name: str) -> None:
    try:
        signature = inspect.signature(make_envs)
    except (TypeError, ValueError):  # it is None, or environments that are built
        return
    with script.explained(f"{name} must take num_envs and a seed", FOR_PETTINGZOO, TypeError):
        signature.bind(1, 0)


def copy_of(script: Any, env: Any) -> Any:
    with script.explained("the environment cannot be copied", "give ParallelEnvs(make_env)"):
        return copy.deepcopy(env)


class ParallelEnvs:
    """Give this to `train` in place of `make_envs`. `make_env()` builds one `ParallelEnv`.

    With `use_state`, the critic sees `env.state()`, if the environment has a `state_space`.
    """

    def __init__(self, make_env: Callable[[], Any], use_state: bool = True):
        self.make_env = make_env
        self.use_state = use_state


class ParallelGames(Games):
    def __init__(self, script: Any, maker: ParallelEnvs, count: int, seed: int):
        self.error = script.RunError
        self.envs = [maker.make_env() for _ in range(count)]
        try:
            self.shared = shared = SharedSpaces(self.envs[0])
        except SpaceError as error:
            raise self.error(str(error)) from None
        parts = {"observation": shared.observation_space}
        if isinstance(shared.action_space, Discrete):
            parts["action_mask"] = MultiBinary(int(shared.action_space.n))
        self.has_state = maker.use_state and getattr(self.envs[0], "state_space", None) is not None
        if self.has_state:
            parts["privileged_state"] = self.envs[0].state_space
        super().__init__(count, len(shared.agents), parts, shared.action_space)
        # Each game's rows, by agent.
        numbers = np.arange(self.num_envs).reshape(count, -1).tolist()
        self.rows = [dict(zip(shared.agents, x, strict=True)) for x in numbers]
        # A row keeps its latest observation. Until its agent first plays, any will do.
        self.latest = [self.single_observation_space.sample()] * self.num_envs

    def reset(self, *, seed: int, options: None = None) -> tuple[Info, Info]:
        self.is_playing = np.zeros(self.num_envs, bool)
        self.is_out = np.zeros(self.num_envs, bool)
        info: Info = {}
        for game, env in enumerate(self.envs):
            observations, infos = env.reset(seed=seed + game)
            self.note(game, observations, infos, info)
        return self.batch(), info

    def step(self, actions: np.ndarray) -> tuple:
        reward = np.zeros(self.num_envs)
        truncated = np.zeros(self.num_envs, bool)
        was_playing = self.is_playing.copy()
        info: Info = {}
        for game, (env, rows) in enumerate(zip(self.envs, self.rows, strict=True)):
            if self.has_ended[game]:
                self.is_out[list(rows.values())] = False
                observations, infos = env.reset()
                self.note(game, observations, infos, info)
                continue
            own = {
                agent: self.shared.own_action(agent, actions[rows[agent]]) for agent in env.agents
            }
            observations, rewards, terminations, truncations, infos = env.step(own)
            for agent, row in rows.items():
                reward[row] = rewards.get(agent, 0)
                truncated[row] = truncations.get(agent, False) and not terminations.get(agent)
                # Some environments leave an agent in `env.agents` after its end.
                has_ended = self.is_out[row] or truncated[row] or terminations.get(agent, False)
                self.is_out[row] = has_ended and agent in env.agents
            self.note(game, observations, infos, info)
        terminated = was_playing & ~self.is_playing & ~truncated
        return self.batch(), reward, terminated, truncated, info

    def note(self, game: int, observations: Info, infos: Info, info: Info) -> None:
        """Keep what one game has shown, and add the numbers in its infos to `info`."""
        env = self.envs[game]
        self.has_ended[game] = all(self.is_out[self.rows[game][x]] for x in env.agents)
        state = {"privileged_state": env.state()} if self.has_state else {}
        for agent, row in self.rows[game].items():
            self.is_playing[row] = agent in env.agents and not self.is_out[row]
            own_info = infos.get(agent, {})
            if agent in observations:
                try:
                    self.latest[row] = (
                        self.shared.observe(agent, observations[agent], own_info) | state
                    )
                except SpaceError as error:
                    raise self.error(str(error)) from None
            elif self.is_playing[row]:
                raise self.error(f"{agent} is in env.agents, but has no observation: give it one")
            for key, x in own_info.items():
                if isinstance(x, Real | np.bool_):
                    if key not in info:
                        info[key] = np.full(self.num_envs, np.nan)
                    info[key][row] = x

    def batch(self) -> Info:
        space = self.single_observation_space
        return concatenate(space, self.latest, create_empty_array(space, self.num_envs))

    def render(self) -> Any:
        return [self.envs[0].render()]

    def close_extras(self, **_: object) -> None:
        for env in self.envs:
            env.close()


class Team:
    """A trained agent that plays every part in `env`: `env.step(team(observations, infos))`."""

    def __init__(self, agent: Any, env: Any):
        self.agent = agent
        self.env = env
        self.shared = SharedSpaces(env)
        numbers = [span for keys, span in agent.task.fields if keys == ["agent"]]
        if [list(span) for span in numbers] != [[0, len(self.shared.agents)]]:
            cause = f"this agent was not trained as a team of {len(self.shared.agents)}"
            raise agent.script.RunError(f"{cause}: give Team the environment that it trained on")

    @torch.no_grad()
    def __call__(self, observations: Info, infos: Info, sample: bool = False) -> Info:
        """The action of each agent that is playing."""
        agents = list(self.env.agents)
        if not agents:
            return {}
        rows = [self.shared.observe(x, observations[x], infos.get(x, {})) for x in agents]
        batch = optree.tree_map(lambda *parts: np.stack(parts), *rows)
        actions = self.agent(batch, sample=sample).numpy(force=True)
        pairs = zip(agents, actions, strict=True)
        return {agent: self.shared.own_action(agent, action) for agent, action in pairs}
