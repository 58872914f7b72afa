"""What every method is given, and the one result that it returns."""

import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor

from torch_pathint.marginals import Marginals, Paths
from torch_pathint.model.model import Model
from torch_pathint.numerics.arrays import check_size, count
from torch_pathint.numerics.derivatives import autograd_available
from torch_pathint.numerics.processes import ALONE, Processes
from torch_pathint.reporting.plots import plot_bands

if TYPE_CHECKING:
    import xarray
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Settings:
    """The checked options of `solve`, as a method receives them."""

    dt: float | None
    scheme: str | None
    tol: float
    seed: int | None
    compile: bool | None
    progress: bool | None
    processes: Processes = ALONE
    slack: float = 0  # a Newton step whose squared length is below this ends a search for modes
    paths: bool = True  # false if only log Z need be accurate


class Method(ABC):
    """A way to solve problems. Each is a small frozen dataclass of options."""

    gradients: ClassVar[bool] = True  # whether its results have any

    @abstractmethod
    def run(self, model: Model, settings: Settings) -> "Posterior":
        """Solve. Callers go through `solve`."""

    def log_z(self, model: Model, settings: Settings) -> Tensor:
        """log Z alone, for settings that `run` has resolved."""
        return self.run(model, settings).log_z

    def __repr__(self) -> str:
        """The call that makes this method, without the options that are at their defaults."""
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        given = {
            f.name: getattr(self, f.name) for f in fields if getattr(self, f.name) != f.default
        }
        return f"{type(self).__name__}({', '.join(f'{k}={_brief(v)}' for k, v in given.items())})"


def _brief(value: Any) -> str:
    if isinstance(value, tuple):
        return f"({', '.join(map(_brief, value))}{',' * (len(value) == 1)})"
    if isinstance(value, Posterior | Mapping) or callable(value):
        return f"<{type(value).__name__}>"
    return f"{value:.4g}" if isinstance(value, float) else repr(value)


@dataclass(frozen=True)
class Mode:
    """A local minimum of the action: `(K, *batch, d)` at the output times, and `(*batch,)`."""

    x: Tensor
    p: Tensor  # just after any observation at that time
    velocity: Tensor  # beta = b + nu p
    action: Tensor
    weight: Tensor  # its share of Z


@dataclass(frozen=True)
class Field:
    """Functions on the mesh that `axes` span, each `(K, *batch, *mesh)`."""

    axes: tuple[Tensor, ...]
    density: Tensor  # of the smoother
    filtered_density: Tensor
    log_z: Tensor  # of what remains of the problem from (t, x), after any observation at t


