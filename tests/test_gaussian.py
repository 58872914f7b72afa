import math

import known
import pytest
import torch
from known import vector

import torch_pathint as tp

both_solvers = pytest.mark.parametrize("solver", ["newton", "shooting"])


@both_solvers
@pytest.mark.parametrize("nu", [0.1, 1, 5])
@pytest.mark.parametrize("estimate", ["mode", "laplace", "corrected"])
def test_papers_example(solver, nu, estimate):
    post = tp.solve(known.a(nu), tp.Gaussian(estimate, solver), tol=1e-6)
    exact = known.a_mode(nu) if estimate == "mode" else known.a_log_z(nu)
    assert post.log_z == pytest.approx(exact, abs=1e-6)
    assert post.log_z_error is None
    w, t = math.sqrt(nu), post.times[:, None]
    near = {"atol": 1e-5, "rtol": 0}
    torch.testing.assert_close(post.mode.x, 3 * (w * (1 - t)).cosh() / math.cosh(w), **near)
    velocity = -3 * w * (w * (1 - t)).sinh() / math.cosh(w)
    torch.testing.assert_close(post.mode.velocity, velocity, **near)
    torch.testing.assert_close(post.mode.p, velocity / nu, **near)
    variance = nu / w * (w * t).sinh() * (w * (1 - t)).cosh() / math.cosh(w)
    torch.testing.assert_close(post.cov[..., 0], variance, **near)


@both_solvers
@pytest.mark.parametrize(("nu", "tf", "action", "p0", "laplace", "corrected"), known.B_ROWS)
def test_killed_double_well(solver, nu, tf, action, p0, laplace, corrected):
    for estimate, log_z in (("laplace", laplace), ("corrected", corrected)):
        post = tp.solve(known.b(nu, tf), tp.Gaussian(estimate, solver), tol=1e-3)
        found = post.log_z, post.mode.action, post.mode.p[0, 0]
        assert list(map(float, found)) == pytest.approx([log_z, action, p0], abs=1e-3)


@pytest.mark.parametrize("problem", [known.c, known.e, known.f, known.g])
def test_solvers_agree(problem):
    newton, shot = (
        tp.solve(problem(), tp.Gaussian(solver=s), tol=1e-5, times=[0, 1, 2])
        for s in ("newton", "shooting")
    )
    assert shot.diagnostics["shooting_loss"] < 1e-10
    for read in (lambda r: r.log_z, lambda r: r.mode.x, lambda r: r.mode.p, lambda r: r.cov):
        torch.testing.assert_close(read(newton), read(shot), atol=1e-4, rtol=1e-4)


@both_solvers
@pytest.mark.parametrize(("x0", "log_z"), [(0.0, -1.832548), (0.1, -1.832897)])
def test_two_targets_are_summed(solver, x0, log_z):
    post = tp.solve(known.d(x0), tp.Gaussian(solver=solver), times=[0.5, 1])
    assert sorted(float(mode.x[-1].sign()) for mode in post.modes) == [-1, 1]
    assert post.log_z == pytest.approx(log_z, abs=0.04)  # one minimum alone is 0.6 lower
    if x0 == 0:
        assert (post.mean[0], post.std[0]) == pytest.approx((0, 0.694913), abs=0.01)
        assert post.sample(2000, seed=0)[-1].sign().mean().abs() < 4 / 2000**0.5


def test_a_saddle_is_left():
    post = tp.solve(known.d(), tp.Gaussian(starts=1))
    assert post.mode.x[-1].abs() == pytest.approx(math.sqrt(31 / 32), abs=1e-5)


def test_members_of_a_batch_have_their_own_minima():
    starts = vector(0.0, 30.0, 0.3)
    batch = tp.solve(known.d().replace(start=starts[:, None]), tp.Gaussian())
    alone = [tp.solve(known.d(float(x0)), tp.Gaussian()).log_z for x0 in starts]
    assert batch.diagnostics["minima"].tolist() == [2, 1, 2]
    torch.testing.assert_close(batch.log_z, torch.stack(alone))


def test_eight_minima():
    problem = tp.Problem(
        None, 1.0, vector(0, 0, 0), (0, 1), terminal=lambda x: 8 * ((x**2 - 1) ** 2).sum(-1)
    )
    post = tp.solve(problem, tp.Gaussian())
    assert len(post.modes) == 8
    assert post.log_z == pytest.approx(
        3 * tp.solve(known.d(), tp.Gaussian()).log_z.item(), abs=1e-5
    )


def test_euler_chain_matches_a_dense_laplace_in_the_noise():
    problem, dt = known.f().replace(t_span=(0, 3), potential=lambda t, x: t * x[..., 0].sin()), 0.05
    seen, steps = problem.observations, 60
    rows = {round(float(t) / dt): y for t, y in zip(seen.times, seen.table, strict=True)}

    def action(xi):
        x, total = problem.start, xi @ xi / 2
        for k in range(steps):
            x = x + problem.drift(0, x) * dt + problem.diffusion(0, x) * dt**0.5 * xi[k]
            total = total + problem.potential((k + 1) * dt, x) * dt
            if k + 1 in rows:
                total = total - seen.log_likelihood(0, x, rows[k + 1])
        return total

    xi = torch.zeros(steps, dtype=torch.float64)
    for damping in [0.3] * 3 + [1] * 6:
        hessian = torch.func.hessian(action)(xi)
        xi = xi - damping * torch.linalg.solve(hessian, torch.func.grad(action)(xi))
    post = tp.solve(problem, tp.Gaussian(), dt=dt, scheme="euler")
    assert post.mode.action == pytest.approx(float(action(xi)), abs=1e-8)
    assert post.log_z == pytest.approx(float(-action(xi) - hessian.logdet() / 2), abs=1e-5)


