"""Are the default's error bars true? Solve random problems whose answers are known.

A problem in d dimensions is a rotated product of d problems in one, each of which `Grid` solves on
400 points. Results are appended to a CSV file, so several processes can share the seeds.

python -m experiments.calibration --first 0 --count 200
"""

import argparse
import csv
import math
import time
import warnings
from pathlib import Path

import torch

import torch_pathint as tp


def random_problem(seed, device="cpu"):
    """The rotated problem, and its factors as a batch of one-dimensional problems."""
    generator = torch.Generator().manual_seed(seed)

    def uniform(low, high, *shape):
        shares = torch.rand(shape, generator=generator, dtype=torch.float64)
        return low + (high - low) * shares.to(device)

    d = round(math.exp(uniform(-0.3, math.log(20.4))))
    tf, kind = float(uniform(0.5, 3)), seed % 4
    linear, cubic, ripple = uniform(-1.5, 1, d), uniform(0, 1, d), uniform(-0.5, 0.5, d)
    sigma, start, centre = uniform(0.3, 1, d), uniform(-1, 1, d), uniform(-1, 1, d)
    weight, swell = uniform(0.1, 1.5, d), uniform(0, 0.3, d)
    times = uniform(0.1, 1, 5) * tf
    rotation = torch.linalg.qr(uniform(-1, 1, d, d)).Q

    # Each acts on the coordinates z of the factors, one by one.
    def drift(z):
        return linear * z - cubic * z**3 + ripple * (2 * z).sin()

    def noise(z):
        return sigma * (1 + swell * z.sin())

    def potential(z):
        return weight * (z - centre) ** 2

    def terminal(z):
        return weight * (z**2 - 1) ** 2

    plain = tp.Problem(lambda t, z: drift(z), sigma, start, (0, tf))
    truth = tp.simulate(plain, 1, dt=0.01, times=times, seed=seed).paths[:, 0]
    std = float(uniform(0.1, 0.8))
    measured = truth + std * torch.randn(truth.shape, generator=generator).to(device)
    counted = torch.poisson((1 + truth).exp().cpu(), generator)

    def counts(z, y):
        return y * (1 + z) - (1 + z).exp() - (y + 1).lgamma()

    def build(inward, outward, total, amplitude, start, shape):
        def likelihood(t, x, y):
            return total(counts(inward(x), y.reshape(-1)))

        weights = [
            {"potential": lambda t, x: total(potential(inward(x)))},
            {"terminal": lambda x: total(terminal(inward(x)))},
            {
                "observations": tp.Observations(
                    times,
                    measured.view(shape),
                    std=std,
                    operator=lambda t, x: inward(x).view(x.shape),
                )
            },
            {
                "observations": tp.Observations(
                    times, counted.view(shape), log_likelihood=likelihood
                )
            },
        ][kind]
        diffusion = (
            (lambda t, x: amplitude(noise(inward(x)))) if seed % 5 == 0 else amplitude(sigma)
        )
        return tp.Problem(
            lambda t, x: outward(drift(inward(x))), diffusion, start, (0, tf), **weights
        )

    whole = build(
        lambda x: x @ rotation,
        lambda z: z @ rotation.T,
        lambda z: z.sum(-1),
        lambda s: rotation * s[..., None, :],
        rotation @ start,
        (5, d),
    )
    factors = build(
        lambda x: x[..., 0],
        lambda z: z[..., None],
        lambda z: z,
        lambda s: s[..., None, None],
        start[:, None],
        (5, d, 1),
    )
    return whole, factors


def trial(seed, tol, device="cpu"):
    whole, factors = random_problem(seed, device)
    truth = tp.solve(factors, tp.Grid(points=400), tol=1e-5)
    begin = time.perf_counter()
    with warnings.catch_warnings(action="ignore", category=tp.ReliabilityWarning):
        post = tp.solve(whole, seed=seed, tol=tol, compile=False)
    error = math.hypot(post.log_z_error, truth.log_z_error.sum())
    return {
        "seed": seed,
        "dim": len(whole.start),
        "method": type(post.method).__name__,
        "error": float(post.log_z_error),
        "z": float(post.log_z - truth.log_z.sum()) / error,
        "reliable": int(post.reliable),
        "seconds": time.perf_counter() - begin,
    }


def summarise(path):
    rows = list(csv.reader(path.read_text().splitlines()))
    for method in ("", "Grid", "Particles"):
        chosen = [row for row in rows if method in row[2]]
        if chosen:
            errors, z, reliable, seconds = torch.tensor([[*map(float, r[3:])] for r in chosen]).T
            print(
                f"{method or 'All'}: {len(z)} problems, {(z.abs() <= 2).double().mean():.1%} "
                f"within 2 errors, {reliable.sum():.0f} reliable, the worst of those off by "
                f"{(z * reliable).abs().max():.1f} errors; largest error {errors.max():.2g}; "
                f"median {seconds.median():.1f} s, longest {seconds.max():.0f} s"
            )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first", type=int, default=0)
    parser.add_argument("--count", type=int, default=200)
    parser.add_argument("--tol", type=float, default=0.01)
    parser.add_argument("--out", type=Path, default=Path("runs/calibration.csv"))
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    args.out.parent.mkdir(parents=True, exist_ok=True)
    for seed in range(args.first, args.first + args.count):
        row = trial(seed, args.tol, args.device)
        print(row, flush=True)
        with args.out.open("a", newline="") as file:
            csv.writer(file).writerow(row.values())
    summarise(args.out)


if __name__ == "__main__":
    main()
