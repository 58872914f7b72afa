"""`fit`, and joint samples of parameters and paths."""

import math

import known
import numpy as np
import pytest
import torch
from known import near, vector
from scipy import stats
from statsmodels.tsa.arima.model import ARIMA
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import torch_pathint as tp

JUMPS = torch.randn(40, generator=torch.Generator().manual_seed(0), dtype=torch.float64) * 2 + 0.5
WALK = tp.Observations(range(1, 41), JUMPS.cumsum(0), std=0)
GUESS = {"mu": 0.0, "sigma": 1.0}


def walk(mu, sigma):
    """Its likelihood is that of 40 independent normal draws."""
    return tp.Problem(lambda t, x: mu + 0 * x, sigma, vector(0.0), (0, 40), observations=WALK)


def nile(level, error, dtype=torch.float64):
    problem = known.h(dtype)
    seen = tp.Observations(problem.observations.times, problem.observations.values, std=error**0.5)
    return problem.replace(diffusion=level**0.5, observations=seen)


@pytest.mark.parametrize("dtype", [torch.float64, torch.float32])
@pytest.mark.parametrize("guess", [1.0, 1e3, 1e6])
def test_nile_gives_the_published_variances(guess, dtype):
    start = {"level": guess, "error": guess}
    fit = tp.fit(lambda **p: nile(**p, dtype=dtype), start, positive=start)
    assert fit.params["level"] == near(1469.18, rel=0.01)
    assert fit.params["error"] == near(15098.53, rel=0.01)
    assert fit.reliable and "log Z = -641.58" in str(fit)


@pytest.mark.parametrize("method", [None, tp.Grid(), tp.MomentClosure()], ids=str)
def test_estimates_and_errors_of_a_normal_sample(method):
    fit, sigma = tp.fit(walk, GUESS, positive=["sigma"], method=method), JUMPS.std(correction=0)
    found = [fit.params["mu"], fit.params["sigma"], fit.stderr["mu"], fit.stderr["sigma"]]
    assert found == near([JUMPS.mean(), sigma, sigma / 40**0.5, sigma / 80**0.5], rel=5e-3)
    assert fit.log_z == near(stats.norm.logpdf(JUMPS, JUMPS.mean(), sigma).sum(), abs=0.01)
    low, high = fit.interval(0.9)["mu"]
    assert high - low == near(2 * 1.64485 * sigma / 40**0.5, rel=5e-3)


def test_a_prior_gives_the_mode():
    fit = tp.fit(lambda mu: walk(mu, 2.0), {"mu": 0.0}, log_prior=lambda mu: -5 * (mu - 3) ** 2)
    assert fit.params["mu"] == near((JUMPS.sum() / 4 + 30) / 20, rel=1e-4)
    assert fit.stderr["mu"] == near(20**-0.5, rel=1e-3)


def test_a_map_agrees_with_statsmodels():
    y = tp.simulate(
        tp.Problem.from_step(lambda t, x: 0.6 * x, 1.0, vector(0.0), (0, 150)), 1, seed=0
    )
    y = y.paths.flatten()[-100:].numpy()

    def build(rho, sigma):
        seen, spread = tp.Observations(range(len(y)), y, std=0), sigma / (1 - rho**2).sqrt()
        rest = {"start_std": spread, "observations": seen}
        return tp.Problem.from_step(lambda t, x: rho * x, sigma, vector(0.0), (0, len(y)), **rest)

    fit = tp.fit(build, {"rho": 0.1, "sigma": 2.0}, positive=["sigma"])
    peer = ARIMA(y, order=(1, 0, 0), trend="n").fit()
    assert [fit.params["rho"], fit.params["sigma"] ** 2] == near(list(peer.params), abs=2e-3)
    assert fit.log_z == near(peer.llf, abs=1e-3)


def test_series_with_their_own_times_fit_together():
    rng = np.random.default_rng(0)
    gaps = [rng.uniform(0.1, 2, n) for n in (3, 8, 15)]
    jumps = [rng.normal(0, 1.5 * gap**0.5) for gap in gaps]
    seen = [
        tp.Observations(g.cumsum(), j.cumsum(), std=0) for g, j in zip(gaps, jumps, strict=True)
    ]

    def build(s):
        return [tp.Problem(None, s, vector(0.0), (0, 40), observations=one) for one in seen]

    fit = tp.fit(build, {"s": 1.0}, positive=["s"])
    exact = np.mean(np.concatenate(jumps) ** 2 / np.concatenate(gaps)) ** 0.5
    assert fit.params["s"] == near(exact, rel=1e-3)
    assert len(fit.problem) == 3


