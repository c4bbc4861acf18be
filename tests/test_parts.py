"""PPO comes first, and a script that is cut after its algorithm still trains."""

import inspect
import re
import runpy
from pathlib import Path

from helpers import ROOT, both, python


@both
def test_ppo_ends_by_line_300(ppo):
    first = Path(ppo.__file__).read_text().split("\n# ==== Part 2.")[0]
    assert len(first.splitlines()) <= 300
    names = ["ppo", "collect", "estimate_advantages", "update", "loss", "objective"]
    assert all(f"\ndef {name}(" in first for name in names)


@both
def test_the_algorithm_alone_trains(ppo):
    page = (ROOT / "docs" / "algorithm.md").read_text()
    task = "CartPole-v1" if ppo.SCRIPT == "ppo_discrete" else "Pendulum-v1"
    (ending,) = [x for x in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if task in x]
    algorithm, _ = Path(ppo.__file__).read_text().split("\n# ==== End of the algorithm")
    Path("mine.py").write_text(f"{algorithm}\n{ending}")
    numbers = [float(line.split()[-1]) for line in python("mine.py").stdout.splitlines()]
    if ppo.SCRIPT == "ppo_discrete":  # poles that fell
        assert max(numbers[:5]) > 200 and sum(numbers[-5:]) < 50
    else:  # reward a step, over an episode's 200 steps
        assert sum(numbers[:13]) / 13 < -4 and sum(numbers[-13:]) / 13 > -1.5


def test_the_objective_is_drawn():
    runpy.run_path(str(ROOT / "docs" / "examples" / "plot_objective.py"))
    assert Path("objective.png").stat().st_size > 5000


def test_the_lines_that_the_docs_quote_are_in_their_functions(ppo):
    page = (ROOT / "docs" / "algorithm.md").read_text()
    rows = re.findall(r"\| `(\w+)` \| `(.+)` \|\n", page)
    assert len(rows) == 9 and all(x in inspect.getsource(getattr(ppo, name)) for name, x in rows)
