"""How often the intervals of `fit` hold the truth, on simulated double-well series.

python -m experiments.coverage
"""

import argparse

import torch

import torch_pathint as tp
from experiments.benchmarks.timing import table

TRUTH = {"a": 2.0, "b": 2.0, "sigma": 0.9, "error": 0.2}


def well(a, b, sigma, device, **rest):
    start = torch.ones(1, dtype=torch.float64, device=device)
    return tp.systems.double_well(a, b, diffusion=sigma, start=start, **rest)


def fitted(times, values):
    def build(error, **rest):
        seen = tp.Observations(times, values, std=error)
        return well(**rest, device=values.device, t_span=(0, times[-1]), observations=seen)

    return tp.fit(
        build, {"a": 1.0, "b": 1.0, "sigma": 0.6, "error": 0.3}, positive=["b", "sigma", "error"]
    )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--series", type=int, default=100)
    parser.add_argument("--length", type=int, default=400, help="observations, 0.2 apart")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)

    times = 0.2 * torch.arange(1, args.length + 1, dtype=torch.float64)
    process = well(TRUTH["a"], TRUTH["b"], TRUTH["sigma"], args.device, t_span=(0, times[-1]))
    paths = tp.simulate(process, args.series, dt=0.005, times=times, seed=0).paths[..., 0]
    noise = torch.randn(paths.shape, generator=torch.Generator().manual_seed(0)).to(paths)
    fits = [fitted(times, values) for values in (paths + TRUTH["error"] * noise).T]
    rows = []
    for name, truth in TRUTH.items():
        low, high = torch.tensor([fit.interval()[name] for fit in fits]).T
        estimates, errors = torch.tensor([(fit.params[name], fit.stderr[name]) for fit in fits]).T
        figures = (f"{value:.3f}" for value in (estimates.mean(), estimates.std(), errors.mean()))
        rows.append([name, truth, *figures, int(((low < truth) & (truth < high)).sum())])
    table(["", "truth", "mean estimate", "its spread", "mean `stderr`", "covered"], rows)


if __name__ == "__main__":
    main()
