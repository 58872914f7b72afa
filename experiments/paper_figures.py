"""Redraw figures 1 and 2 of Wiegerinck and Kappen, and log them to TensorBoard.

python -m experiments.paper_figures && tensorboard --logdir runs
"""

import argparse
from pathlib import Path

import torch
from matplotlib import pyplot
from torch.utils.tensorboard import SummaryWriter

import torch_pathint as tp


def figure_1(device):
    """Optimal paths from several starts; and from x = 3, with their width and some survivors."""
    figure, axes = pyplot.subplots(2, 2, figsize=(9, 7), sharex=True, layout="constrained")
    for (top, bottom), nu, n in zip(axes.T, (1, 5), (500, 200), strict=True):
        family = tp.systems.harmonic(nu=nu, start=torch.linspace(-3, 3, 13)[:, None]).to(device)
        post = tp.solve(family, tp.Gaussian(solver="shooting"))
        top.plot(post.times, post.mode.x[..., 0].cpu(), "k", linewidth=1)
        top.set(title=rf"$\alpha\nu$ = {nu}", ylabel="x")

        run = tp.simulate(
            tp.systems.harmonic(nu=nu).to(device), n, dt=0.01, annihilate=True, seed=1
        )
        bottom.plot(run.times, run.paths[:, run.log_weights[-1] == 0, 0].cpu(), "C0", linewidth=0.6)
        mode, width = post.mode.x[:, -1, 0].cpu(), post.std[:, -1, 0].cpu()
        bottom.plot(post.times, mode, "k", linewidth=2.5)
        bottom.plot(post.times, torch.stack([mode - width, mode + width], 1), "k--", linewidth=2.5)
        bottom.set(title=rf"$\nu$ = {nu}: the survivors of {n}", xlabel="t", ylabel="x")
    return figure


def figure_2(particles, writer, device):
    """The surviving fraction against the noise: two estimates, and annihilated particles."""
    levels, rows = torch.linspace(0.1, 5, 11).tolist(), []
    for step, nu in enumerate(levels):
        problem = tp.systems.harmonic(nu=nu).to(device)
        run = tp.simulate(problem, particles, dt=0.001, times=[1], annihilate=True, seed=step)
        log_z = {name: tp.solve(problem, tp.Gaussian(name)).log_z for name in ("mode", "corrected")}
        log_z["simulated"] = run.log_z
        rows.append(torch.stack(list(log_z.values())).exp().cpu())
        writer.add_scalar("nu", nu, step)
        for name, value in log_z.items():
            writer.add_scalar(f"log_z/{name}", value, step)
        listed = ", ".join(f"{name} {value:.3f}" for name, value in log_z.items())
        how = " (compiled)" if run.compiled else ""
        print(f"nu = {nu:4.2f}   log Z: {listed} +- {run.log_z_error:.3f}{how}")
    figure, axes = pyplot.subplots(figsize=(6, 4), layout="constrained")
    for z, style, name in zip(torch.stack(rows).T, ("k--", "k-", "C0*"), log_z, strict=True):
        axes.plot(levels, z, style, label=name)
    axes.set(xlabel=r"$\nu$", ylabel="Z")
    axes.legend()
    return figure


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/paper"))
    parser.add_argument("--particles", type=int, default=100_000)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    with SummaryWriter(args.out) as writer:
        figures = {
            "figure_1": figure_1(args.device),
            "figure_2": figure_2(args.particles, writer, args.device),
        }
        for name, figure in figures.items():
            figure.savefig(args.out / f"{name}.png")
            writer.add_figure(name, figure)
    print(f"Wrote figure_1.png, figure_2.png and TensorBoard events to {args.out}")


if __name__ == "__main__":
    main()
