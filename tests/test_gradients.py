import math

import known
import pytest
import torch
from known import brownian, vector

import torch_pathint as tp


def everything(theta):
    """A nonlinear problem in which each entry of theta enters by a different door."""
    rate, noise, pull, aim, x0, spread, y, std, gain = theta
    seen = tp.Observations(
        [0.4, 0.8], torch.stack([y, y / 2]), std=std, operator=lambda t, x: gain * x[..., :1]
    )
    return tp.Problem(
        lambda t, x: torch.stack([x[..., 1], -rate * x[..., 0].sin() * (1 + t)], -1),
        lambda t, x: torch.stack([0.1 + 0 * x[..., 0], noise * (1 + x[..., 1] ** 2 / 8)], -1),
        torch.stack([x0, 0 * x0]),
        (0, 1),
        start_std=spread,
        potential=lambda t, x: pull * x[..., 0] ** 4,
        terminal=lambda x: (x[..., 1] - aim) ** 2,
        observations=seen,
    )


THETA = vector(1.0, 0.6, 0.3, -0.5, 0.8, 0.2, 0.7, 0.4, 1.1)


def differences(function, theta, step=1e-4):
    rows = torch.eye(len(theta), dtype=theta.dtype) * step
    return torch.stack([function(theta + e) - function(theta - e) for e in rows]) / (2 * step)


