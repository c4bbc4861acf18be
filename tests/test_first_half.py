"""Each script, cut where its algorithm ends and given the lines in docs/algorithm.md, trains."""

import ast
import re
from pathlib import Path

from helpers import ROOT, python


def halves(ppo):
    return Path(ppo.__file__).read_text().split("\n# ==== End of the algorithm")


def test_the_algorithm_names_nothing_before_it_is_defined(ppo):
    first, _ = halves(ppo)
    defined = {}
    for node in ast.parse(Path(ppo.__file__).read_text()).body:
        targets = getattr(node, "targets", [getattr(node, "target", node)])
        defined.setdefault(getattr(targets[0], "id", getattr(node, "name", "")), node.lineno)
    for node in ast.parse(first).body:
        inner = list(ast.walk(node))
        local = {x.arg for x in inner if isinstance(x, ast.arg)}
        names = [x for x in inner if isinstance(x, ast.Name)]
        local |= {x.id for x in names if isinstance(x.ctx, ast.Store)}
        assert not [x.id for x in names if x.id not in local and defined.get(x.id, 0) > x.lineno]


def test_the_algorithm_alone_trains_compiled(ppo):
    page = (ROOT / "docs" / "algorithm.md").read_text()
    task = ppo.Args().env_id
    (ending,) = [x for x in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if task in x]
    assert len(ending.splitlines()) <= 15
    count = "print(torch._dynamo.utils.counters['stats']['unique_graphs'])"
    Path("half.py").write_text(f"{halves(ppo)[0]}\n{ending}{count}")
    *lines, graphs = python("half.py").stdout.splitlines()
    numbers = [float(line.split()[-1]) for line in lines]
    assert graphs == "2"
    if ppo.SCRIPT == "ppo_discrete":  # poles that fell
        assert max(numbers[:5]) > 200 and sum(numbers[-5:]) < 50
    else:  # reward a step, over an episode's 200 steps
        assert sum(numbers[:13]) / 13 < -4 and sum(numbers[-13:]) / 13 > -1.5
