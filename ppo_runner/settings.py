"""A run's settings: the user's, over a saved run's, over the task's defaults."""

import copy
import dataclasses
import math
from functools import cache
from pathlib import Path
from typing import Any, get_args, get_type_hints

import numpy as np

from ppo_runner import checkpoints
from ppo_runner.extension import Info


@dataclasses.dataclass(kw_only=True)
class Options:
    """The settings that the runner adds to a script's."""

    log_info: tuple[str, ...] = ()  # entries of `info` to log at the end of each episode
    sum_info: tuple[str, ...] = ()  # entries of `info`, such as a cost, to sum over each episode
    # More environments to evaluate on: pairs of a name and a dict of changes to --env-kwargs
    eval_sets: dict[str, Any] = dataclasses.field(default_factory=dict)
    best_set: str | None = None  # choose best/ by this evaluation set, not by the main evaluation
    # Pairs of an entry of `info`, and the highest mean sum of it that the policy in best/ may have
    best_limits: dict[str, float] = dataclasses.field(default_factory=dict)
    capture_video: bool = False  # record an episode in video.gif at the end
    init_from: str | None = None  # start a new run from the weights in this folder


@cache
def with_options(kind: Any) -> Any:
    """A script's `Args`, or a class derived from it, with the runner's settings too."""

    @dataclasses.dataclass(kw_only=True)
    class Args(Options, kind):
        """Train a policy with PPO, by an edited copy of a script."""

    return Args


def checked(runner: Any, given: Any) -> Any:
    """A copy that has the runner's settings, and in which each value has its field's type."""
    script = runner.script
    args = copy.copy(given)
    if not isinstance(given, Options):  # a script's own `Args` will do
        values = {field.name: getattr(given, field.name) for field in dataclasses.fields(given)}
        own_class: type = type(given)
        args = with_options(own_class)(**values)
        args.given_names = set() if given.given_names >= values.keys() else given.given_names
    for name, kind in get_type_hints(type(args)).items():
        value = getattr(args, name)
        if name in ("hidden_sizes", "log_info", "sum_info") and value is not None:
            value = tuple(np.array(value, object).flat)  # so that a lone value works too
        setattr(args, name, as_meant(script, value, kind))
    script.require(args.init_from != "", "--init-from is '': it must have at least 1 character")
    args = script.checked(args)
    has_nan = any(map(math.isnan, args.best_limits.values()))
    script.require(not has_nan, "--best-limits has a NaN: give each limit as a number")
    return args


def as_meant(script: Any, value: Any, kind: Any) -> Any:
    """Text as a file may bring it: with a space at its end, or a number written as 10M."""
    if isinstance(value, tuple):
        return tuple(as_meant(script, x, kind) for x in value)
    if not isinstance(value, str):
        return value
    return script.parse_number(value) if holds_numbers(kind) else value.strip()


def holds_numbers(kind: Any) -> bool:
    inner = get_args(kind)
    return kind in (int, float) or (str not in inner and any(map(holds_numbers, inner)))


def recall(runner: Any, given: Any) -> tuple[Any, Info]:
    """The checked settings, on top of those of the saved run that they name; and its checkpoint.

    A setting that the saved run derived is None again, but for the widths of its network.
    """
    script = runner.script
    args = checked(runner, given)
    if args.resume and args.run_dir and is_same_place(args.resume, args.run_dir):
        # A scheduler may run one command again and again: it starts the run, or goes on with it.
        if script.checkpoint_in(args.resume).exists():
            args.init_from = None
        else:
            args.resume = None
    source = args.evaluate or args.resume
    script.require(
        not (source and args.init_from),
        "--init-from starts a new run: drop it, or drop --resume and --evaluate",
    )
    if args.init_from:
        saved = checkpoints.read(runner, args.init_from)
        return starting_from(script, saved["args"], args), saved
    if not source:
        return args, {}
    saved = checkpoints.read(runner, source)
    kept = as_given(saved, type(args))
    if args.evaluate:
        kept["capture_video"] = False
    return script.merge_with_saved(kept, args), saved


def starting_from(script: Any, saved: Info, args: Any) -> Any:
    """With --init-from a run takes the saved network, and its task unless another is named."""
    inherited = {name: saved[name] for name in ("env_id", "env_kwargs", "hidden_sizes")}
    merged = script.merge_with_saved(inherited, args)
    args.hidden_sizes = merged.hidden_sizes
    args.env_id = merged.env_id or saved["env_id"]
    if args.env_id == saved["env_id"]:
        args.env_kwargs = merged.env_kwargs
    return args


def as_given(saved: Info, kind: type) -> Info:
    """A saved run's settings before its defaults were filled in."""
    optional = {field.name for field in dataclasses.fields(kind) if field.default is None}
    derived = (optional & set(saved["derived"])) - {"hidden_sizes"}
    return saved["args"] | dict.fromkeys(derived)


def derive_again(script: Any, asked: Any, task: Any, family: str, saved: Info) -> Any:
    """Fill in each None. A saved value stays, unless a changed setting moves its default."""
    args = script.with_defaults(asked, task, family)
    given_then = as_given(saved, type(asked))
    del given_then["total_timesteps"]  # a longer run keeps its sizes
    then = script.with_defaults(dataclasses.replace(asked, **given_then), task, family)
    for name in saved["args"].keys() & saved["derived"]:
        if getattr(asked, name) is None and getattr(args, name) == getattr(then, name):
            setattr(args, name, saved["args"][name])
    args.run_dir = asked.run_dir  # the folder may have moved
    return args


def is_same_place(first: str | Path, second: str | Path) -> bool:
    return Path(first).expanduser().resolve() == Path(second).expanduser().resolve()
