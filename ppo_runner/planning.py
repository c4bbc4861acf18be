"""What happens before a run starts: every check, and the checkpoint that it starts from."""

import sys
from contextlib import closing
from functools import partial
from pathlib import Path
from typing import Any

from gymnasium.vector import VectorEnv

from ppo_runner import machine, memory, settings, teams, video
from ppo_runner.distributed import world_size
from ppo_runner.evaluation import Scoring, summed_keys
from ppo_runner.extension import Info


def prepare(runner: Any, given: Any, scoring: Scoring) -> tuple[Any, Info]:
    """Check everything, and return the settings to use and the checkpoint to start from."""
    script = runner.script
    make_envs, eval_envs = scoring.make_envs, scoring.eval_envs
    machine.load_egl()
    asked, saved = settings.recall(runner, given)
    continued = saved if asked.resume or asked.evaluate else {}
    check_nothing_is_forgotten(runner, asked, saved, scoring)
    if make_envs and type(asked) is runner.Args:  # a subclass may hand them to make_envs itself
        script.require(
            not given.env_kwargs, "env_kwargs cannot reach make_envs: pass them in there"
        )
        asked.env_kwargs = {}
    script.choose_task(asked, make_envs, {} if asked.init_from and given.env_id else saved)
    if isinstance(make_envs, VectorEnv):
        fit_to_prebuilt(script, asked, given, make_envs, eval_envs)

    task = find_task(runner, asked, make_envs, saved)
    family = script.family_of(asked, make_envs)
    with machine.torch_defaults():
        if not asked.evaluate:
            machine.check_device(script, asked)
        filled = settings.derive_again(script, asked, task, family, saved) if continued else asked
        build = make_envs or runner.builder(asked)
        if isinstance(build, teams.MakeGames) and not asked.evaluate:
            filled = teams.with_defaults(script, filled, task, family, build)
        args, start = script.plan(filled, make_envs, task, continued)
    start["args"]["init_from"] = None
    start["derived"] = [name for name, value in vars(asked).items() if value is None]
    start["own_eval_envs"] = bool(eval_envs)
    start["own_eval_sets"] = list(scoring.eval_sets)
    start["own_best_by"] = bool(scoring.best_by)
    start["edited_script"] = name_if_edited(script)
    if not args.evaluate:
        memory.check_fits(runner, args, start["task"], make_envs)
    start["agent"] = runner.restore_agent(start).state_dict()
    if asked.init_from:
        start["agent"] |= inherited_weights(runner, asked, make_envs, task, saved)

    # Find out now, and not after training, whether the run can be scored and recorded.
    if eval_envs and eval_envs is not make_envs and args.eval_episodes:
        with script.explained("eval_envs does not work", "check it"):
            find_task(runner, args, eval_envs, start)
    sets = scoring.sets(args)
    for name, build in sets.items():
        with script.explained(f"the evaluation set {name} does not work", "check that set"):
            find_task(runner, args, build, start)
    script.require(
        args.evaluate or args.best_set in (None, *sets),
        f"--best-set is {args.best_set!r}: name one of the sets in --eval-sets, {list(sets)}",
    )
    if args.capture_video:
        video.record(runner, start, args, eval_envs or make_envs, steps=1)
    return args, start


def check_nothing_is_forgotten(runner: Any, args: Any, saved: Info, scoring: Scoring) -> None:
    """A checkpoint cannot hold code. Without it, a run would go on as another run."""
    script = runner.script
    if args.resume or args.evaluate:
        script.require(
            (scoring.envs if args.evaluate else scoring.eval_envs)
            or not saved.get("own_eval_envs"),
            "the saved run was scored on environments of its own: call train with eval_envs",
        )
    if args.resume:
        missing = [name for name in saved.get("own_eval_sets", ()) if name not in scoring.eval_sets]
        script.require(
            not missing, f"the saved run was scored on {missing}: call train with eval_sets"
        )
        script.require(
            scoring.best_by or not saved.get("own_best_by"),
            "the saved run chose its best policy in its own way: call train with best_by",
        )
    if args.resume and saved.get("edited_script"):
        script.require(
            name_if_edited(script),
            f"the saved run was trained by {saved['edited_script']}: give that file to --script",
        )


def name_if_edited(script: Any) -> str:
    """The script's file name, or "" if it is the one that was installed with the runner."""
    return "" if script is sys.modules.get(script.SCRIPT) else Path(script.__file__).name


def fit_to_prebuilt(script: Any, asked: Any, given: Any, env: Any, eval_envs: Any) -> None:
    """Environments that are already built have their number, and are busy until the end."""
    asked.num_envs = env.num_envs * world_size()
    can_evaluate_meanwhile = eval_envs is not None and eval_envs is not env
    script.require(
        given.num_envs in (None, asked.num_envs)
        and (can_evaluate_meanwhile or not given.eval_every),
        f"the {asked.num_envs} environments are built, and busy until the end: "
        "drop num_envs and eval_every",
    )


def find_task(runner: Any, args: Any, make_envs: Any, saved: Info) -> Any:
    """Build one environment to read its spaces. A saved network keeps the layout that it has."""
    known = runner.Task.from_saved(saved["task"]) if saved else None
    build = make_envs or runner.builder(args)
    open_envs = partial(runner.open_envs, logged=args.log_info, summed=summed_keys(args))
    with runner.script.seeded(0), closing(open_envs(build, 1, 0, known)) as envs:
        return envs.task


def inherited_weights(runner: Any, args: Any, make_envs: Any, task: Any, saved: Info) -> Info:
    """The weights that --init-from passes on."""
    runner.restore_agent(saved | {"global_step": 0})  # it may lack weights, but must not differ
    runner.script.require(
        task.actor_view() == find_task(runner, args, make_envs, {}).actor_view(),
        "the saved actor saw other parts of the observation: drop --init-from",
    )
    before = saved["args"]
    if not make_envs and (args.env_id, args.env_kwargs) == (before["env_id"], before["env_kwargs"]):
        return saved["agent"]
    # The rewards may now have another scale, and V would take very long to unlearn its own.
    stale = "networks.value_norm", "networks.rewards", "networks.critic.head"
    return {name: x for name, x in saved["agent"].items() if not name.startswith(stale)}
