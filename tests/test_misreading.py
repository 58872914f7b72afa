"""Models that one glance at a call would misread, each with an independently known answer."""

import itertools
import math

import numpy as np
import pytest
import torch
from known import near, vector
from scipy import integrate, stats

import torch_pathint as tp

F64 = torch.float64


def leaf(value):
    return torch.tensor(value, dtype=F64, requires_grad=True)


def bm(d, drift=None, sigma=1.0, x0=0.0, **rest):
    start = x0 * torch.ones(d, dtype=F64)
    return tp.Problem(drift, sigma, start, rest.pop("t_span", (0, 1)), **rest)


def slope(value, tensor):
    return float(torch.autograd.grad(value, tensor, retain_graph=True)[0].sum())


def log_mean(weight, mean, sd, cuts=()):
    """log E weight(x) for a normal x, by quadrature between the cuts."""
    ends = sorted({mean - 9 * sd, mean + 9 * sd, *(c for c in cuts if abs(c - mean) < 9 * sd)})
    parts = (
        integrate.quad(lambda x: weight(x) * stats.norm.pdf(x, mean, sd), a, b)[0]
        for a, b in itertools.pairwise(ends)
    )
    return math.log(sum(parts))


def difference(function, at, h=1e-4):
    return (function(at + h) - function(at - h)) / (2 * h)


def agrees(estimate, truth, seeds=6, floor=0.0, most=None):
    """The mean over seeds is within four standard errors, and these are small enough to tell."""
    found = np.array([estimate(seed) for seed in range(seeds)])
    error = found.std(ddof=1) / math.sqrt(seeds)
    assert error < (most or 0.04 * abs(truth) + 0.01), (found, truth)
    assert abs(found.mean() - truth) <= 4 * error + floor, (found, truth)


# Short inputs


def pulses(t):
    return torch.where(t % 12 < 1 / 60, 6000.0, 0.0)


def listed(t):
    for first in range(0, 72, 12):
        if first <= t < first + 1 / 60:
            return 6000.0
    return 0.0


EDGES = sorted([*range(0, 72, 12), *(t + 1 / 60 for t in range(0, 72, 12))])
STARTS = torch.arange(0, 72, 12, dtype=F64)
DOSES = {
    "if": lambda t: 6000 if t % 12 < 1 / 60 else 0,
    "where": pulses,
    "list": listed,
    "table": lambda t: 6000.0 * ((t >= STARTS) & (t < STARTS + 1 / 60)).sum(),
    "floor": lambda t: 6000 * ((t / 12).floor() - ((t - 1 / 60) / 12).floor()),
    "cosine": lambda t: 6000.0 * ((math.pi / 6 * (t - 1 / 120)).cos() > math.cos(math.pi / 720)),
    "float": lambda t: 6000 if float(t) % 12 < 1 / 60 else 0,
    "numpy": lambda t: float(np.where(t.numpy() % 12 < 1 / 60, 6000, 0)),
    "signal": tp.Signal(EDGES, vector(*[6000.0, 0.0] * 6)),
}


def dosed(dose, d=1):
    seen = tp.Observations([72], [[43.10]], std=3, operator=lambda t, x: x[..., :1])
    return bm(d, lambda t, x: dose(t) - 0.1 * x, t_span=(0, 72), observations=seen)


@pytest.mark.parametrize("name", DOSES)
def test_steps_land_on_a_short_dose(name):
    post, signal = tp.solve(dosed(DOSES[name])), tp.solve(dosed(DOSES["signal"]))
    assert post.log_z == near(-2.2385, abs=1e-4)
    assert post.diagnostics["steps"] <= 1.1 * signal.diagnostics["steps"]


@pytest.mark.parametrize("name", ["if", "where"])
@pytest.mark.parametrize(
    "method", [tp.Gaussian(), tp.MomentClosure(), tp.Ensemble(2000), tp.Particles()], ids=str
)
def test_every_method_sees_a_short_dose(name, method):
    post = tp.solve(dosed(DOSES[name]), method, seed=0, tol=0.02)
    assert post.log_z == near(-2.2385, abs=0.04)


@pytest.mark.parametrize("scheme", ["euler", "heun"])
def test_simulation_and_the_online_filter_see_a_short_dose(scheme):
    problem = dosed(DOSES["if"]).replace(
        observations=None, diffusion=0.0, drift=lambda t, x: pulses(t)
    )
    assert tp.simulate(problem, 1, dt=5, scheme=scheme).paths[-1] == near(600, rel=1e-9)
    online = tp.OnlineFilter(dosed(DOSES["float"]).replace(observations=None), std=3)
    assert online.update(30).update(72, 43.10).log_z == near(-2.2385, abs=1e-4)


@pytest.mark.parametrize("index", [lambda t: t.long(), int], ids=["long", "int"])
def test_a_table_indexed_by_time(index):
    u = torch.zeros(721, dtype=F64).index_fill(0, torch.tensor(401), 1)
    seen = tp.Observations([720], [1.0], std=0.1)
    problem = bm(1, lambda t, x: u[index(t)], 0.001, t_span=(0, 720), observations=seen)
    assert tp.solve(problem).log_z == near(1.3489, abs=1e-4)


