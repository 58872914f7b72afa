"""A history in which a ring of phi^4 sites nucleates the other phase, and its space-time clusters.

At such weak noise one cluster spans nearly all sites, and the small ones lie on the domain walls.

python -m experiments.nucleation
"""

import argparse
from pathlib import Path

import torch
from matplotlib.figure import Figure

import torch_pathint as tp


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=16)
    parser.add_argument("--noise", type=float, default=0.3)
    parser.add_argument("--span", type=float, default=5.0)
    parser.add_argument("--draws", type=int, default=2000)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--out", type=Path, default=Path("runs/nucleation"))
    args = parser.parse_args(arguments)

    ring = tp.systems.phi4(
        (args.sites,),
        coupling=1.0,
        noise=args.noise,
        start=-torch.ones(args.sites, device=args.device),
        t_span=(0, args.span),
        event=tp.EndIn(lambda x: x.mean(-1) - 0.3),
    )
    method = tp.PathMCMC(
        [tp.mcmc.HMC(), tp.mcmc.Cluster()],
        chains=8,
        draws=args.draws,
        warmup=args.draws // 4,
        observables={"M": lambda x: x.mean((0, -1))},
        log_dir=args.out,
    )
    post = tp.solve(ring, method, dt=0.05, record=lambda t, x: x.mean(-1), seed=0)
    print(post)

    found = post.diagnostics
    path, labels = (found[name][:, 0].cpu() for name in ("last_paths", "clusters"))
    figure = Figure(figsize=(14, 4), layout="constrained")
    field, clusters, sizes = figure.subplots(1, 3)
    picture = {"origin": "lower", "aspect": "auto", "extent": (0, args.sites, 0, args.span)}
    figure.colorbar(field.imshow(path, cmap="RdBu_r", vmin=-1.6, vmax=1.6, **picture))
    clusters.imshow(labels * 7919 % 20, cmap="tab20", interpolation="nearest", **picture)
    field.set(title="one history", xlabel="site", ylabel="t")
    clusters.set(title="its clusters", xlabel="site")
    for name, unit in (("cluster_sizes", "sites"), ("cluster_lifetimes", "slices")):
        at_least = found[name].flip(0).cumsum(0).flip(0)[1:].cpu()
        at_least = at_least[at_least > 0]
        sizes.loglog(range(1, len(at_least) + 1), at_least / at_least[0], label=unit)
    sizes.set(title="clusters with at least so many")
    sizes.legend()
    figure.savefig(args.out / "nucleation.png")


if __name__ == "__main__":
    main()
