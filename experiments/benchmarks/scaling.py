"""Time and memory of log Z and the smoother's mean, against the number of observations.

python -m experiments.benchmarks.scaling
"""

import multiprocessing
import resource
import time

import numpy as np

import torch_pathint as tp
from experiments.benchmarks.timing import table

METHODS = {
    "default (`Kalman`)": (lambda t, x: -x, None, None),
    "default (`Grid`)": (lambda t, x: x - x**3, None, None),
    "`Particles(256)`, guided": (lambda t, x: x - x**3, tp.Particles(256), 0.1),
}


def measure(name, count):
    drift, method, dt = METHODS[name]
    times = 0.1 * np.arange(1, count + 1)
    values = np.sin(times) + 0.5 * np.random.default_rng(0).standard_normal(count)
    seen = tp.Observations(times, values, std=0.5)
    problem = tp.Problem(drift, 1.0, np.zeros(1), (0, times[-1]), observations=seen)
    before, begin = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    assert tp.solve(problem, method, dt=dt, seed=0).mean.isfinite().all()
    grown = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    return f"{time.perf_counter() - begin:.1f} s, {grown / 1024:.0f} MB"


if __name__ == "__main__":
    counts = (10**3, 10**4, 10**5)
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        rows = [(name, *(pool.apply(measure, (name, n)) for n in counts)) for name in METHODS]
    table(["observations", *counts], rows)