@pytest.mark.parametrize(
    "push",
    [
        lambda t: 50 if 17.29 < float(t) < 17.31 else 0,
        lambda t: 50.0 * ((t - 17.3).abs() < 0.01),
        lambda t: 50.0 * ((t - 17.3) ** 2 < 1e-4),
        lambda t: 100 * (1 - (t - 17.3).abs() / 0.01).relu(),
        lambda t: (-(((t - 17.3) / 0.005) ** 2)).exp() / (0.005 * math.sqrt(math.pi)),
        lambda t: math.exp(-(((t - 17.3) / 0.005) ** 2)) / (0.005 * math.sqrt(math.pi)),
        lambda t: 50 * (torch.sigmoid(2000 * (t - 17.29)) - torch.sigmoid(2000 * (t - 17.31))),
        lambda t: 1 / (1 + ((t - 17.3) / 0.01) ** 4) / (0.01 * math.pi / 2**0.5),
        lambda t: 50 * (-1e6 * (t - vector(17.28, 17.3, 17.32)) ** 2).softmax(0)[1],
        lambda t: 25 * ((t - 17.29) / (t - 17.29).abs() - (t - 17.31) / (t - 17.31).abs()),
    ],
)
def test_a_pulse_of_any_shape(push):
    seen = tp.Observations([50], [1.0], std=0.1)
    post = tp.solve(bm(1, lambda t, x: push(t), 0.02, t_span=(0, 50), observations=seen))
    assert post.log_z == near(0.8343, abs=2e-3)


@pytest.mark.parametrize("method", [tp.Grid(), tp.Particles()], ids=str)
def test_a_strong_pulse_of_the_potential(method):
    def potential(t, x):
        return 50 * ((t > 3.3) & (t < 3.32)) * x[..., 0]

    post = tp.solve(bm(1, x0=2.0, t_span=(0, 10), potential=potential), method, seed=0)
    assert abs(post.log_z - (-2 + (3.3 + 0.02 / 3) / 2)) < 4 * post.log_z_error < 0.04


def test_a_bump_in_time_and_space():
    def potential(t, x):
        return (-(((t - 3.31) / 0.003) ** 2) - x[..., 0] ** 2 / 1e6).exp() / (0.003 * math.pi**0.5)

    run = tp.simulate(bm(1, t_span=(0, 10), potential=potential), 10, dt=0.1, seed=0)
    assert run.log_z == near(-1, abs=1e-3)


def test_a_branch_of_a_map_at_one_step():
    folded = counting(lambda t, x: x.abs() if t == 2 else x, terminal=None).replace(diffusion=1.0)
    assert tp.solve(folded).mean[-1] == near(2 / math.sqrt(math.pi), abs=0.005)
    shocked = counting(lambda t, x: x + torch.randn_like(x) if t % 7 == 2 else x)
    post = tp.solve(shocked, seed=0)
    assert abs(post.log_z - 0.02) < 4 * post.log_z_error < 0.02
    assert post.log_z == tp.solve(shocked, seed=0).log_z


def test_a_policy_with_a_short_pulse():
    task = tp.ControlProblem(terminal_cost=lambda x: x**2 / 2, start=vector(-1.0), t_span=(0, 1))
    found = tp.evaluate(task, lambda t, x: 1000.0 if 0.4 < t < 0.401 else 0.0, 2000, seed=0)
    assert abs(found.cost - 500.5) < 4 * found.cost_error < 0.1


# Jumps in x

JUMPS = {
    "remainder": (lambda x: x % 1, lambda x: x % 1, range(-6, 7)),
    "quotient": (lambda x: x / x.abs(), np.sign, [0]),
    "atan2": (lambda x: torch.atan2(x, -torch.ones_like(x)), lambda x: math.atan2(x, -1), [0]),
    "frac": (torch.frac, lambda x: math.modf(x)[0], range(-6, 7)),
    "guarded": (lambda x: x / (x.abs() + 1e-12), np.sign, [0]),
    "argmax": (lambda x: torch.stack([x, -x], -1).argmax(-1), lambda x: x < 0, [0]),
    "numpy": (lambda x: torch.from_numpy(np.sign(x.numpy())), np.sign, [0]),
}


@pytest.mark.parametrize("d", [1, 3])
@pytest.mark.parametrize("name", JUMPS)
def test_the_gradient_through_a_jump(name, d):
    cost, plain, cuts = JUMPS[name]
    truth = difference(lambda m: log_mean(lambda x: math.exp(-plain(x)), m, 0.5, cuts), 0.3)

    def estimate(seed):
        x0 = leaf(0.3)
        problem = bm(d, sigma=0.5, x0=x0, terminal=lambda x: cost(x[..., 0]))
        return slope(tp.solve(problem, seed=seed).log_z, x0)

    agrees(estimate, truth, 2 * d, floor=0.01)


@pytest.mark.parametrize("d", [1, 3])
def test_a_branch_that_the_start_does_not_take(d):
    size = leaf(3.0)

    def terminal(x):
        return torch.where(x[..., 0] > 2, -size, 0) if (x[..., 0] > 2).any() else 0 * x[..., 0]

    post = tp.solve(bm(d, lambda t, x: 0.3, terminal=terminal), seed=0, tol=0.02)
    chance = stats.norm.sf(1.7) * math.exp(3)
    assert abs(post.log_z - 0.6155) < 4 * post.log_z_error + 1e-4
    assert slope(post.log_z, size) == near(chance / math.exp(0.6155), abs=0.03)


