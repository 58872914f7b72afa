import math

import known
import pytest
import torch
from known import brownian, vector

import torch_pathint as tp
from torch_pathint.numerics.resampling import pareto_k

OPTIONS = {"dt": 0.05, "scheme": "euler", "seed": 0}


@pytest.mark.parametrize(
    "guide",
    [
        lambda: tp.solve(known.b(), tp.Gaussian()),
        lambda: tp.solve(known.b(), tp.Grid()),
        lambda: tp.solve(known.b(), tp.Particles(2000, None), dt=0.1, seed=0),
        lambda: lambda t, x: (1 - x) * (2 - t) / 2,
        lambda: "auto",
    ],
)
def test_every_kind_of_guide_keeps_z_and_cuts_the_variance(guide):
    exact = tp.solve(known.b(), tp.Grid(), **OPTIONS).log_z
    plain, post = (tp.solve(known.b(), tp.Particles(20_000, g), **OPTIONS) for g in (None, guide()))
    assert abs(post.log_z - exact) < 4 * post.log_z_error
    assert post.log_z_error < 0.6 * plain.log_z_error


def test_a_wrong_guide_costs_variance_alone():
    wrong = tp.solve(known.a(x0=2.0).replace(start_std=1.0), tp.Gaussian())
    problem = known.a().replace(start_std=0.5, drift=lambda t, x: x.sin())
    post = tp.solve(problem, tp.Particles(50_000, wrong), **OPTIONS)
    assert abs(post.log_z - tp.solve(problem, tp.Grid(), **OPTIONS).log_z) < 4 * post.log_z_error


def test_guided_gradient_and_filter():
    start = vector(-1.0).requires_grad_()
    post = tp.solve(
        known.b().replace(start=start), tp.Particles(50_000), dt=0.02, times=[1], seed=0
    )
    assert post.method.guide is not None
    assert torch.autograd.grad(post.log_z, start)[0] == pytest.approx(3.285597, rel=0.02)
    exact = tp.solve(known.b(), times=[1]).filtered
    assert abs(post.filtered.mean - exact.mean) < 0.03 * exact.std


def test_default_on_a_rotated_product():
    rotation = torch.linalg.qr(
        torch.arange(16.0, dtype=torch.float64).view(4, 4).sin() + torch.eye(4)
    ).Q
    well = known.b()
    problem = well.replace(
        drift=lambda t, x: well.drift(t, x @ rotation) @ rotation.T,
        potential=lambda t, x: well.potential(t, x @ rotation),
        start=-rotation.sum(1),
    )
    post = tp.solve(problem, seed=0, times=[1], tol=0.02, compile=False)
    assert "4 dimensions" in str(post)
    assert abs(post.log_z + 4 * 4.836587) < 3 * post.log_z_error <= 0.06
    assert (post.mean @ rotation - 0.212875).abs().max() < 0.05 * 0.559163


def test_default_on_a_nonlinear_outlier():
    problem = known.watched([1.0], [100.0]).replace(drift=lambda t, x: 1e-6 * x.sin())
    assert tp.solve(problem, seed=0).log_z == pytest.approx(-2501.265512, abs=1e-3)


def test_smoother_does_not_collapse_on_a_long_series():
    values = torch.randn(200, generator=torch.Generator().manual_seed(0))
    problem = known.watched(range(1, 201), values).replace(drift=lambda t, x: -x / 2)
    options = {"dt": 0.5, "scheme": "euler", "times": [1, 2, 50]}
    exact = tp.solve(problem, **options)
    post = tp.solve(problem, tp.Particles(4000, None), seed=0, **options)
    assert ((post.mean - exact.mean).abs() < 0.1 * exact.std).all()
    torch.testing.assert_close(post.std, exact.std, rtol=0.06, atol=0)
    assert len(post.sample(1000, seed=0)[0].unique()) > 500


@pytest.mark.parametrize("d", [1, 10])
def test_reaching_level_seven(d):
    event = tp.Reach(lambda x: x[..., -1] - 7)
    post = tp.solve(
        tp.Problem(None, 1.0, torch.zeros(d), (0, 1), event=event), tp.Particles(4000), seed=0
    )
    assert post.log_z.exp() == pytest.approx(2.5596e-12, rel=0.05)
    assert post.sample(200, seed=0)[..., -1].amax(0).min() > 6.5


