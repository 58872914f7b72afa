"""Alexander's two tables of correlation times, for local moves with and without clusters.

The slides leave out some settings. These use a = b = 1, periodic space and time, the observable
|M|, and in the second table 1% of the sites measured as -1 or 1 with variance 1/2. Run forwards,
this Euler step explodes at such strong noise, so the measure is not that of the process. Hence
time is periodic, and this script drives the kernels itself.

python -m experiments.correlation_times
"""

import argparse

import torch

import torch_pathint as tp
from experiments.benchmarks.timing import table
from torch_pathint.mcmc.action import Action
from torch_pathint.mcmc.kernel import State
from torch_pathint.mcmc.run import Run
from torch_pathint.mcmc.tally import Tally
from torch_pathint.model.model import Model

DT = 0.05
BY_NOISE = {1: (947, 775), 5: (180, 134), 15: (25, 8.8), 20: (19, 2.9), 25: (12, 1.4), 30: (9, 1.1)}
BY_SIZE = {
    (8, 32): (10.8, 1.7),
    (12, 72): (11.3, 1.6),
    (16, 128): (11.9, 1.5),
    (24, 288): (12.3, 1.7),
}


def start_run(side, slices, noise, measured, kernels, chains, warmup, device):
    stream, seen = torch.Generator(device).manual_seed(0), None
    if measured:
        luck = torch.rand(2, slices, side**2, generator=stream, device=device)
        values = torch.where(luck[0] < 0.01, (luck[1] - 0.5).sign(), torch.nan)
        seen = tp.Observations(DT * torch.arange(slices).double(), values, std=0.5**0.5)
    rest = {"t_span": (0, DT * (slices - 1)), "observations": seen}
    problem = tp.systems.phi4((side, side), 1.0, 1.0, noise=noise, **rest).to(device)
    action = Action(Model(problem), DT, periodic=True)
    x = torch.randn(slices, chains, side**2, generator=stream, device=device)
    tally = Tally(action, action.grid.times[:1], {"|M|": lambda x: x.mean((0, -1)).abs()})
    return Run([kernel.bind(action, stream, False) for kernel in kernels], State(x), tally, warmup)


@torch.no_grad()
def cells(published, side, slices, noise, measured, args):
    local = tp.mcmc.Metropolis()
    for kernels, theirs in zip(([local], [local, tp.mcmc.Cluster()]), published, strict=True):
        sweeps = round(args.length * min(max(theirs, 3), 40))
        chains = max(2, min(args.chains, 400_000 // (side**2 * slices)))
        run = start_run(
            side, slices, noise, measured, kernels, chains, max(100, sweeps // 4), args.device
        )
        found = run.complete(sweeps, 0, None).observables["|M|"]
        time = float(found.autocorrelation_time)
        error = time * (20 / found.ess) ** 0.5 / 1.4  # Sokal's, for a window of five times
        yield theirs
        yield (
            f"{time:.1f} ± {error:.1f}" if found.r_hat < 1.1 else f"over {time:.0f}, not converged"
        )


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--length", type=int, default=60, help="of a run, in published times")
    parser.add_argument("--chains", type=int, default=8)
    parser.add_argument("--noises", type=int, nargs="*", default=list(BY_NOISE), choices=BY_NOISE)
    parser.add_argument("--largest", type=int, default=24, help="side in the second table")
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    columns = ["local: slides", "here", "with clusters: slides", "here"]
    table(["D", *columns], [[d, *cells(BY_NOISE[d], 10, 100, d, False, args)] for d in args.noises])
    sizes = [size for size in BY_SIZE if size[0] <= args.largest]
    table(
        ["L", "T", *columns],
        [[*size, *cells(BY_SIZE[size], *size, 25, True, args)] for size in sizes],
    )


if __name__ == "__main__":
    main()