THRESHOLDS = {
    "cost": (
        lambda k: {"terminal": lambda x: torch.where(x[..., 0] > k, 1 + x[..., 0] - k, 0)},
        lambda k: log_mean(lambda x: math.exp(-(1 + x - k) * (x > k)), 0, 1, [k]),
    ),
    "end": (lambda k: {"event": tp.EndIn(lambda x: x[..., 0] - k)}, stats.norm.logsf),
    "window": (
        lambda k: {"terminal": lambda x: torch.where(x[..., 0].abs() < k, 0, torch.inf)},
        lambda k: math.log(2 * stats.norm.cdf(k) - 1),
    ),
    "wall": (
        lambda k: {"potential": lambda t, x: torch.where(x[..., 0] > 2 * k, torch.inf, 0)},
        lambda k: math.log(2 * stats.norm.cdf(2 * k) - 1),
    ),
    "reach": (
        lambda k: {"event": tp.Reach(lambda x: x[..., 0] - k)},
        lambda k: math.log(2 * stats.norm.sf(k)),
    ),
    "censored": (
        lambda k: {
            "observations": tp.Observations(
                [0.25], [1.0], log_likelihood=lambda t, x, y: -2.0 * ((x[..., :1] > k) != (y > 0))
            )
        },
        lambda k: math.log(stats.norm.sf(2 * k) + math.exp(-2) * stats.norm.cdf(2 * k)),
    ),
    "after a kink": (
        lambda k: {
            "terminal": lambda x: (
                (x[..., 0] - k).clamp(0, 1).floor() + (x[..., 0] - k).relu().sign()
            )
        },
        lambda k: log_mean(lambda x: math.exp(-(x > k) - (x > k + 1)), 0, 1, [k, k + 1]),
    ),
    "root of a square": (
        lambda k: {"terminal": lambda x: (x[..., 0] - k) / ((x[..., 0] - k) ** 2).sqrt()},
        lambda k: log_mean(lambda x: math.exp(-np.sign(x - k)), 0, 1, [k]),
    ),
    "kink": (
        lambda k: {"terminal": lambda x: 3 * (x[..., 0] - k).abs()},
        lambda k: log_mean(lambda x: math.exp(-3 * abs(x - k)), 0, 1, [k]),
    ),
}


@pytest.mark.parametrize("d", [1, 3])
@pytest.mark.parametrize("name", THRESHOLDS)
def test_the_gradient_of_a_threshold(name, d):
    parts, log_z = THRESHOLDS[name]

    def estimate(seed):
        return slope(tp.solve(bm(d, **parts(k := leaf(0.5))), seed=seed, tol=0.02).log_z, k)

    truth = difference(log_z, 0.5)
    agrees(
        estimate,
        truth,
        8 if name == "reach" else 4,
        floor=(0.03 if name == "wall" else 0.005) * abs(truth),
    )


@pytest.mark.parametrize("method", [tp.Grid(), tp.Particles()], ids=str)
def test_the_gradient_of_a_uniform_edge(method):
    def estimate(seed):
        start = torch.distributions.Uniform(vector(0.0), (k := leaf(1.0))[None])
        problem = tp.Problem(None, 1.0, start, (0, 1), terminal=lambda x: x[..., 0])
        return slope(tp.solve(problem, method, seed=seed).log_z, k)

    agrees(estimate, 1 / (math.e - 1) - 1, 3, floor=2e-3)


def switching(k, x0=0.2):
    return lambda t, x: torch.where(x > k, -1.0, 1.0)


def test_a_threshold_in_the_drift_by_two_methods():
    def log_z(k, method, **options):
        problem = bm(1, switching(k), x0=0.2, terminal=lambda x: x[..., 0])
        return tp.solve(problem, method, **options).log_z

    fine = tp.Grid(400, [(-7, 6)])
    truth = float(difference(lambda k: log_z(k, fine), 0.5, 0.05))
    k = leaf(0.5)
    assert slope(log_z(k, None), k) == near(truth, abs=0.005)
    sampled = tp.Particles(8000, guide=None)
    agrees(lambda seed: slope(log_z(k, sampled, dt=0.02, seed=seed), k), truth, floor=0.01)


def test_a_threshold_in_a_map_on_a_mesh():
    def log_z(k):  # one step from N(0, 1), whose noise also changes at k
        below = stats.norm.cdf(k + 0.5) * math.exp(0.125 + 0.5)
        return math.log(below + stats.norm.sf(k - 1) * math.exp(0.5 - 1 + 0.125))

    k = torch.tensor([0.3, -0.4], dtype=F64, requires_grad=True)
    problem = tp.Problem.from_step(
        lambda t, x: torch.where(x > k[:, None], 1 - x, x / 2),
        lambda t, x: torch.where(x > k[:, None], 0.5, 1.0),
        torch.zeros(2, 1, dtype=F64),
        (0, 1),
        start_std=1.0,
        terminal=lambda x: x[..., 0],
    )
    post = tp.solve(problem, tol=1e-3)
    assert isinstance(post.method, tp.Grid)
    assert post.log_z.tolist() == near([log_z(0.3), log_z(-0.4)], abs=1e-3)
    wanted = [difference(log_z, 0.3), difference(log_z, -0.4)]
    assert torch.autograd.grad(post.log_z.sum(), k)[0].tolist() == near(wanted, abs=3e-3)


def finite_difference(log_z, at, h):
    """With many paths and common random numbers."""
    with torch.no_grad():
        return float(difference(lambda k: log_z(torch.tensor(k, dtype=F64), 400_000, 0), at, h))


