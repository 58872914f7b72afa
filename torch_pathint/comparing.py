"""Several methods on one problem, side by side."""

import time
from collections.abc import Sequence
from typing import Any

from torch_pathint.errors import ConvergenceError, ExtinctionError, UnsupportedProblemError
from torch_pathint.gaussian.kalman import Kalman
from torch_pathint.gaussian.method import Gaussian
from torch_pathint.grid.method import Grid
from torch_pathint.model.problem import Problem
from torch_pathint.particles.method import Particles
from torch_pathint.posterior import Method, Posterior
from torch_pathint.solving import solve


def compare(
    problem: Problem, methods: Sequence[Method | None] | None = None, **options: Any
) -> list[Posterior | None]:
    """Print one table of log Z, its error and the time taken, and return the results.

    A method that cannot solve the problem gets its reason in the table, and None in the list. A
    batch is shown by its first member. `options` go to `solve`.
    """
    methods = (Grid(), Particles(), Gaussian(), Kalman()) if methods is None else methods
    names = ["default" if method is None else repr(method) for method in methods]
    width = max(map(len, ["method", *names]))
    print(f"{'method':{width}}  {'log Z':>14}  {'error':>8}  {'seconds':>7}")
    results: list[Posterior | None] = []
    for name, method in zip(names, methods, strict=True):
        begin = time.perf_counter()
        try:
            post = solve(problem, method, **options)
        except (UnsupportedProblemError, ConvergenceError, ExtinctionError) as refusal:
            print(f"{name:{width}}  {refusal}")
            results.append(None)
            continue
        seconds = time.perf_counter() - begin
        log_z = "none" if post.log_z is None else f"{post.log_z.flatten()[0].item():.6f}"
        error = "unknown" if post.log_z_error is None else f"{post.log_z_error.flatten()[0]:.1e}"
        flag = "" if post.reliable.all() else "  NOT RELIABLE"
        print(f"{name:{width}}  {log_z:>14}  {error:>8}  {seconds:7.2f}{flag}")
        results.append(post)
    return results
