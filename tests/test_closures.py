"""`MomentClosure`, `MeanField` and `Ensemble`."""

import known
import pytest
import torch
from known import near, vector

import torch_pathint as tp
from experiments import lorenz96

APPROXIMATIONS = [tp.MomentClosure(), tp.MomentClosure(2), tp.MeanField(tp.MomentClosure())]


def linear(seed, disguised=False, p=2, rate=1.0):
    """A random linear problem. Disguised, it gets no short cut for being one."""
    generator = torch.Generator().manual_seed(seed)
    matrix, noise, operator, values, mixing = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in ((2, 2), (2, 2), (2, p), (3, p), (p, p))
    )
    values[1, 0] = torch.nan
    cov = mixing @ mixing.T / p + torch.eye(p) / 2
    seen = tp.Observations([0.3, 0.5, 1], values, cov=cov, operator=lambda t, x: x @ operator)

    def drift(t, x):
        return x @ matrix / 2 - rate * x + (1e-30 * x.sin() if disguised else 0)

    return tp.Problem(drift, noise, vector(1.0, 0.0), (0, 1), start_std=0.5, observations=seen)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("method", APPROXIMATIONS[::2], ids=str)
def test_closed_equations_are_exact_on_linear_problems(method, seed):
    rate, options = torch.ones((), dtype=torch.float64, requires_grad=True), {"times": [0, 0.4, 1]}
    options |= {"dt": 0.1, "scheme": "euler"}
    post = tp.solve(linear(seed, True, rate=rate), method, **options)
    exact = tp.solve(linear(seed, rate=rate), tp.Kalman(), **options)
    assert post.log_z_error is None
    for name in ("log_z", "mean", "cov"):
        found, wanted = getattr(post, name), getattr(exact, name)
        assert torch.allclose(found, wanted, atol=1e-6)
        slopes = (torch.autograd.grad(v.sum(), rate, retain_graph=True)[0] for v in (found, wanted))
        assert torch.allclose(*slopes, atol=1e-5)


def test_closure_reaches_continuous_time_under_a_potential():
    problem = known.a().replace(drift=lambda t, x: 1e-30 * x.sin())
    assert tp.solve(problem, tp.MomentClosure(), tol=1e-4).log_z == near(-3.644064, abs=1e-4)


@pytest.mark.parametrize(("method", "limit"), [(tp.MomentClosure(2), 0.25), (tp.MeanField(), 0.06)])
def test_transitions_that_the_extended_smoother_misses(method, limit):
    times = torch.linspace(0, 8, 41)
    exact, extended, post = (
        tp.solve(known.c(), m, times=times, tol=0.05) for m in (tp.Grid(), tp.Kalman(), method)
    )
    errors = [(p.mean - exact.mean).square().mean().sqrt() for p in (post, extended)]
    assert errors[0] < limit and errors[1] > 0.8


def test_two_wells_hold_the_spread_of_an_undecided_state():
    problem = tp.systems.double_well(4.0, 4.0, start=vector(0.05), t_span=(0, 3))
    exact, post = (tp.solve(problem, m, tol=0.05) for m in (None, tp.MomentClosure(2)))
    assert post.std[-1] == near(exact.std[-1], rel=0.05)


def test_mean_field_is_the_mean_under_its_field():
    """At the minimum, the field is the residual over the variance."""
    post = tp.solve(known.c(), tp.MeanField(), times=range(1, 9))
    residuals = known.c().observations.values - post.mean[:, 0]
    assert torch.allclose(post.diagnostics["field"] * 0.04, residuals, atol=3e-3)
    paths = post.sample(2000, seed=0)
    assert ((paths.mean(1) - post.mean).abs() < 4 * paths.std(1) / 2000**0.5).all()


@pytest.mark.parametrize("seed", range(3))
def test_a_large_ensemble_is_kalman(seed):
    options = {"times": [0, 0.4, 1], "dt": 0.05, "scheme": "euler"}
    post = tp.solve(linear(seed), tp.Ensemble(20_000), seed=0, **options)
    exact = tp.solve(linear(seed), tp.Kalman(), **options)
    assert post.log_z == near(exact.log_z, abs=0.05)
    for found, wanted in ((post, exact), (post.filtered, exact.filtered)):
        assert ((found.mean - wanted.mean).abs() < 8 * wanted.std / 20_000**0.5).all()
        assert ((found.std - wanted.std).abs() < 5 * wanted.std / 20_000**0.5).all()


@pytest.mark.parametrize("n", [3, 12])
def test_the_transform_is_kalman_for_the_members_own_moments(n):
    """With fewer members than observed numbers, and with more."""
    problem = linear(0, p=5).replace(diffusion=0.0)
    post = tp.solve(problem, tp.Ensemble(n, 1.0), seed=0, dt=0.1, scheme="euler", times=[0, 1])
    prior = torch.distributions.MultivariateNormal(post.filtered.mean[0], post.filtered.cov[0])
    problem = problem.replace(start=prior, start_std=None)
    exact = tp.solve(problem, tp.Kalman(), dt=0.1, scheme="euler", times=[0, 1])
    for name in ("log_z", "mean", "cov"):
        assert torch.allclose(getattr(post, name), getattr(exact, name), atol=1e-8)


def test_lorenz96():
    filtered, smoothed = torch.tensor([lorenz96.errors(tp.Ensemble(40), k) for k in range(3)]).T
    assert filtered.mean() <= 0.19 and (smoothed < filtered).all()


def test_an_ensemble_that_lost_track_says_so():
    with pytest.warns(tp.ReliabilityWarning, match="lost track"):
        assert lorenz96.errors(tp.Ensemble(5, 1.0), seed=0, count=100, dropped=50)[0] > 1


def test_a_large_state_needs_no_dense_matrix():
    values = torch.ones(2, 50_000)
    problem = tp.Problem(None, 1.0, 0 * values[0], (0, 2))
    problem = problem.replace(observations=tp.Observations([1, 2], values, std=10.0))
    post = tp.solve(problem, tp.Ensemble(10), dt=1, seed=0)
    assert post.std.shape == (3, 50_000) and post.log_z.isfinite()