def sampled(problem, n, seed, dt=None):
    return tp.simulate(problem, n, dt=dt, times=problem.t_span[1], seed=seed, compile=False).log_z


def wrapped(k):
    def step(t, x):
        return (x + k + math.pi) % (2 * math.pi) - math.pi

    return tp.Problem.from_step(step, 0.5, vector(1.0), (0, 4), terminal=lambda x: 0.5 * x[..., 0])


def delayed_regime(k):
    def step(t, x):
        now = torch.where(x[..., 1] > k, -0.5 * x[..., 0] - 1, 0.8 * x[..., 0] + 0.5)
        return torch.stack([now, x[..., 0]], -1)

    start, cost = vector(0.0, 0.0), lambda x: 0.5 * x[..., 0]
    return tp.Problem.from_step(step, vector(1.0, 0.0), start, (0, 4), start_std=1.0, terminal=cost)


def particle(force=lambda x: 0 * x[..., 0], **rest):
    def drift(t, x):
        return torch.stack([x[..., 1], force(x)], -1)

    return tp.Problem(drift, vector(0.0, 1.0), vector(0.0, 1.0), (0, 1), **rest)


CENTRES = torch.tensor([[0.0, 0.0], [2.0, 0.0], [0.0, 3.0]], dtype=F64)
MOVED = {
    "wrapped angle": wrapped,
    "delayed regime": delayed_regime,
    "position at the end": lambda k: particle(event=tp.EndIn(lambda x: x[..., 0] - k)),
    "force by position": lambda k: particle(
        lambda x: torch.where(x[..., 0] > k, -2.0, 0.0), terminal=lambda x: x[..., 1]
    ),
    "cost by position": lambda k: particle(potential=lambda t, x: 2.0 * (x[..., 0] > k)),
    "dry friction": lambda k: particle(
        lambda x: -(x[..., 1] - k).sign(), terminal=lambda x: x[..., 1]
    ),
    "box": lambda k: bm(3, terminal=lambda x: 2.0 * (x.abs().amax(-1) > 2 * k)),
    "distant box": lambda k: bm(
        2, lambda t, x: 10.0, terminal=lambda x: -2.0 * ((x - 10).abs() < k).all(-1)
    ),
    "one phase": lambda k: bm(
        1,
        lambda t, x: tp.Signal(np.arange(20) / 20, 20.0 * (np.arange(20) == 7))(t) * (x > k),
        terminal=lambda x: x[..., 0],
    ),
    "first step": lambda k: bm(
        1, lambda t, x: 3.0 * (x > k), x0=0.6, start_std=0.3, terminal=lambda x: 0.5 * x[..., 0]
    ),
    "nearest centre": lambda k: bm(
        2,
        terminal=lambda x: vector(0, 1, 3)[(x[..., None, :] - k * CENTRES).norm(dim=-1).argmin(-1)],
    ),
    "uniform start": lambda k: tp.Problem.from_step(
        lambda t, x: torch.where(x > k, 2.0, x),
        1.0,
        torch.distributions.Uniform(vector(-1.0), vector(2.0)),
        (0, 1),
        terminal=lambda x: x[..., 0],
    ),
    "seen at the start": lambda k: bm(
        1,
        start_std=1.0,
        observations=tp.Observations([0], [0.0], log_likelihood=lambda t, x, y: -2.0 * (x > k)),
    ),
}


@pytest.mark.parametrize("name", MOVED)
def test_jumps_against_finite_differences(name):
    def log_z(k, n, seed):
        problem = MOVED[name](k)
        return sampled(problem, n, seed, None if problem.period else 0.025 if "by" in name else 0.1)

    truth, k = finite_difference(log_z, 0.6, 0.05), leaf(0.6)
    agrees(lambda seed: slope(log_z(k, 10_000, seed), k), truth, floor=0.01 + 0.02 * abs(truth))


@pytest.mark.parametrize("where", ["policy", "dynamics", "threshold"])
def test_evaluation_through_a_jump(where):
    def estimate(seed):
        a = leaf(0.3)
        drift, push, level = (
            a if where == own else 0 for own in ("dynamics", "policy", "threshold")
        )
        task = tp.ControlProblem(
            lambda t, x: drift + 0 * x,
            0.25,
            terminal_cost=lambda x: (x + level) % 1,
            start=vector(0.0),
            t_span=(0, 1),
        )
        found = tp.evaluate(task, lambda t, x: 4 * push + 0 * x, 20_000, dt=0.1, seed=seed)
        return slope(found.cost, a) - 16 * 0.3 * (where == "policy")

    truth = difference(lambda m: math.exp(log_mean(lambda x: x % 1, m, 0.25, range(-3, 4))), 0.3)
    agrees(estimate, truth, most=0.03)


@pytest.mark.parametrize("method", [tp.Kalman(), tp.Gaussian(), tp.Grid(), tp.Particles()], ids=str)
def test_the_gradient_of_a_recorded_indicator(method):
    a, k = leaf(0.3), leaf(0.5)
    post = tp.solve(bm(1, lambda t, x: a), method, times=[1], record=lambda t, x: x > k, seed=0)
    density, chance = stats.norm.pdf(0.2), stats.norm.sf(0.2)
    assert [slope(post.mean, a), slope(post.mean, k)] == near([density, -density], abs=0.01)
    assert slope(post.cov, a) == near((1 - 2 * chance) * density, abs=0.01)