def test_crossings_between_steps_count_exactly():
    start = vector(0.0).requires_grad_()
    problem = brownian(event=tp.Reach(lambda x: 2 * (x - 1))).replace(start=start)
    run = tp.simulate(problem, 100_000, dt=0.5, seed=0)
    assert abs(run.log_z - math.log(0.317311)) < 4 * run.log_z_error
    assert torch.autograd.grad(run.log_z, start)[0] == pytest.approx(0.483941 / 0.317311, rel=0.03)


def test_two_sided_event_is_reached_by_both_routes():
    problem = tp.Problem(
        None, 1.0, torch.zeros(3), (0, 1), event=tp.EndIn(lambda x: x[..., 0] ** 2 - 36)
    )
    post = tp.solve(problem, seed=0, tol=0.02)
    assert abs(post.log_z - math.log(math.erfc(6 / math.sqrt(2)))) < 4 * post.log_z_error
    assert post.sample(1000, seed=0)[-1, :, 0].sign().mean().abs() < 0.15


@pytest.mark.parametrize("k", [0.2, 0.9])
def test_pareto_k(k):
    weights = torch.rand(100_000, generator=torch.Generator().manual_seed(0)) ** -k
    assert pareto_k(weights) == pytest.approx(k, abs=4 * (1 + k) / 948**0.5)


def ends_in(g, sigma):
    return tp.Problem(None, vector(*sigma), 0 * vector(*sigma), (0, 1), event=tp.EndIn(g))


def squares_seen(d):
    seen = tp.Observations([1.0], [[9.0] * d], std=1.0, operator=lambda t, x: x**2)
    return tp.Problem(None, 1.0, torch.zeros(d), (0, 1), observations=seen)


def narrow_slits():
    def miss(x):
        apart = (torch.stack([x - vector(0.5, 0, 0), x + vector(0.5, 0, 0)]) ** 2).sum(-1)
        return -(-apart / 2e-4).logsumexp(0)

    return tp.Problem(None, 1.0, vector(0, 0, 0), (0, 1), terminal=miss)


def floored(t, x, y):
    return (-((x - 8) ** 2) / 0.02).logaddexp(x.new_tensor(-40))


TAIL = math.erfc(4 / math.sqrt(2)) / 2


@pytest.mark.parametrize(
    ("problem", "log_z"),
    [
        (ends_in(lambda x: (x - vector(4, 1)).amax(-1), [1, 0.25]), math.log(2 * TAIL)),
        (ends_in(lambda x: 0.001 - (x - 1).abs(), [1]), math.log(0.002 * 0.241971)),
        (ends_in(lambda x: x.norm(dim=-1) - 5, [1, 1]), -12.5),
        (squares_seen(4), -25.435),
        (narrow_slits(), math.log(2e-6) - 0.125),
        (known.watched([1.0], [0.0], log_likelihood=floored), -33.988),
    ],
    ids=["unlike routes", "narrow band", "ring", "sixteen modes", "narrow slits", "distant reward"],
)
def test_default_finds_weight_that_hides(problem, log_z):
    post = tp.solve(problem, tol=0.05, seed=1, compile=False)
    assert abs(post.log_z - log_z) < 4 * post.log_z_error + 1e-3


def test_too_many_routes_are_flagged():
    with pytest.warns(tp.ReliabilityWarning):
        assert not tp.solve(squares_seen(6), tp.Particles(500), dt=0.05, seed=0).reliable


def test_paths_that_wait_before_they_escape_are_counted():
    event = tp.Reach(lambda x: x[..., 0] - 0.5)
    well = tp.systems.double_well(diffusion=0.2, t_span=(0, 10), event=event)
    post = tp.solve(well.replace(start=-torch.ones(3)), tp.Particles(4000), dt=0.04, seed=0)
    assert abs(post.log_z - tp.solve(well).log_z) < 4 * post.log_z_error < 0.6


def test_a_guide_that_returns_nan_is_named():
    with pytest.raises(tp.NonFiniteError, match="`guide` returned NaN"):
        tp.solve(known.a(), tp.Particles(64, lambda t, x: (x - 3).sqrt()), dt=0.1, seed=0)
