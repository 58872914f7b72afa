"""The time to train a controller to a given error: each loss, and the usual one through torchsde.

The peer differentiates the cost through `torchsde.sdeint`, with the same network, batch, optimiser,
learning-rate schedule and weight averaging.

python -m experiments.benchmarks.training
"""

import argparse
import time

import torch
import torchsde

import torch_pathint as tp
from experiments import tasks
from experiments.benchmarks.timing import table

LOSSES = ("adjoint_matching", "relative_entropy", "log_variance", "cross_entropy")


class Controlled(torch.nn.Module):
    """The state, followed by the running cost."""

    noise_type, sde_type = "diagonal", "ito"

    def __init__(self, task, policy):
        super().__init__()
        self.task, self.policy = task, policy

    def f(self, t, y):
        x, task = y[:, :-1], self.task
        u = self.policy(t, x)
        rate = tasks.squares(u) / 2 + (task.state_cost(t, x) if task.state_cost else 0)
        return torch.cat([task.drift(t, x) + u, rate[:, None]], 1)

    def g(self, t, y):
        return torch.nn.functional.pad(torch.ones_like(y[:, 1:]), (0, 1))


def through_torchsde(task, error, seconds, lr, dt):
    """The least error that was reached within the time, and when."""
    policy = tp.train(task, steps=0, warm_start=False, seed=0).train()
    averaged = torch.optim.swa_utils.AveragedModel(
        policy, multi_avg_fn=torch.optim.swa_utils.get_ema_multi_avg_fn(0.98)
    )
    sde, optimiser = (
        Controlled(task, policy),
        torch.optim.Adam(policy.parameters(), betas=(0.9, 0.99)),
    )
    start = torch.nn.functional.pad(task.start, (0, 1)).expand(64, -1)
    spent, step, found = 0.0, 0, []
    while spent < seconds:
        begin, step = time.perf_counter(), step + 1
        end = torchsde.sdeint(sde, start, torch.tensor(task.t_span), method="euler", dt=dt)[-1]
        optimiser.zero_grad()
        (end[:, -1] + task.terminal_cost(end[:, :-1])).mean().backward()
        optimiser.param_groups[0]["lr"] = lr * min(1, step / 20) / (1 + step / 300)
        optimiser.step()
        averaged.update_parameters(policy)
        spent += time.perf_counter() - begin
        if step % 50 == 0 or spent >= seconds:
            found.append((error(averaged), spent))
    return min(found)


def timed(task, **options):
    begin = time.perf_counter()
    policy = tp.train(task, seed=0, **options)
    return policy, time.perf_counter() - begin


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=60, help="for each run of the peer")
    parser.add_argument("--steps", type=int, default=500, help="for each loss")
    args = parser.parse_args()
    races, losses = [], []
    for name, known in (("linear-quadratic", tasks.LinearQuadratic()), ("wells", tasks.Wells())):
        task, error = known.task, tasks.control_error(known)
        peers = [through_torchsde(task, error, args.seconds, lr, 0.02) for lr in (0.03, 0.01)]
        goal, peer_time = min(peers)
        for steps in (0, 25, 50, 100, 150, 200, 300, 500, 1000, 2000):
            policy, spent = timed(task, steps=steps)
            if error(policy) <= goal:
                break
        ours = [f"{error(policy):.2%}", f"{spent:.1f}", f"{peer_time / spent:.0f}"]
        races.append([name, f"{goal:.2%}", f"{peer_time:.0f}", *ours])
        runs = [timed(task, steps=args.steps, loss=loss, warm_start=False) for loss in LOSSES]
        losses.append([name, *(f"{error(policy):.2%} ({spent:.0f} s)" for policy, spent in runs)])
    table(
        ["", "torchsde's error", "its time, s", "`train`'s error", "its time, s", "speed-up"], races
    )
    table(["", *LOSSES], losses)


if __name__ == "__main__":
    main()
