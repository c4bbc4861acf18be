"""Time each feature, on a small and a large input, beside the plain path or Stable-Baselines3.

    python benchmarks/features.py                    # about 15 minutes on 2 cores
    python benchmarks/features.py --only masks saving

Every figure is a rate, so a ratio above 1 is in the feature's favour. All of it runs on the CPU.
"""

import itertools
import sys
import time
import timeit
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import tyro
from common import ROOT, call, import_runner, import_script, load, machine, require, save
from feature_tasks import Crowd, Single, SingleWithMask, Still, image, singles, vector
from gymnasium.spaces import Dict

import ppo_discrete
import ppo_runner.continuous
import ppo_runner.discrete

sys.path.append(str(ROOT / "docs" / "examples"))

SB3 = "Stable-Baselines3"
FOLDERS = (f"run{number}" for number in itertools.count())


class Row(NamedTuple):
    input: str
    interface: str
    rate: float
    beside: str
    other_rate: float


class Timer:
    """Measures rates, each for about so many seconds."""

    def __init__(self, seconds: float, compile: bool) -> None:
        self.seconds = seconds
        self.settings = dict(compile=compile, cuda=False, eval_episodes=0, total_timesteps=1e9)

    def args(self, kind: Any, **settings: Any) -> Any:
        return kind(run_dir=next(FOLDERS), **self.settings | settings)

    def training(self, make_envs: Any, ppo: Any = ppo_runner.discrete, **settings: Any) -> float:
        return self.steps_per_second(partial(ppo.train, self.args(ppo.Args, **settings), make_envs))

    def steps_per_second(self, train: Callable) -> float:
        """`train` takes an `on_iteration`. The first two iterations are left out."""
        marks = []

        def note(numbers: dict[str, float]) -> bool:
            marks.append((numbers["global_step"], time.perf_counter()))
            return len(marks) > 2 and marks[-1][1] - marks[1][1] > self.seconds

        train(note)
        (first, began), (last, ended) = marks[1], marks[-1]
        return (last - first) / (ended - began)

    def calls_per_second(self, function: Callable) -> float:
        function()
        count = max(1, int(self.seconds / 6 / timeit.timeit(function, number=1)))
        return count / min(timeit.repeat(function, number=count, repeat=3))

    def saved_run(self, env_id: str) -> str:
        ppo = import_script(env_id)
        tiny = dict(compile=False, num_envs=2, num_steps=8, total_timesteps=1)
        return ppo.train(self.args(ppo.Args, env_id=env_id, **tiny))["args"]["run_dir"]


def layers(env_id: str) -> dict[str, Any]:
    return {"script": import_script(env_id), "runner": import_runner(env_id)}


def sb3_model(env_id: str, num_envs: int = 1) -> Any:
    """It has networks of our default sizes, and has taken a step, so that Adam has its state."""
    from peers import sb3_envs
    from stable_baselines3 import PPO

    envs = sb3_envs(env_id, num_envs, threads=1)
    if len(envs.observation_space.shape) == 3:
        return PPO("CnnPolicy", envs, n_steps=2, batch_size=2, device="cpu").learn(1)
    sizes = {"net_arch": [128, 64] if envs.action_space.dtype.kind == "f" else [64, 64]}
    return PPO("MlpPolicy", envs, n_steps=2, batch_size=2 * num_envs, policy_kwargs=sizes).learn(1)


# ---- The features. Each yields its rows ----------------------------------------------------------


def own_environment(timer: Timer) -> Iterator[Row]:
    from stable_baselines3 import PPO
    from stable_baselines3.common.vec_env import DummyVecEnv

    for count, steps in (8, 256), (512, 16):
        envs = DummyVecEnv([partial(Single, 12, 5)] * count)
        model = PPO("MlpPolicy", envs, n_steps=steps, batch_size=1024, n_epochs=4, device="cpu")
        peer = count * steps * timer.calls_per_second(partial(model.learn, 1))
        make_envs = partial(singles, size=12, actions=5)
        for name, ppo in layers("CartPole-v1").items():
            rate = timer.training(make_envs, ppo, num_envs=count, num_steps=steps)
            yield Row(f"{count} Python environments", name, rate, SB3, peer)


def masks(timer: Timer) -> Iterator[Row]:
    for actions in 5, 1000:
        still = partial(Still, space=vector(12), actions=actions)
        plain = timer.training(still)
        for place in "obs", "info":
            rate = timer.training(partial(still, mask_in=place))
            yield Row(f"{actions} actions", f"in `{place}`", rate, "no mask", plain)
        python = partial(singles, size=12, actions=actions)
        rate = timer.training(partial(python, kind=SingleWithMask))
        yield Row(f"{actions} actions", "by a method", rate, "no mask", timer.training(python))


