"""The commands ppo-discrete and ppo-continuous."""

import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from ppo_runner import scripts


def main(runner: Any) -> None:
    words = sys.argv[1:]
    paths, words = take_flag(words, "script")
    try:
        if paths is not None and len(paths) != 1:
            raise scripts.ScriptError("--script takes one file: name your copy of a script")
        if paths:
            runner = scripts.load(paths[0]).runner
    except scripts.ScriptError as error:
        sys.exit(f"error: {error}")
    with command_line(runner):
        args = runner.parse(words)
        if args.evaluate and paths:  # a run says this too. Here stdout is kept for the scores
            print(f"running {runner.script.__file__}", file=sys.stderr)
        runner.train(args)


@contextmanager
def command_line(*runners: Any) -> Iterator[None]:
    """For a program's `main`: bad input ends it with one line, and Ctrl-C with none."""
    show = threading.excepthook  # a full disk also stops TensorBoard's thread; the run reports it
    threading.excepthook = lambda hook: isinstance(hook.exc_value, OSError) or show(hook)
    with ExitStack() as stack:
        for runner in runners:  # each script has its own RunError
            stack.enter_context(runner.script.command_line())
        yield


def parse(runner: Any, words: Sequence[str], kind: type) -> Any:
    """The script's `parse`, but --env-kwargs may be given many times."""
    script = runner.script
    pairs, words = take_flag([word.strip() for word in words], "env-kwargs")
    args = script.parse(words, kind)
    if pairs:
        script.require(
            len(pairs) % 2 == 0, f"--env-kwargs has no value for {pairs[-1]}: give KEY VALUE pairs"
        )
        args.env_kwargs = dict(zip(pairs[::2], map(script.parse_value, pairs[1::2]), strict=True))
        args.given_names.add("env_kwargs")
    return args


def take_flag(words: Sequence[str], name: str) -> tuple[list[str] | None, list[str]]:
    """All the values of this flag, or None if it is not there; and the other words."""
    values = []
    others = []
    is_there = is_taking = False
    for word in words:
        flag, _, attached = word.partition("=")
        if flag.replace("_", "-") == f"--{name}":
            is_there = is_taking = True
            values += [attached] if attached else []
        elif is_taking and not word.startswith("--") and word != "-h":
            values.append(word)
        else:
            is_taking = False
            others.append(word)
    return (values if is_there else None), others
