import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from torch_pathint.numerics.compilation import Kernel
from torch_pathint.numerics.derivatives import linearise
from torch_pathint.numerics.linear_chain import LinearChain
from torch_pathint.numerics.links import Link, Weight
from torch_pathint.numerics.noise import ThreefryNoise
from torch_pathint.numerics.quadrature import normal_rule
from torch_pathint.numerics.recurrence import Recurrence
from torch_pathint.numerics.resampling import systematic
from torch_pathint.numerics.threefry import box_muller, threefry
from torch_pathint.numerics.timegrid import TimeGrid

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)


def words(text):
    return torch.tensor([int(word, 16) for word in text.split()]).to(torch.int32)


# Random123's known answers for threefry4x32 with 13 rounds: counter, key, result.
@pytest.mark.parametrize(
    ("counter", "key", "result"),
    [
        ("0 0 0 0", "0 0 0 0", "531c7e4f 39491ee5 2c855a92 3d6abf9a"),
        ("ffffffff " * 4, "ffffffff " * 4, "c4189358 1c9cc83a d5881c67 6a0a89e0"),
        (
            "243f6a88 85a308d3 13198a2e 03707344",
            "a4093822 299f31d0 082efa98 ec4e6c89",
            "4aa71d8f 734738c2 431fc6a8 ae6debf1",
        ),
    ],
)
def test_threefry_known_answers(counter, key, result):
    assert torch.equal(torch.stack(threefry(words(key), words(counter))), words(result))


def test_box_muller_series_match_the_exact_functions():
    generator = torch.Generator().manual_seed(0)
    extremes = torch.tensor([0, 1, -1, 2**31 - 1, -(2**31)])
    a, b = (
        torch.cat([extremes, torch.randint(-(2**31), 2**31, (10**5,), generator=generator)])
        for _ in range(2)
    )
    radius = (-2 * ((a.float().abs() + 0.5).double() / 2**31).log()).sqrt()
    angle = b.double() * math.pi / 2**31
    found = torch.stack(box_muller(a.int(), b.int())).double()
    torch.testing.assert_close(
        found, radius * torch.stack([angle.cos(), angle.sin()]), atol=3e-6, rtol=0
    )


@pytest.mark.parametrize("size", [1, 17, 1003])
def test_compiled_noise_matches_eager_at_any_length_and_offset(size):
    compiled, eager = (ThreefryNoise(7, (size, 3), torch.zeros(())) for _ in range(2))
    eager.kernel.compiled = False
    torch.testing.assert_close(compiled(5, 8), torch.cat([eager(k, 1) for k in range(5, 13)]))
    assert compiled.kernel.compiled


def test_compiled_noise_has_normal_tails_and_no_correlation():
    noise = ThreefryNoise(0, (10**6, 1), torch.zeros(()))
    z = torch.cat([noise(first, 8) for first in (0, 8, 16)])[..., 0]
    for level in (0, 1, 2, 3, 4, 4.5):
        expected = z.numel() * math.erfc(level / math.sqrt(2)) / 2
        for tail in (z > level, z < -level):
            assert abs(tail.sum() - expected) < 4 * math.sqrt(expected)
    for values in (z, z.square()):
        assert (values.corrcoef() - torch.eye(24)).abs().max() < 4.5 / 1000
    assert (z[:, 1:] * z[:, :-1]).mean().abs() < 4 / z.numel() ** 0.5


@pytest.mark.parametrize("uniform", [0.0, 0.5, 1 - 2**-53])
def test_resampling_a_million_float32_weights(uniform):
    weights = torch.full((10**6,), 1e-6)
    weights[[0, 123_456, -1]] = 0
    parents = systematic(weights, torch.tensor(uniform, dtype=torch.float64))
    assert parents.shape == weights.shape
    assert (weights[parents] > 0).all()


@quick
@given(
    st.lists(st.floats(0, 1, width=32), min_size=1, max_size=30).filter(any), st.floats(0, 0.999)
)
def test_offspring_are_within_one_of_their_expectation(weights, uniform):
    weights = torch.tensor(weights, dtype=torch.float64)
    counts = systematic(weights, torch.tensor(uniform)).bincount(minlength=len(weights))
    assert ((counts - len(weights) * weights / weights.sum()).abs() <= 1).all()


@quick
@given(
    st.lists(st.floats(0, 1), max_size=6), st.lists(st.floats(0, 1), max_size=6), st.floats(0.01, 2)
)
def test_time_grid_lands_on_everything(knots, observed, dt):
    knots = torch.tensor([0, 1, *knots], dtype=torch.float64)
    observed = torch.tensor(sorted(observed * 2), dtype=torch.float64)
    coarse = TimeGrid.build(knots, observed, dt)
    for grid in (coarse, coarse.halved()):
        assert torch.equal(grid.times[grid.nodes(knots)], knots)
        assert torch.equal(grid.times[grid.observed], observed)
        assert (grid.observed.diff() > 0).all()
        assert ((grid.lengths >= 0) & (grid.lengths <= 1.001 * dt)).all()


