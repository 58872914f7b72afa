"""The experiments, and the code in the README and the docs."""

import re
from pathlib import Path

import known
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torch_pathint as tp
from experiments import (
    control,
    correlation_times,
    coverage,
    delayed_choice,
    inverse_control,
    large_simulation,
    missed_transition,
    neural_drift,
    nile,
    nucleation,
    paper_figures,
    tasks,
)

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


def figure(label, output):
    return float(re.search(re.escape(label) + r"\D*?(-?[\d.]*\d)", output).group(1))


@pytest.mark.filterwarnings("ignore::torch_pathint.ReliabilityWarning")
@pytest.mark.parametrize(
    ("experiment", "arguments", "label", "low", "high"),
    [
        (control, "linear_quadratic --steps 50 --paths 64", "squared control error", 0, 1),
        (delayed_choice, "--paths 16", "breaks at t", 0.97, 1.07),
        (inverse_control, "--demonstrations 200", "goal", 0.3, 0.7),
        (missed_transition, "--tol 0.2", "`MeanField()`", 0, 0.06),
        (neural_drift, "--observations 100", "along the path", 0, 60),
        (nucleation, "--sites 8 --span 4 --draws 30", "M =", -1, 0.3),
    ],
    ids=lambda value: getattr(value, "__name__", ""),
)
def test_experiment(experiment, arguments, label, low, high, tmp_path, capsys):
    experiment.main([*arguments.split(), "--out", str(tmp_path)])
    assert low <= figure(label, capsys.readouterr().out) <= high
    assert any(path.stat().st_size > 5000 for path in tmp_path.rglob("*.*"))


def test_clusters_shorten_the_correlation_time(capsys):
    correlation_times.main(["--noises", "--largest", "8", "--length", "30"])
    local, clusters = map(float, re.findall(r"([\d.]+) ±", capsys.readouterr().out))
    assert 0.4 < local / 10.8 < 2.5 and 0.4 < clusters / 1.7 < 2.5


def test_fitted_double_wells(capsys):
    coverage.main(["--series", "2", "--length", "200"])
    rows = [line.split("|")[2:6] for line in capsys.readouterr().out.splitlines()[2:6]]
    for truth, mean, _, error in (map(float, row) for row in rows):
        assert abs(mean - truth) < 4 * error / 2**0.5


SHIPPED = re.findall(
    r"control (\w+)(?: --dt (\S+))? .*\| ([\d.]+) ± ([\d.]+)",
    (ROOT / "checkpoints" / "README.md").read_text(),
)


@pytest.mark.parametrize("folder", sorted(ROOT.glob("checkpoints/*/")), ids=lambda path: path.name)
def test_shipped_controller_has_its_stated_cost(folder):
    ((name, dt, cost, error),) = (row for row in SHIPPED if row[0] == folder.name)
    task = control.KNOWN[name]("cpu").task if name in control.KNOWN else getattr(tasks, name)()
    with torch.no_grad():
        result = tp.evaluate(task, tp.load_policy(folder), 1000, dt=float(dt or 0) or None, seed=2)
    assert abs(result.cost - float(cost)) < 4 * (result.cost_error**2 + float(error) ** 2) ** 0.5
    assert (folder / "checkpoint.pt").stat().st_size < 10**6


def code(page):
    return "".join(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL))


PAGES = [page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))) if code(page)]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_page_runs(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    exec(compile(code(page), page.name, "exec"), {})


def test_the_reference_lists_every_public_name():
    listed = set(re.findall(r"`(\w+)", (ROOT / "docs" / "api.md").read_text()))
    assert {*tp.__all__, *tp.nn.__all__, *tp.mcmc.__all__} <= listed
