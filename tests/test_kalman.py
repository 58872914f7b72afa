import math

import known
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from known import vector

import torch_pathint as tp
from torch_pathint.gaussian.extended import Extended
from torch_pathint.numerics import flows
from torch_pathint.numerics.links import Weight


@pytest.mark.parametrize(("dtype", "error"), [(torch.float64, 1e-6), (torch.float32, 1e-4)])
def test_nile(dtype, error):
    post = tp.solve(known.h(dtype), tp.Kalman())
    assert post.log_z == pytest.approx(-641.585578, abs=error)
    assert post.times.tolist() == list(range(1871, 1971))
    assert post.filtered.mean[-1] == pytest.approx(798.3703, abs=1e-4)
    assert post.filtered.cov[-1] == pytest.approx(4032.158, abs=1e-3)


def joint_law(matrix, sigma, start, start_cov, times):
    """The mean and covariance of a linear SDE's states at sorted times, stacked."""
    d, means, covs, mean, cov, before = len(start), [], [], start, start_cov, 0
    block = torch.cat(
        [torch.cat([-matrix, sigma @ sigma.T], 1), torch.cat([0 * matrix, matrix.T], 1)]
    )
    for t in times:
        flow = torch.linalg.matrix_exp(block * (t - before))
        move, before = flow[d:, d:].T, t
        mean, cov = move @ mean, move @ cov @ move.T + move @ flow[:d, d:]
        means.append(mean)
        covs.append(cov)

    def between(i, j):
        return torch.linalg.matrix_exp(matrix * (times[i] - times[j])) @ covs[j]

    n = range(len(times))
    rows = [torch.cat([between(i, j) if i >= j else between(j, i).T for j in n], 1) for i in n]
    return torch.cat(means), torch.cat(rows)


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(0, 10**6), st.integers(1, 4), st.integers(1, 3), st.integers(1, 9))
def test_random_linear_problems_match_dense_conditioning(seed, d, p, count):
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    matrix, sigma, operator, start = draw(d, d) / 2, draw(d, max(1, d - 1)), draw(p, d), draw(d)
    spread, noise = draw(d).clamp(min=0), draw(count, p, p)
    noise, times = (
        noise @ noise.mT + 0.1 * torch.eye(p),
        (draw(count).abs() * 4).round().sort()[0] / 4,
    )
    values = torch.where(draw(count, p) > 1, math.nan, draw(count, p))
    mix = torch.randperm(count, generator=generator)
    seen = tp.Observations(
        times[mix], values[mix], cov=noise[mix], operator=lambda t, x: x @ operator.T
    )
    span = (0, times[-1] + 0.5)
    problem = tp.Problem(
        lambda t, x: x @ matrix.T, sigma, start, span, start_std=spread, observations=seen
    )

    mean, cov = joint_law(matrix, sigma, start, spread.square().diag(), times)
    keep = ~values.flatten().isnan()
    wide, y = torch.block_diag(*[operator] * count)[keep], values.flatten()[keep]
    total = wide @ cov @ wide.T + torch.block_diag(*noise)[keep][:, keep]
    gain, surprise = cov @ wide.T @ total.inverse(), y - wide @ mean
    log_z = -(surprise @ total.inverse() @ surprise + (2 * math.pi * total).logdet()) / 2
    for method, error in ((tp.Kalman(), 1e-8), (tp.Gaussian(), 1e-5)):
        post, near = (
            tp.solve(problem, method, times=times, tol=1e-6),
            {"atol": error, "rtol": error},
        )
        torch.testing.assert_close(post.log_z, log_z, **near)
        torch.testing.assert_close(post.mean.flatten(), mean + gain @ surprise, **near)
        torch.testing.assert_close(
            post.std.flatten() ** 2, (cov - gain @ wide @ cov).diag(), **near
        )


def test_filter_ignores_the_future():
    times, values = [0.5, 1.0, 2.0], [1.0, -1.0, 3.0]
    full = tp.solve(known.watched(times, values), times=[1.5])
    early = tp.solve(known.watched(times[:2], values[:2], tf=2), times=[1.5])
    torch.testing.assert_close((full.filtered.mean, full.filtered.cov), (early.mean, early.cov))


def test_kalman_bucy():
    potential = tp.nn.QuadraticPotential(4.0, center=tp.Signal([0.0], vector(2.0)))
    post = tp.solve(known.brownian(3.0, potential=potential), tp.Kalman())
    t = post.times[:, None]
    torch.testing.assert_close(post.filtered.cov[..., 0], (2 * t).tanh() / 2)
    torch.testing.assert_close(post.filtered.mean, 2 - 2 / (2 * t).cosh())