@pytest.mark.parametrize("method", [tp.Kalman(), tp.Particles(1000)], ids=str)
def test_a_record_through_numpy_spoils_the_moments_gradient_alone(method):
    a = leaf(0.3)
    problem = bm(1, lambda t, x: a, terminal=lambda x: x[..., 0])
    post = tp.solve(problem, method, record=lambda t, x: torch.as_tensor(x.numpy()), seed=0)
    assert slope(post.log_z, a) == near(-1, abs=1e-6)
    with pytest.raises(tp.GradientError, match=r"`a`.*`record`"):
        slope(post.mean.sum(), a)


def test_a_random_policy_draws_for_each_path():
    scale = leaf(1.0)
    task = tp.ControlProblem(terminal_cost=lambda x: x**2, start=vector(0.0), t_span=(0, 1))
    policy = lambda t, x: torch.distributions.Normal(vector(0.0), scale).sample()  # noqa: E731
    found = tp.evaluate(task, policy, 20_000, dt=0.25, seed=0)
    assert abs(found.cost - 1.75) < 4 * found.cost_error
    assert slope(found.cost, scale) == near(1.5, abs=0.05)


def test_a_long_job_through_a_threshold(monkeypatch):
    def estimate():
        problem = bm(1, event=tp.EndIn(lambda x: x[..., 0] - k))
        return slope(tp.simulate(problem, 2000, dt=1 / 32, times=[1], seed=0).log_z, k)

    k = leaf(0.5)
    kept = estimate()
    monkeypatch.setattr(tp.particles.rollout, "CHECKPOINT_FROM", 0)
    assert estimate() == near(kept, rel=1e-9) and kept == near(-1.141, abs=0.15)


def test_paths_refuse_the_gradient_that_a_jump_would_spoil():
    level = leaf(0.5)
    run = tp.simulate(bm(1, switching(level), x0=level), 100, dt=0.1, seed=0)
    with pytest.raises(tp.GradientError, match=r"`k`.*jump in `drift`"):
        run.paths.mean().backward()


# Times

LAGS = {
    "where": lambda c: lambda t: torch.where(t > c, 2 * (c - t).exp(), 0),
    "if": lambda c: lambda t: 2 * (c - t).exp() if t > c else 0 * c,
    "lag": lambda c: lambda t: tp.Signal([-1, 0], vector(0.0, 2.0))(t - c) * (c - t).exp(),
}


def lagged(push, d=1):
    return bm(d, lambda t, x: push(t), terminal=lambda x: x[..., 0] ** 2)


def lagged_slope():
    return difference(lambda c: -((2 - 2 * math.exp(c - 1)) ** 2) / 3, 0.5)


@pytest.mark.parametrize("name", ["where", "if"])
@pytest.mark.parametrize(
    "method", [None, tp.Grid(), tp.Gaussian(), tp.MomentClosure(), tp.Particles()], ids=str
)
def test_the_gradient_of_a_switch_time(name, method):
    post = tp.solve(lagged(LAGS[name](c := leaf(0.5))), method, seed=0, tol=0.005)
    assert lagged_slope() == near(0.636, abs=1e-3)
    assert slope(post.log_z, c) == near(
        lagged_slope(), abs=0.02 if method == tp.Particles() else 5e-3
    )


@pytest.mark.parametrize("by", ["argument", "times"])
def test_the_gradient_of_a_signals_lag(by):
    c, values = leaf(0.25), vector(0.0, 2.0, -1.0)
    times = vector(-1.0, 0.0, 0.5)
    signal = tp.Signal(times + c, values) if by == "times" else tp.Signal(times, values)
    post = tp.solve(lagged(signal if by == "times" else lambda t: signal(t - c)))
    assert slope(post.log_z, c) == near(-2 * 0.75 / 3, abs=1e-4)  # the mean is 1 - (0.5 - c)


def test_the_gradient_of_a_switch_in_the_noise():
    c = leaf(0.5)
    problem = bm(1, sigma=lambda t, x: torch.where(t > c, 2.0, 1.0), terminal=lambda x: x[..., 0])
    assert slope(tp.solve(problem).log_z, c) == near(-1.5, abs=1e-4)
    with pytest.raises(tp.GradientError, match="`c`"):
        tp.solve(problem, tp.Particles(100), dt=0.1).log_z.backward()


def test_the_curvature_in_a_switch_time_is_refused():
    c = leaf(0.3)
    (first,) = torch.autograd.grad(tp.solve(lagged(LAGS["where"](c))).log_z, c, create_graph=True)
    with pytest.raises(tp.GradientError, match="second derivative in `c`"):
        first.backward()


def test_a_switch_time_in_a_map_is_refused():
    c = leaf(1.5)
    post = tp.solve(counting(lambda t, x: x + (t > c)).replace(diffusion=1.0))
    with pytest.raises(tp.GradientError, match="`c`"):
        post.log_z.backward()


def test_the_gradient_of_a_policys_switch_time():
    task = tp.ControlProblem(terminal_cost=lambda x: 3 * x, start=vector(0.0), t_span=(0, 1))
    c = leaf(0.4)
    found = tp.evaluate(task, lambda t, x: torch.where(t < c, -2.0, 0.0) + 0 * x, 100, seed=0)
    assert slope(found.cost, c) == near(2 - 6, abs=1e-3)


# Gradients that cannot be had