@quick
@given(st.integers(0, 10**6), st.integers(1, 3), st.integers(1, 13))
def test_linear_chain_matches_dense_algebra(seed, d, n):
    """With singular noise and indefinite curvature, in terms of the unit noises z: x = m + L z."""
    generator = torch.Generator().manual_seed(seed)

    def draw(*shape):
        return torch.randn(shape, generator=generator, dtype=torch.float64)

    transition, offset, spread = draw(n, d, d) / 2, draw(n, d), draw(n, d, max(1, d - 1))
    slope, curvature = draw(n, d), draw(n, d, d) / 8
    curvature, transition[0] = curvature + curvature.mT, 0
    shifted = (torch.cat([0 * value[:1], value[:-1]]) for value in (slope, curvature))
    links = Link(transition, offset, spread @ spread.mT, *shifted)
    chain = LinearChain(links, Weight(slope[-1:], curvature[-1:]))

    solve = (torch.eye(n * d) - torch.block_diag(*transition).roll(-d, 1)).inverse()
    m, root = solve @ offset.flatten(), solve @ torch.block_diag(*spread)
    g, w = slope.flatten(), torch.block_diag(*curvature)
    hessian, pull = torch.eye(root.shape[1]) + root.T @ w @ root, root.T @ (g - w @ m)
    assert chain.definite == (torch.linalg.eigvalsh(hessian) > 0).all()
    torch.testing.assert_close(chain.mean.flatten(), m + root @ hessian.inverse() @ pull)
    if chain.definite:
        log_z = g @ m + (pull @ hessian.inverse() @ pull - m @ w @ m - hessian.logdet()) / 2
        cov = (root @ hessian.inverse() @ root.T).view(n, d, n, d).diagonal(dim1=0, dim2=2)
        torch.testing.assert_close((chain.log_z, chain.cov), (log_z, cov.movedim(-1, 0)))


@pytest.mark.parametrize("d", [1, 2, 4, 7])
def test_quadrature_moments(d):
    points, weights = normal_rule(d)
    torch.testing.assert_close(points.T * weights @ points, torch.eye(d, dtype=torch.float64))
    assert (weights @ points**4).tolist() == pytest.approx([3] * d, rel=1e-9 if d <= 4 else 0.05)


def _mixed_columns(x):
    for _ in range(2):
        a, b, c = torch.stack([x[:, 0] ** 2, x[:, 1] > 0, x[:, 2] > 0], -1).unbind(-1)
        x = torch.cat([x[:, 1:], (a + (b + c))[:, None]], -1) * x.new_tensor([0.5, -1, 0.2])
        x = x - x.sum(-1, keepdim=True) / 4 + x[:, ::2].sum(-1)[:, None]
    return x


def test_splitting_columns_changes_no_value():
    x = torch.randn(37, 3, generator=torch.Generator().manual_seed(0))
    kernel = Kernel(_mixed_columns, True, fuse=True)
    torch.testing.assert_close(kernel(x), _mixed_columns(x))
    assert kernel.compiled


@pytest.mark.parametrize(("steps", "d"), [(1, 2), (33, 1), (1100, 1), (70, 9)])
def test_recurrence_matches_a_loop(steps, d):
    torch.manual_seed(0)
    transition, gain = torch.randn(2, steps, 2, d, d, dtype=torch.float64) / d
    z, walk = torch.randn(steps, 2, d, 3).double().requires_grad_(), Recurrence(transition, gain)

    def loop(z):
        states = [gain[0] @ z[0]]
        for k in range(1, steps):
            states.append(transition[k] @ states[-1] + gain[k] @ z[k])
        return torch.stack(states)

    (pulled,), z = torch.autograd.grad(loop(z), z, z), z.detach()
    torch.testing.assert_close(walk(z), loop(z))
    torch.testing.assert_close(walk.covariance_times(z), loop(pulled))


class CubeInNumPy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.slope = 3 * x.detach().numpy() ** 2
        return x**3

    @staticmethod
    def backward(ctx, pull):
        return torch.from_numpy(pull.numpy() * ctx.slope)


@pytest.mark.parametrize("cube", [lambda x: x**3, CubeInNumPy.apply], ids=["torch", "NumPy"])
@pytest.mark.parametrize(("points", "d"), [(1, 2), (3, 9), (2000, 9), (20_000, 5)])
@torch.no_grad()
def test_jacobians_in_one_pass_or_many(cube, points, d):
    stream = torch.Generator().manual_seed(0)
    x, matrix = torch.randn(points, d, generator=stream), torch.randn(d, d, generator=stream)
    jacobian = linearise(lambda x: cube(x) @ matrix.T, x)[1]
    torch.testing.assert_close(jacobian, 3 * matrix * x[:, None] ** 2)
