"""log Z of a linear map and its gradient in three parameters, against statsmodels and JAX.

x' = rho A x + sigma xi with a rotation A, and y = x + error eta. Everything is float64.

python -m experiments.benchmarks.kalman
"""

import argparse

import jax
import jax.numpy as jnp
import numpy as np
import torch
from statsmodels.tsa.statespace.mlemodel import MLEModel

import torch_pathint as tp
from experiments.benchmarks.timing import race, table

jax.config.update("jax_enable_x64", True)
PARAMETERS = np.array([0.9, 0.5, 0.7])


def ours(y, rotation):
    values, rotation = torch.from_numpy(y), torch.from_numpy(rotation)
    times = torch.arange(len(y), dtype=torch.float64)

    def run():
        parameters = torch.tensor(PARAMETERS, requires_grad=True)
        rho, sigma, error = parameters
        rest = {"start_std": 1.0, "observations": tp.Observations(times, values, std=error)}
        problem = tp.Problem.from_step(
            lambda t, x: rho * x @ rotation.T, sigma, 0 * rotation[0], (0, len(y) - 1), **rest
        )
        log_z = tp.solve(problem).log_z.sum()
        return [log_z.item(), *torch.autograd.grad(log_z, parameters)[0].tolist()]

    return run


def with_statsmodels(y, rotation):
    identity = np.eye(len(rotation))

    class Map(MLEModel):
        def update(self, parameters, **options):
            rho, sigma, error = super().update(parameters, **options)
            self["transition"] = rho * rotation
            self["state_cov"], self["obs_cov"] = sigma**2 * identity, error**2 * identity

    models = [Map(series.copy(), len(rotation)) for series in y.swapaxes(0, 1)]
    for model in models:
        model["design"] = model["selection"] = identity
        model.initialize_known(0 * identity[0], identity)
    return lambda: sum(np.r_[m.loglike(PARAMETERS), m.score(PARAMETERS)] for m in models)


def with_jax(y, rotation):
    """Without gaps, `vmap` finds the covariances once for all series."""
    identity, gaps = jnp.eye(len(rotation)), np.isnan(y).any()

    def log_z(parameters, series):
        rho, sigma, error = parameters

        def step(state, value):
            mean, cov = state
            spread, miss = cov + error**2 * identity, value - mean
            seen = ~jnp.isnan(value[0]) if gaps else True
            miss = jnp.where(seen, miss, 0)
            if len(rotation) == 1:
                precision, log_det = 1 / spread, jnp.log(spread[0, 0])
            else:
                factor = jnp.linalg.cholesky(spread)
                precision = jax.scipy.linalg.cho_solve((factor, True), identity)
                log_det = 2 * jnp.log(factor.diagonal()).sum()
            gain, move = seen * cov @ precision, rho * rotation
            state = (
                move @ (mean + gain @ miss),
                move @ (cov - gain @ cov) @ move.T + sigma**2 * identity,
            )
            return state, seen * (
                miss @ precision @ miss + log_det + len(miss) * np.log(2 * np.pi)
            ) / -2

        return jax.lax.scan(step, (0 * identity[0], identity), series)[1].sum()

    total = jax.jit(jax.value_and_grad(lambda p, y: jax.vmap(log_z, (None, 1))(p, y).sum()))
    values = jnp.array(y)
    return lambda: np.hstack(total(PARAMETERS, values))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dims", type=int, nargs="*", default=[1, 2, 8])
    parser.add_argument("--missing", type=float, default=0, help="the share of times left out")
    args, rng, rows = parser.parse_args(), np.random.default_rng(0), []
    for times, series in ((100_000, 1), (100, 1000)):
        for d in args.dims:
            y, rotation = (
                rng.normal(size=(times, series, d)),
                np.linalg.qr(rng.normal(size=(d, d)))[0],
            )
            y[rng.random((times, series)) < args.missing] = np.nan
            makers = {"ours": ours, "statsmodels": with_statsmodels, "JAX": with_jax}
            found = race({name: make(y, rotation) for name, make in makers.items()})
            (first, own, result), *peers = found.values()
            cells = [f"{1e3 * own:.1f} ({1e3 * first:.0f})"]
            for _, warm, theirs in peers:
                np.testing.assert_allclose(result, theirs, rtol=1e-5)
                cells += [f"{1e3 * warm:.1f}", f"{warm / own:.2g}"]
            rows.append([f"{series:,} x {times:,}", d, *cells])
    table(["series x times", "d", "ms (first)", "statsmodels", "ratio", "JAX", "ratio"], rows)


if __name__ == "__main__":
    main()
