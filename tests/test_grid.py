import math

import known
import pytest
import torch
from known import brownian, vector

import torch_pathint as tp
from torch_pathint.grid import series


@pytest.mark.parametrize(
    ("problem", "log_z"),
    [
        (known.a, -3.644064),
        (known.b, -4.836587),
        (lambda: known.b(0.5, 10), -6.804526),
        (lambda: known.b(0.1, 10), -11.93782),
        (known.c, -9.54249),
        (known.d, -1.832548),
        (known.e, -11.5234),
        (known.f, -13.843268),
        (known.g, -1.22176),
    ],
)
def test_tight_tolerance(problem, log_z):
    post = tp.solve(problem(), tp.Grid(), tol=1e-4)
    assert post.log_z_error <= 1e-4
    assert post.log_z == pytest.approx(log_z, abs=2e-4)


@pytest.mark.parametrize(
    ("problem", "gradient"),
    [(known.b(), [3.285597]), (known.d(0.1), [-0.007116]), (known.g(), [-1.93023, -0.88139])],
)
def test_gradient_in_the_start(problem, gradient):
    start = problem.start.clone().requires_grad_()
    tp.solve(problem.replace(start=start), tp.Grid()).log_z.backward()
    assert start.grad.tolist() == pytest.approx(gradient, abs=3e-4)


def test_gradient_through_a_wall():
    start = vector(0.0).requires_grad_()
    wall = brownian(terminal=lambda x: torch.where(x < 0, math.inf, 0)).replace(start=start)
    tp.solve(wall).log_z.backward()
    assert start.grad == pytest.approx(0.797885, abs=2e-3)


@pytest.mark.parametrize("d", [2, 3])
def test_correlated_noise_matches_kalman_with_gradients(d):
    sigma = (torch.eye(d) + 0.5 * torch.ones(d, d).tril(-1)).double().requires_grad_()
    seen = tp.Observations([0.5], [0.7], std=1.0, operator=lambda t, x: x.sum(-1))
    start = torch.zeros(d, dtype=torch.float64)
    problem = tp.Problem(
        lambda t, x: -x.roll(1, -1) / 2, sigma, start, (0, 0.5), start_std=0.7, observations=seen
    )
    grid = tp.solve(problem, tp.Grid(28, [(-8, 8)] * d), dt=0.25)
    exact = tp.solve(problem, dt=0.25)
    for read in (
        lambda post: post.cov,
        lambda post: torch.autograd.grad(post.log_z, sigma, retain_graph=True),
    ):
        torch.testing.assert_close(read(grid), read(exact), atol=0.01, rtol=0)
    assert abs(grid.log_z - exact.log_z) < 3 * grid.log_z_error


def test_field():
    post = tp.solve(known.a(), tp.Grid(), times=[0.25, 1.0])
    (x,), field = post.field.axes, post.field
    inner = (x - 2).abs() < 2
    exact = -(math.log(math.cosh(0.75)) + math.tanh(0.75) * x**2) / 2
    torch.testing.assert_close(field.log_z[0, inner], exact[inner], atol=1e-4, rtol=0)
    law = tp.solve(known.a(), times=post.times)
    for density, moments in ((field.density, law), (field.filtered_density, law.filtered)):
        normal = torch.distributions.Normal(moments.mean, moments.std)
        torch.testing.assert_close(density, normal.log_prob(x).exp(), atol=1e-3, rtol=0)


def test_euler_chain_agrees_with_particles():
    options = {"dt": 0.2, "scheme": "euler"}
    grid = tp.solve(known.b(), tp.Grid(), **options)
    sampled = tp.solve(known.b(), tp.Particles(200_000, None), seed=0, **options)
    assert abs(grid.log_z - sampled.log_z) < 4 * sampled.log_z_error < abs(grid.log_z + 4.836587)


def test_mass_at_the_edge_is_noticed():
    with pytest.warns(tp.ReliabilityWarning, match="edge of `box`"):
        assert not tp.solve(known.b(), tp.Grid(box=(-2, 0.5))).reliable


def test_ten_dimensions_are_refused():
    with pytest.raises(tp.UnsupportedProblemError, match=r"10\^18.*`Particles"):
        tp.solve(tp.systems.lorenz96(10), tp.Grid())


@pytest.mark.parametrize(("level", "speed"), [(1.0, 0.0), (7.0, 0.0), (2.0, -1.5), (3.0, 2.0)])
def test_reach_matches_the_inverse_gaussian_law(level, speed):
    level = torch.tensor(level, dtype=torch.float64, requires_grad=True)
    problem = brownian(drift=lambda t, x: speed, event=tp.Reach(lambda x: x - level))
    direct, mirrored = (torch.special.log_ndtr(s * speed - level) for s in (1, -1))
    exact = direct.logaddexp(2 * speed * level + mirrored)
    post = tp.solve(problem, tp.Grid())
    assert abs(post.log_z - exact) < 3 * post.log_z_error
    found, wanted = (torch.autograd.grad(value, level)[0] for value in (post.log_z, exact))
    assert found == pytest.approx(float(wanted), rel=0.03)


def test_reach_in_two_dimensions_with_its_field():
    event = tp.Reach(lambda x: x.sum(-1) / math.sqrt(2) - 2)
    post = tp.solve(tp.Problem(None, 1.0, vector(0, 0), (0, 1), event=event), times=[0.5, 1])
    assert abs(post.log_z - math.log(math.erfc(math.sqrt(2)))) < 3 * post.log_z_error
    points = torch.cartesian_prod(*post.field.axes)
    near = points.norm(dim=-1) < 2
    chance = torch.erfc(-event.g(points)).clamp(max=1)
    assert (post.field.log_z[0].flatten().exp() - chance)[near].abs().max() < 0.1
    assert post.mean[-1].sum() / math.sqrt(2) == pytest.approx(2, abs=0.01)  # by reflection


