"""Simulate many particles of a standard system, and report the speed and the peak memory.

python -m experiments.large_simulation --device cuda --particles 10000000
"""

import argparse
import resource
import sys
import time

import torch

import torch_pathint as tp

SYSTEMS = ("harmonic", "double_well", "pendulum", "lorenz63", "lorenz96", "phi4")


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--system", choices=SYSTEMS, default="harmonic")
    parser.add_argument("--device", type=torch.device, default="cpu")
    parser.add_argument("--particles", type=int, default=1_000_000)
    parser.add_argument("--steps", type=int, default=10_000)
    args = parser.parse_args(arguments)

    problem = getattr(tp.systems, args.system)().to(args.device)
    t0, tf = problem.t_span
    begin = time.perf_counter()
    run = tp.simulate(problem, args.particles, dt=(tf - t0) / args.steps, times=[tf], seed=0)
    print(f"log Z = {run.log_z:.5f} +- {run.log_z_error:.5f}")  # waits for the device
    seconds = time.perf_counter() - begin
    each = 1e9 * seconds / (args.particles * args.steps)
    how = "with compilation" if run.compiled else "not compiled"
    print(f"{seconds:.1f} s, {each:.2f} ns per particle-step, {how}")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    print(f"Peak memory of the process: {peak / 1e9:.2f} GB")
    if args.device.type == "cuda":
        print(f"Peak GPU memory: {torch.cuda.max_memory_allocated(args.device) / 1e9:.2f} GB")


if __name__ == "__main__":
    main()
