"""Every feature, small and large, with and without gradients, on models that were not tuned to.

The drift is a random network with 32 hidden units. Each row has a process of its own, in which
our first call and its growth of the peak memory are measured before any peer is loaded.

python -m experiments.benchmarks.features
python -m experiments.benchmarks.features --only simulate --device cuda
"""

import argparse
import multiprocessing
import resource
import time
import warnings
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch

import torch_pathint as tp
from experiments.benchmarks.timing import race, table


class Jobs:
    """Each method returns our job, and the name and arguments of its peer in `peers`, if any."""

    def __init__(self, d, dtype, gradient, device):
        torch.manual_seed(0)
        self.rng, self.d, self.gradient = np.random.default_rng(0), d, gradient
        self.start = torch.zeros(d, dtype=getattr(torch, dtype), device=device)
        sizes = (d, 32), (32, d)
        self.weights = [(torch.randn(s) / s[0] ** 0.5).to(self.start) for s in sizes]
        self.given = [weight.requires_grad_(gradient) for weight in self.weights], gradient

    def network(self, t, x):
        return (x @ self.weights[0].to(x)).tanh() @ self.weights[1].to(x) - x

    def value(self, make):
        def run():
            found = make().sum()
            return float(
                torch.autograd.grad(found, self.weights)[0].sum() if self.gradient else found
            )

        return run

    def watched(self, gap, values, **noise):
        seen = tp.Observations(gap * np.arange(1, len(values) + 1), values, **noise or {"std": 1})
        return tp.Problem(self.network, 1.0, self.start, (0, seen.times[-1]), observations=seen)

    def counted(self, count):
        def poisson(t, x, y):
            return y[..., 0] * x[..., 0] - x[..., 0].exp()

        return self.watched(0.2, self.rng.poisson(1.5, count), log_likelihood=poisson)

    def task(self, **rest):
        cost = {"state_cost": lambda t, x: (x * x).mean(-1)}
        return tp.ControlProblem(**cost, **rest, start=self.start, t_span=(0, 1))

    def simulate(self, n, steps, compile=None):
        problem = self.task().problem.replace(drift=self.network, diffusion=1.0)
        options = {"dt": 1 / steps, "times": [1], "scheme": "euler", "compile": compile}
        run = self.value(lambda: tp.simulate(problem, n, **options).log_z)
        return run, "paths", *self.given, n, steps

    def evaluate(self, n, steps, compile=None):
        task = self.task()
        options = {"dt": 1 / steps, "times": [1], "scheme": "euler", "compile": compile}
        run = self.value(lambda: tp.evaluate(task, self.network, n, **options).cost)
        return run, "paths", *self.given, n, steps, True

    def Particles(self, n, observations):
        problem, method = self.counted(observations), tp.Particles(n, guide=None)
        run = self.value(lambda: tp.solve(problem, method, dt=0.02, scheme="euler").log_z)
        return run, "bootstrap", *self.given, n, problem.observations.values.numpy()

    def extended_Kalman(self, observations):
        problem = self.watched(0.1, values := self.rng.normal(size=(observations, self.d)))
        run = self.value(lambda: tp.solve(problem, tp.Kalman(), dt=0.1, scheme="euler").log_z)
        return run, "extended", *self.given, values

    def Ensemble(self, n, observations):
        problem = self.watched(0.1, values := self.rng.normal(size=(observations, self.d)))
        options = {"dt": 0.02, "scheme": "euler", "times": problem.t_span[1]}
        run = self.value(lambda: tp.solve(problem, tp.Ensemble(n, 1.02), **options).filtered.mean)
        return run, "ensemble", *self.given, n, values

    def Kalman_smoother(self, observations):
        values = self.rng.normal(size=(observations, self.d))
        values[self.rng.random(values.shape) < 0.05] = np.nan
        rest = {
            "start_std": 1.0,
            "observations": tp.Observations(range(observations), values, std=1),
        }
        step, span = lambda t, x: 0.9 * x.roll(1, -1), (0, observations - 1)
        problem = tp.Problem.from_step(step, 1.0, self.start, span, **rest)
        return self.value(lambda: (post := tp.solve(problem)).mean + post.std), "smoother", values

    def fit(self, observations):
        values = self.rng.normal(size=observations).cumsum() + 2 * self.rng.normal(
            size=observations
        )

        def build(level, error):
            seen = tp.Observations(np.arange(observations), values, std=error)
            return tp.Problem(None, level, self.start, start_std=1e3, observations=seen)

        guess = {"level": 3.0, "error": 3.0}
        return lambda: tp.fit(build, guess, positive=guess), "local_level", values

    def solve(self, method, observations):
        problem, method = self.counted(observations), method and getattr(tp, method)()
        return (self.value(lambda: tp.solve(problem, method, seed=0).log_z),)

    def MeanField(self, observations):
        problem = self.watched(0.5, self.rng.normal(size=(observations, self.d)))
        return (self.value(lambda: tp.solve(problem, tp.MeanField()).log_z),)

    def PathMCMC(self, observations):
        problem = self.counted(observations)
        return (lambda: tp.solve(problem, tp.PathMCMC(), dt=0.05, tol=0.03, seed=0),)

    def OnlineFilter(self, updates):
        problem, values = self.watched(1, [0]).replace(observations=None), np.zeros(self.d)

        def run():
            online = tp.OnlineFilter(problem, std=2.0, seed=0)
            return [float(online.update(0.1 * k + 0.1, values).log_z) for k in range(updates)]

        return (run,)

    def CostToGo(self, states):
        cost, x = tp.CostToGo(self.task(drift=self.network), seed=0), torch.randn(states, self.d)
        return (self.value(lambda: cost.control(0.0, x.to(self.start))),)

    def train(self, steps):
        return (lambda: tp.train(self.task(drift=self.network), steps=steps, seed=0),)

    def MPPI(self, samples):
        controller = tp.MPPI(self.task(drift=self.network), samples, 1.0, 0.05)
        return (self.value(lambda: controller.command(self.start)),)


