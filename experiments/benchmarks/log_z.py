"""log Z of an observed double well on one core, against two bootstrap filters.

python -m experiments.benchmarks.log_z --particles-python .venv/particles/bin/python
"""

import os

os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})  # before any library starts its threads

import argparse
import json
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import torch

import torch_pathint as tp
from experiments.benchmarks import wells
from experiments.benchmarks.timing import race, table
from experiments.benchmarks.wells import DT, SIGMA, START, TF, drift


def problem(name):
    steps, values, std = wells.data(name)
    seen = tp.Observations(DT * steps * np.arange(1, len(values) + 1), values, std=std)
    return tp.Problem(lambda t, x: drift(x), SIGMA, [START], (0, TF), observations=seen)


def ours(name):
    options = {"dt": DT, "scheme": "euler", "times": [TF], "compile": False}
    return lambda n, seed: tp.solve(problem(name), tp.Particles(n), seed=seed, **options).log_z


def jax_filter(name):
    steps, values, std = wells.data(name)

    def step(x, key):
        return x + drift(x) * DT + SIGMA * DT**0.5 * jax.random.normal(key, x.shape), None

    def update(x, inputs):
        y, keys = inputs
        x = jax.lax.scan(step, x, keys[1:])[0]
        log_weights = jax.scipy.stats.norm.logpdf(y, x, std)
        points = (jnp.arange(len(x)) + jax.random.uniform(keys[0])) / len(x)
        parents = jnp.searchsorted(jnp.cumsum(jax.nn.softmax(log_weights)), points)
        return x[parents], jax.nn.logsumexp(log_weights) - jnp.log(len(x))

    @jax.jit(static_argnums=0)
    def run(n, seed):
        keys = jax.random.split(jax.random.key(seed), (len(values), steps + 1))
        return jax.lax.scan(update, jnp.full(n, START), (jnp.array(values), keys))[1].sum()

    return run


def compare(name, args):
    command = [args.particles_python, wells.__file__, name, str(args.seconds), str(args.repeats)]
    results = {
        "`Particles`, with its pilot": wells.replicate(ours(name), args.seconds, args.repeats),
        "JAX bootstrap": wells.replicate(jax_filter(name), args.seconds, args.repeats),
        "particles": json.loads(subprocess.run(command, capture_output=True, check=True).stdout),
    }
    rates = {who: 1 / (np.var(z, ddof=1) * spent) for who, (_, spent, z) in results.items()}
    rows = [
        (who, n, f"{spent:.1f}", f"{np.mean(z):.3f}", f"{rates[who]:.0f}")
        for who, (n, spent, z) in results.items()
    ]
    table([f"{name} data", "particles", "seconds", "log Z", "1 / (variance x seconds)"], rows)
    first, warm, post = race({"default": lambda: tp.solve(problem(name))})["default"]
    peer = 1e4 / max(rates["JAX bootstrap"], rates["particles"])
    print(
        f"To an error of 0.01 the better peer would need {peer:.0f} s. The default takes "
        f"{warm:.3f} s ({first:.2f} s at first), with error {post.log_z_error:.0e}.\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles-python", required=True, help="a Python that has `particles`")
    parser.add_argument("--seconds", type=float, default=2.0)
    parser.add_argument("--repeats", type=int, default=12)
    torch.set_num_threads(1)
    for name in ("precise", "sparse"):
        compare(name, parser.parse_args())
