"""Two slits: while the noise can still reach either, the best control aims between them.

The cost-to-go has one minimum until about one time unit before the slits, and two after that.

python -m experiments.delayed_choice
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

import torch_pathint as tp
from experiments import tasks


@torch.no_grad()
def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--width", type=float, default=0.15)
    parser.add_argument("--paths", type=int, default=2000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    args = parser.parse_args(arguments)

    task = tasks.slits(args.device, args.width)
    cost_to_go = tp.CostToGo(task)
    times = torch.linspace(0, 1.9, 191)
    outward = cost_to_go.control(times, [0.01])[:, 0].cpu() > 0
    print(f"the symmetry breaks at t = {times[outward][0]:.2f}; theory: {1 + args.width**2:.2f}")

    def hasty(t, x):
        return (1 - x) / (args.width**2 + 2 - t)

    results = {
        name: tp.evaluate(task, policy, args.paths, dt=0.002, seed=0)
        for name, policy in (("choose at once", hasty), ("delay the choice", cost_to_go.control))
    }
    for name, result in results.items():
        print(f"{name}: cost = {result.cost:.3f} +- {result.cost_error:.3f}")

    figure = Figure(figsize=(10, 4), layout="constrained")
    left, right = figure.subplots(1, 2)
    x = torch.linspace(-1.6, 1.6, 200)
    for t in (0.0, 1.0, 1.5, 1.8):
        left.plot(x, cost_to_go(t, x[:, None]).cpu(), label=f"t = {t}")
    left.set(xlabel="x", ylabel="J(t, x)")
    left.legend()
    right.plot(result.times, result.paths[:, :30, 0].cpu(), linewidth=0.6)
    right.set(xlabel="t", ylabel="x")
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "delayed_choice.png")


if __name__ == "__main__":
    main()
