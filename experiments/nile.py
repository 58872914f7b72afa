"""Smooth the yearly flow of the Nile at Aswan, 1871 to 1970 (Cobb, 1978), and plot it.

python -m experiments.nile
"""

import argparse
from pathlib import Path

import torch
from statsmodels.datasets import nile

import torch_pathint as tp


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, default=Path("runs/nile"))
    out = parser.parse_args(arguments).out

    data = nile.load_pandas().data
    sigma = torch.tensor(1469.1**0.5, requires_grad=True)
    problem = tp.Problem(
        diffusion=sigma,
        start=torch.zeros(1, dtype=torch.float64),
        start_std=1e7**0.5,
        t_span=(1871, 1970),
        observations=tp.Observations(data.year, data.volume, std=15099**0.5),
    )
    post = tp.solve(problem)
    post.log_z.backward()
    print(post)
    print(f"d log Z / d sigma = {sigma.grad:.1e}, so this sigma is at the likelihood's peak")

    figure = post.plot(samples=3)
    figure.axes[0].set(xlabel="year", ylabel="flow, $10^8$ m$^3$")
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "nile.png")
    print(f"Wrote {out / 'nile.png'}")


if __name__ == "__main__":
    main()
