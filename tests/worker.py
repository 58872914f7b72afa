"""What each process of `test_distributed` runs. It saves its results by its rank."""

import os
import signal
import sys
from pathlib import Path

import known
import known_control
import torch

import torch_pathint as tp
from torch_pathint.reporting import checkpoints

RANK = int(os.environ.get("RANK", 0))
SHARED = {"distributed": True, "seed": 0}


class Sparse(torch.nn.Module):
    """Only the second process uses `rare`."""

    def __init__(self):
        super().__init__()
        self.usual, self.rare = (torch.nn.Parameter(torch.zeros(())) for _ in range(2))

    def forward(self, t, x):
        return self.usual * x + (self.rare if RANK else 0)


def solves(folder):
    start = known.vector(-1.0).requires_grad_()
    post = tp.solve(known.b().replace(start=start), tp.Particles(), tol=0.02, **SHARED)
    slope = torch.autograd.grad(post.log_z, start)[0]
    found = {"B": (post.log_z.detach(), post.log_z_error, slope, post.mean.detach())}

    fixed = {"dt": 0.1, "scheme": "euler", "distributed": True}
    posts = [tp.solve(known.a(), tp.Particles(600, None), seed=k, **fixed) for k in range(100)]
    runs = [tp.simulate(known.a(), 600, seed=k, **fixed) for k in range(100)]
    for name, results in (("solve", posts), ("simulate", runs)):
        found[name] = torch.tensor([(one.log_z, one.log_z_error) for one in results])
    found["paths"], found["n"] = runs[0].paths, posts[0].method.n

    method = tp.PathMCMC(chains=16, observables={"end": lambda x: x[-1, :, 0]})
    post = tp.solve(known.a(), method, times=[1], tol=0.03, **fixed)
    found["chains"] = post.mean, post.mean_error, post.std, post.draws, post.observables["end"].mean

    def flawed(t, x):
        return x.sum(-1) * (torch.nan if RANK and len(x) == 5 else 1)

    found["errors"] = []
    for problem in (known.b().replace(potential=flawed), known.a(x0=RANK + 1.0)):
        try:
            tp.solve(problem, tp.Particles(10, None), **fixed)
        except ValueError as error:
            found["errors"].append(str(error))

    policy = Sparse()
    tp.train(
        known_control.a(), policy, 4, dt=0.25, warm_start=False, checkpoint_dir=folder, **SHARED
    )
    found["sparse"] = policy.rare.detach(), tp.load_policy(folder, Sparse()).rare.detach()
    return found


def long_jobs(folder, fatal=""):
    """With `fatal`, the second process is killed once that job has written two checkpoints."""
    calls = 0

    def watch(job, done):
        nonlocal calls
        path = folder / job / checkpoints.NAME
        if RANK and job == fatal and (calls := calls + 1) % 10 == 0 and path.exists():
            done(torch.load(path)) and os.kill(os.getpid(), signal.SIGKILL)

    def cost(t, x):
        watch("train", lambda stored: stored["step"] >= 40)
        return x**2 / 2

    def end(x):
        watch("chains", lambda stored: stored["sweeps"] >= 30)
        return x[-1]

    options = {"steps": 200, "check_every": 20, "dt": 0.05, "warm_start": False}
    places = {"checkpoint_dir": folder / "train", "log_dir": folder / "log"}
    policy = tp.train(known_control.a(state_cost=cost), **options, **places, **SHARED)
    tp.mcmc.run._SAVE_WORK = 0
    method = tp.PathMCMC(None, 16, 60, 20, {"end": end}, checkpoint_dir=folder / "chains")
    draws = tp.solve(known.a(), method, dt=0.1, **SHARED).draws
    return {"weights": policy.state_dict(), "draws": draws, "u": policy(0.0, known.vector(3.0))}


if __name__ == "__main__":
    job, folder, *rest = sys.argv[1:]
    torch.save(globals()[job](Path(folder), *rest), Path(folder, f"{RANK}.pt"))
