"""Train a controller with the default policy and settings, and measure it.

python -m experiments.control pendulum --mppi
tensorboard --logdir runs
"""

import argparse
import time
from pathlib import Path

import torch

import torch_pathint as tp
from experiments import tasks

KNOWN = {
    "linear_quadratic": tasks.LinearQuadratic,
    "wells": tasks.Wells,
    "rotated_wells": lambda device: tasks.Wells(device, seed=0),
}
OTHERS = {"pendulum": tasks.pendulum, "cart_pole": tasks.cart_pole, "slits": tasks.slits}


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("task", choices=[*KNOWN, *OTHERS])
    parser.add_argument("--steps", type=int)
    parser.add_argument("--loss")
    parser.add_argument("--dt", type=float)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--paths", type=int, default=4000, help="for the measurements")
    parser.add_argument("--mppi", action="store_true", help="measure MPPI on the same task")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs"))
    parser.add_argument("--checkpoint-dir", type=Path)
    args = parser.parse_args(arguments)

    known = KNOWN[args.task](args.device) if args.task in KNOWN else None
    task = known.task if known else OTHERS[args.task](args.device)
    begin = time.perf_counter()
    policy = tp.train(
        task,
        steps=args.steps,
        loss=args.loss,
        dt=args.dt,
        seed=args.seed,
        log_dir=args.out / f"{args.task}-{args.seed}",
        checkpoint_dir=args.checkpoint_dir,
    )
    print(f"trained in {time.perf_counter() - begin:.1f} s")
    with torch.no_grad():
        result = tp.evaluate(task, policy, args.paths, dt=args.dt, seed=1)
    gap = tp.optimality_gap(task, policy, args.paths, dt=args.dt, seed=1)
    print(f"cost = {result.cost:.4f} +- {result.cost_error:.4f}")
    print(f"gap = {gap.gap:.4f} +- {gap.error:.4f}, from an effective {gap.ess:.0%} of the paths")
    if known:
        print(f"optimum = {known.optimum}")
        print(f"squared control error = {tasks.control_error(known)(policy):.3%}")
    if isinstance(known, tasks.Wells):
        shares = (known.inward(result.paths[-1]) > 0).float().mean(0)
        print(f"the right-hand wells take {shares.min():.1%} to {shares.max():.1%} of the paths")
    if args.mppi:
        controller = tp.MPPI(task, horizon=1.5, dt=args.dt or 0.05, seed=args.seed)
        result = tp.evaluate(task, controller, min(64, args.paths), seed=1)
        print(f"MPPI: cost = {result.cost:.4f} +- {result.cost_error:.4f}")


if __name__ == "__main__":
    main()
