"""The observed double wells that the log Z benchmark uses, in plain NumPy.

As a script, it times the bootstrap filter of the `particles` package on one of them. That package
needs NumPy 1, so it runs in an environment of its own and prints its results as JSON.
"""

import json
import sys
import time

import numpy as np

SIGMA, START, TF, DT = 0.7, 1.0, 8.0, 0.01


def drift(x):
    return 4 * x * (1 - x * x)


def data(name):
    """The steps between observations, their values, and their standard deviation."""
    if name == "sparse":
        return 100, np.array([1.1, 0.8, 1.2, -0.7, -1.1, -0.9, -1.2, 0.9]), 0.2
    rng, x, path = np.random.RandomState(0), START, []
    for _ in range(round(TF / DT)):
        x += drift(x) * DT + SIGMA * DT**0.5 * rng.randn()
        path.append(x)
    return 20, np.array(path[19::20]) + 0.02 * rng.randn(40), 0.02


def replicate(run, seconds, repeats):
    """Size `run(n, seed)` to take about `seconds`; return n, the mean time, and the estimates."""

    def timed(n, seed):
        begin = time.perf_counter()
        return float(run(n, seed)), time.perf_counter() - begin

    n = 10_000
    for _ in range(2):
        timed(n, 0)  # compiles
        n = int(n * seconds / timed(n, 0)[1])
    timed(n, 0)
    estimates, spent = zip(*(timed(n, seed) for seed in range(1, 1 + repeats)), strict=True)
    return n, np.mean(spent), estimates


def particles_filter(name):
    import particles

    steps, values, std = data(name)
    rng = np.random.default_rng(0)

    class Bootstrap(particles.FeynmanKac):
        def M0(self, n):
            return self.M(0, np.full(n, START))

        def M(self, t, x):
            for _ in range(steps):
                x = x + drift(x) * DT + SIGMA * DT**0.5 * rng.standard_normal(len(x))
            return x

        def logG(self, t, before, x):
            return -(((values[t] - x) / std) ** 2 + np.log(2 * np.pi * std**2)) / 2

    def run(n, seed):
        smc = particles.SMC(fk=Bootstrap(len(values)), N=n)
        smc.run()
        return smc.logLt

    return run


if __name__ == "__main__":
    name, seconds, repeats = sys.argv[1:]
    print(json.dumps(replicate(particles_filter(name), float(seconds), int(repeats))))