@pytest.mark.parametrize(("scheme", "order"), [("euler", 1), (None, 2)])
def test_order_of_the_discrete_action(scheme, order):
    errors = [
        tp.solve(known.b(), tp.Gaussian(), dt=dt, scheme=scheme).log_z + 5.151957
        for dt in (0.02, 0.01)
    ]
    assert math.log2(errors[0] / errors[1]) == pytest.approx(order, abs=0.05)


def test_corrected_is_a_lower_bound_and_laplace_gains_as_noise_falls():
    for problem, log_z in ((known.d(), -1.832548), (known.g(), -1.22176), (known.c(), -9.54249)):
        assert tp.solve(problem, tp.Gaussian("corrected"), tol=1e-4).log_z < log_z
    assert tp.solve(known.b(0.1, 10), tp.Gaussian()).log_z == pytest.approx(-11.93782, abs=0.1)


def test_corrected_in_six_dimensions_is_the_sum_of_its_coordinates():
    wide = known.b().replace(start=vector(*[-1.0] * 6))
    assert tp.solve(wide, tp.Gaussian("corrected", starts=1)).log_z == pytest.approx(
        6 * -6.352326, rel=0.01
    )


def test_corrected_refuses_a_nonlinear_drift_without_noise():
    with pytest.raises(tp.UnsupportedProblemError, match="laplace"):
        tp.solve(known.g().replace(diffusion=[1.0, 0.0]), tp.Gaussian("corrected"))


def test_action_includes_the_prior():
    post = tp.solve(known.watched([0.0], [2.0], tf=1).replace(start_std=1.0), tp.Gaussian("mode"))
    assert post.mode.action == pytest.approx(1 + math.log(2 * math.pi))
    assert post.log_z == -post.mode.action


def test_start_that_is_not_gaussian():
    prior = torch.distributions.Gamma(vector(9.0), vector(3.0))
    post = tp.solve(known.brownian().replace(start=prior), tp.Gaussian())
    stirling = 8.5 * math.log(8) - 8 + math.log(2 * math.pi) / 2 - math.lgamma(9)
    assert post.mode.x[0] == pytest.approx(8 / 3)
    assert post.log_z == pytest.approx(stirling, abs=1e-6)


def test_chaotic_smoothing_finds_the_path_that_made_the_data():
    model = tp.systems.lorenz63(start=vector(1.5, -1.5, 25.5), start_std=2.0, t_span=(0, 6))
    times = torch.arange(1, 25) / 4
    truth = tp.simulate(model, 1, dt=0.005, times=times, seed=0).paths[:, 0]
    values = truth + torch.randn(truth.shape, generator=torch.Generator().manual_seed(0))
    problem = model.replace(observations=tp.Observations(times, values, std=1.0))
    post = tp.solve(problem, tp.Gaussian(), times=times)
    assert 0.6 < ((post.mean - truth) / post.std).square().mean().sqrt() < 1.4


def test_no_minimum_raises_unless_told_not_to():
    weight = vector(1.0, -10.0)  # the second makes Z infinite
    problem = tp.systems.harmonic(weight, start=vector(1.0, 1.0)[:, None])
    with pytest.raises(tp.ConvergenceError, match="1 of 2"):
        tp.solve(problem, tp.Gaussian())
    with pytest.warns(tp.ReliabilityWarning):
        post = tp.solve(problem, tp.Gaussian(strict=False))
    assert post.reliable.tolist() == [True, False]
    assert post.log_z[0] == pytest.approx(known.a_log_z(1, 1), abs=1e-4)


def test_a_function_in_pieces_is_no_wall():
    pieces = known.d().replace(terminal=lambda x: torch.where(x > 1, 0, (x - 1) ** 2))
    assert tp.solve(pieces, tp.Gaussian()).mode.x[-1] == pytest.approx(2 / 3)
    with pytest.raises(tp.UnsupportedProblemError, match="`terminal`"):
        tp.solve(pieces.replace(terminal=lambda x: 3.0 * (x < -0.5)), tp.Gaussian())


def test_velocity_field():
    x = torch.linspace(-2, 2, 5, dtype=torch.float64)[:, None]
    exact = -(5**0.5) * math.tanh(5**0.5 * 0.75) * x
    torch.testing.assert_close(tp.velocity(known.a(5), 0.25, x), exact, atol=1e-4, rtol=0)
    bridge = known.watched([0.2, 1.0], [50.0, 1.0])
    torch.testing.assert_close(tp.velocity(bridge, 0.5, x), (1 - x) / 1.5)


def test_compiled_newton_matches_eager(caplog):
    caplog.set_level("INFO", "torch_pathint")
    eager, compiled = (
        tp.solve(known.b(), tp.Gaussian(starts=1), dt=0.5, compile=c) for c in (False, True)
    )
    torch.testing.assert_close(compiled.log_z, eager.log_z)
    assert "without compilation" not in caplog.text
