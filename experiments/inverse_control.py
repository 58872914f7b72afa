"""Learn a cost from demonstrations, by differentiating through `CostToGo`.

An optimal path has the density exp((J(t0, x0) - its state cost) / lambda) against an uncontrolled
one. So the likeliest cost minimises the demonstrations' mean state cost, less J.

python -m experiments.inverse_control
"""

import argparse

import torch
from torch.utils.tensorboard import SummaryWriter

import torch_pathint as tp


def task_for(cost, device):
    start = torch.tensor([-1.0], dtype=torch.float64, device=device)
    return tp.ControlProblem(
        lambda t, x: x - x**3, 0.7, state_cost=cost, start=start, t_span=(0, 3)
    )


class Bowl(torch.nn.Module):
    def __init__(self, weight, goal):
        super().__init__()
        self.log_weight = torch.nn.Parameter(torch.tensor(weight, dtype=torch.float64).log())
        self.goal = torch.nn.Parameter(torch.tensor(goal, dtype=torch.float64))

    def forward(self, t, x):
        return self.log_weight.exp() * (x[..., 0] - self.goal) ** 2


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--weight", type=float, default=2.0)
    parser.add_argument("--goal", type=float, default=0.5)
    parser.add_argument("--demonstrations", type=int, default=500)
    parser.add_argument("--steps", type=int, default=150)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", default="runs/inverse_control")
    args = parser.parse_args(arguments)

    with torch.no_grad():
        expert = task_for(Bowl(args.weight, args.goal).to(args.device), args.device)
        control = tp.CostToGo(expert).control
        shown = tp.evaluate(expert, control, args.demonstrations, dt=0.005, seed=0)

    cost = Bowl(0.5, -0.5).to(args.device)
    task = task_for(cost, args.device)
    cost_to_go = tp.CostToGo(task)
    optimiser = torch.optim.Adam(cost_to_go.parameters(), 0.1, betas=(0.8, 0.9))
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(optimiser, args.steps)
    with SummaryWriter(args.out) as log:
        for step in range(args.steps):
            paid = torch.trapezoid(cost(None, shown.paths).mean(1), shown.times.to(args.device))
            loss = paid - cost_to_go(0.0, task.start)
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()
            schedule.step()
            found = {"loss": loss, "weight": cost.log_weight.exp(), "goal": cost.goal}
            for name, value in found.items():
                log.add_scalar(name, value.item(), step)
    print(f"weight = {cost.log_weight.exp().item():.3f} (true {args.weight})")
    print(f"goal = {cost.goal.item():.3f} (true {args.goal})")


if __name__ == "__main__":
    main()
