"""The law of the initial state."""

import copy
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, distributions

from torch_pathint.model.laws import converted, frozen, support, supported
from torch_pathint.numerics.arrays import snapshot
from torch_pathint.numerics.matrices import diagonal, log_det, mv, root
from torch_pathint.numerics.noise import generator, global_seed


class Start:
    """A point, a Gaussian, or any other distribution.

    `mean` is `(*batch, d)`, and `std` or `correlated` gives the spread. If the start is not
    Gaussian, `law` holds it, and those describe a Gaussian of about its place and size. All are
    differentiable copies, which a later change to the user's tensors leaves as they are.
    """

    def __init__(self, start: Any, std: Tensor | None) -> None:
        self.law: distributions.Distribution | None = None
        self.correlated: Tensor | None = None
        self.std = std
        self.dense = True  # whether `log_density` is a density in x, and can be trusted everywhere
        if isinstance(start, Tensor):
            self.mean = snapshot(start)
        elif std is not None:
            raise ValueError("`start_std` goes with a tensor `start`; a distribution has its own")
        else:
            self._read(start() if callable(start) else start)
        _check(self.mean)
        if std is not None:
            if (std < 0).any() or (std.ndim and std.shape[-1] not in (1, self.mean.shape[-1])):
                raise ValueError(
                    f"`start_std` must not be negative, and must broadcast against `start`'s "
                    f"shape {tuple(self.mean.shape)}; for correlations, use a MultivariateNormal"
                )
            self.mean, self.std = torch.broadcast_tensors(self.mean, snapshot(std).to(self.mean))

    def _read(self, law: Any) -> None:
        if not isinstance(law, distributions.Distribution):
            raise TypeError("A callable `start` must return a torch Distribution")
        law = frozen(law)
        base = law.base_dist if isinstance(law, distributions.Independent) else law
        if isinstance(base, distributions.Normal):
            self.mean, self.std = torch.atleast_1d(base.loc), torch.atleast_1d(base.scale)
        elif isinstance(law, distributions.MultivariateNormal):
            self.mean, self.correlated = law.loc, law.covariance_matrix
        else:
            self.law = law
            with global_seed(0, torch.device("cpu")):
                device = law.sample().device
            with global_seed(0, device):
                draws = _check(law.sample(torch.Size([255])))
            draws = draws[:, None] if draws.ndim == 1 else draws
            self.mean = draws.median(0).values  # a mean may not exist, or lie outside the support
            self.std = (draws - self.mean).abs().mean(0)
            stated = support(law)
            self.dense = self._seems_dense(draws) if stated is None else not stated.is_discrete

    def _seems_dense(self, draws: Tensor) -> bool:
        """Whether draws are not whole numbers, and `log_prob` falls off where they stop."""
        assert self.std is not None
        edges = draws.amin(0) - self.std, draws.amax(0) + self.std
        d = draws.shape[-1]
        axes = torch.eye(d, dtype=torch.bool, device=draws.device)
        axes = axes.view(d, *[1] * (draws.ndim - 2), d)
        beyond = torch.cat([torch.where(axes, edge, self.mean) for edge in edges])
        usual = self.log_density(draws).median(0).values
        return bool((draws % 1).any() and (self.log_density(beyond) < usual).all())

    def doubled(self) -> "Start":
        """The same law in float64."""
        if self.law is not None:
            return Start(converted(self.law, _double, {}), None)
        wide = copy.copy(self)
        wide.mean, wide.std = self.mean.double(), None if self.std is None else self.std.double()
        return wide

    @property
    def random(self) -> bool:
        return self.std is not None or self.correlated is not None

    @property
    def cov(self) -> Tensor:
        """The covariance `(*batch, d, d)`, float64."""
        if self.correlated is not None:
            return self.correlated.double()
        std = torch.zeros_like(self.mean) if self.std is None else self.std
        return torch.diag_embed(std.double().square())

    def log_normaliser(self) -> Tensor:
        """log det(2 pi cov) / 2 over the coordinates that are random."""
        cov = 2 * torch.pi * self.cov
        return log_det(cov + torch.diag_embed(diagonal(cov) == 0)) / 2

    def log_ratio(self, x: Tensor) -> Tensor:
        """The log of the density of `law` over that of the Gaussian `(mean, std)`."""
        assert self.std is not None
        return self.log_density(x) - distributions.Normal(self.mean, self.std, False).log_prob(
            x
        ).sum(-1)

    def log_density(self, x: Tensor) -> Tensor:
        """The log-density of `law`, which is -inf outside its support."""
        assert self.law is not None
        own = x.to(self.mean.dtype)
        with torch.no_grad():
            inside = self._event_sum(~supported(self.law, self._event(own)), x) == 0
            inside &= self._log_prob(torch.where(inside[..., None], own, self.mean)) > -torch.inf
        own = torch.where(inside[..., None], own, self.mean)
        return torch.where(inside, self._log_prob(own).to(x.dtype), -torch.inf)

    def _event(self, x: Tensor) -> Tensor:
        assert self.law is not None
        return x if self.law.batch_shape or self.law.event_shape else x[..., 0]

    @staticmethod
    def _event_sum(terms: Tensor, x: Tensor) -> Tensor:
        return terms.sum(-1) if terms.ndim == x.ndim else terms

    def _log_prob(self, x: Tensor) -> Tensor:
        assert self.law is not None
        return self._event_sum(self.law.log_prob(self._event(x)), x)

    def sample(
        self,
        shape: tuple[int, ...],
        seed: int,
        steer: Callable[[Tensor], tuple[Tensor, Tensor]] | None = None,
    ) -> tuple[Tensor, Tensor]:
        """States `(n, *batch, d)` and their log-weights. `steer` may tilt a Gaussian's noise."""
        log_weights = self.mean.new_zeros(shape[:-1])
        if self.law is not None:
            with global_seed(seed, self.mean.device):
                x = self._draw(self.law.rsample if self.law.has_rsample else self.law.sample, shape)
            if self.law.has_rsample:
                return x, log_weights
            score = self._log_prob(x)
            return x, score - score.detach()
        if not self.random:
            return self.mean.expand(shape).clone(), log_weights
        xi = self.mean.new_empty(shape).normal_(generator=generator(seed, self.mean.device))
        if steer is not None:
            xi, log_ratio = steer(xi)
            log_weights = log_weights + log_ratio
        spread = mv(root(self.cov).to(xi.dtype), xi) if self.std is None else self.std * xi
        return self.mean + spread, log_weights

    def _draw(self, draw: Callable[[torch.Size], Tensor], shape: tuple[int, ...]) -> Tensor:
        """Independent draws along every axis that the law lacks; not every law has `expand`."""
        own = (1,) * (len(shape) - self.mean.ndim) + self.mean.shape
        copies = [wanted // has for wanted, has in zip(shape, own, strict=True)]
        x = draw(torch.Size([math.prod(copies)])).reshape(*copies, *own)
        pairs = [axis + side for axis in range(len(own)) for side in (0, len(own))]
        return x.permute(pairs).reshape(shape)


def _double(tensor: Tensor) -> Tensor:
    return tensor.double() if tensor.is_floating_point() else tensor


def _check(states: Tensor) -> Tensor:
    if states.dtype not in (torch.float32, torch.float64) or states.numel() == 0:
        raise ValueError("`start` must be float32 or float64, and not empty")
    return states


class Cloud(Start):
    """Given states `(n, *batch, d)`, for a method that goes on with the same number."""

    def __init__(self, x: Tensor) -> None:
        super().__init__(x.mean(0), x.std(0))
        self.x = x

    def sample(self, shape: tuple[int, ...], seed: int, steer: Any = None) -> tuple[Tensor, Tensor]:
        return self.x, self.x.new_zeros(shape[:-1])
