"""Carry a change from one script to the other.

    python tests/carry.py ppo_discrete.py      # the script that you edited

The other script gets all of its text, but for the docstring and the blocks between `# <<<` and
`# >>>`. What the other held before is kept beside it, with the ending .orig.
"""

import re
import sys
from pathlib import Path

TWINS = {"ppo_discrete.py": "ppo_continuous.py", "ppo_continuous.py": "ppo_discrete.py"}
OWN_BLOCK = re.compile(r'(\A""".*?"""\n|^ *# <<<.*?^ *# >>>\n)', re.DOTALL | re.MULTILINE)


def split(text: str) -> tuple[list[str], list[str]]:
    """A script's shared stretches, and its own blocks, which lie between them."""
    pieces = OWN_BLOCK.split(text)
    return pieces[::2], pieces[1::2]


def main(words: list[str]) -> None:
    if len(words) != 1 or (source := Path(words[0])).name not in TWINS or not source.is_file():
        sys.exit(f"error: name the script that you edited: {' or '.join(TWINS)}")
    target = source.with_name(TWINS[source.name])
    before = target.read_text("utf-8")
    shared, _ = split(source.read_text("utf-8"))
    _, own = split(before)
    if len(shared) != len(own) + 1:
        sys.exit("error: the scripts have different numbers of blocks: mark the same ones in both")
    after = "".join(a + b for a, b in zip(shared, [*own, ""], strict=True))
    if after != before:
        target.with_suffix(".py.orig").write_text(before, "utf-8")
        target.write_text(after, "utf-8")
    print(f"{target} {'was updated' if after != before else 'is up to date'}")


if __name__ == "__main__":
    main(sys.argv[1:])