def test_geometric_motion_observed_exactly():
    logs = JUMPS[:25] / 20
    seen = tp.Observations(range(1, 26), logs.cumsum(0).exp(), std=0)

    def build(mu, s):
        rest = {"observations": seen, "bounds": (0, None)}
        return tp.Problem(lambda t, x: mu * x, lambda t, x: s * x, vector(1.0), (0, 25), **rest)

    fit, s = tp.fit(build, {"mu": 0.0, "s": 0.2}, positive=["s"]), logs.std(correction=0)
    assert fit.params["s"] == near(s, abs=0.05 * s / 50**0.5)
    assert fit.params["mu"] == near(logs.mean() + s**2 / 2, abs=0.05 * s / 5)


def test_modules_are_fitted_in_place():
    drift = tp.nn.PolynomialDrift(vector(0.0))
    fit = tp.fit(walk(0, 2.0).replace(drift=drift))
    (weight,) = drift.parameters()
    assert weight.item() == near(JUMPS.mean(), rel=1e-3)
    assert next(iter(fit.stderr.values())).item() == near(2 / 40**0.5, rel=1e-3)


def tilted_well(mu, extra=0):
    """Problem D's terminal cost as a likelihood, beside `extra` idle coordinates."""
    seen = tp.Observations([1, 2], [1.0, 1.5], std=0.5, operator=lambda t, x: x[..., :1] ** 3)
    start = torch.zeros(1 + extra, dtype=torch.float64) + 0.3
    return tp.Problem(lambda t, x: mu - x, 0.7, start, (0, 2), observations=seen)


def test_the_default_takes_over_from_a_biased_approximation():
    exact = tp.fit(tilted_well, {"mu": 0.5})
    fit = tp.fit(lambda mu: tilted_well(mu, 2), {"mu": 0.5}, tol=0.05, seed=0)
    assert abs(fit.params["mu"] - exact.params["mu"]) < 0.2 * exact.stderr["mu"]
    assert fit.stderr["mu"] == near(exact.stderr["mu"], rel=0.25)
    assert abs(fit.log_z - exact.log_z) < 0.03 + 4 * fit.log_z_error


def test_a_biased_method_is_reported():
    def build(sigma):
        return known.c().replace(diffusion=sigma)

    prior = {"log_prior": lambda sigma: -5000 * (sigma - 0.7) ** 2}
    with pytest.warns(tp.ReliabilityWarning, match="log Z is off by"):
        fit = tp.fit(build, {"sigma": 0.7}, method=tp.Gaussian("mode", starts=2), **prior)
    assert fit.log_z == near(tp.solve(fit.problem).log_z, abs=0.1)


def test_what_the_data_leave_open_has_no_error_bar():
    fit = tp.fit(lambda a, b, sigma: walk(a + b, sigma), {"a": 1.0, "b": 1.0, "sigma": 1.0})
    assert fit.stderr["a"] == fit.stderr["b"] == math.inf
    assert fit.stderr["sigma"] == near(JUMPS.std(correction=0) / 80**0.5, rel=0.01)


@pytest.mark.parametrize(("guess", "scale"), [((10, 0.1, 1), 1), ((1, 1, 1), 1000)])
def test_a_plateau_is_not_taken_for_the_optimum(guess, scale):
    process = tp.Problem(lambda t, x: -0.2 * x, 1.0, vector(0.0), (0, 100))
    path = tp.simulate(process, 1, dt=0.1, times=range(1, 101), seed=0).paths.flatten()
    values = scale * (path.numpy() + np.random.default_rng(0).normal(0, 0.7, 100))

    def build(rate, sigma, error):
        seen = tp.Observations(range(1, 101), values, std=error)
        return process.replace(drift=lambda t, x: -rate * x, diffusion=sigma, observations=seen)

    names = "rate", "sigma", "error"
    starts = (dict(zip(names, g, strict=True)) for g in (guess, (0.2, scale, 0.7 * scale)))
    far, close = (tp.fit(build, start, positive=names) for start in starts)
    assert far.log_z == near(close.log_z, abs=0.01)


