"""One process against two, each on one thread, for the same particles and chains.

python -m experiments.benchmarks.processes
"""

import os
import subprocess
import sys
import warnings

import torch

import torch_pathint as tp
from experiments.benchmarks.timing import race


def work():
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", tp.ReliabilityWarning)  # the chains are too short to converge
    seen = tp.Observations(range(1, 9), [1.1, 0.8, 1.2, 0.7, 1.1, 0.9, 1.2, 0.9], std=0.2)
    well = tp.systems.double_well(4.0, 4.0, start=[1.0], t_span=(0, 8), observations=seen)
    particles, chains = tp.Particles(1_000_000, guide=None), tp.PathMCMC(tp.mcmc.HMC(), 64, 20, 20)
    options = {"seed": 0, "times": [8], "compile": False, "distributed": True}
    found = race(
        {
            "particles": lambda: tp.solve(well, particles, dt=0.01, **options),
            "chains": lambda: tp.solve(tp.systems.phi4(), chains, dt=0.1, **options),
        },
        rounds=3,
    )
    if os.environ["RANK"] == "0":
        for name, (_, warm, post) in found.items():
            print(f"{os.environ['WORLD_SIZE']} x {name}: {warm:.2f} s; {post.headline()}")


if __name__ == "__main__":
    if "RANK" in os.environ:
        work()
    else:
        torchrun = [sys.executable, "-m", "torch.distributed.run", "--standalone"]
        for count in (1, 2):
            subprocess.run(
                [*torchrun, f"--nproc-per-node={count}", "-m", __spec__.name], check=True
            )
