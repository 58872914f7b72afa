"""Effective samples per second of every kernel, on one core, with BlackJAX's NUTS beside them.

The figure is the least effective sample size among some outputs, over the whole time, warm-up
included. Compilation is left out for both libraries. Everything is float32.

python -m experiments.benchmarks.mcmc
"""

import os

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})

import argparse
import math
import resource
import time
import warnings

import blackjax
import jax
import jax.numpy as jnp
import numpy as np
import torch

import torch_pathint as tp
from experiments.benchmarks.timing import table
from experiments.correlation_times import start_run
from torch_pathint.mcmc import HMC, Cluster, Metropolis, Multigrid, Redraw, Unigrid
from torch_pathint.numerics.convergence import effective_size, r_hat

MEASURED = [1.1, 0.8, 1.2, -0.7, -1.1, -0.9, -1.2, 0.9]
KERNELS = {
    "default": None,
    "`Metropolis()`": Metropolis(),
    "`Metropolis()`, `Cluster()`": [Metropolis(), Cluster()],
    "`Unigrid()`": Unigrid(),
    "`Multigrid()`": Multigrid(),
    '`HMC("diagonal")`': HMC("diagonal"),
    '`HMC("fourier")`': HMC(),
    '`HMC("fourier")`, `Cluster()`': [HMC(), Cluster()],
    "`HMC(steps=1, refresh=0.1)`": HMC(steps=1, refresh=0.1),
    '`HMC("gaussian")`': HMC("gaussian"),
    '`HMC("noise")`': HMC("noise"),
    "`Redraw()`": Redraw(),
}


def observed_well():
    seen = tp.Observations(range(1, 9), MEASURED, std=0.2)
    problem = tp.systems.double_well(4.0, 4.0, start=[1.0], t_span=(0, 8), observations=seen)
    return problem, 0.01, lambda x: x[25::25, :, 0].T


def observed_lattice():
    values = torch.full((4, 36), torch.nan)
    values[:, 0], values[:, 21] = torch.tensor([[1, 1, 1, -1], [1, -1, -1, 1]])
    seen = tp.Observations([2.5, 5, 7.5, 10], values, std=math.sqrt(2))

    def outputs(x):
        field = x.mean((0, -1))
        return torch.stack([field, field.abs(), x.square().mean((0, -1)), x[100, :, 0]], -1)

    return tp.systems.phi4(start_std=0.5, observations=seen), 0.05, outputs


def hopping_sites():
    """Four uncoupled sites in deep wells, from an undecided start."""
    problem = tp.systems.phi4((4,), 4.0, 4.0, 0.0, 0.35, start_std=1.0, t_span=(0, 8))
    return problem, 0.01, lambda x: x[100::200].transpose(0, 1).flatten(1)


def rate(draws, seconds):
    found = f"{float(effective_size(draws).min()) / seconds:,.1f}".removesuffix(".0")
    return found if r_hat(draws).max() < 1.05 else f"({found})"


def ours(build, kernel, seconds, compile=None):
    """Two short runs measure the time of a sweep, so that the last can fill the budget."""
    problem, dt, outputs = build()

    def run(draws, warmup):
        chains = 64 if kernel in (None, Redraw()) else 16
        method = tp.PathMCMC(kernel, chains, draws, warmup, {"outputs": outputs})
        begin = time.perf_counter()
        with warnings.catch_warnings(action="ignore", category=tp.ReliabilityWarning):
            post = tp.solve(problem, method, dt=dt, times=[8], seed=0, compile=compile)
        return post.observables["outputs"].draws, time.perf_counter() - begin

    if compile:
        run(8, 0)
    sweeps = max(30, round(seconds * 20 / run(8, 12)[1]))
    return rate(*run(sweeps - (warmup := min(120, sweeps // 3)), warmup))


def nuts(draws, chains):
    def log_density(x):
        before = jnp.concatenate([jnp.ones(1), x[:-1]])
        residual = x - before - 0.04 * before * (1 - before**2)
        misses = x[99::100] - jnp.array(MEASURED)
        return -(residual**2).sum() / (2 * 0.0049) - (misses**2).sum() / (2 * 0.04)

    def chain(key):
        first, second = jax.random.split(key)
        start = jnp.interp(jnp.arange(1, 801) / 100, jnp.arange(9.0), jnp.array([1, *MEASURED]))
        (state, tuned), _ = blackjax.window_adaptation(blackjax.nuts, log_density).run(
            first, start, 500
        )
        step = blackjax.nuts(log_density, **tuned).step

        def advance(state, key):
            state = step(key, state)[0]
            return state, state.position[24::25]

        return jax.lax.scan(advance, state, jax.random.split(second, draws))[1]

    keys = jax.random.split(jax.random.key(0), chains)
    compiled = jax.jit(chain).lower(keys[0]).compile()
    begin = time.perf_counter()
    found = np.stack([compiled(key) for key in keys], 1)
    return rate(torch.from_numpy(found), time.perf_counter() - begin)


@torch.no_grad()
def scaling():
    rows = []
    for side, slices in ((8, 32), (12, 72), (16, 128), (24, 288)):
        row = [side, slices]
        for kernel in (Metropolis(), Cluster(), HMC(steps=1)):
            run = start_run(side, slices, 25, True, [kernel], 8, 0, "cpu")
            run.sweep()
            begin = time.perf_counter()
            for _ in range(5):
                run.sweep()
            row.append(f"{(time.perf_counter() - begin) / 5 / run.state.x.numel() * 1e9:.0f}")
        rows.append([*row, f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6:.2f}"])
    table(["L", "T", "`Metropolis`", "`Cluster`", "one leapfrog step", "peak memory, GB"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=8)
    parser.add_argument("--parts", nargs="*", default=["scaling", "nuts", "kernels"])
    args = parser.parse_args()
    torch.set_num_threads(1)
    if "scaling" in args.parts:
        scaling()
    if "nuts" in args.parts:
        found = [ours(observed_well, None, args.seconds, compile) for compile in (False, True)]
        table(["NUTS", "default", "default, `compile=True`"], [[nuts(2500, 2), *found]])
    if "kernels" in args.parts:
        builds = observed_well, observed_lattice, hopping_sites
        rows = ([name, *(ours(b, k, args.seconds) for b in builds)] for name, k in KERNELS.items())
        table(["kernel", "observed well", "observed lattice", "hopping sites"], rows)


if __name__ == "__main__":
    main()