@pytest.mark.parametrize("guess", [0.0, 1e-3])
def test_errors_far_larger_than_the_guess(guess):
    problem = known.watched([1.0], [300.0], std=100.0).replace(diffusion=100.0)
    fit = tp.fit(lambda mu: problem.replace(start=mu[None]), {"mu": guess})
    assert [fit.params["mu"], fit.stderr["mu"]] == near([300, 141.42], rel=0.01)
    assert fit.sample(80, paths=1, seed=0).params["mu"].std == near(141.42, rel=0.2)


def test_failure_to_converge_is_said():
    with pytest.raises(tp.ConvergenceError, match="has not converged after 1 steps"):
        tp.fit(walk, GUESS, max_steps=1)
    with pytest.warns(tp.ReliabilityWarning):
        assert not tp.fit(walk, GUESS, max_steps=1, strict=False).converged
    with pytest.raises(tp.ConvergenceError, match="grows as 'error' goes to zero"):
        tp.fit(
            lambda error: known.watched([0], [0.0], 1, std=error), {"error": 1.0}, positive="error"
        )


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (walk, {"positive": ["mu"]}, "first guess above zero"),
        (walk, {"positive": ["nu"]}, "must be one of"),
        (lambda mu, sigma: None, {}, "must return a `Problem`"),
        (walk, {"method": tp.Grid}, "an instance"),
    ],
)
def test_mistakes_are_named(build, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        tp.fit(build, GUESS, **options)


def test_logs_and_resumes(tmp_path):
    folders = {"log_dir": tmp_path / "log", "checkpoint_dir": tmp_path / "saved"}
    with pytest.raises(tp.ConvergenceError):
        tp.fit(walk, GUESS, max_steps=3, **folders)
    fit = tp.fit(walk, GUESS, **folders)
    events = EventAccumulator(str(folders["log_dir"])).Reload()
    assert [event.step for event in events.Scalars("loss")] == list(range(1, fit.steps + 1))
    assert events.Scalars("params/mu")[-1].value == near(JUMPS.mean(), abs=0.02)
    with pytest.raises(tp.CheckpointError, match="other parameters"):
        tp.fit(walk, dict(reversed(GUESS.items())), **folders)


def test_new_values_do_not_recompile():
    def build(rate):
        return known.watched([0.5, 1], [1.0, 0.2]).replace(drift=lambda t, x: rate * (1 - x).tanh())

    options = {"method": tp.Particles(500, guide=None), "dt": 0.25, "compile": True, "seed": 0}
    prior = {"log_prior": lambda rate: -(rate**2)}
    tp.fit(build, {"rate": 0.5}, max_steps=50, **options, **prior)
    with torch.compiler.set_stance("fail_on_recompile"):
        fit = tp.fit(build, {"rate": -1.0}, **options, **prior)
    assert fit.steps > 1


@pytest.mark.parametrize("dt", [None, 0.01])
def test_joint_samples_follow_the_exact_posterior(dt):
    """Under a flat prior on sigma, S / sigma^2 is chi-squared, however short the step."""
    fit = tp.fit(lambda sigma: walk(0.5, sigma), {"sigma": 1.0}, positive=["sigma"], dt=dt)
    sample = fit.sample(100, paths=12, times=[0.5, 1.0], seed=0)
    sigma, total = sample.params["sigma"], (JUMPS - 0.5).square().sum()
    mean = (total / 2).sqrt() * math.exp(math.lgamma(19) - math.lgamma(19.5))
    assert abs(sigma.mean - mean) < 4 * sigma.error
    assert sigma.std == near((total / 37 - mean**2).sqrt(), rel=0.2)
    assert sample.reliable and sigma.ess > 100
    assert torch.allclose(sample.paths[1], JUMPS[0])
    bridge = (sample.paths[0, :, 0] - JUMPS[0] / 2) / (sample.path_params["sigma"] / 2)
    assert 0.001 < stats.chi2.cdf(bridge.square().sum(), 12) < 0.999


def test_a_kink_beside_the_optimum_does_not_spoil_the_errors():
    """The prior's Hessian is the identity, but its gradient jumps a little, close to its peak."""

    def log_prior(a, b):
        return -(a**2 + b**2) / 2 - 2e-4 * (a + b / 2 - 7e-4).relu()

    problem = known.watched([1], [0.0])
    found = tp.fit(lambda a, b: problem, {"a": 0.0, "b": 0.0}, log_prior=log_prior)
    assert torch.allclose(found.cov, torch.eye(2).double(), atol=0.02)