BOTH, PLAIN = (False, True), (False,)
ROWS = [
    ("simulate", 2, "float32", BOTH, {"n": 100, "steps": 96}),
    ("simulate", 2, "float32", BOTH, {"n": 100, "steps": 96, "compile": True}),
    ("simulate", 10, "float64", BOTH, {"n": 10_000, "steps": 200}),
    ("simulate", 100, "float32", BOTH, {"n": 10_000, "steps": 100}),
    ("evaluate", 2, "float32", BOTH, {"n": 100, "steps": 96}),
    ("evaluate", 100, "float32", BOTH, {"n": 4000, "steps": 100}),
    ("evaluate", 100, "float32", BOTH, {"n": 4000, "steps": 100, "compile": True}),
    ("Particles", 2, "float32", BOTH, {"n": 1000, "observations": 10}),
    ("Particles", 10, "float64", BOTH, {"n": 10_000, "observations": 30}),
    ("Kalman_smoother", 2, "float64", PLAIN, {"observations": 100}),
    ("Kalman_smoother", 10, "float64", PLAIN, {"observations": 20_000}),
    ("extended_Kalman", 2, "float64", BOTH, {"observations": 100}),
    ("extended_Kalman", 10, "float64", BOTH, {"observations": 2000}),
    ("extended_Kalman", 100, "float64", BOTH, {"observations": 500}),
    ("Ensemble", 10, "float64", PLAIN, {"n": 20, "observations": 20}),
    ("Ensemble", 1000, "float64", BOTH, {"n": 100, "observations": 100}),
    ("fit", 1, "float64", PLAIN, {"observations": 100}),
    ("fit", 1, "float64", PLAIN, {"observations": 100_000}),
    *(
        ("solve", d, "float64", BOTH, {"method": method, "observations": count})
        for method, d, count in [
            (None, 1, 10),
            (None, 2, 10),
            (None, 10, 10),
            ("Gaussian", 2, 10),
            ("Gaussian", 10, 100),
            ("MomentClosure", 2, 10),
            ("MomentClosure", 10, 30),
        ]
    ),
    *(("MeanField", d, "float64", PLAIN, {"observations": 5}) for d in (1, 2)),
    *(("PathMCMC", d, "float32", PLAIN, {"observations": 10}) for d in (2, 10)),
    *(("OnlineFilter", d, "float32", PLAIN, {"updates": 20}) for d in (2, 10)),
    *(("CostToGo", d, "float64", BOTH, {"states": 10}) for d in (1, 10)),
    *(("train", d, "float32", PLAIN, {"steps": 100}) for d in (2, 100)),
    ("MPPI", 2, "float32", PLAIN, {"samples": 256}),
    ("MPPI", 10, "float32", PLAIN, {"samples": 8192}),
]


def measure(name, d, dtype, gradient, sizes, device):
    warnings.simplefilter("ignore")
    run, *peer = getattr(Jobs(d, dtype, gradient, device), name)(**sizes)
    before, begin = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    run()
    first = time.perf_counter() - begin
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1000
    contenders = {"ours": run}
    if peer:
        from experiments.benchmarks import peers

        peers.jax.config.update("jax_default_device", peers.jax.devices(device)[0])
        contenders["peer"] = getattr(peers, peer[0])(*peer[1:])
    found = race(contenders, rounds=2 if peer else int(first < 3))
    cells = [f"{1e3 * (own := found['ours'][1]):,.1f}", f"{first:.2f}", f"{grown:,.0f}"]
    if not peer:
        return [*cells, "", "", ""]
    return [
        *cells,
        f"{1e3 * found['peer'][1]:,.1f}",
        f"{found['peer'][0]:.2f}",
        f"{found['peer'][1] / own:.2f}",
    ]


def rows(args):
    for name, d, dtype, gradients, sizes in ROWS:
        for gradient in gradients if not args.only or name in args.only else ():
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
                cells = pool.submit(measure, name, d, dtype, gradient, sizes, args.device).result()
            shown = ", ".join(f"{key}={value}" for key, value in {"d": d, **sizes}.items())
            yield [name.replace("_", " ") + ", gradient" * gradient, shown, dtype[-2:], *cells]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", nargs="*", choices=sorted({row[0] for row in ROWS}))
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    header = ["job", "size", "bits", "ms", "first, s", "MB", "peer, ms", "first, s", "ratio"]
    table(header, rows(parser.parse_args()))
