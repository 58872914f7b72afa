"""Every method against every problem with a known answer. To test a new method, add it to METHODS.

A method either gets the answer, to within its own error, or refuses and names one that does.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, field

import known
import numpy as np
import pytest
import torch
from known import brownian, vector, watched

import torch_pathint as tp

METHODS = {
    "default": None,
    "Particles": tp.Particles(),
    "unguided": tp.Particles(guide=None),
    "Grid": tp.Grid(),
    "Kalman": tp.Kalman(),
    "Gaussian": tp.Gaussian(),
    "corrected": tp.Gaussian("corrected"),
    "shooting": tp.Gaussian(solver="shooting"),
    "MomentClosure": tp.MomentClosure(),
    "MeanField": tp.MeanField(),
}
GAUSSIAN = {"Gaussian", "corrected", "shooting"}
SMOOTH = GAUSSIAN | {"Kalman", "MomentClosure", "MeanField"}
NAN, INF = math.nan, math.inf
every_method = pytest.mark.parametrize("name", METHODS)


@dataclass
class Case:
    problem: Callable[[], tp.Problem]
    log_z: float
    moments: dict = field(default_factory=dict)  # time: (mean, sd) of the first coordinate
    gaussian: bool = True  # whether the approximations are exact
    refused_by: set = field(default_factory=set)
    out_of_reach: set = field(default_factory=set)  # of unguided sampling, in a test's time


def shifted(offset, dtype):
    seen = tp.Observations(offset + np.array([5, 0.1, 0.2]), [3, 0, 1], std=1.0)
    start = vector(0.0, dtype=dtype)
    return tp.Problem(None, 1.0, start, (offset, offset + 5), observations=seen)


def half_seen():
    seen = tp.Observations([1.0], [[1.0, NAN]], cov=[[1, 0.8], [0.8, 1]])
    return tp.Problem(None, 1.0, vector(0.0, 0.0), (0, 1), observations=seen)


def mixed_dtypes():
    seen = tp.Observations(np.array([2001]), np.array([1.0]), std=np.float64(1))
    drift = torch.nn.Linear(1, 1, bias=False).requires_grad_(False)
    drift.weight.fill_(-1)
    return tp.Problem(
        lambda t, x: drift.to(x.device)(x), 1, torch.ones(1), (2000, 2001), observations=seen
    )


def switching(drift):
    return lambda: watched([1.0], [1.0]).replace(drift=drift)


def normal_log_density(y, mean, variance):
    return -((y - mean) ** 2 / variance + math.log(2 * math.pi * variance)) / 2


IRREGULAR = {0.1: (0.112705, None), 0.2: (0.236680, None), 5.0: (2.523566, None)}
SWITCHED = normal_log_density(1, 0.37 - 2 * 0.63, 2)
PULSE = tp.Signal([0, 0.37], vector(1.0, -2.0))
DOSE = tp.Signal([0, 0.1, 0.1001], vector(0, 10_000, 0))
CASES = {
    "A": Case(known.a, -3.644064),
    "B": Case(known.b, -4.836587, {1.0: (0.212875, 0.559163)}, gaussian=False),
    "C": Case(
        known.c,
        -9.54249,
        {2.0: (0.88935, 0.14503), 3.5: (0.26958, 0.44068), 7.5: (-0.13442, 0.44302)},
        gaussian=False,
        out_of_reach={"unguided"},
    ),
    "E": Case(
        known.e, -11.5234, {5.0: (-0.0286, 0.5347)}, gaussian=False, out_of_reach={"unguided"}
    ),
    "D": Case(known.d, -1.832548, {0.5: (0, 0.694913)}, gaussian=False),
    "F": Case(known.f, -13.843268, {2.0: (1.140406, 0.330595)}, gaussian=False),
    "G": Case(known.g, -1.22176, gaussian=False),
    "H": Case(known.h, -641.585578, out_of_reach={"unguided"}),
    "outlier": Case(
        lambda: watched([1.0], [100.0]),
        -2501.265512,
        refused_by={"Grid"},
        out_of_reach={"unguided"},
    ),
    "terminal wall": Case(
        lambda: brownian(terminal=lambda x: torch.where(x[..., 0] < 0, INF, 0.0)),
        math.log(0.5),
        {1.0: (math.sqrt(2 / math.pi), math.sqrt(1 - 2 / math.pi))},
        refused_by=SMOOTH,
    ),
    "absorbing wall": Case(
        lambda: brownian(potential=lambda t, x: torch.where(x[..., 0] > 1, INF, 0.0)),
        math.log(0.682689),
        refused_by=SMOOTH | {"Grid"},
    ),
    "event at the end": Case(
        lambda: brownian(event=tp.EndIn(lambda x: x - 4)),
        math.log(3.167124e-5),
        {1.0: (4.225607, 0.216039)},
        refused_by=SMOOTH,
        out_of_reach={"unguided"},
    ),
    "event on the way": Case(
        lambda: brownian(event=tp.Reach(lambda x: x - 1)),
        math.log(1 - 0.682689),
        {1.0: (1, None)},
        refused_by=SMOOTH,
    ),
    "time read into a new tensor": Case(
        switching(lambda t, x: torch.tensor([t])), normal_log_density(1, 0.5, 2)
    ),
    "delayed pulse": Case(switching(lambda t, x: DOSE((t - 0.3) / 2)), normal_log_density(1, 2, 2)),
    "wave that halving grids alias": Case(
        switching(lambda t, x: 5 * (512 * math.pi * t).cos()), normal_log_density(1, 0, 2)
    ),
    "operator that changes at the end": Case(
        lambda: watched(
            [0.5, 1], [0, 1], std=1, operator=lambda t, x: x.abs() if t >= 1 else 0 * x
        ),
        normal_log_density(0, 0, 1) + normal_log_density(1, 0, 2) + math.log(1 + math.erf(0.5)),
        gaussian=False,
    ),
    "python if": Case(switching(lambda t, x: 0 * x + (1 if t < 0.37 else -2)), SWITCHED),
    "torch.where": Case(switching(lambda t, x: 0 * x + torch.where(t < 0.37, 1, -2)), SWITCHED),
    "signal": Case(switching(lambda t, x: PULSE(t)), SWITCHED),
    "python math": Case(
        switching(lambda t, x: math.cos(3 * t)), normal_log_density(1, math.sin(3) / 3, 2)
    ),
    "exact observation": Case(
        lambda: watched([1.0], [1.0], std=0),
        -1.418939,
        {0.5: (0.5, 0.5), 1.0: (1, 0)},
        refused_by=GAUSSIAN | {"Particles", "unguided"},
    ),
    "missing row": Case(lambda: watched([1, 2, 3], [1, NAN, 2]), -3.382261),
    "all missing": Case(lambda: watched([1, 2], [NAN, NAN]), 0, {2.0: (0, math.sqrt(2))}),
    "missing component": Case(half_seen, -1.515512, {1.0: (0.5, math.sqrt(0.5))}),
    "unsorted times": Case(lambda: shifted(0, torch.float64), -4.880701, IRREGULAR),
    "repeated time": Case(
        lambda: watched([1, 1], [1, 2]),
        normal_log_density(1, 0, 2) + normal_log_density(2, 0.5, 1.5),
        {1.0: (1, math.sqrt(1 / 3))},
    ),
    "large time offset": Case(
        lambda: shifted(2_450_000, torch.float32),
        -4.880701,
        {2_450_000 + t: moments for t, moments in IRREGULAR.items()},
    ),
    "potential with a last axis": Case(
        lambda: known.a().replace(potential=lambda t, x: x**2 / 2), -3.644064
    ),
    "mixed dtypes": Case(mixed_dtypes, -1.238075),
    "random start": Case(
        lambda: watched([0, 1], [1, 0]).replace(start=torch.distributions.Normal(vector(0.0), 1)),
        normal_log_density(1, 0, 2) + normal_log_density(0, 0.5, 2.5),
    ),
    "discrete map": Case(
        lambda: tp.Problem.from_step(
            lambda t, x: x / 2,
            1.0,
            vector(4.0),
            (0, 2),
            observations=tp.Observations([2], [0.0], std=1.0),
        ),
        normal_log_density(0, 1, 2.25),
        refused_by={"shooting"},
    ),
}


def solve(problem, name, **options):
    tol = 1e-5 if name in SMOOTH else 0.02
    return tp.solve(problem, METHODS[name], seed=0, compile=False, **{"tol": tol} | options)


def allowance(post):
    rounding = 1e-5 if post.log_z.dtype == torch.float64 else 1e-4
    return rounding + (0 if post.log_z_error is None else 4 * post.log_z_error)


def sampled(post):
    return isinstance(post.method, tp.Particles)


def pairs():
    for label, case in CASES.items():
        for name in METHODS.keys() - case.out_of_reach:
            if case.gaussian or name not in SMOOTH:
                yield pytest.param(case, name, id=f"{label}-{name}")


@pytest.mark.parametrize("device", ["cpu", "cuda"][: 1 + torch.cuda.is_available()])
@pytest.mark.parametrize(("case", "name"), sorted(pairs(), key=lambda pair: pair.id))
def test_known_answer(case, name, device):
    problem = case.problem().to(device)
    if name in case.refused_by:
        with pytest.raises(tp.UnsupportedProblemError, match=r"Use `"):
            solve(problem, name)
        return
    finer = {"tol": 0.01} if case.moments and name not in SMOOTH else {}
    post = solve(problem, name, times=list(case.moments) or None, **finer)
    assert post.reliable
    assert abs(post.log_z - case.log_z) <= allowance(post)
    assert post.log_z.dtype == post.mean.dtype == post.smoothed.model.dtype
    for k, (mean, sd) in enumerate(case.moments.values()):
        slack = 1e-4 if name in SMOOTH else 1e-4 + 0.02 * post.std[k, 0]
        if sampled(post):  # the weights' variance adds up over the resamplings
            variance = 1 / post.diagnostics["least_ess"] + post.log_z_error**2
            slack = 4 * post.std[k, 0] * variance.sqrt()
        assert abs(post.mean[k, 0] - mean) <= slack
        assert sd is None or abs(post.std[k, 0] - sd) <= slack


@pytest.mark.parametrize("label", [label for label, case in CASES.items() if case.gaussian])
def test_ensemble(label):
    """It has no error bar. Sampling gives log Z an error of about sqrt(observations / n)."""
    case, n = CASES[label], 20_000
    problem, options = case.problem(), {"times": list(case.moments) or None, "seed": 0}
    if problem.potential or problem.terminal or problem.event or label == "exact observation":
        with pytest.raises(tp.UnsupportedProblemError, match=r"Use `"):
            tp.solve(problem, tp.Ensemble(n), **options)
    elif label == "outlier":
        with pytest.warns(tp.ReliabilityWarning):
            tp.solve(problem, tp.Ensemble(n), **options)
    else:
        post = tp.solve(problem, tp.Ensemble(n), compile=False, **options)
        assert abs(post.log_z - case.log_z) < 5 * (len(problem.observations.times) / n) ** 0.5
        for k, (mean, sd) in enumerate(case.moments.values()):
            slack = 5 * post.std[k, 0] / n**0.5
            assert abs(post.mean[k, 0] - mean) <= slack
            assert sd is None or abs(post.std[k, 0] - sd) <= slack


@every_method
def test_nan_from_the_potential_is_named(name):
    problem = brownian(potential=lambda t, x: x.sqrt().sum(-1))
    with pytest.raises(tp.NonFiniteError, match=r"`potential`.* t = "):
        solve(problem, name)


@every_method
def test_series_with_their_own_times(name):
    posts = solve([watched([1.0], [1.0]), watched([0.5, 2], [1, 2])], name)
    assert ((posts.log_z - vector(-1.515512, -3.384866)).abs() <= allowance(posts)).all()
    assert [float(post.times[-1]) for post in posts] == [1, 2]


@every_method
def test_step_that_does_not_divide_the_span(name):
    problem = brownian(potential=lambda t, x: 2.0)
    post = solve(problem, name, dt=0.3, times=[0.25])
    assert post.log_z == pytest.approx(-2, abs=1e-9)
    assert post.cov.item() == pytest.approx(0.25, rel=0.05 if sampled(post) else 1e-4)
    assert solve(problem, name, dt=0.1).diagnostics["steps"] == 10


@every_method
def test_tensor_in_a_closure(name):
    a = torch.tensor(1.0, dtype=torch.float64, requires_grad=True)
    post = solve(watched([1.0], [1.0]).replace(drift=lambda t, x: -a * x, start=vector(1.0)), name)
    assert abs(post.log_z + 1.238075) <= allowance(post)
    assert torch.autograd.grad(post.log_z, a)[0] == pytest.approx(
        -0.0876, abs=0.01 if sampled(post) else 1e-4
    )


@every_method
def test_gradient_with_a_missing_row(name):
    start = torch.zeros(8, 1, dtype=torch.float64, requires_grad=True)
    post = solve(watched([1, 2, 3], [1, NAN, 2]).replace(start=start), name)
    covariance = torch.tensor([[2.0, 1], [1, 4]], dtype=torch.float64)
    exact = torch.linalg.solve(covariance, vector(1.0, 2.0)).sum()
    assert abs(torch.autograd.grad(post.log_z.mean(), start)[0].sum() - exact) < (
        0.03 if sampled(post) else 1e-4
    )


@every_method
def test_batch_of_starts_and_parameters(name):
    alpha, x0 = vector(0.5, 1.0, 2.0), vector(1.0, -2.0)[:, None]
    problem = tp.systems.harmonic(alpha, start=x0.expand(2, 3)[..., None])
    w = alpha.sqrt()
    post = solve(problem, name, times=[0.0, 1.0])
    exact = -(w.cosh().log() + w * w.tanh() * x0**2) / 2
    assert ((post.log_z - exact).abs() <= allowance(post)).all()
    assert post.mean.shape == post.std.shape == (2, 2, 3, 1)
    assert post.cov.shape == (2, 2, 3, 1, 1)
    assert post.sample(4).shape == (2, 4, 2, 3, 1)
    assert post.reliable.shape == (2, 3)


@every_method
def test_samples_follow_the_moments(name):
    post = solve(known.a(), name, times=[1.0, 0.5])
    paths = post.sample(4000, seed=0)
    assert ((paths.mean(1) - post.mean).abs() < 4 * post.std / 4000**0.5).all()
    assert ((paths.std(1) - post.std).abs() < 4 * post.std / 8000**0.5).all()
    # The smoother is Markov, and its mean one half unit on is x / cosh(1/2).
    slope = torch.cov(paths[..., 0])[0, 1] / paths[1].var()
    assert slope == pytest.approx(1 / math.cosh(0.5), abs=0.08)


@every_method
def test_record(name):
    plain = solve(known.a(), name, times=[1.0])
    post = solve(known.a(), name, times=[1.0], record=lambda t, x: t * x[..., 0] ** 2)
    assert post.mean.shape == (1,)
    assert post.sample(3).shape == (1, 3)
    exact = 9 / math.cosh(1) ** 2 + math.tanh(1)
    assert post.mean.item() == pytest.approx(exact, rel=0.04 if sampled(plain) else 1e-4)


@every_method
@pytest.mark.parametrize("problem", [known.a, known.b])
def test_resolved_settings_repeat_the_work(name, problem):
    post = solve(problem(), name, tol=0.02)
    again = tp.solve(problem(), post.method, dt=post.dt, seed=0, compile=False)
    assert again.log_z == post.log_z
    assert torch.equal(again.mean, post.mean)


@pytest.mark.parametrize("name", sorted(SMOOTH))
def test_definiteness_survives_float32(name):
    values = torch.randn(1000, generator=torch.Generator().manual_seed(0)).cumsum(0)
    seen = tp.Observations(range(1000), values, std=1e-3)
    drift = tp.nn.LinearDrift([[0, 1.0], [0, -1]]).requires_grad_(False)
    seen.operator = lambda t, x: x[..., :1]
    problem = tp.Problem(
        drift, 1.0, torch.zeros(2), (0, 999), start_std=1e7**0.5, observations=seen
    )
    post = solve(problem, name, tol=0.01)
    assert torch.equal(post.cov, post.cov.mT)
    assert (torch.linalg.eigvalsh(post.cov.double()) > 0).all()
    assert post.std[0, 0] == pytest.approx(1e-3, rel=1e-3)
    assert post.sample(5).isfinite().all()
