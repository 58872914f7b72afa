"""Euler-Maruyama in float32, against JAX, Diffrax and torchsde.

python -m experiments.benchmarks.simulation
python -m experiments.benchmarks.simulation --device cuda --particles 10000000  # needs jax[cuda]
"""

import argparse

import diffrax
import jax
import jax.numpy as jnp
import lineax
import torch
import torchsde

import torch_pathint as tp
from experiments.benchmarks.timing import race, table

# The functions take coordinates one by one, so that every library can use its best layout.
WELL = {
    "drift": lambda x: [x - x**3],
    "potential": lambda x: (x - 1) ** 2,
    "sigma": 0.5**0.5,
    "start": [-1.0],
    "tf": 2.0,
}
LORENZ = {
    "drift": lambda x, y, z: [10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z],
    "potential": None,
    "sigma": 1.0,
    "start": [1.5, -1.5, 25.5],
    "tf": 1.0,
}


def ours(n, steps, drift, potential, sigma, start, tf):
    problem = tp.Problem(
        lambda t, x: torch.stack(drift(*x.unbind(-1)), -1),
        sigma,
        torch.tensor(start, device=DEVICE),
        (0, tf),
        potential=potential and (lambda t, x: potential(*x.unbind(-1))),
    )

    def run():
        found = tp.simulate(problem, n, dt=tf / steps, times=[tf], scheme="euler", seed=0)
        return float(found.log_z if potential else found.paths[0, :, 0].mean())

    return run


def jax_summary(x, killed, potential):
    return jax.nn.logsumexp(-killed) - jnp.log(len(killed)) if potential else x[0].mean()


def jax_scan(n, steps, drift, potential, sigma, start, tf):
    dt = tf / steps

    def step(carry, key):
        x, killed = carry
        x = x + jnp.stack(drift(*x)) * dt + sigma * dt**0.5 * jax.random.normal(key, x.shape)
        return (x, killed + potential(*x) * dt if potential else killed), None

    @jax.jit
    def run(key):
        first = jnp.tile(jnp.array(start)[:, None], n), jnp.zeros(n)
        return jax_summary(*jax.lax.scan(step, first, jax.random.split(key, steps))[0], potential)

    return lambda: run(jax.random.key(0)).block_until_ready()


def diffrax_euler(n, steps, drift, potential, sigma, start, tf):
    x0 = jnp.tile(jnp.array(start)[:, None], n)

    def field(t, state, args):
        return jnp.stack(drift(*state[0])), potential(*state[0]) if potential else 0 * state[1]

    def noise(t, state, args):
        shape = jax.ShapeDtypeStruct(x0.shape, x0.dtype)
        return lineax.FunctionLinearOperator(lambda w: (sigma * w, 0 * state[1]), shape)

    @jax.jit
    def run(key):
        path = diffrax.UnsafeBrownianPath(x0.shape, key)
        terms = diffrax.MultiTerm(diffrax.ODETerm(field), diffrax.ControlTerm(noise, path))
        options = {"adjoint": diffrax.ForwardMode(), "max_steps": steps + 2}
        first = x0, jnp.zeros(n)
        x, killed = diffrax.diffeqsolve(
            terms, diffrax.Euler(), 0, tf, tf / steps, first, **options
        ).ys
        return jax_summary(x[0], killed[0], potential)

    return lambda: run(jax.random.key(0)).block_until_ready()


def torchsde_euler(n, steps, drift, potential, sigma, start, tf):
    d, extra = len(start), [0.0] if potential else []  # the integral of V is one more coordinate
    amplitude = torch.tensor([sigma] * d + extra, device=DEVICE)

    class Model:
        noise_type, sde_type = "diagonal", "ito"

        def f(self, t, y):
            x = y.unbind(-1)[:d]
            return torch.stack(drift(*x) + ([potential(*x)] if potential else []), -1)

        def g(self, t, y):
            return amplitude.expand_as(y)

    def run():
        y0, ends = amplitude.new_tensor(start + extra).repeat(n, 1), amplitude.new_tensor([0, tf])
        path = torchsde.BrownianInterval(0.0, tf, y0.shape, device=DEVICE, dt=tf / steps, entropy=0)
        y = torchsde.sdeint(Model(), y0, ends, path, method="euler", dt=tf / steps)[-1]
        return float((-y[:, d]).exp().mean().log() if potential else y[:, 0].mean())

    return run


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--particles", type=int, default=100_000)
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    args = parser.parse_args()
    DEVICE = args.device
    jax.config.update("jax_default_device", jax.devices(DEVICE)[0])
    libraries = {
        "torch_pathint": ours,
        "JAX scan": jax_scan,
        "Diffrax": diffrax_euler,
        "torchsde": torchsde_euler,
    }
    for title, model in (("Killed double well", WELL), ("Lorenz-63", LORENZ)):
        runs = {name: make(args.particles, args.steps, **model) for name, make in libraries.items()}
        results, scale = race(runs), 1e9 / (args.particles * args.steps)
        own = results["torch_pathint"][1]
        rows = [
            (name, f"{first:.1f}", f"{warm * scale:.2f}", f"{warm / own:.1f}", f"{value:.3f}")
            for name, (first, warm, value) in results.items()
        ]
        summary = "log Z" if model["potential"] else "mean x"
        table([title, "first call, s", "ns per particle-step", "relative time", summary], rows)
