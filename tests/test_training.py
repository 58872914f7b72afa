import functools
import math
import subprocess
import sys
import time
from pathlib import Path

import known_control as known
import pytest
import torch
from known import vector
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import torch_pathint as tp
from experiments import tasks

ROOT = Path(__file__).parents[1]
cold = functools.partial(tp.train, warm_start=False, seed=0)


@torch.no_grad()
def error(task, policy, exact):
    """The relative squared error of the control, on optimal paths."""
    best = tp.evaluate(task, exact, 300, dt=0.02, seed=1)
    found = torch.stack(list(map(policy, best.times, best.paths)))
    return (found - best.controls).square().sum() / best.controls.square().sum()


class Own(torch.nn.Module):
    """A user's policy, with batch normalisation, and a use of t that `vmap` rejects."""

    def __init__(self, width=16, fail_after=math.inf):
        super().__init__()
        torch.manual_seed(0)
        layers = torch.nn.Linear(2, width), torch.nn.BatchNorm1d(width), torch.nn.Tanh()
        self.net, self.left = torch.nn.Sequential(*layers, torch.nn.Linear(width, 1)), fail_after

    def forward(self, t, x):
        self.left -= 1
        u = self.net(torch.cat([x, torch.full_like(x, float(t))], -1).view(-1, 2)).view(x.shape)
        return u + 0 * (u * 0).sqrt() if self.left < 0 else u


@pytest.mark.parametrize(
    ("loss", "limit"),
    [
        ("adjoint_matching", 0.005),
        ("regression", 0.005),
        ("relative_entropy", 0.02),
        ("log_variance", 0.02),
        ("cross_entropy", 0.02),
    ],
)
def test_each_loss_finds_the_control_from_random_starts(loss, limit):
    task = known.scaled(start_std=1.0)
    policy = cold(task, steps=250, loss=loss, dt=0.05)
    assert error(task, policy, lambda t, x: -x / (3 - t)) < limit


def test_full_matrices_and_fewer_controls_than_coordinates():
    exact = known.Matrices(1)
    assert error(exact.task, cold(exact.task, steps=300), exact.control) < 0.005


def test_state_dependent_actuation():
    task = known.a(
        drift=lambda t, x: x / 2,
        actuation=lambda t, x: (1 + x * x).sqrt(),
        state_cost=lambda t, x: x.asinh() ** 2 / 2,
        start=vector(1.0),
    )
    assert error(task, cold(task, steps=300), lambda t, x: known.a_control(t, x.asinh())) < 0.02


def test_bounds_are_learned_with_and_kept(tmp_path):
    task = known.a(control_bounds=(-1, 1))
    cold(task, steps=200, checkpoint_dir=tmp_path)
    policy = tp.load_policy(tmp_path)
    assert policy(0.0, vector(3.0)) == -1
    mine, clamped = (tp.evaluate(task, p, dt=0.02, seed=0).cost for p in (policy, known.a_control))
    assert mine < clamped + 0.002


def test_a_wall_is_learned_without_derivatives():
    task = known.a(state_cost=None, terminal_cost=lambda x: torch.where(x < 3, math.inf, 0))
    assert cold(task, steps=200)(0.0, vector(3.0)).item() == pytest.approx(0.797885, rel=0.15)
    with pytest.raises(tp.UnsupportedProblemError, match="cross_entropy"):
        cold(task, loss="adjoint_matching")


@pytest.mark.parametrize("steps", [0, 400])
def test_both_routes_are_copied_and_kept(steps):
    """Adjoint matching alone soon sends most paths through one slit."""
    task = tasks.slits()
    optimum = tp.CostToGo(task)(0, task.start)
    with torch.no_grad():
        result = tp.evaluate(task, tp.train(task, steps=steps, seed=1), seed=0)
    assert abs(result.cost - optimum) < 0.1 and result.paths[-1].sign().mean().abs() < 0.1


def test_an_easy_task_stops_early(tmp_path):
    policy = tp.train(known.a(), seed=0, checkpoint_dir=tmp_path)
    assert torch.load(tmp_path / "checkpoint.pt")["step"] <= 800
    assert error(known.a(), policy, known.a_control) < 0.001


def test_a_long_span_gets_shorter_steps():
    task = known.a(t_span=(0, 16), start=vector(0.0), start_std=0.7)
    assert cold(task, steps=400)(8.0, vector(1.0)).item() == pytest.approx(-1, abs=0.05)


def test_own_module_is_trained_in_place_and_the_task_is_left_alone():
    weight, policy = torch.nn.Parameter(torch.tensor(0.5)), Own()
    task = known.a(state_cost=lambda t, x: weight * x**2, start=torch.tensor([3.0]))
    assert cold(task, policy, 200, dt=0.05, lr=0.03) is policy
    assert error(task, policy, known.a_control) < 0.03 and weight.grad is None


