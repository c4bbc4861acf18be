"""How the runner adds to a script's classes without knowing which script it will be given."""

import dataclasses
from functools import cache
from typing import Any

Info = dict[str, Any]

# The runner's `Agent`, `Envs` and so on derive from this. It stands for the script's class of the
# same name, which `extended` puts in its place. So `super()` in them reaches the script's methods.
ScriptClass: Any = object


@cache
def extended(extension: type, base: type, script: Any, module: str) -> Any:
    """A subclass of the script's `base` with the extension's methods, which can use `self.script`.

    `module` is where the class can be found under its name, which pickle needs.
    """
    kind = type(base.__name__, (extension, base), {"script": script, "__module__": module})
    return dataclasses.dataclass(kind) if dataclasses.is_dataclass(base) else kind