def test_stiff_drift_is_exact():
    post = tp.solve(known.watched([50.0], [0.0], std=1e-2).replace(drift=lambda t, x: -5000 * x))
    assert post.log_z == pytest.approx(-math.log(2 * math.pi * 2e-4) / 2, abs=1e-8)


def test_large_values_do_not_cancel():
    values = torch.randn(200, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    ramp = 1e5 * torch.arange(1, 201)
    flat = known.watched(range(1, 201), values, std=0.01)
    steep = known.watched(range(1, 201), values + ramp, std=0.01).replace(drift=lambda t, x: 1e5)
    assert tp.solve(steep).log_z == pytest.approx(tp.solve(flat).log_z.item(), abs=1e-5)


def test_extended_filter_matches_its_differential_equations():
    problem = known.watched([1.0], [0.5], std=0.3).replace(
        drift=lambda t, x: -(x**3), start=vector(2.0)
    )
    post = tp.solve(problem, tp.Kalman(), tol=1e-4)
    # dm/dt = -m^3 gives m^-2 = 1/4 + 2t, and then dP/dt = 1 - 6 m^2 P has a closed form too.
    mean, variance = 2.25**-0.5, (2.25**4 - 0.25**4) / (8 * 2.25**3)
    total = variance + 0.09
    assert post.log_z_error is None
    assert post.log_z == pytest.approx(
        -((0.5 - mean) ** 2 / total + math.log(2 * math.pi * total)) / 2, abs=2e-4
    )
    assert post.filtered.mean[-1] == pytest.approx(mean + variance / total * (0.5 - mean), abs=2e-4)


def test_euler_chain_agrees_with_the_other_methods():
    options = {"dt": 0.25, "scheme": "euler", "seed": 0}
    exact = tp.solve(known.a(), tp.Kalman(), **options).log_z
    sampled = tp.solve(known.a(), tp.Particles(100_000), **options)
    assert abs(exact - known.a_log_z(1)) > 0.1
    assert tp.solve(known.a(), tp.Gaussian(), **options).log_z == pytest.approx(
        exact.item(), abs=1e-10
    )
    assert abs(sampled.log_z - exact) < 4 * sampled.log_z_error


def test_infinite_z_is_an_error():
    with pytest.raises(tp.DivergenceError, match="not finite"):
        tp.solve(tp.systems.harmonic(-10.0))


@pytest.mark.parametrize("seed", range(12))
def test_equal_steps_in_blocks_match_a_plain_filter(seed):
    generator = torch.Generator().manual_seed(seed)
    d, p, count = 1 + seed % 3, 1 + seed % 2, 9 + 23 * seed
    matrix, offset, operator, values = (
        torch.randn(shape, generator=generator, dtype=torch.float64)
        for shape in ((d, d), (d,), (p, d), (count, 2, p))
    )
    matrix = matrix / torch.linalg.matrix_norm(matrix, 2)
    mean, cov, exact = 0 * offset.expand(2, d), torch.eye(d).double(), 0
    for y in values:
        mean, cov = mean @ matrix.T + offset, matrix @ cov @ matrix.T + torch.eye(d) / 4
        spread = operator @ cov @ operator.T + 4 * torch.eye(p)
        exact += torch.distributions.MultivariateNormal(mean @ operator.T, spread).log_prob(y)
        gain = cov @ operator.T @ spread.inverse()
        mean, cov = mean + (y - mean @ operator.T) @ gain.T, cov - gain @ operator @ cov
    seen = tp.Observations(range(1, count + 1), values, std=2, operator=lambda t, x: x @ operator.T)
    rest = {"start_std": 1.0, "observations": seen}
    problem = tp.Problem.from_step(
        lambda t, x: x @ matrix.T + offset, 0.5, 0 * offset, (0, count), **rest
    )
    assert torch.allclose(tp.solve(problem).log_z, exact, rtol=1e-10)


def poisson(t, x, y):
    return y[..., 0] * x[..., 0] - x[..., 0].exp()


SIGHTS = {
    "direct": {"std": 1.0},
    "curved": {"std": 0.5, "operator": lambda t, x: x + x.sin() / 2},
    "counts": {"log_likelihood": poisson},
}


@pytest.mark.parametrize("sight", SIGHTS)
@pytest.mark.parametrize("overhead", [10, 0.05], ids=["one window", "many"])
def test_the_parallel_extended_filter_is_the_sequential_one(sight, overhead, monkeypatch):
    rate = torch.ones((), dtype=torch.float64, requires_grad=True)
    values = (2 + 2 * torch.arange(50.0).sin()).round()
    problem = known.watched([1], [0]).replace(
        drift=lambda t, x: rate * x.tanh() / 2 - x,
        t_span=(0, 50),
        terminal=lambda x: x[..., 0].cosh(),
        observations=tp.Observations(range(1, 51), values, **SIGHTS[sight]),
    )
    found, singles, step = [], [], Extended._step
    monkeypatch.setattr(Extended, "_step", lambda *given: singles.append(0) or step(*given))
    for cost, count in ((overhead, 2), (1e9, 253)):
        monkeypatch.setattr(tp.gaussian.extended, "_OVERHEAD", cost)
        post = tp.solve(problem, tp.Kalman(), dt=0.2, times=range(51))
        found.append(torch.hstack([post.log_z, *torch.autograd.grad(post.log_z, rate), *post.mean]))
        assert len(singles) == count
    assert torch.allclose(*found, rtol=0, atol=1e-5)


@pytest.mark.parametrize(
    ("drift", "rate"),
    [(lambda x, rate: 1 - rate * x.sqrt(), 1.0), (lambda x, rate: rate * x.sin() - x / 9, 0.0)],
    ids=["guesses leave the domain", "values settle at once"],
)
def test_derivatives_of_the_parallel_extended_filter(drift, rate, monkeypatch):
    rate, found = torch.tensor(rate, dtype=torch.float64, requires_grad=True), []
    problem = known.watched([20, 40], [9.0, 2.0])
    problem = problem.replace(drift=lambda t, x: drift(x, rate), start=vector(100.0))
    for cost in (0.1, 1e9):
        monkeypatch.setattr(tp.gaussian.extended, "_OVERHEAD", cost)
        log_z = tp.solve(problem, tp.Kalman(), dt=0.4, scheme="euler").log_z
        (slope,) = torch.autograd.grad(log_z, rate, create_graph=True)
        found.append(torch.stack([log_z, slope, *torch.autograd.grad(slope, rate)]))
    assert torch.allclose(*found, rtol=1e-5)


def test_derivatives_where_the_first_guess_is_already_the_filter():
    values = 0.5 * torch.randn(200, generator=torch.Generator().manual_seed(0)) - 0.2
    seen = tp.Observations(range(1, 201), values, std=0.8, operator=lambda t, x: x**2)

    def log_z(push):
        rest = {"start_std": 0.3, "observations": seen}
        problem = tp.Problem.from_step(
            lambda t, x: 0.9 * x + push, 0.3, vector(0.0), (0, 200), **rest
        )
        return tp.solve(problem, tp.Kalman()).log_z

    found = torch.autograd.functional.hessian(log_z, vector(0.0))
    assert found.item() == pytest.approx(2 * (log_z(1e-5) - log_z(0)).item() / 1e-10, rel=1e-3)


def test_extended_filter_of_a_chaotic_map_against_the_textbook_recursion():
    a, mean, variance = (torch.tensor(v, dtype=torch.float64) for v in (3.9, 0.3, 0.0))
    a, stream, x, values, exact = a.requires_grad_(), torch.Generator().manual_seed(0), 0.3, [], 0
    for k in range(600):
        x = 3.9 * x * (1 - x)
        mean, variance = a * mean * (1 - mean), (a - 2 * a * mean) ** 2 * variance + 0.001**2
        if k % 2:
            values.append(x + 0.01 * torch.randn((), generator=stream).item())
            spread = variance + 0.01**2
            exact = exact + torch.distributions.Normal(mean, spread**0.5).log_prob(
                mean.new_tensor(values[-1])
            )
            gain = variance / spread
            mean, variance = mean + gain * (values[-1] - mean), (1 - gain) * variance
    seen = tp.Observations(range(2, 601, 2), values, std=0.01)
    problem = tp.Problem.from_step(
        lambda t, x: a * x * (1 - x), 0.001, known.vector(0.3), (0, 600), observations=seen
    )
    log_z = tp.solve(problem, tp.Kalman()).log_z
    assert torch.allclose(log_z, exact, rtol=1e-7)
    assert torch.allclose(*(torch.autograd.grad(value, a)[0] for value in (log_z, exact)), 1e-5)


@given(st.integers(0, 10**6), st.integers(1, 4), st.sampled_from([0, 1e-3, 1, 30]))
def test_the_series_without_killing_is_the_matrix_exponential(seed, d, size):
    stream = torch.Generator().manual_seed(seed)
    turn, sigma = torch.randn(2, d, d, generator=stream, dtype=torch.float64)
    parts = sigma[0], size * (turn - turn.T - turn @ turn.T), sigma @ sigma.T
    exact = flows.exact(*parts, Weight(0 * turn[0], 0 * turn))[0]
    torch.testing.assert_close(flows.free(*parts), exact, rtol=1e-9, atol=1e-11)