def test_tensorboard_has_the_run_and_its_resumption_once(tmp_path):
    options = {"log_dir": tmp_path / "log", "checkpoint_dir": tmp_path, "check_every": 20}
    cold(known.a(), steps=40, **options)
    time.sleep(1)  # event files are ordered by the second in their names
    cold(known.a(), steps=100, **options)
    events = EventAccumulator(str(tmp_path / "log")).Reload()
    for name in ("loss", "gradient_norm"):
        assert [event.step for event in events.Scalars(name)] == list(range(1, 101))
    cost, gap, ess = ([e.value for e in events.Scalars(name)] for name in ("cost", "gap", "ess"))
    assert len(cost) == 6 and cost[-1] == pytest.approx(3.644064, abs=0.02)
    assert gap[0] == pytest.approx(4.75 - 3.644064, rel=0.25) and gap[-1] < 0.02 and ess[-1] > 0.9
    assert events.Images("paths")[-1].step == 100
    content = events.PluginTagToContent("hparams")[metadata.SESSION_START_INFO_TAG]
    shown = metadata.parse_session_start_info_plugin_data(content).hparams
    assert shown["loss"].string_value == "adjoint_matching" and shown["batch"].number_value == 64


def test_progress_bar(capsys):
    cold(known.a(), steps=10, progress=True)
    assert "adjoint_matching" in capsys.readouterr().err


def same(one, other):
    return all(torch.equal(value, other.state_dict()[k]) for k, value in one.state_dict().items())


def test_a_killed_run_resumes_to_the_same_weights(tmp_path):
    script = (
        "import sys, known_control as known, torch_pathint as tp; "
        "tp.train(known.d(), steps=10**6, seed=0, check_every=20, checkpoint_dir=sys.argv[1])"
    )
    with subprocess.Popen([sys.executable, "-c", script, tmp_path], cwd=ROOT / "tests") as child:
        try:
            step = 0
            while step < 40:
                assert child.poll() is None
                time.sleep(0.05)
                if (tmp_path / "checkpoint.pt").exists():
                    step = torch.load(tmp_path / "checkpoint.pt")["step"]
        finally:
            child.kill()
    steps = torch.load(tmp_path / "checkpoint.pt")["step"] + 40
    resumed = tp.train(known.d(), steps=steps, check_every=20, checkpoint_dir=tmp_path)
    assert same(resumed, tp.train(known.d(), steps=steps, check_every=20, seed=0))
    assert same(resumed, tp.load_policy(tmp_path))


def test_a_bad_gradient_stops_the_run_and_spares_the_checkpoint(tmp_path):
    task, options = known.a().float(), {"steps": 60, "dt": 0.1, "check_every": 10}
    with pytest.raises(tp.NonFiniteError, match="gradient"):
        cold(task, Own(fail_after=500), checkpoint_dir=tmp_path, **options)
    assert 0 < torch.load(tmp_path / "checkpoint.pt")["step"] < 60
    assert same(cold(task, Own(), checkpoint_dir=tmp_path, **options), cold(task, Own(), **options))
    with pytest.raises(tp.CheckpointError, match="Pass a new one"):
        tp.load_policy(tmp_path)


def flipped(data):
    return (
        data[: (k := len(data) // 3)] + bytes(255 - b for b in data[k : k + 200]) + data[k + 200 :]
    )


@pytest.mark.parametrize(
    ("damage", "change", "message"),
    [
        (lambda data: data[: len(data) // 2], {}, "damaged"),
        (lambda data: b"", {}, "damaged"),
        (flipped, {}, "damaged"),
        (None, {"task": known.a(temperature=1.01)}, "another task"),
        (None, {"task": known.a(drift=lambda t, x: -x)}, "another task"),
        (
            None,
            {"task": known.a(state_cost=lambda t, x: x**2 / 2 + (x - 4).relu())},
            "another task",
        ),
        (None, {"task": known.g()}, "another task"),
        (None, {"policy": tp.nn.NeuralPolicy(1, 1, (0, 1), hidden=8)}, "another policy"),
        (None, {"loss": "log_variance"}, "loss='adjoint_matching'"),
    ],
)
def test_a_wrong_checkpoint_is_refused_and_kept(tmp_path, damage, change, message):
    cold(known.a(), steps=0, checkpoint_dir=tmp_path)
    file = tmp_path / "checkpoint.pt"
    file.write_bytes(data := (damage or bytes)(file.read_bytes()))
    with pytest.raises(tp.CheckpointError, match=message):
        cold(**{"task": known.a()} | change, steps=10, checkpoint_dir=tmp_path)
    assert file.read_bytes() == data


@pytest.mark.parametrize(
    ("state", "message"),
    [
        ({"kind": "policy", "format": 99}, "format 99"),
        ({"weight": torch.ones(2)}, "not a checkpoint"),
        ({"kind": "policy", "format": 1, "best": Path("x")}, "damaged"),
    ],
)
def test_foreign_files_are_not_opened(tmp_path, state, message):
    torch.save(state, tmp_path / "checkpoint.pt")
    with pytest.raises(tp.CheckpointError, match=message):
        tp.load_policy(tmp_path)
