"""PPO comes first, and the docs show the scripts as they are."""

import inspect
import re
import runpy
import textwrap
import tomllib
from pathlib import Path

from helpers import ROOT, both, python


@both
def test_ppo_ends_by_line_300(ppo):
    first = Path(ppo.__file__).read_text().split("\n# ==== Part 2.")[0]
    assert len(first.splitlines()) <= 300
    names = ["ppo", "collect", "estimate_advantages", "update", "actor_loss", "critic_loss"]
    names.append("objective")
    assert all(f"\ndef {name}(" in first for name in names)


def test_the_pages_own_loop_trains():
    page = (ROOT / "docs" / "algorithm.md").read_text()
    (program,) = re.findall(r"```python\n(.*?)```", page, re.DOTALL)
    poles_that_fell = [int(line.split()[-1]) for line in python("-c", program).stdout.splitlines()]
    assert max(poles_that_fell[:5]) > 200 and sum(poles_that_fell[-5:]) < 50


def test_the_objective_is_drawn():
    runpy.run_path(str(ROOT / "docs" / "examples" / "plot_objective.py"))
    assert Path("objective.png").stat().st_size > 5000


def test_the_lines_that_the_docs_quote_are_in_their_functions(ppo):
    page = (ROOT / "docs" / "algorithm.md").read_text()
    rows = re.findall(r"\| `(\w+)` \| `(.+)` \|\n", page)
    assert len(rows) == 9 and all(x in inspect.getsource(getattr(ppo, name)) for name, x in rows)


@both
def test_the_readme_shows_the_scripts_own_loop(ppo):
    loop = re.search(r"```python\n(while .*?)```", (ROOT / "README.md").read_text(), re.DOTALL)[1]
    assert "update(" in loop and inspect.getsource(ppo.ppo).endswith(textwrap.indent(loop, "    "))


@both
def test_the_script_and_the_changelog_name_the_packages_version(ppo):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert ppo.__doc__.splitlines()[0].endswith(f"Version {version}.")
    assert re.search("^## (.*)", (ROOT / "CHANGELOG.md").read_text(), re.MULTILINE)[1] == version


def test_every_link_in_the_docs_leads_somewhere():
    pages = [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]
    links = [
        (x, link) for x in pages for link in re.findall(r"\]\((?!http)(\S+?)\)", x.read_text())
    ]
    assert len(links) > 40
    for page, link in links:
        name, _, anchor = link.partition("#")
        target = page.parent / name if name else page
        assert target.exists(), link
        titles = re.findall("^#+ (.*)", target.read_text(), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles], link