@pytest.mark.parametrize(
    "method",
    [
        tp.Gaussian("mode", starts=1, halvings=1),
        tp.Gaussian("laplace", starts=1),
        tp.Gaussian("corrected", starts=1),
        tp.Gaussian("laplace", "shooting", starts=1),
        tp.Gaussian("corrected", "shooting", starts=1),
        tp.Kalman(),
        tp.Grid(24, [(-1.5, 3), (-3.5, 2.5)]),
        tp.Particles(500, None, threshold=0),
    ],
    ids=str,
)
def test_every_tensor_matches_finite_differences(method):
    def outputs(theta):
        post = tp.solve(everything(theta), method, dt=0.2, times=[0.6], seed=0)
        return torch.stack([post.log_z, post.mean.sum() + post.std.sum()])

    found = torch.autograd.functional.jacobian(outputs, THETA).T
    assert found.abs().min() > 1e-4
    torch.testing.assert_close(found, differences(outputs, THETA), atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("method", [tp.Gaussian(starts=1), tp.Kalman()], ids=str)
def test_second_derivatives(method):
    def log_z(a):
        return tp.solve(everything(torch.cat([a, THETA[2:]])), method, dt=0.2).log_z

    def gradient(a):
        return torch.autograd.functional.jacobian(log_z, a)

    hessian = torch.autograd.functional.hessian(log_z, THETA[:2])
    torch.testing.assert_close(hessian, differences(gradient, THETA[:2]), atol=1e-4, rtol=1e-4)


def test_linear_kalman_gradients():
    def log_z(matrix, sigma, std, weight):
        seen = tp.Observations([0.5, 3], [[1, math.nan], [0, 1]], std=std)
        drift, potential = tp.nn.LinearDrift(matrix), tp.nn.QuadraticPotential(weight)
        problem = tp.Problem(
            drift, sigma, vector(1, 0), (0, 4), potential=potential, observations=seen
        )
        return tp.solve(problem).log_z

    inputs = vector(0, 1, -20, -1).view(2, 2), vector(0, 0.7), vector(0.3), vector(1, 2)
    assert torch.autograd.gradcheck(log_z, [x.requires_grad_() for x in inputs])


def test_sum_over_minima():
    start = vector(0.1).requires_grad_()
    tp.solve(known.d().replace(start=start), tp.Gaussian()).log_z.backward()
    slope = differences(lambda x0: tp.solve(known.d(float(x0)), tp.Gaussian()).log_z, vector(0.1))
    torch.testing.assert_close(start.grad, slope, atol=1e-5, rtol=0)


def assert_mean(draws, exact):
    error = draws.std(0) / len(draws) ** 0.5
    assert ((draws.mean(0) - exact).abs() < 4 * error).all()
    assert (error < 0.03 * torch.as_tensor(exact).abs()).all()


def start_gradients(problem, method, **options):
    start = problem.start.repeat(32, 1).requires_grad_()
    post = tp.solve(problem.replace(start=start), method, seed=0, times=[0], **options)
    return torch.autograd.grad(post.log_z.sum(), start)[0]


def test_through_resampling():
    draws = start_gradients(known.b(), tp.Particles(4000, None, threshold=1), dt=0.04)
    assert_mean(draws, 3.285597)


def test_through_degenerate_noise():
    draws = start_gradients(known.g(), tp.Particles(1000, None, threshold=1), dt=0.02)
    assert_mean(draws, vector(-1.93023, -0.88139))


def test_through_a_terminal_wall():
    problem = brownian(terminal=lambda x: torch.where(x < 0, math.inf, 0))
    assert_mean(start_gradients(problem, tp.Particles(2000, None), dt=0.02), 0.797885)


def test_through_an_absorbing_wall():
    problem = brownian(potential=lambda t, x: torch.where(x > 1, math.inf, 0))
    assert_mean(start_gradients(problem, tp.Particles(10_000, None), dt=0.04), -0.483941 / 0.682689)


@pytest.mark.parametrize("matrix", [False, True])
def test_noise_and_drift_through_a_wall(matrix):
    sigma, push = (torch.ones(32, 1, dtype=torch.float64, requires_grad=True) for _ in range(2))
    problem = tp.Problem(
        lambda t, x: push / 2,
        sigma[..., None] if matrix else lambda t, x: sigma + 0 * x,
        torch.zeros(32, 1, dtype=torch.float64),
        (0, 1),
        terminal=lambda x: torch.where(x < 1.5, math.inf, 0),
    )
    tp.solve(problem, tp.Particles(10_000, None), dt=0.25, seed=0).log_z.sum().backward()
    hazard = 1.525135  # of a standard normal at 1
    assert_mean(sigma.grad, hazard)
    assert_mean(push.grad, hazard / 2)


def test_an_absorbing_wall_out_of_the_noises_reach_is_refused():
    start = vector(1.0, 0.0).requires_grad_()
    problem = known.g().replace(potential=lambda t, x: torch.where(x[..., 0] > 2, torch.inf, 0))
    post = tp.solve(problem.replace(start=start), tp.Particles(1000, None), dt=0.1, seed=0)
    with pytest.raises(tp.GradientError, match=r"`start`.*needs noise across it"):
        post.log_z.backward()


def test_annihilated_particles():
    start = torch.ones(32, 1, dtype=torch.float64, requires_grad=True)
    run = tp.simulate(known.a().replace(start=start), 1000, dt=0.05, annihilate=True, seed=0)
    assert_mean(torch.autograd.grad(run.log_z.sum(), start)[0], -math.tanh(1))


def test_start_without_a_reparameterisation():
    logit = torch.zeros(32, 1, dtype=torch.float64, requires_grad=True)
    problem = brownian(terminal=lambda x: -x).replace(
        start=torch.distributions.Bernoulli(logits=logit)
    )
    tp.solve(problem, tp.Particles(2000, None), dt=1, seed=0).log_z.sum().backward()
    assert_mean(logit.grad, math.e / (1 + math.e) - 0.5)


@pytest.mark.parametrize("long", [10**9, 1], ids=["kept", "deferred"])
def test_compiled_gradient(long, monkeypatch):
    for module in (tp.numerics.recomputation, tp.particles.rollout):
        monkeypatch.setattr(module, "LONG", long)
    start, rate = vector(3.0).requires_grad_(), torch.tensor(1.0, requires_grad=True)
    run = tp.simulate(
        tp.systems.harmonic(rate, start=start), 100_000, dt=1 / 16, times=[1], seed=0, compile=True
    )
    assert run.compiled
    exact = tp.solve(tp.systems.harmonic(rate, start=start)).log_z
    found, exact = (torch.autograd.grad(log_z, [start, rate]) for log_z in (run.log_z, exact))
    torch.testing.assert_close(found, exact, rtol=0.02, atol=0)


def test_simulated_paths_keep_their_gradient_beside_a_wall():
    start = vector(0.0).requires_grad_()
    problem = brownian(terminal=lambda x: torch.where(x < 0, math.inf, 0)).replace(start=start)
    run = tp.simulate(problem, 20_000, dt=0.1, seed=0)
    assert torch.autograd.grad(run.paths[-1].mean(), start)[0] == pytest.approx(1)
    assert torch.autograd.grad(run.log_z, start)[0] == pytest.approx(0.797885, abs=0.03)


LONG_JOBS = {
    "simulate": lambda task, **options: tp.simulate(task.problem, 8, **options).log_z,
    "Particles": lambda task, **o: tp.solve(task.problem, tp.Particles(64, None, 1), **o).log_z,
    "evaluate": lambda task, **options: tp.evaluate(task, task.drift, 8, **options).cost,
}


@pytest.mark.filterwarnings("ignore::torch_pathint.ReliabilityWarning")
@pytest.mark.parametrize("job", LONG_JOBS.values(), ids=LONG_JOBS)
def test_long_jobs_keep_a_short_graph_and_the_same_gradient(job, monkeypatch):
    root, late = torch.tensor([0.5, 0.7], dtype=torch.float64, requires_grad=True), torch.ones(())
    rate, sigma = root.exp()
    late.requires_grad_()

    def drift(t, x):
        return -rate * x.tanh() + root[0] + (late if 0.503 < t < 0.506 else 0)

    rest = {"state_cost": lambda t, x: x**2, "start": root[:1], "t_span": (0, 1)}
    task = tp.ControlProblem(drift, sigma.view(1, 1), **rest)

    def measured(steps, long):
        for module in (tp.numerics.recomputation, tp.particles.rollout):
            monkeypatch.setattr(module, "LONG", long)
        value = job(task, dt=1 / steps, times=[1], scheme="euler", seed=0)
        nodes, frontier = set(), {value.grad_fn}
        while frontier := {up for n in frontier for up, _ in n.next_functions if up} - nodes:
            nodes |= frontier
        slopes = torch.autograd.grad(value, [root, rate, late], retain_graph=True)
        return len(nodes), torch.hstack(slopes)

    (whole, wanted), (kept, found) = measured(1024, 10**9), measured(1024, 1)
    assert torch.allclose(found, wanted, rtol=1e-5) and kept < whole / 4
    assert measured(4096, 1)[0] < max(2.3 * kept, 2 * 4096**0.5)


@pytest.mark.filterwarnings("ignore::torch_pathint.ReliabilityWarning")
@pytest.mark.parametrize("job", LONG_JOBS.values(), ids=LONG_JOBS)
def test_long_jobs_have_second_derivatives_and_call_hooks_once(job, monkeypatch):
    root, calls = torch.tensor([0.5, 0.7], dtype=torch.float64, requires_grad=True), []
    root.register_hook(calls.append)

    def second(long):
        for module in (tp.numerics.recomputation, tp.particles.rollout):
            monkeypatch.setattr(module, "LONG", long)
        rate = root.exp().prod()
        rest = {"state_cost": lambda t, x: x**2, "start": root[:1], "t_span": (0, 1)}
        task = tp.ControlProblem(lambda t, x: root[1] - rate * x.tanh(), **rest)
        value = job(task, dt=1 / 32, times=[1], seed=0)
        (slope,) = torch.autograd.grad(value, root, create_graph=True)
        return torch.autograd.grad(slope.square().sum(), root)[0]

    assert torch.allclose(second(10**9), second(1), rtol=1e-9)
    assert len(calls) == 4


@pytest.mark.parametrize("long", [1, 10**9])
def test_a_model_that_changes_before_a_recomputation_is_refused(long, monkeypatch):
    monkeypatch.setattr(tp.particles.rollout, "CHECKPOINT_FROM", 1)
    monkeypatch.setattr(tp.numerics.recomputation, "LONG", long)
    rates = [torch.ones((), requires_grad=True)]
    run = tp.simulate(known.brownian(drift=lambda t, x: -rates[-1] * x), 4, dt=0.1, times=[1])
    rates.append(rates[0] * 2)
    with pytest.raises(RuntimeError, match="before you change"):
        run.paths.sum().backward()
