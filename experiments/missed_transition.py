"""An observed double well, in which the extended Kalman smoother misses two transitions.

python -m experiments.missed_transition
"""

import argparse
import time
from pathlib import Path

import torch
from matplotlib.figure import Figure

import torch_pathint as tp
from experiments.benchmarks.timing import table

MEASURED = [1.1, 0.8, 1.2, -0.7, -1.1, -0.9, -1.2, 0.9]
METHODS = (
    tp.Grid(),
    tp.Kalman(),
    tp.MomentClosure(),
    tp.MomentClosure(2),
    tp.MeanField(),
    tp.Particles(),
)


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tol", type=float, default=0.01)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/missed_transition"))
    args = parser.parse_args(arguments)

    seen, times = tp.Observations(range(1, 9), MEASURED, std=0.2), torch.linspace(0, 8, 81)
    start = torch.ones(1, dtype=torch.float64, device=args.device)
    problem = tp.systems.double_well(4.0, 4.0, start=start, t_span=(0, 8), observations=seen)
    figure, rows = Figure(figsize=(12, 6), layout="constrained"), []
    exact = tp.solve(problem, tp.Grid(), times=times, tol=1e-4).mean[:, 0].cpu()
    for method, axes in zip(METHODS, figure.subplots(2, 3, sharey=True).flat, strict=True):
        begin = time.perf_counter()
        post = tp.solve(problem, method, times=times, tol=args.tol, seed=0)
        mean, std = post.mean[:, 0].cpu(), post.std[:, 0].cpu()
        miss, seconds = (mean - exact).square().mean().sqrt(), time.perf_counter() - begin
        rows.append([f"`{method}`", f"{miss:.3f}", f"{post.log_z:.2f}", f"{seconds:.1f}"])
        axes.fill_between(times, mean - 2 * std, mean + 2 * std, alpha=0.3)
        axes.plot(times, mean, "-", times, exact, "k:", seen.times, MEASURED, "o")
        axes.set(title=str(method), xlabel="t")
    table(["method", "RMS error of the mean", "log Z", "seconds"], rows)
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "missed_transition.png")


if __name__ == "__main__":
    main()
