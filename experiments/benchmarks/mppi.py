"""MPPI against pytorch_mppi on Gymnasium's Pendulum-v1: the time of a command, and the return.

python -m experiments.benchmarks.mppi
"""

import argparse
import math

import gymnasium
import pytorch_mppi
import torch

import torch_pathint as tp
from experiments import tasks
from experiments.benchmarks.timing import race, table

STEPS, CALLS = 40, 50


def dynamics(state, action):
    angle, speed = state.unbind(-1)
    speed = (speed + (15 * angle.sin() + 3 * action[:, 0]) * 0.05).clamp(-8, 8)
    return torch.stack([angle + speed * 0.05, speed], -1)


def running_cost(state, action):
    angle, speed = state.unbind(-1)
    return (
        ((angle + math.pi) % (2 * math.pi) - math.pi) ** 2
        + 0.1 * speed**2
        + 1e-3 * action[:, 0] ** 2
    )


def ours(samples, variance=1.0):
    return tp.MPPI.from_dynamics(
        dynamics, running_cost, variance, samples, STEPS, control_bounds=(-2, 2)
    )


def ours_on_the_task(samples, variance=1.0):
    """The same pendulum as a `ControlProblem`, with Heun's scheme."""

    def cost(t, x):
        return running_cost(x.reshape(-1, 2), x.new_zeros(1, 1)).view(x.shape[:-1]) / 0.05

    task = tasks.pendulum().replace(state_cost=cost, temperature=1.0, control_cost=20 / variance)
    return tp.MPPI(task, samples, horizon=STEPS * 0.05, dt=0.05)


def peer(samples, variance=1.0, compiled=False):
    controller = pytorch_mppi.MPPI(
        dynamics, running_cost, 2, torch.tensor(variance), samples, STEPS, u_max=torch.tensor(2.0)
    )
    if compiled:
        controller.compile()
    return controller


def episode(controller, seed):
    world = gymnasium.make("Pendulum-v1")
    world.reset(seed=seed)
    total, over = 0.0, False
    while not over:
        action = controller.command(world.unwrapped.state)
        _, reward, _, over, _ = world.step(action.numpy())
        total += reward
    return total


def speeds():
    state, rows = torch.tensor([3.0, 0.0]), []
    for samples in (1024, 16384):
        controllers = {
            "`MPPI.from_dynamics`": ours(samples),
            "`MPPI(task)`": ours_on_the_task(samples),
            "pytorch_mppi": peer(samples),
            "pytorch_mppi, compiled": peer(samples, compiled=True),
        }
        found = race(
            {
                name: lambda c=controller: [c.command(state) for _ in range(CALLS)]
                for name, controller in controllers.items()
            }
        )
        best = min(warm for name, (_, warm, _) in found.items() if "pytorch" in name)
        for name, (first, warm, _) in found.items():
            rows.append(
                [samples, name, f"{1e3 * warm / CALLS:.2f}", f"{first:.1f}", f"{best / warm:.1f}"]
            )
    table(["samples", "", "ms per command", "first calls, s", "speed-up"], rows)


def returns(seeds, samples):
    rows = []
    for variance in (1.0, 4.0, 10.0):
        totals = []
        for build in (ours, ours_on_the_task, peer):
            torch.manual_seed(0)
            totals.append([episode(build(samples, variance), seed) for seed in range(seeds)])
        totals = torch.tensor(totals)
        errors = (totals - totals[-1]).std(1) / seeds**0.5
        cells = [
            f"{mean:.1f} ± {error:.1f}" for mean, error in zip(totals.mean(1), errors, strict=True)
        ]
        rows.append([variance, *cells[:2], f"{totals[-1].mean():.1f}"])
    table(["noise variance", "`MPPI.from_dynamics`", "`MPPI(task)`", "pytorch_mppi"], rows)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--samples", type=int, default=1024)
    args = parser.parse_args()
    speeds()
    returns(args.seeds, args.samples)
