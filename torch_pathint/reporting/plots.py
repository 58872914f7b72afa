"""Plots of arrays."""

from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from matplotlib.figure import Figure


def plot_bands(
    times: np.ndarray,
    mean: np.ndarray,
    std: np.ndarray,
    paths: np.ndarray | None,
    points: tuple[np.ndarray, np.ndarray] | None,
    densities: list[tuple[np.ndarray, np.ndarray]],
) -> "Figure":
    """One panel per coordinate of `mean` and `std` `(K, d)`, `paths` `(K, n, d)` and `points`.

    `densities`, if any, holds each coordinate's axis `(G,)` and values `(K, G)`.
    """
    from matplotlib import pyplot  # takes most of a second, so only those who plot pay

    order, d = times.argsort(), mean.shape[-1]
    times, mean, std = times[order], mean[order], std[order]
    figure, axes = pyplot.subplots(
        d, sharex=True, squeeze=False, figsize=(8, 1.6 + 2 * d), layout="constrained"
    )
    for i, panel in enumerate(axes[:, 0]):
        low, high = mean[:, i] - 2 * std[:, i], mean[:, i] + 2 * std[:, i]
        panel.fill_between(times, low, high, color="C0", alpha=0.2, linewidth=0, label="2 sd")
        if paths is not None:
            panel.plot(times, paths[order, :, i], color="C0", alpha=0.35, linewidth=0.6)
        panel.plot(times, mean[:, i], color="C0", linewidth=2, label="mean")
        if points is not None:
            panel.plot(points[0], points[1][:, i], "k.", markersize=4, label="observed")
        if densities:
            (axis, density), limits = densities[i], panel.get_ylim()
            shade = (density / density.max(1, keepdims=True))[order].T
            panel.pcolormesh(times, axis, shade, cmap="Greys", vmax=2, shading="gouraud", zorder=0)
            panel.set_ylim(limits)
        panel.set_ylabel(f"x[{i}]" if d > 1 else "x")
    axes[0, 0].legend()
    axes[-1, 0].set_xlabel("t")
    return figure


def plot_paths(times: np.ndarray, series: dict[str, np.ndarray]) -> "Figure":
    """A column for each named array `(K, n, d)`, with a panel for its first four coordinates."""
    from matplotlib.figure import Figure

    rows = min(4, max(values.shape[-1] for values in series.values()))
    figure = Figure(figsize=(4.5 * len(series), 0.8 + 1.6 * rows), layout="constrained")
    for column, (name, values) in zip(
        figure.subfigures(1, len(series), squeeze=False)[0], series.items(), strict=True
    ):
        axes = column.subplots(min(4, values.shape[-1]), sharex=True, squeeze=False)[:, 0]
        for i, panel in enumerate(axes):
            panel.plot(times[: len(values)], values[..., i], color="C0", alpha=0.4, linewidth=0.7)
            panel.set_ylabel(f"{name}[{i}]")
        axes[-1].set_xlabel("t")
    return figure
