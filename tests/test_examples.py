"""The experiments, and the code in the README and the docs."""

import re
from pathlib import Path

import known
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from experiments import large_simulation, nile, paper_figures

ROOT = Path(__file__).parents[1]


def test_paper_figures_reach_tensorboard(tmp_path):
    paper_figures.main(["--out", str(tmp_path), "--particles", "500"])
    events = EventAccumulator(str(tmp_path)).Reload()
    assert events.Tags()["images"] == ["figure_1", "figure_2"]
    exact = [known.a_log_z(event.value) for event in events.Scalars("nu")]
    assert [e.value for e in events.Scalars("log_z/corrected")] == pytest.approx(exact, abs=1e-4)


def test_nile(tmp_path, capsys):
    nile.main(["--out", str(tmp_path)])
    assert "log Z = -641.5856" in capsys.readouterr().out
    assert (tmp_path / "nile.png").stat().st_size > 10_000


def test_large_simulation(capsys):
    large_simulation.main(["--particles", "20000", "--steps", "50"])
    log_z, error = map(float, re.search(r"= (\S+) \+- (\S+)", capsys.readouterr().out).groups())
    assert abs(log_z - known.a_log_z(1)) < 4 * error


def code(page):
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if code(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code(page), page.name, "exec"), {})
