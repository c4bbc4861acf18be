"""Loading an edited copy of a script, and modules that stand in for a script."""

import hashlib
import importlib.util
import sys
from collections import defaultdict
from pathlib import Path
from types import ModuleType
from typing import Any

from ppo_runner import runner

KINDS = "ppo_discrete", "ppo_continuous"
NEEDED = "Args", "Agent", "Envs", "Fast", "Report", "RunError", "Task", "plan", "ppo"
REPLACED: dict[tuple[ModuleType, str], list] = defaultdict(list)  # what each name held before


class ScriptError(ValueError):
    """A file cannot be run as a script. The message names the cause and the fix."""


def load(script: str | Path | ModuleType) -> Any:
    """A module with the names of `ppo_runner.discrete`, which runs this copy of either script."""
    module = script if isinstance(script, ModuleType) else import_file(Path(script).expanduser())
    is_script = all(hasattr(module, name) for name in NEEDED)
    if not is_script or getattr(module, "SCRIPT", None) not in KINDS:
        raise ScriptError(
            f"{module.__file__} is no copy of this release's ppo_discrete.py or ppo_continuous.py: "
            "copy one of those, and make your edits again"
        )
    name = f"ppo_runner_of_{module.__name__}"
    stand_in = sys.modules[name] = StandIn(name)
    vars(stand_in)["runner"] = runner.Runner(module, name)
    return stand_in


def import_file(path: Path) -> ModuleType:
    if not (path.is_file() and path.suffix == ".py"):
        raise ScriptError(f"there is no Python file {path}: name your copy of a script")
    path = path.resolve()
    # A copy may have the name of the script, and may have been edited since it was last loaded.
    digest = hashlib.sha256(bytes(path) + path.read_bytes()).hexdigest()[:12]
    name = f"ppo_script_{digest}"
    if name in sys.modules:
        return sys.modules[name]
    if str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # as under `python FILE`, it may import its neighbours
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    try:
        exec(compile(path.read_bytes(), path, "exec"), vars(module))  # never from a stale .pyc
    except BaseException:
        del sys.modules[name]
        raise
    return module


def stand_in_for_script(module_name: str) -> None:
    """Let a module that has a `runner` pass on the names that it lacks."""
    sys.modules[module_name].__class__ = StandIn


class StandIn(ModuleType):
    """Has its runner's names, and the script's. So `ppo.mlp = mine` reaches the script."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        owner = self.runner if hasattr(self.runner, name) else self.runner.script
        return getattr(owner, name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name.startswith("__") or name in vars(self):
            super().__setattr__(name, value)
        elif hasattr(self.runner.script, name):
            REPLACED[self, name].append(getattr(self.runner.script, name))
            setattr(self.runner.script, name, value)
        else:
            raise AttributeError(f"{self.runner.script.__file__} has no {name} to replace")

    def __delattr__(self, name: str) -> None:
        """Undo a replacement. That is how `unittest.mock.patch` and pytest end theirs."""
        if REPLACED[self, name]:
            setattr(self.runner.script, name, REPLACED[self, name].pop())
        else:
            super().__delattr__(name)
