"""Fit, smooth and forecast the yearly flow of the Nile at Aswan, 1871 to 1970 (Cobb, 1978).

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
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args(arguments)
    out = args.out

    data = nile.load_pandas().data

    def build(level, error):
        seen = tp.Observations.from_frame(data, "year", std=error.sqrt())
        start = torch.zeros(1, dtype=torch.float64, device=args.device)
        return tp.Problem(None, level.sqrt(), start, start_std=1e7**0.5, observations=seen)

    fit = tp.fit(build, {"level": 1000.0, "error": 10_000.0}, positive=["level", "error"])
    print(fit)
    print("The published variances are 1469.18 and 15098.53")
    ahead = tp.predict(fit.problem, range(1970, 1991), seed=0).observed

    figure = tp.solve(fit.problem).plot(samples=3)
    figure.axes[0].fill_between(
        ahead.times, ahead.low[:, 0].cpu(), ahead.high[:, 0].cpu(), color="C1", alpha=0.3
    )
    figure.axes[0].set(xlabel="year", ylabel="flow, $10^8$ m$^3$")
    out.mkdir(parents=True, exist_ok=True)
    figure.savefig(out / "nile.png")
    print(f"Wrote {out / 'nile.png'}")


if __name__ == "__main__":
    main()
