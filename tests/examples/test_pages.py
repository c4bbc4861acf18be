"""The programs on the pages about a script, the runner and teams, run as they stand."""

import re
from pathlib import Path

from helpers import ROOT


def run(page, number=0):
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)
    names = {}
    exec(programs[number], names)
    return names


def test_the_program_that_trains_on_its_own_environments():
    names = run("script.md")
    assert names["summary"]["eval_return_mean"] > 200 and names["action"] in (0, 1)


def test_the_loop_that_stops_at_a_score():
    summary = run("runner.md")["run"].summary
    assert summary["global_step"] < 5e5 and summary["eval_return_mean"] > 400


def test_the_program_that_chooses_by_the_worst_set():
    assert list(run("runner.md", 1)["summary"]["eval_sets"]) == ["light", "heavy"]
    assert Path("runs/robust/best/checkpoint.pt").exists()


def test_the_program_that_trains_and_plays_in_pettingzoo():
    names = run("teams.md")
    assert list(names["summary"]["eval_agents"]) == list(names["rewards"])
    assert all(names["truncations"].values())
