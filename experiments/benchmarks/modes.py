"""The mode and its action for many starts of the killed double well, against SciPy's solve_bvp.

python -m experiments.benchmarks.modes
"""

import argparse

import numpy as np
import torch
from scipy.integrate import simpson, solve_bvp

import torch_pathint as tp
from experiments.benchmarks.timing import race, table

NU, TF, ACCURACY = 0.5, 2.0, 1e-3


def hamilton(t, y):
    x, p = y
    return np.array([x - x**3 + NU * p, 2 * (x - 1) - (1 - 3 * x**2) * p])


def jacobian(t, y):
    x, p = y
    return np.array([[1 - 3 * x**2, np.full_like(x, NU)], [2 + 6 * x * p, 3 * x**2 - 1]])


def scipy_actions(starts, tol, points=65):
    mesh, t, actions = np.linspace(0, TF, 11), np.linspace(0, TF, points), []
    for x0 in starts:
        found = solve_bvp(
            hamilton,
            lambda a, b, x0=x0: np.array([a[0] - x0, b[1]]),
            mesh,
            np.array([np.linspace(x0, 1, len(mesh)), 0 * mesh]),
            fun_jac=jacobian,
            bc_jac=lambda a, b: (np.diag([1.0, 0.0]), np.diag([0.0, 1.0])),
            tol=tol,
        )
        x, p = found.sol(t)
        actions.append(simpson(NU * p**2 / 2 + (x - 1) ** 2, x=t))
    return np.array(actions)


def our_actions(starts, method, compile=False):
    problem = tp.Problem(
        lambda t, x: x - x**3,
        NU**0.5,
        torch.tensor(starts)[:, None],
        (0, TF),
        potential=lambda t, x: ((x - 1) ** 2).sum(-1),
    )
    return tp.solve(problem, method, tol=ACCURACY, compile=compile).mode.action.numpy()


def compare(starts):
    truth = scipy_actions(starts, 1e-7, points=1025)
    tols = (0.3, 0.1, 0.03, 0.01, 0.003, 0.001)  # SciPy gets the loosest that is accurate enough
    tol = next(t for t in tols if abs(scipy_actions(starts, t) - truth).max() <= ACCURACY)
    single = tp.Gaussian("mode", starts=1)  # the work that solve_bvp does
    results = race(
        {
            f"solve_bvp, tol={tol}, hand Jacobians": lambda: scipy_actions(starts, tol),
            "one guess, compiled": lambda: our_actions(starts, single, compile=True),
            "one guess": lambda: our_actions(starts, single),
            "Gaussian(), compiled": lambda: our_actions(starts, tp.Gaussian(), compile=True),
            "Gaussian()": lambda: our_actions(starts, tp.Gaussian()),
        }
    )
    peer = next(iter(results.values()))[1]
    rows = [
        (
            name,
            f"{first:.2f}",
            f"{1e3 * warm:.1f}",
            f"{abs(got - truth).max():.0e}",
            f"{peer / warm:.3g}",
        )
        for name, (first, warm, got) in results.items()
    ]
    table([f"{len(starts)} starts", "first call, s", "warm, ms", "worst error", "speed-up"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--starts", type=int, default=1024)
    compare(np.linspace(-1.5, 1.5, parser.parse_args().starts))
    compare(np.array([-1.0]))
