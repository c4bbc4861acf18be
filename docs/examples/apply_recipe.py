"""Write a copy of a script that has the edits of one of the recipes in docs/recipes.md.

    python docs/examples/apply_recipe.py PPO-Lagrangian ppo_continuous.py lagrangian.py

The recipe is named by the first words of its heading.
"""

import re
import sys
from pathlib import Path

RECIPES = Path(__file__).parent.parent / "recipes.md"


def recipe_of(heading: str) -> str:
    sections = RECIPES.read_text("utf-8").split("\n## ")[1:]
    found = [text for text in sections if text.lower().startswith(heading.lower())]
    if len(found) != 1 or "```diff" not in found[0]:
        headings = [text.partition("\n")[0] for text in sections if "```diff" in text]
        sys.exit(f"error: {heading!r} names no single recipe with edits: choose from {headings}")
    return found[0]


def edits_of(heading: str) -> list[tuple[str, str]]:
    """Each piece of text that the recipe's diff looks for, and what replaces it."""
    (diff,) = re.findall(r"```diff\n(.*?)```", recipe_of(heading), re.DOTALL)
    edits = []
    for hunk in diff.split("@@\n"):
        lines = hunk.splitlines(keepends=True)
        old = "".join(line[1:] for line in lines if line[0] != "+")
        new = "".join(line[1:] for line in lines if line[0] != "-")
        edits.append((old, new))
    return edits


def classes_of(heading: str, script: str) -> list[tuple[str, str]]:
    """Each class of the script that the recipe writes anew, and its new text."""
    edits = []
    for new, name in re.findall(r"```python\n(class (\w+).*?)\n```", recipe_of(heading), re.DOTALL):
        # A class reaches to the next two blank lines.
        old = re.search(rf"^class {name}\b.*?(?=\n\n\n)", script, re.DOTALL | re.MULTILINE)
        if not old:
            sys.exit(f"error: the script has no class {name}, so edit it by hand")
        edits.append((old[0], new))
    return edits


def main(words: list[str]) -> None:
    if len(words) != 3:
        sys.exit("error: give a recipe's heading, a script, and a name for its copy")
    heading, script, copy = words[0], Path(words[1]), Path(words[2])
    if copy.exists():
        sys.exit(f"error: {copy} exists: delete it, or choose another name")
    try:
        text = script.read_text("utf-8")
        for old, new in edits_of(heading) + classes_of(heading, text):
            if text.count(old) != 1:
                sys.exit(f"error: {script} must have this once, so edit it by hand: {old.strip()}")
            text = text.replace(old, new)
        copy.write_text(text, "utf-8")
    except OSError as error:
        sys.exit(f"error: cannot use {error.filename} ({error.strerror}): check the name")


if __name__ == "__main__":
    main(sys.argv[1:])