@pytest.mark.parametrize("d", [1, 3])
def test_a_threshold_that_lies_on_another_is_refused(d):
    level = leaf(0.3)

    def log_z(other):
        problem = bm(d, terminal=lambda x: 1.0 * (x[..., 0] > level) + 0.5 * (x[..., 0] > other))
        return tp.solve(problem, seed=0, tol=0.02).log_z

    truth = difference(lambda k: log_mean(lambda x: math.exp(-1.5 * (x > k)), 0, 1, [k]), 0.3)
    assert slope(log_z(level), level) == near(truth, abs=0.03)
    with pytest.raises(tp.GradientError, match=r"`level`.*on another"):
        slope(log_z(0.3), level)


def test_the_curvature_of_a_kink():
    a = leaf(0.3)

    def second(d):
        problem = bm(d, lambda t, x: a, 0.5, terminal=lambda x: x[..., 0].abs())
        (first,) = torch.autograd.grad(tp.solve(problem, seed=0).log_z, a, create_graph=True)
        return slope(first, a)

    assert second(1) == near(-1.156, abs=0.01)
    with pytest.raises(tp.GradientError, match=r"second derivative in `a`.*kink"):
        second(3)


def test_the_gain_of_a_kinked_cost_is_refused():
    cost = {"terminal_cost": lambda x: x[..., 0].abs(), "start": vector(0, 0, 0), "t_span": (0, 1)}
    x = vector(0.3, 0, 0).requires_grad_()
    u = tp.CostToGo(tp.ControlProblem(**cost), seed=0, tol=0.05).control(0.0, x)
    with pytest.raises(tp.GradientError, match="second derivative"):
        u[0].backward()


def test_a_drift_through_numpy():
    x0, weight = leaf(1.0), leaf(1.0)

    def log_z(d):
        drift, cost = lambda t, x: torch.from_numpy(-x.numpy()), lambda x: weight * x[..., 0]
        return tp.solve(bm(d, drift, x0=x0, terminal=cost), seed=0).log_z

    assert slope(log_z(1), x0) == near(-math.exp(-1), abs=1e-3)
    found = log_z(3)
    assert slope(found, weight) == near(0.4323 - math.exp(-1), abs=0.04)
    with pytest.raises(tp.GradientError, match="`drift` takes x out of autograd"):
        slope(found, x0)


def test_a_drift_that_detaches_x_inside_torch():
    def drift(t, x):
        with torch.enable_grad():
            own = x.detach().requires_grad_()
            return -torch.autograd.grad(own.square().sum() / 2, own)[0]

    post = tp.solve(bm(3, drift, x0=(x0 := leaf(1.0)), terminal=lambda x: x[..., 0]), seed=0)
    assert slope(post.log_z, x0) == near(-math.exp(-1), abs=2e-3)


@pytest.mark.parametrize("how", ["float", "numpy", "horizon", "observed", "output"])
def test_a_tensor_that_is_read_as_a_number(how):
    rate, other = leaf(0.7), leaf(1.0)
    number = {"float": lambda: rate.item(), "numpy": lambda: np.exp(rate.detach().numpy())}
    problem = bm(
        1,
        lambda t, x: -x * rate * float(number.get(how, lambda: 1)()),
        other,
        t_span=(0, rate if how == "horizon" else 1),
        observations=tp.Observations(rate[None] if how == "observed" else [0.5], [1.0], std=1),
    )
    post = tp.solve(problem, times=rate if how == "output" else None)
    for result in (post.log_z, post.mean.sum()):
        assert math.isfinite(slope(result, other))
        with pytest.raises(tp.GradientError, match="`rate`"):
            slope(result, rate)


# Steps that draw


def counting(step, d=1, **rest):
    rest = {"terminal": lambda x: 0.2 * x[..., 0]} | rest
    return tp.Problem.from_step(step, 0.0, torch.zeros(d, dtype=F64), (0, 3), **rest)


