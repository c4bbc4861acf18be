"""benchmarks/ablations.py: its edits of the scripts, and its table."""

import json
import shlex
import sys
from pathlib import Path

import pytest
from helpers import ROOT

import ppo_runner

sys.path.insert(0, str(ROOT / "benchmarks"))
import ablations  # noqa: E402
import compare  # noqa: E402

EDITED = [name for name, rule in ablations.RULES.items() if rule.edit]


@pytest.mark.parametrize("name", EDITED)
def test_an_edit_changes_one_line_of_the_script(name):
    (copy,) = shlex.split(ablations.variant_without(name, Path("my runs")))
    text = Path(copy).read_text("utf-8")
    compile(text, copy, "exec")
    script = "ppo_continuous.py" if "continuous actions," in text[:40] else "ppo_discrete.py"
    lines = zip(text.splitlines(), (ROOT / script).read_text("utf-8").splitlines(), strict=True)
    assert sum(new != old for new, old in lines) == 1


@pytest.mark.parametrize("name", EDITED)
def test_an_edited_copy_trains_on_its_task(name, small):
    (copy,) = shlex.split(ablations.variant_without(name, Path("out")))
    ppo = ppo_runner.load(copy)
    assert ppo.train(small(ppo, env_id=ablations.RULES[name].task))["global_step"] == 512


def test_a_rule_that_is_unknown_or_no_longer_fits_the_script_is_named(monkeypatch):
    with pytest.raises(SystemExit, match="no rule 'peace': choose from muon, "):
        ablations.main(ablations.Options(rules=("muon", "peace")))
    monkeypatch.setattr(ablations.RULES["pace"], "edit", ("no such line", ""))
    with pytest.raises(SystemExit, match="must have 'no such line' once: update 'pace'"):
        ablations.main(ablations.Options(rules=("pace",)))


def test_the_pace_is_scored_by_the_worst_evaluation_and_muon_by_the_last(monkeypatch, capsys):
    def train(job, slot, slots):
        dip = 500 if job.variant == "auto" else 100 * job.seed
        scores = [9, dip, *[500] * 17, 500 - job.seed]
        return {"score": scores[-1], "curve": [[x, x, score] for x, score in enumerate(scores)]}

    monkeypatch.setattr(compare, "train", train)
    ablations.main(ablations.Options(rules=("pace", "muon"), seeds=2, out=Path("out")))
    assert capsys.readouterr().out.splitlines()[-2:] == [
        "| pace | CartPole-v1 | 498.5 (498 to 499) | 150 (100 to 200) |",
        "| muon | LunarLander-v3 | 498.5 (498 to 499) | 498.5 (498 to 499) |",
    ]
    saved = json.loads(Path("out/ablations.json").read_text())
    assert saved["rules"]["pace"]["without"] == [100, 200]
