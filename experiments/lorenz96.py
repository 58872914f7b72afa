"""Track the 40 chaotic variables of Lorenz-96 with an ensemble, and plot the errors.

All are observed every 0.05 with unit variance. The truth has no noise, and takes RK4 steps.

python -m experiments.lorenz96
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

import torch_pathint as tp

DT = 0.05
DRIFT = tp.systems.lorenz96().drift


def step(t, x):
    a = DRIFT(t, x)
    b = DRIFT(t, x + DT / 2 * a)
    c = DRIFT(t, x + DT / 2 * b)
    return x + DT / 6 * (a + 2 * b + 2 * c + DRIFT(t, x + DT * c))


def misses(method, seed, count=1000, device="cpu"):
    """The errors of the filter's and the smoother's means, each `(count, 40)`."""
    stream = torch.Generator().manual_seed(seed)
    noise = torch.randn(count + 2, 40, generator=stream, dtype=torch.float64).to(device)
    states = [8 + noise[-1]]
    for _ in range(200 + count):
        states.append(step(0, states[-1]))
    truth, times = torch.stack(states[201:]), DT * torch.arange(1, count + 1).double()
    seen = tp.Observations(times, truth + noise[:count], std=1.0)
    start, span = states[200] + noise[-2], (0, DT * count)
    problem = tp.Problem.from_step(step, 0.0, start, span, dt=DT, start_std=1.0, observations=seen)
    post = tp.solve(problem, method, times=times, seed=seed)
    return (post.filtered.mean - truth).cpu(), (post.mean - truth).cpu()


def errors(method, seed, count=1000, dropped=400, device="cpu"):
    """The mean over time of the root mean square over the variables."""
    found = misses(method, seed, count, device)
    return [float(miss[dropped:].square().mean(1).sqrt().mean()) for miss in found]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--members", type=int, default=40)
    parser.add_argument("--inflation", type=float)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/lorenz96"))
    args = parser.parse_args(arguments)

    method = tp.Ensemble(args.members, args.inflation)
    found = torch.tensor([errors(method, seed, device=args.device) for seed in range(args.seeds)])
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    axes = figure.subplots()
    first = misses(method, 0, device=args.device)
    for name, values, miss in zip(("filter", "smoother"), found.T, first, strict=True):
        print(f"{name}: RMSE {values.mean():.3f}, from {values.min():.3f} to {values.max():.3f}")
        axes.semilogy(DT * torch.arange(1, len(miss) + 1), miss.square().mean(1).sqrt(), label=name)
    axes.set(xlabel="t", ylabel="root mean square error")
    axes.legend()
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "lorenz96.png")


if __name__ == "__main__":
    main()