def dict_with_image(timer: Timer) -> Iterator[Row]:
    for shape, size in ((40, 40), 6), ((96, 96, 3), 300):
        sizes: dict[str, Any] = dict(hidden_sizes=(256,), num_steps=8)
        plain = timer.training(partial(Still, space=image(*shape)), **sizes)
        both = Dict(camera=image(*shape), state=vector(size))
        rate = timer.training(partial(Still, space=both), **sizes)
        name = " × ".join(map(str, shape)) + f" pixels and {size} numbers"
        yield Row(name, "runner", rate, "the image alone", plain)


def tensors(timer: Timer) -> Iterator[Row]:
    for count, size in (128, 12), (4096, 200):
        still = partial(Still, space=vector(size), actions=5)
        plain = timer.training(still, ppo_discrete, num_envs=count)
        rate = timer.training(partial(still, tensors=True), num_envs=count)
        yield Row(f"{count} × {size} numbers", "runner", rate, "NumPy in a script", plain)


def self_play(timer: Timer) -> Iterator[Row]:
    import self_play as example

    for game in "TicTacToe-v1", "Othello-v1":
        args = timer.args(example.Args, **example.DEFAULTS | {"env_id": game})
        make_envs = partial(example.SelfPlay, args)
        games = make_envs(1, 0)
        space, moves = games.single_observation_space["observation"], games.single_action_space.n
        still = partial(Still, space=space, actions=int(moves), mask_in="obs")
        plain = timer.training(still, **example.DEFAULTS)
        rate = timer.steps_per_second(partial(ppo_runner.discrete.train, args, make_envs))
        yield Row(game, "example", rate, "its spaces with no game", plain)


def memory(timer: Timer) -> Iterator[Row]:
    import recurrent

    for count, steps in (128, 16), (512, 64):
        still = partial(Still, space=vector(12), actions=5)
        sizes: dict[str, Any] = dict(num_envs=count, num_steps=steps)
        args = timer.args(recurrent.DiscreteArgs, **sizes)
        rate = timer.steps_per_second(partial(recurrent.train, args, still))
        plain = timer.training(still, **sizes)
        yield Row(f"{count} sequences of {steps}", "example", rate, "no memory", plain)


def teams(timer: Timer) -> Iterator[Row]:
    for agents in 2, 32:
        plain = timer.training(
            partial(singles, size=12 + agents, actions=5), hidden_sizes=(128, 128)
        )
        rate = timer.training(Crowd(agents, size=12, actions=5))
        yield Row(f"{agents} agents", "PettingZoo", rate, "as many single agents", plain)


def sums_of_info(timer: Timer) -> Iterator[Row]:
    for count in 1, 16:
        keys = tuple(f"cost{number}" for number in range(count))
        still = partial(Still, space=vector(12), actions=5, numbers=keys)
        rate = timer.training(still, sum_info=keys)
        yield Row(f"{count} of them", "runner", rate, "no sums", timer.training(still))


def recipes(timer: Timer) -> Iterator[Row]:
    import apply_recipe

    for name in "PPO-Lagrangian", "HL-Gauss":
        apply_recipe.main([name, ppo_discrete.__file__, f"{name}.py"])
        for count in 128, 2048:
            still = partial(Still, space=vector(12), actions=5, numbers=["cost"])
            plain = timer.training(still, num_envs=count)
            rate = timer.training(still, ppo_runner.load(f"{name}.py"), num_envs=count)
            yield Row(f"{count} environments", name, rate, "no edit", plain)


def best_under_a_limit(timer: Timer) -> Iterator[Row]:
    still = partial(Still, space=vector(12), actions=5, numbers=["cost"])
    for count in 20, 500:
        often: dict[str, Any] = dict(eval_episodes=count, eval_every=5e4, sum_info=("cost",))
        plain = timer.training(still, **often)
        rate = timer.training(still, best_limits={"cost": 100}, **often)
        yield Row(f"{count} episodes, each 50,000 steps", "runner", rate, "no limit", plain)


def evaluation_sets(timer: Timer) -> Iterator[Row]:
    args = partial(
        ppo_runner.continuous.Args,
        evaluate=timer.saved_run("Pendulum-v1"),
        num_envs=128,
        eval_episodes=40,
    )
    plain = timer.calls_per_second(partial(ppo_runner.continuous.train, args()))
    for count in 1, 8:
        sets: dict[str, Any] = {f"set{number}": {} for number in range(count)}
        rate = timer.calls_per_second(partial(ppo_runner.continuous.train, args(eval_sets=sets)))
        yield Row(f"{count} more", "runner", 50 * (1 + count) * rate, "one set", 50 * plain)


