"""Problems with known answers, shared by the tests.

A has a closed form. B to G were solved by fourth-order finite differences on two grids that agree
to the digits given. H is the Nile series under its published local-level model.
"""

import math

import pytest
import torch
from statsmodels.datasets import nile

import torch_pathint as tp


def vector(*values, dtype=torch.float64):
    return torch.tensor(values, dtype=dtype)


def near(expected, **tolerances):
    """`pytest.approx` of a scalar tensor, or of a list of them."""
    plain = list(map(float, expected)) if isinstance(expected, list) else float(expected)
    return pytest.approx(plain, **{name: float(value) for name, value in tolerances.items()})


def brownian(tf=1.0, start=0.0, dtype=torch.float64, **rest):
    return tp.Problem(**{"diffusion": 1.0} | rest, start=vector(start, dtype=dtype), t_span=(0, tf))


def watched(times, values, tf=None, dtype=torch.float64, **noise):
    """Brownian motion from 0, observed by default with unit noise."""
    seen = tp.Observations(times, values, **(noise or {"std": 1.0}))
    return brownian(tf or max(times), observations=seen, dtype=dtype)


def a(nu=1.0, x0=3.0):
    return tp.systems.harmonic(nu=nu, start=vector(x0))


def a_mode(nu, x0=3.0):
    w = math.sqrt(nu)
    return -w * math.tanh(w) * x0**2 / (2 * nu)


def a_log_z(nu, x0=3.0):
    return a_mode(nu, x0) - math.log(math.cosh(math.sqrt(nu))) / 2


def b(nu=0.5, tf=2.0):
    return tp.Problem(
        lambda t, x: x - x**3,
        math.sqrt(nu),
        vector(-1.0),
        (0, tf),
        potential=lambda t, x: ((x - 1) ** 2).sum(-1),
    )


# nu, tf, action, p(0), laplace, corrected
B_ROWS = [
    (0.5, 2.0, 4.213232, 3.977436, -5.151957, -6.352326),
    (0.5, 10.0, 4.223817, 4.000000, -6.237948, -9.989391),
    (0.1, 10.0, 10.860434, 8.944272, -12.009177, -15.128165),
]


def c():
    seen = tp.Observations(range(1, 9), [1.1, 0.8, 1.2, -0.7, -1.1, -0.9, -1.2, 0.9], std=0.2)
    return tp.systems.double_well(4.0, 4.0, start=vector(1.0), t_span=(0, 8), observations=seen)


def d(x0=0.0):
    return brownian(start=x0, terminal=lambda x: 8 * (x[..., 0] ** 2 - 1) ** 2)


def e():
    seen = tp.Observations([10.0], [1.0], std=0.1)
    return tp.systems.double_well(
        diffusion=0.2, start=vector(-1.0), t_span=(0, 10), observations=seen
    )


def f():
    def counts(t, x, y):
        return torch.distributions.Poisson((1 + x).exp()).log_prob(y).sum(-1)

    seen = tp.Observations([0.3, 1, 1.45, 2.6, 3], [3, 7, 12, 9, 15], log_likelihood=counts)
    return tp.Problem(
        lambda t, x: 1.5 * (1 - x),
        lambda t, x: 0.4 * (1 + x**2).sqrt(),
        vector(0.2),
        (0, 3),
        observations=seen,
    )


def g():
    return tp.systems.pendulum(
        start=vector(1.0, 0.0), potential=lambda t, x: x[..., 0] ** 2 + 0.1 * x[..., 1] ** 2
    )


def h(dtype=torch.float64):
    data = nile.load_pandas().data
    seen = tp.Observations(data.year.astype(int), data.volume, std=math.sqrt(15099))
    start, span = vector(0.0, dtype=dtype), (1871, 1970)
    return tp.Problem(
        None, math.sqrt(1469.1), start, span, start_std=math.sqrt(1e7), observations=seen
    )


def k():
    """The observed phi^4 lattice, for dt = 0.05. `K_MOMENTS` are from 410,000 weighted paths."""
    values = torch.full((4, 36), torch.nan)
    values[:, 0], values[:, 21] = torch.tensor([[1, 1, 1, -1], [1, -1, -1, 1]])
    seen = tp.Observations([2.5, 5, 7.5, 10], values, std=math.sqrt(2))
    return tp.systems.phi4(start_std=0.5, observations=seen)


K_MOMENTS = {  # the function, its mean, and the error of that
    "M": (lambda x: x.mean((0, -1)), 0.2915, 0.001),
    "|M|": (lambda x: x.mean((0, -1)).abs(), 0.6365, 0.0004),
    "phi^2": (lambda x: x.square().mean((0, -1)), 0.6449, 0.0003),
    "M > 0": (lambda x: x.mean((0, -1)) > 0, 0.7031, 0.0008),
    "phi(100, 0, 0)": (lambda x: x[100, ..., 0], 0.3985, 0.0012),
}
