import math
import warnings

import known
import pytest
import torch
from known import brownian, vector

import torch_pathint as tp
from torch_pathint.particles import method


@pytest.mark.parametrize(("problem", "log_z"), [(known.f, -13.843268), (known.g, -1.22176)])
def test_refines_to_the_tolerance(problem, log_z):
    post = tp.solve(problem(), tp.Particles(), seed=1)
    assert post.log_z_error <= 0.01
    assert abs(post.log_z - log_z) < 4 * post.log_z_error


def replicates(problem, count):
    return problem.replace(start=problem.start.expand(count, -1))


@pytest.mark.parametrize("threshold", [0, 0.5, 1])
def test_z_is_unbiased_whatever_the_resampling(threshold):
    options = {"dt": 0.1, "scheme": "euler", "seed": 0}
    with warnings.catch_warnings(action="ignore", category=tp.ReliabilityWarning):
        post = tp.solve(
            replicates(known.a(), 20_000), tp.Particles(8, None, threshold=threshold), **options
        )
    ratio = (post.log_z - tp.solve(known.a(), **options).log_z).exp()
    assert (post.diagnostics["resamplings"] > 0) == (threshold > 0)
    assert abs(ratio.mean() - 1) < 4 * ratio.std() / 20_000**0.5


def test_error_bar_matches_the_spread_on_a_long_series():
    model = brownian(300.0, drift=lambda t, x: -x / 4)
    times = torch.arange(1, 301)
    values = tp.simulate(model, 1, dt=1, times=times, seed=0).paths[:, 0, 0]
    values = values + torch.randn(300, generator=torch.Generator().manual_seed(1))
    problem = model.replace(observations=tp.Observations(times, values, std=1.0))
    with warnings.catch_warnings(action="ignore", category=tp.ReliabilityWarning):
        post = tp.solve(
            replicates(problem, 200), tp.Particles(1000, None), dt=1, times=[300], seed=0
        )
    assert post.diagnostics["resamplings"] > 100
    assert post.log_z_error.square().mean().sqrt() / post.log_z.std() == pytest.approx(1, abs=0.2)


def test_filter_and_smoother_match_kalman():
    problem = known.watched([0.5, 1, 1.5, 2], [1, -1, 2, 0], std=0.6)
    exact = tp.solve(problem, times=[2, 0.5, 1.2])
    post = tp.solve(problem, tp.Particles(200_000, None), times=exact.times, seed=0)
    assert post.diagnostics["resamplings"] >= 2
    for found, truth in ((post, exact), (post.filtered, exact.filtered)):
        torch.testing.assert_close(
            (found.mean, found.cov), (truth.mean, truth.cov), atol=0.015, rtol=0
        )


def test_a_long_history_is_made_when_read(monkeypatch):
    scale = [1.0]
    problem = known.a().replace(potential=lambda t, x: scale[0] * x**2)
    kept = tp.solve(problem, tp.Particles(1000, None), dt=0.01, seed=0).mean
    monkeypatch.setattr(method, "_KEPT_NUMBERS", 0)
    first, second = (tp.solve(problem, tp.Particles(1000, None), dt=0.01, seed=0) for _ in range(2))
    assert torch.equal(first.mean, kept)
    scale[0] = 2.0
    torch.testing.assert_close(second.mean, kept)
    opaque = problem.replace(potential=lambda t, x: scale[0] * torch.as_tensor(x.numpy() ** 2))
    third = tp.solve(opaque, tp.Particles(1000, None), dt=0.01, seed=0)
    scale[0] = 1.0
    with pytest.raises(RuntimeError, match="changed"):
        third.sample(1)


def test_outlier_is_flagged():
    with pytest.warns(tp.ReliabilityWarning, match="cannot be trusted"):
        post = tp.solve(known.watched([1.0], [100.0]), tp.Particles(10_000, None), seed=0)
    assert not post.reliable
    assert "NOT RELIABLE" in str(post)


def test_extinction_names_the_observation():
    def window(t, x, y):
        return torch.where((x - y).abs() < 0.05, math.log(10), -math.inf)

    with pytest.raises(tp.ExtinctionError, match=r"t = 1: .*observation"):
        tp.solve(
            known.watched([1.0], [100.0], tf=2, log_likelihood=window), tp.Particles(guide=None)
        )


def test_a_step_too_long_for_the_drift_is_shortened_or_named():
    problem = tp.systems.double_well(0.0, 30.0, start=vector(3.0), t_span=(0, 1), diffusion=0.0)
    with pytest.raises(tp.DivergenceError, match="shorter `dt`"):
        tp.solve(problem, tp.Particles(10, None), dt=0.05)
    assert tp.solve(problem, tp.Particles(10, None)).mean[-1] == pytest.approx(
        (1 / 9 + 60) ** -0.5, rel=2e-3
    )


def test_leaving_the_domain():
    problem = tp.Problem(lambda t, x: 0.04 - x, lambda t, x: 0.5 * x.sqrt(), vector(0.01), (0, 1))
    with pytest.raises(tp.NonFiniteError, match=r"`diffusion`.* t = .* x = \[-.*`bounds`"):
        tp.solve(problem, seed=0)
    post = tp.solve(
        problem.replace(bounds=(0, None)), tp.Particles(100_000, None), times=[1], seed=0
    )
    assert post.sample(1000).min() >= 0
    assert abs(post.mean - 0.028964) < 4 * post.std / 100_000**0.5 + 0.01 * post.std


def test_slanted_wall_is_first_order():
    def wall(t, x):
        return torch.where(0.6 * x[..., 0] + 0.8 * x[..., 1] > 1, math.inf, 0)

    problem = tp.Problem(None, 1.0, vector(0, 0), (0, 1), potential=wall)
    best, plain = (
        tp.simulate(problem, 200_000, dt=1 / 64, times=[1], scheme=s, seed=0)
        for s in (None, "euler")
    )
    assert abs(best.log_z - math.log(0.682689)) < 4 * best.log_z_error
    assert plain.log_z - math.log(0.682689) > 20 * plain.log_z_error


@pytest.mark.parametrize("noise", [0.0, 1e-5])
def test_two_steps_that_agree_by_chance_do_not_hide_the_bias(noise):
    """Heun's errors in phase and in amplitude cancel in log Z at one step."""
    times = torch.arange(1.0, 21, dtype=torch.float64)
    values = torch.stack([(1.0006 * times).cos(), -(1.0006 * times).sin()], 1)
    seen = tp.Observations(times, values, std=0.1)
    problem = tp.Problem(
        lambda t, x: x.flip(-1) * x.new_tensor([1, -1]), noise, vector(1.0, 0.0), (0, 20)
    ).replace(observations=seen)
    post = tp.solve(problem, tp.Particles(guide=None), tol=0.3, seed=0)
    assert abs(post.log_z - tp.solve(problem).log_z) < 3 * post.log_z_error < 0.9


def test_a_map_that_draws_its_own_noise_gets_enough_particles():
    problem = tp.Problem.from_step(
        lambda t, x: x + torch.randn_like(x), 0.0, [0.0], (0, 1), terminal=lambda x: x**2 / 2
    )
    torch.manual_seed(0)
    post = tp.solve(problem)
    assert post.method.n > 1000 and abs(post.log_z + math.log(2) / 2) < 4 * post.log_z_error
