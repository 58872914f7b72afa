"""Whether float32 can hold a problem's steps."""

import torch

from torch_pathint.model.model import Model
from torch_pathint.numerics.matrices import diagonal
from torch_pathint.numerics.noise import global_seed

_HARMLESS = 1e-3  # a rounding of this share of a step is a bias of at most half as much
_DITHER = 32  # rounding that the noise outweighs has no bias, and adds only its square
_STEPS = 512  # over the span, where the step is left open


@torch.no_grad()
def lost_share(model: Model, dt: float | None, wary: bool) -> float:
    """About the largest share of a coordinate's usual step that rounding its state can swallow.

    If `wary`, the least step counts, and one that seems to be zero may have been swallowed already.
    """
    if model.dtype == torch.float64:
        return 0.0
    dt, times = dt or model.period or model.span / _STEPS, model.probe.spread()
    x = model.origin.expand(len(times), 1, *model.origin.shape)
    start = model.start
    spread = 0 if start.std is None else start.std
    spread = spread if start.correlated is None else diagonal(start.correlated).sqrt().to(x)
    with global_seed(0, model.device):
        amplitude = model.diffusion.along(times, x)
        noise = amplitude.abs() if model.diffusion.diagonal else amplitude.norm(dim=-1)
        noise = noise.expand_as(x)
        x = torch.cat([x, x + noise * model.span**0.5 + spread], 1)
        speed = 0 * x if model.drift is None else model.drift.along(times, x).nan_to_num(0, 0, 0)
    speed, noise = speed.abs().amax(1), noise.nan_to_num(0, 0, 0)[:, 0]
    size = x.nan_to_num(0, 0, 0).abs().amax((0, 1)) + speed.mean(0) * model.span
    steps = speed * dt + _DITHER * noise * dt**0.5
    step = steps.amin(0) if wary else steps.median(0).values
    if (seen := model.likelihood) is not None and seen.term is None:
        size = size.maximum(seen.values.abs().amax((0, 1)).to(size))
        errors = diagonal(seen.noise).sqrt() if seen.correlated else seen.noise
        sharpest = _DITHER * errors.amin((0, 1)).to(size)
        step = torch.where((sharpest > 0) & (sharpest < step), sharpest, step)
    return float((torch.finfo(model.dtype).eps * size / step).nan_to_num(0, 1.0 * wary).max())


def precise(model: Model, dt: float | None) -> Model:
    """The model itself or, if float32 would swallow its steps, one that computes in float64."""
    return model.doubled() if lost_share(model, dt, wary=True) > _HARMLESS else model


def require_resolved(model: Model, dt: float | None, what: str) -> None:
    """Refuse a state that is too large for its steps, where nothing can compute in float64."""
    if lost_share(model, dt, wary=False) > 100 * _HARMLESS:
        raise ValueError(
            f"Rounding to float32 would swallow the steps of {what}, since the state is so large "
            "beside them. Make `start` float64, or measure the state from a nearer origin"
        )