D = torch.distributions
DRAWS = {
    "one Poisson": (lambda r, x: torch.poisson(r), lambda r: r * math.expm1(-0.2)),
    "Poisson": (lambda r, x: D.Poisson(r + 0 * x).sample(), lambda r: r * math.expm1(-0.2)),
    "binomial": (
        lambda r, x: D.Binomial(5, r / 4 + 0 * x).sample(),
        lambda r: 5 * math.log1p(r / 4 * math.expm1(-0.2)),
    ),
    "Bernoulli": (
        lambda r, x: 5 * torch.bernoulli(r / 4 + 0 * x),
        lambda r: math.log1p(r / 4 * math.expm1(-1)),
    ),
    "normal": (lambda r, x: D.Normal(r + 0 * x, r).sample(), lambda r: -0.2 * r + 0.02 * r * r),
    "gamma": (lambda r, x: D.Gamma(r + 0 * x, 1.0).sample(), lambda r: -r * math.log(1.2)),
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_step_that_draws_from_torch(name):
    (draw, log_z), r = DRAWS[name], leaf(2.0)
    problem = counting(lambda t, x: x + draw(r, x))
    state = torch.get_rng_state()
    post, again = (tp.solve(problem, seed=1) for _ in range(2))
    assert post.log_z == again.log_z and torch.equal(state, torch.get_rng_state())
    assert abs(post.log_z - 3 * log_z(2.0)) < 4 * post.log_z_error
    agrees(
        lambda seed: slope(tp.solve(problem, seed=seed).log_z, r), 3 * difference(log_z, 2.0), 10
    )


def test_a_draw_whose_odds_cannot_be_followed():
    r = leaf(0.5)
    post = tp.solve(counting(lambda t, x: x + (torch.rand_like(x) < r)), seed=0)
    with pytest.raises(tp.GradientError, match="`r`"):
        post.log_z.backward()


@pytest.mark.parametrize("source", [np.random, np.random.default_rng(0)], ids=["global", "own"])
def test_a_step_that_draws_from_numpy(source):
    def stepping(shape):
        def step(t, x):
            return x + torch.as_tensor(source.standard_normal(shape(x)))

        seen = tp.Observations([3], [1.0], std=0.3)
        return counting(step, terminal=None, observations=seen).replace(diffusion=0.1)

    np.random.seed(0)
    post = tp.solve(problem := stepping(lambda x: x.shape), seed=0)
    assert abs(post.log_z + 1.648) < 4 * post.log_z_error + 1e-3 < 0.05
    for method in (tp.Kalman(), tp.Grid(), tp.PathMCMC()):
        with pytest.raises(tp.UnsupportedProblemError, match="random"):
            tp.solve(problem, method)
    with pytest.raises(ValueError, match="one for each point"):
        tp.solve(stepping(lambda x: 1))


# Functions that mix points


def test_batch_normalisation_in_training_mode():
    norm = torch.nn.BatchNorm1d(1, dtype=F64)
    problem = bm(1, lambda t, x: -norm(x.reshape(-1, 1)).view_as(x), x0=1.0)
    with pytest.raises(ValueError, match=r"eval\(\)"):
        tp.solve(problem)
    assert norm.running_mean == 0 and norm.num_batches_tracked == 0
    norm.eval()
    assert tp.solve(problem).mean[-1].item() == near(math.exp(-1), abs=1e-3)


def test_a_mean_over_the_points():
    with pytest.raises(ValueError, match="other points"):
        tp.simulate(bm(1, lambda t, x: x.mean() - x), 10, dt=0.1)


# Results that are read later

METHODS = [tp.Kalman(), tp.Gaussian(), tp.Grid(), tp.Particles(4000), tp.Ensemble(4000)]


@pytest.mark.parametrize("method", METHODS, ids=str)
@pytest.mark.parametrize("convert", [lambda x: x, lambda x: torch.as_tensor(x.numpy())])
def test_a_record_keeps_its_loop_variable(method, convert):
    posts = []
    for a in (1.0, 2.0):
        record = lambda t, x: a * convert(x)  # noqa: B023, E731
        posts.append(tp.solve(bm(1, x0=1.0), method, times=[1], record=record, seed=0))
    assert [post.mean.item() for post in posts] == near([1, 2], rel=0.06)


@pytest.mark.parametrize("method", [tp.Grid(), tp.Particles(4000)], ids=str)
@pytest.mark.parametrize("branches", [False, True])
def test_a_late_parameter_is_kept(method, branches):
    push = vector(2.0)

    def drift(t, x):
        return (push if t > 0.5 else 0 * push) if branches else push * (t > 0.5)

    problem = bm(1, drift, observations=tp.Observations([1], [4.0], std=0.1))
    post = tp.solve(problem, method, times=[0.75, 1], seed=0)
    push += 10
    assert post.filtered.mean[0] == near(0.5, abs=0.06)
    assert post.sample(500, seed=0)[0].mean() == near(0.5 + 0.75 * 3 / 1.01, abs=0.1)


# States that a search invents

BOYS = [3, 8, 26, 76, 225, 298, 258, 233, 189, 128, 68, 29, 14, 4]


def influenza(beta, gamma):
    def rates(x):
        return beta * x[..., 0] * x[..., 1] / 763, gamma * x[..., 1]

    def drift(t, x):
        infection, recovery = rates(x)
        return torch.stack([-infection, infection - recovery], -1)

    def noise(t, x):
        a, b = (rate.sqrt() for rate in rates(x))
        return torch.stack([torch.stack([-a, 0 * a], -1), torch.stack([a, -b], -1)], -2)

    def counted(t, x, y):
        return D.Poisson(x[..., 1:] + 0.1).log_prob(y)

    seen = tp.Observations(range(1, 15), BOYS, log_likelihood=counted)
    return tp.Problem(drift, noise, vector(762, 1), (0, 14), observations=seen, bounds=(0, None))


def test_an_epidemic_as_a_diffusion():
    beta, gamma = leaf(1.8), leaf(0.48)
    post = tp.solve(influenza(beta, gamma), seed=0, dt=0.05, tol=0.03)
    assert post.log_z.item() == near(-60.8, abs=0.2)
    assert abs(slope(post.log_z, beta)) < 20 and abs(slope(post.log_z, gamma)) < 60


def test_an_epidemic_is_fitted():
    found = tp.fit(influenza, {"beta": 1.5, "gamma": 0.4}, positive=["beta", "gamma"], seed=0)
    assert found.params["beta"] == near(1.842, abs=0.1) and found.stderr["beta"] == near(
        0.122, rel=0.3
    )
    assert found.params["gamma"] == near(0.4784, abs=0.02)


def test_a_distribution_is_not_blamed_for_a_mesh():
    seen = tp.Observations([1], [5.0], log_likelihood=lambda t, x, y: D.Poisson(x).log_prob(y))
    post = tp.solve(bm(1, lambda t, x: 0 * x, lambda t, x: 0.5 * x, 5.0, observations=seen), seed=0)
    truth = log_mean(lambda z: stats.poisson.pmf(5, 5 * math.exp(z)), -0.125, 0.5)
    assert abs(post.log_z - truth) < 4 * post.log_z_error + 1e-3


def test_reaching_a_level_under_a_learned_drift():
    def log_z(m, d, **options):
        return tp.solve(
            bm(d, lambda t, x: m - x, event=tp.Reach(lambda x: x[..., 0] - 1.5)), **options
        ).log_z

    m = leaf(0.2)
    agrees(lambda seed: slope(log_z(m, 3, seed=seed, tol=0.03), m), slope(log_z(m, 1), m), 3, 0.03)


# Fits


def regression(shift):
    times, values = np.arange(1, 7) / 2, [0.2, 0.4, 1.4, 2.6, 3.4, 4.4]
    return times, bm(
        1, shift, 0.3, t_span=(0, 3), observations=tp.Observations(times, values, std=0.2)
    )


@pytest.mark.parametrize("how", ["in build", "in the function", "partly", "time"])
def test_a_fit_without_gradients_matches_one_with_them(how):
    def build(a, how=how):
        number = math.exp(a.detach()) if how == "in build" else None
        drifts = {
            None: lambda t, x: a.exp() * t,
            "in build": lambda t, x: number * t,
            "in the function": lambda t, x: math.exp(a.item()) * t,
            "partly": lambda t, x: (a / 2).exp() * math.exp(a.item() / 2) * t,
            "time": lambda t, x: 2.0 if t.item() > a.item() else 0.0,
            "switch": lambda t, x: 2.0 * (t > a),
        }
        return regression(drifts[how])[1]

    found = tp.fit(build, {"a": 0.7})
    wanted = tp.fit(lambda a: build(a, "switch" if how == "time" else None), {"a": 0.7})
    assert found.params["a"] == near(wanted.params["a"], abs=0.1 * wanted.stderr["a"])
    assert found.stderr["a"] == near(wanted.stderr["a"], rel=0.15)


def test_a_fit_of_a_rate_of_draws():
    counts = [3.0, 5.0, 9.0, 12.0, 14.0, 18.0]

    def build(r):
        seen = tp.Observations(range(1, 7), counts, std=0.3)
        return tp.Problem.from_step(
            lambda t, x: x + torch.poisson(r), 0, vector(0), (0, 6), observations=seen
        )

    found = tp.fit(build, {"r": 1.5}, positive=["r"], seed=0, tol=0.03)
    assert found.params["r"] == near(3, abs=0.15) and found.stderr["r"] == near(0.5**0.5, rel=0.15)


# float32


def test_float32_keeps_a_slow_drift():
    problem = tp.Problem(lambda t, x: 0.01, 0.0, [300.0], (0, 10))
    run = tp.simulate(problem, 1, dt=0.001, times=[10])
    assert run.paths.dtype == torch.float32 and run.paths.item() == near(300.1, abs=1e-4)
    online = tp.OnlineFilter(
        problem.replace(drift=lambda t, x: 0.01 + 0 * x.sin()), tp.Particles(2)
    )
    for t in range(1, 101):
        online.update(t / 1000)
    assert online.mean.item() == near(300.001, abs=5e-5)


@pytest.mark.parametrize("layer", [False, True])
@pytest.mark.parametrize("method", [None, tp.Gaussian(), tp.Kalman()], ids=str)
def test_float32_far_from_the_origin(method, layer):
    def solved(dtype):
        mix = torch.eye(3, dtype=dtype)
        drift = lambda t, x: 0.01 * ((x @ mix if layer else x) / 1e4).tanh()  # noqa: E731
        seen = tp.Observations([1.0], vector(1e4 + 0.008).expand(1, 3), std=0.002)
        problem = tp.Problem(
            drift, 0.001, torch.full((3,), 1e4, dtype=dtype), (0, 1), observations=seen
        )
        return tp.solve(problem, method, seed=0)

    single, double = solved(torch.float32), solved(F64)
    assert single.log_z.dtype == single.mean.dtype == torch.float32
    assert single.log_z == near(double.log_z, abs=0.005)


@pytest.mark.parametrize(
    ("problem", "gain"),
    [
        (tp.Problem(lambda t, x: 1.0 * (t > 1.5), 0.0, [1e6], (0, 2.5)), 1),
        (
            tp.Problem(
                lambda t, x: torch.stack([x[..., 1], 2 + 0 * x[..., 1]], -1), 0.0, [1e6, 0], (0, 2)
            ),
            4,
        ),
        (tp.Problem.from_step(lambda t, x: x + 0.01, 0.0, [1e6], (0, 200)), 2),
    ],
)
def test_float32_keeps_steps_that_begin_at_zero(problem, gain):
    run = tp.simulate(problem, 1, dt=problem.period or 0.01, times=problem.t_span[1])
    assert run.paths[0, 0, 0] == 1e6 + gain


def test_float32_in_control():
    task = tp.ControlProblem(lambda t, x: 0.01, 1e-6, start=[300.0], t_span=(0, 1))
    found = tp.evaluate(task, lambda t, x: 0 * x, 2, dt=0.001, seed=0)
    assert found.paths[-1, 0].item() == near(300.01, abs=1e-4)
    with pytest.raises(ValueError, match="float32"):
        tp.train(task, dt=0.001)


def test_a_function_that_rounds_a_large_time():
    late = tp.Problem(lambda t, x: t.to(x.dtype).sin() - x, 1.0, [0.0], (1.7e9, 1.7e9 + 60))
    with pytest.raises(ValueError, match="turns t into float32"):
        tp.solve(late)
