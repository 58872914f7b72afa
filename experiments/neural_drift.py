"""Learn a double well's drift with a network, from noisy observations at irregular times.

python -m experiments.neural_drift
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

import torch_pathint as tp


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--observations", type=int, default=600)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/neural_drift"))
    args = parser.parse_args(arguments)

    torch.manual_seed(0)
    times = torch.empty(args.observations).double().exponential_(4).cumsum(0)
    start = torch.ones(1, dtype=torch.float64, device=args.device)
    truth = tp.systems.double_well(2.0, 2.0, diffusion=0.9, start=start, t_span=(0, times[-1]))
    path = tp.simulate(truth, 1, dt=0.01, times=times).paths[:, 0]
    seen = tp.Observations(times, path + 0.2 * torch.randn_like(path), std=0.2)

    network = tp.nn.MLPDrift(1, hidden=(24,)).to(start)
    problem = truth.replace(drift=network, observations=seen)

    def log_prior():
        return -sum(weight.square().sum() for weight in network.parameters()) / 18

    print(tp.fit(problem, method=tp.Grid(box=(-2.6, 2.6)), log_prior=log_prior, log_dir=args.out))
    print(f"The true drift has log Z = {tp.solve(truth.replace(observations=seen)).log_z:.7g}")

    with torch.no_grad():
        wanted = truth.drift(0, path)
        error = (network(times[0], path) - wanted).square().sum() / wanted.square().sum()
        print(f"squared error of the drift along the path = {error:.1%}")
        x = torch.linspace(-1.7, 1.7, 100).to(start)[:, None]
        curves = {"true": truth.drift(0, x), "learned": network(times[0], x)}
    figure = Figure(figsize=(11, 3.5), layout="constrained")
    data, drifts = figure.subplots(1, 2, width_ratios=(2, 1))
    data.plot(times, seen.values.cpu(), ".", markersize=3)
    for name, values in curves.items():
        drifts.plot(x.cpu(), values.cpu(), label=name)
    data.set(xlabel="t", ylabel="y")
    drifts.set(xlabel="x", ylabel="drift")
    drifts.legend()
    figure.savefig(args.out / "neural_drift.png")


if __name__ == "__main__":
    main()
