"""What a user of JAX or statsmodels would write for the jobs in `features`.

Each function takes the job's arrays, and returns one that does the work and waits for it.
"""

import jax
import jax.numpy as jnp
import numpy as np
from statsmodels.tsa.statespace.mlemodel import MLEModel
from statsmodels.tsa.statespace.structural import UnobservedComponents

jax.config.update("jax_enable_x64", True)


def network(weights, x):
    return jnp.tanh(x @ weights[0]) @ weights[1] - x


def compiled(function, weights, gradient):
    weights = [jnp.array(weight.detach().cpu().numpy()) for weight in weights]
    run = jax.jit(jax.value_and_grad(function) if gradient else function)
    return lambda: jax.block_until_ready(run(weights))


def euler(weights, dt, x, key):
    return x + network(weights, x) * dt + dt**0.5 * jax.random.normal(key, x.shape, x.dtype)


def paths(weights, gradient, n, steps, controlled=False):
    """log Z under a quadratic potential or, with the network as a policy, the mean cost."""

    def result(weights):
        def step(carry, key):
            x, cost = carry
            cost = cost + (network(weights, x) ** 2).sum(-1) / 2 if controlled else cost
            x = euler(weights, 1 / steps, x, key)
            return (x, cost + (x * x).mean(-1)), None

        x = jnp.zeros((n, len(weights[0])), weights[0].dtype)
        cost = jax.lax.scan(step, (x, x[:, 0]), jax.random.split(jax.random.key(0), steps))[0][1]
        return (cost / steps).mean() if controlled else jax.nn.logsumexp(-cost / steps)

    return compiled(result, weights, gradient)


def bootstrap(weights, gradient, n, counts):
    """With systematic resampling at each observation, and the stop-gradient correction."""

    def log_z(weights):
        def update(carry, inputs):
            (x, logs), (y, keys) = carry, inputs
            x = jax.lax.scan(lambda x, key: (euler(weights, 0.02, x, key), None), x, keys[1:])[0]
            logs = logs + y * x[:, 0] - jnp.exp(x[:, 0])
            held = jax.lax.stop_gradient(logs)
            points = (jnp.arange(n) + jax.random.uniform(keys[0])) / n
            parents = jnp.searchsorted(jnp.cumsum(jax.nn.softmax(held)), points)
            return (x[parents], (logs - held)[parents]), jax.nn.logsumexp(held)

        x = jnp.zeros((n, len(weights[0])), weights[0].dtype)
        inputs = jnp.array(counts, x.dtype), jax.random.split(jax.random.key(0), (len(counts), 11))
        (_, logs), gains = jax.lax.scan(update, (x, x[:, 0]), inputs)
        return gains.sum() + jax.nn.logsumexp(logs)

    return compiled(log_z, weights, gradient)


def extended(weights, gradient, values):
    identity = jnp.eye(values.shape[1])

    def log_z(weights):
        def step(state, y):
            mean, cov = state
            move = identity + 0.1 * jax.jacfwd(network, 1)(weights, mean)
            mean, cov = mean + 0.1 * network(weights, mean), move @ cov @ move.T + 0.1 * identity
            gain = jnp.linalg.solve(cov + identity, cov).T
            density = jax.scipy.stats.multivariate_normal.logpdf(y, mean, cov + identity)
            return (mean + gain @ (y - mean), cov - gain @ cov), density

        return jax.lax.scan(step, (0 * identity[0], 0 * identity), jnp.array(values))[1].sum()

    return compiled(log_z, weights, gradient)


def ensemble(weights, gradient, n, values):
    def last_mean(weights):
        def update(x, inputs):
            y, keys = inputs
            x = jax.lax.scan(lambda x, key: (euler(weights, 0.02, x, key), None), x, keys)[0]
            spread = 1.02 * (x - x.mean(0))
            scales, vectors = jnp.linalg.eigh(spread @ spread.T + (n - 1) * jnp.eye(n))
            shift = vectors / scales @ vectors.T @ spread @ (y - x.mean(0))
            return x.mean(0) + (
                shift + vectors * ((n - 1) / scales) ** 0.5 @ vectors.T
            ) @ spread, None

        inputs = jnp.array(values), jax.random.split(jax.random.key(0), (len(values), 5))
        return jax.lax.scan(update, jnp.zeros((n, values.shape[1])), inputs)[0].mean()

    return compiled(last_mean, weights, gradient)


def smoother(values):
    d, model = values.shape[1], MLEModel(values, values.shape[1])
    for name in ("design", "selection", "state_cov", "obs_cov"):
        model[name] = np.eye(d)
    model["transition"] = 0.9 * np.roll(np.eye(d), 1, 0)
    model.initialize_known(np.zeros(d), np.eye(d))
    return lambda: model.ssm.smooth().smoothed_state_cov


def local_level(values):
    return lambda: UnobservedComponents(values, "llevel").fit(disp=False).bse
