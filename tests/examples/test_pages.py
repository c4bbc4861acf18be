"""The programs on the pages about costs and teams, run as they stand."""

import re
from pathlib import Path

from helpers import ROOT


def run(page):
    (program,) = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    names = {}
    exec(program, names)
    return names


def test_the_program_that_chooses_by_the_worst_set():
    assert list(run("costs_and_sets.md")["summary"]["eval_sets"]) == ["light", "heavy"]
    assert Path("runs/robust/best/checkpoint.pt").exists()


def test_the_program_that_trains_and_plays_in_pettingzoo():
    names = run("teams.md")
    assert list(names["summary"]["eval_agents"]) == list(names["rewards"])
    assert all(names["truncations"].values())