@dataclass(eq=False, repr=False)
class Posterior:
    """log Z, and the law of the paths under the weights.

    Attributes:
        log_z: `(*batch,)`, differentiable.
        log_z_error: about one standard deviation, covering sampling and any step that the solver
            chose. None for an approximation whose bias is unknown.
        reliable: `(*batch,)`, false where the result or its error bar cannot be trusted.
        times: the output times `(K,)`, float64.
        method, dt: the resolved settings. Passing them back to `solve` repeats the work.
        filtered: `mean`, `std` and `cov` given the past alone; None if the method has no filter.
        modes: the minima that `Gaussian` found, heaviest first. `mode` is the first.
        diagnostics: figures particular to the method.
        trouble: what `solve` warned of, if anything.
        reason: why the default chose this method.
    """

    log_z: Tensor
    log_z_error: Tensor | None
    reliable: Tensor
    times: Tensor
    method: Method
    dt: float
    smoothed: Paths
    filtered: Marginals | None = None
    modes: Sequence[Mode] = ()
    diagnostics: dict[str, Any] = dataclasses.field(default_factory=dict)
    make_field: Callable[[], Field] | None = None
    trouble: str | None = None
    reason: str | None = None

    def __post_init__(self) -> None:
        model = self.smoothed.model
        if self.log_z is not None:
            self.log_z = model.guard(self.log_z.to(model.stated))
        if self.log_z_error is not None:
            self.log_z_error = self.log_z_error.to(model.stated)

    @cached_property
    def field(self) -> Field:
        """The densities and log Z(t, x)."""
        if self.make_field is None:
            raise AttributeError("Only `Grid()` gives a `field`; pass it as `method`")
        with self.smoothed.as_at_the_call():
            return self.make_field()

    @property
    def mean(self) -> Tensor:
        """The smoother's mean, `(K, *batch, d)`."""
        return self.smoothed.mean

    @property
    def std(self) -> Tensor:
        """The smoother's standard deviation, `(K, *batch, d)`."""
        return self.smoothed.std

    @property
    def cov(self) -> Tensor:
        """The smoother's covariance, `(K, *batch, d, d)`."""
        return self.smoothed.cov

    @property
    def mode(self) -> Mode:
        """The most probable path."""
        if not self.modes:
            raise AttributeError("Only `Gaussian()` finds a `mode`; pass it as `method`")
        return self.modes[0]

    def sample(self, n: int, seed: int | None = None) -> Tensor:
        """Paths drawn from the smoother, `(K, n, *batch, d)`."""
        n, model = count("n", n), self.smoothed.model
        check_size("The paths", len(self.times) * n * model.origin.numel(), "Draw fewer.")
        return self.smoothed.sample(n, seed)

    @autograd_available()
    def plot(self, samples: int = 5, member: int = 0) -> "Figure":
        """The mean, a band of two standard deviations, some paths, observations and any density.

        The first six coordinates get a panel each. `member` counts through the flattened batch.
        """
        model = self.smoothed.model

        def pick(values: Tensor, lead: int = 1) -> Any:
            rows = values.detach().cpu().reshape(*values.shape[:lead], model.batch.numel(), -1)
            return rows[..., member, :6].numpy()

        points, seen = None, model.likelihood
        if seen is not None and seen.term is None and model.record is None:
            values = torch.where(seen.seen, seen.values, torch.nan)[:, 0]
            points = seen.times.numpy(), pick(values.expand(-1, *model.origin.shape))
        paths = pick(self.sample(samples, seed=0), 2) if samples else None
        densities = []
        if self.make_field is not None and model.record is None:
            axes = self.field.axes
            joint = (
                self.field.density.detach().flatten(1, -len(axes) - 1)
                if model.batch
                else self.field.density.detach()[:, None]
            )
            for i, axis in enumerate(axes):
                marginal = (
                    joint[:, member].movedim(i + 1, 1).reshape(len(joint), len(axis), -1).sum(-1)
                )
                densities.append((axis.cpu().numpy(), marginal.cpu().numpy()))
        moments = pick(self.mean), pick(self.std)
        return plot_bands(self.times.numpy(), *moments, paths, points, densities)

    @autograd_available()
    def to_xarray(self, draws: int = 1000, seed: int | None = None) -> "xarray.Dataset":
        """Sampled paths `x` with dims `(chain, draw, time, state)`, as ArviZ reads them.

        The dataset also holds `mean`, `std` and `log_z`. Batch axes come before `state`.
        """
        import xarray  # slow to import, as is pandas, which it needs

        batch = [f"batch_{i}" for i in range(self.reliable.ndim)]

        def array(values: Tensor, *lead: str) -> tuple[list[str], Any]:
            shape = values.shape[: len(lead) + len(batch)]
            return [*lead, *batch, "state"], values.detach().cpu().reshape(*shape, -1).numpy()

        check_size("The paths", count("draws", draws) * self.mean.numel(), "Draw fewer.")
        paths = self.smoothed.chains(draws, seed)
        variables = {
            "x": array(paths, "chain", "draw", "time"),
            "mean": array(self.mean, "time"),
            "std": array(self.std, "time"),
        }
        if self.log_z is not None:
            variables["log_z"] = batch, self.log_z.detach().cpu().numpy()
        coords = {
            "chain": range(len(paths)),
            "draw": range(paths.shape[1]),
            "time": self.times.numpy(),
        }
        return xarray.Dataset(variables, coords, {"method": repr(self.method)})

    def headline(self) -> str:
        values, errors = self.log_z.detach().flatten(), self.log_z_error
        shown = [f"{value:.6g}" for value in values[:4].tolist()]
        if errors is not None:
            spreads = errors.flatten()[:4].tolist()
            shown = [f"{value} +- {error:.2g}" for value, error in zip(shown, spreads, strict=True)]
        notes = [f" ... ({len(values)} values)"] if len(values) > 4 else []
        notes += [" (an approximation; its bias is unknown)"] if errors is None else []
        notes += [] if self.reliable.all() else [" NOT RELIABLE"]
        return f"log Z = {', '.join(shown)}{''.join(notes)}"

    def __repr__(self) -> str:
        lines = self.headline(), f"{self.method}, dt = {self.dt:.4g}", self.reason, self.trouble
        return "\n".join(line for line in lines if line)


class Posteriors(tuple[Posterior, ...]):
    """The results for a list of problems, whose `log_z`, error and flag also come stacked."""

    @property
    def log_z(self) -> Tensor | None:
        values = [post.log_z for post in self if post.log_z is not None]
        return torch.stack(values) if len(values) == len(self) else None

    @property
    def log_z_error(self) -> Tensor | None:
        errors = [post.log_z_error for post in self if post.log_z_error is not None]
        return torch.stack(errors) if len(errors) == len(self) else None

    @property
    def reliable(self) -> Tensor:
        return torch.stack([post.reliable for post in self])