def evaluation(timer: Timer) -> Iterator[Row]:
    from stable_baselines3.common.evaluation import evaluate_policy

    folder = timer.saved_run("Pendulum-v1")
    for count in 12, 1000:
        played = count + count // 4  # we play a quarter as many again, with sampled actions
        model = sb3_model("Pendulum-v1", played)
        peer = timer.calls_per_second(
            partial(evaluate_policy, model, model.env, played, warn=False)
        )
        for name, ppo in layers("Pendulum-v1").items():
            args = ppo.Args(
                evaluate=folder, eval_episodes=count, num_envs=1024, num_steps=8, num_minibatches=1
            )
            rate = timer.calls_per_second(partial(ppo.train, args))
            yield Row(f"{played} of Pendulum", name, played * rate, SB3, played * peer)


def saving(timer: Timer) -> Iterator[Row]:
    for env_id in "Acrobot-v1", "Pong-v5":
        peer = timer.calls_per_second(partial(sb3_model(env_id).save, "model"))
        folder = timer.saved_run(env_id)
        saved = ppo_discrete.read_checkpoint(folder)
        rate = timer.calls_per_second(partial(ppo_discrete.write_checkpoint, saved, Path("x.pt")))
        yield Row(env_id, "script", rate, SB3, peer)
        with ppo_runner.discrete.training(ppo_runner.discrete.Args(resume=folder)) as run:
            yield Row(
                env_id, "`run.save`", timer.calls_per_second(partial(run.save, "x")), SB3, peer
            )


def loading(timer: Timer) -> Iterator[Row]:
    for env_id in "Acrobot-v1", "Pong-v5":
        model = sb3_model(env_id)
        model.save("model")
        peer = timer.calls_per_second(partial(model.load, "model"))
        folder = timer.saved_run(env_id)
        for name, ppo in layers(env_id).items():
            yield Row(
                env_id, name, timer.calls_per_second(partial(ppo.load_agent, folder)), SB3, peer
            )


def acting(timer: Timer) -> Iterator[Row]:
    for env_id, count in ("CartPole-v1", 1), ("Pendulum-v1", 1), ("Ant-v4", 256), ("Pong-v5", 1):
        model = sb3_model(env_id, count)
        obs = model.env.reset() if count > 1 else model.env.reset()[0]
        peer = timer.calls_per_second(partial(model.predict, obs, deterministic=True))
        folder = timer.saved_run(env_id)
        for name, ppo in layers(env_id).items():
            rate = timer.calls_per_second(partial(ppo.load_agent(folder), obs))
            yield Row(f"{count} of {env_id}", name, rate, SB3, peer)


FEATURES = [own_environment, masks, dict_with_image, tensors, self_play, memory]
FEATURES += [
    teams,
    sums_of_info,
    recipes,
    best_under_a_limit,
    evaluation_sets,
    evaluation,
    saving,
    loading,
    acting,
]
BY_NAME = {feature.__name__: feature for feature in FEATURES}
UNITS = dict(evaluation="episodes", evaluation_sets="episodes")
UNITS |= dict(saving="checkpoints", loading="agents", acting="calls")


def measure(name: str, seconds: float, compile: bool) -> list[Row]:
    ppo_discrete.tune_process()
    torch.manual_seed(0)
    return list(BY_NAME[name](Timer(seconds, compile)))


def main(
    only: tuple[str, ...] = tuple(BY_NAME),
    seconds: float = 3,  # for each rate
    compile: bool = True,
    out: Path = Path("runs/features.json"),  # the other features in it stay
) -> None:
    require("stable-baselines3")
    if unknown := [name for name in only if name not in BY_NAME]:
        sys.exit(f"error: there is no feature {unknown[0]!r}: choose from {', '.join(BY_NAME)}")
    if not 0 < seconds <= 3600:
        sys.exit("error: --seconds must be above 0, and at most 3600")
    results: dict[str, Any] = {"features": {}} | load(out) | {"machine": machine()}
    print("| feature | input | through | rate | beside | its rate | ratio |\n" + "|---" * 7 + "|")
    for name in only:
        rows = [Row(*row) for row in call(measure, name, seconds, compile)]
        title = f"{name.replace('_', ' ')}, {UNITS.get(name, 'steps')}/s"
        for row in rows:
            cells = [title if row is rows[0] else "", row.input, row.interface, f"{row.rate:,.0f}"]
            cells += [row.beside, f"{row.other_rate:,.0f}", f"{row.rate / row.other_rate:.2f}"]
            print(f"| {' | '.join(cells)} |", flush=True)
        results["features"][name] = [row._asdict() for row in rows]
        save(out, results)


if __name__ == "__main__":
    tyro.cli(main, description=__doc__)
