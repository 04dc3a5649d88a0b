"""The benchmark's harness, on made-up races. Nothing here depends on a time."""

import importlib
import json
import subprocess
import sys
from pathlib import Path

import pytest

FOLDER = Path(__file__).parents[1] / "scripts" / "benchmarks"

GROUP = """
import os
from racing import Contender, Race, Work

def races(device):
    gives = lambda value: lambda problem: Contender(lambda: [value])
    peers = {"right": gives(1.0), "wrong": gives(2.0), "broken": lambda _: 1 / 0, "absent": lambda _: __import__("no")}
    yield Race("crashing", "1", list, {"gendisc": gives(1.0), "fatal": lambda _: os._exit(1)})
    yield Race("mixed", "1", list, {"gendisc": gives(1.0), **peers}, work=Work(1e9, 1), targets={"ms": 0}, chart="a")
"""


def test_a_failure_is_named_and_loses_no_other_row(tmp_path):
    (tmp_path / "made_up.py").write_text(GROUP)
    script = (
        f"import sys; sys.path[:0] = {[str(FOLDER), str(FOLDER.parents[1]), '']}; import run\n"
        "arguments = run.parse(); arguments.groups = ['made_up']; run.main(arguments)"
    )
    command = [sys.executable, "-c", script, "--device=cpu", "--seconds=0", "--json=run.json"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert "2 rows had a failure, and 0 were not reached" in done.stderr
    crashing, mixed = (row["results"] for row in json.loads((tmp_path / "run.json").read_text())["rows"])
    assert crashing["fatal"] == {"failure": "did not end"} and "ms" in crashing["gendisc"]
    assert {name: found.get("failure") for name, found in mixed.items()} == {
        **dict.fromkeys(["gendisc", "right", "absent"]),
        "wrong": "disagrees, with an error of 1",
        "broken": "ZeroDivisionError: division by zero",
    }
    command = [sys.executable, FOLDER / "tables.py", "run.json", "--chart=chart.png"]
    tables = subprocess.run(command, cwd=tmp_path, capture_output=True, encoding="utf-8", check=True).stdout
    assert "wrong†" in tables and "0 of 1 are met" in tables and "(memory)" in tables
    assert (tmp_path / "chart.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_every_row_has_a_name_of_its_own_and_a_rival(monkeypatch, device):
    monkeypatch.syspath_prepend(FOLDER)
    groups = ["chain", "long", "operations", "hmm", "naive_bayes", "discriminative", "graph", "trainers", "command"]
    races = [race for group in groups for race in importlib.import_module(group).races(device)]
    assert len({(race.task, race.size) for race in races}) == len(races)
    for race in races:
        rivals = {*race.entrants, *race.baselines} - {"gendisc"}
        assert "gendisc" in race.entrants and rivals and set(race.targets) <= {*rivals, "ms"}, race


def test_a_path_is_judged_by_its_score(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    chain = importlib.import_module("chain")
    problem = chain.Problem("3,40,5 ragged", "per-step", "cpu")
    posterior = problem.crf(problem.emissions, mask=problem.mask, moves=problem.moves)
    best, other = (problem.along(tags[problem.mask]) for tags in (posterior.decode(), problem.tags))
    gap = (posterior.log_prob(posterior.decode()) - posterior.log_prob(problem.tags)).sum()
    assert (best - other).sum().item() == pytest.approx(gap.item(), rel=1e-5)
    assert chain.falls_short(best, best) == 0
    assert 0.01 < chain.falls_short(other, best) < chain.falls_short(best + 1e-5, best)


def test_of_several_runs_each_row_is_the_one_with_the_median_ratio(monkeypatch, tmp_path):
    monkeypatch.syspath_prepend(FOLDER)
    paths = [tmp_path / f"{number}.json" for number in range(3)]
    for path, (ours, theirs) in zip(paths, [(4, 8), (1, 9), (2, 2)], strict=True):
        results = {"gendisc": {"ms": ours}, "peer": {"ms": theirs, "baseline": False}}
        row = {"group": "a", "task": "b", "size": "c", "results": results}
        path.write_text(json.dumps({"machine": {"gpu": None}, "rows": [row]}))
    (row,) = importlib.import_module("tables").read(paths)["CPU"]["rows"]
    assert row["results"]["gendisc"]["ms"] == 4