def test_escape_over_a_barrier_grows_at_kramers_rate():
    def chance(tf):
        event = tp.Reach(lambda x: x - 0.5)
        well = tp.systems.double_well(diffusion=0.2, start=vector(-1), t_span=(0, tf), event=event)
        return tp.solve(well).log_z.exp()

    x = torch.linspace(-2, 0.5, 10_001, dtype=torch.float64)
    height = (x**4 / 4 - x**2 / 2) / 0.02
    mean_time = torch.trapezoid(
        height.exp()[1:] * torch.cumulative_trapezoid((-height).exp(), x), x[1:]
    )
    assert (chance(40) - chance(10)) / 30 == pytest.approx(0.02 / float(mean_time), rel=0.02)


def long_series(theta, count=200, even=True, std=0.4, batch=(), outlier=0):
    stream = torch.Generator().manual_seed(0)
    gaps = torch.rand(count, generator=stream, dtype=torch.float64) + 0.5
    times = (torch.ones_like(gaps) if even else gaps).cumsum(0) / 2
    values = 0.7 * torch.randn(count, *batch, 1, generator=stream)
    values[count // 2] += outlier
    values[7] = torch.nan
    seen = tp.Observations(times, values, std=std)
    rest = {"observations": seen, "terminal": lambda x: x**2, "t_span": (0, 109)}
    return tp.Problem(lambda t, x: -theta[0] * x, theta[1], known.vector(0.3), **rest)


SERIES = {
    "even": {},
    "uneven, in a batch": {"even": False, "batch": (2,)},
    "outlier": {"outlier": 5},
    "exact": {"std": 0},
    "far sharper than any mesh": {"std": 1e-6},
    "some sharp": {"std": torch.tensor([[1e-4], [0.3]]).repeat(100, 1)},
}


@pytest.mark.parametrize("options", SERIES.values(), ids=SERIES)
def test_long_series_in_segments_match_kalman(options, monkeypatch):
    theta, settled = known.vector(1.0, 0.9).requires_grad_(), []
    run = series.in_segments
    monkeypatch.setattr(series, "in_segments", lambda *a: settled.append(run(*a)) or settled[-1])

    def figures(method):
        post = tp.solve(long_series(theta, **options), method, times=[0.2, 33.1, 109], tol=1e-3)
        assert post.reliable.all()
        slope = torch.autograd.grad(post.log_z.sum(), theta, create_graph=True)[0]
        bend = torch.autograd.grad(slope[0] + post.mean.sum(), theta)[0]
        moments = torch.stack([post.mean, post.std, post.filtered.mean])
        return torch.hstack([post.log_z, slope / 10, bend / 100, moments.flatten()])

    torch.testing.assert_close(
        figures(tp.Grid(max_work=2e9)), figures(tp.Kalman()), rtol=0, atol=2e-3
    )
    assert settled[-1] is not None


@pytest.mark.parametrize("batched", ["drift", "potential"])
def test_a_long_series_with_batched_parameters(batched):
    rates = known.vector(1.0, 2.0)[:, None]
    change = {"drift": lambda t, x: -rates * x, "potential": lambda t, x: rates * x**2}[batched]
    problem = long_series(known.vector(1.0, 0.9), even=False, batch=(2,)).replace(
        **{batched: change}
    )
    assert torch.allclose(tp.solve(problem, tp.Grid()).log_z, tp.solve(problem).log_z, atol=0.01)


@pytest.mark.parametrize("scheme", [None, "euler"])
def test_a_series_that_never_forgets_is_taken_step_by_step(scheme):
    problem = long_series(known.vector(0.0, 0.3), std=20.0).replace(terminal=None)
    options = {"dt": 0.5, "scheme": scheme, "times": [1, 50]}
    found, exact = (tp.solve(problem, method, **options) for method in (tp.Grid(), tp.Kalman()))
    assert abs(found.log_z - exact.log_z) < 1e-3
    assert torch.allclose(found.std, exact.std, atol=0.01)


def test_the_gradient_has_no_kink_where_the_drift_vanishes_on_a_mesh_point():
    def slope(centre):
        centre = torch.tensor(centre, dtype=torch.float64, requires_grad=True)
        problem = known.watched([0.1, 0.2], [0.1, -0.2], std=0)
        problem = problem.replace(drift=lambda t, x: centre - x)
        return torch.autograd.grad(tp.solve(problem, tp.Grid(37, [(-3, 3)])).log_z, centre)[0]

    assert abs(slope(1e-9) - slope(-1e-9)) < 1e-8


def test_stiff_steps_that_change_with_time():
    theta = known.vector(2.0, 1.0).requires_grad_()
    problem = known.brownian(
        2.0,
        drift=lambda t, x: torch.where(t < 1, theta[0], -1) - 3 * x,
        potential=lambda t, x: theta[1] * x**2,
    )
    found, exact = (tp.solve(problem, m, dt=0.1) for m in (tp.Grid(200), tp.Kalman()))
    slopes = (torch.autograd.grad(post.log_z, theta)[0] for post in (found, exact))
    assert torch.allclose(found.log_z, exact.log_z, atol=1e-5)
    assert torch.allclose(*slopes, atol=1e-5)
