"""Policies in checkpoints."""

import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from torch_pathint.control.task import ControlProblem
from torch_pathint.errors import CheckpointError
from torch_pathint.model.model import Model
from torch_pathint.nn.policies import Clamped, LinearPolicy, NeuralPolicy
from torch_pathint.numerics.derivatives import autograd_available
from torch_pathint.numerics.noise import global_seed
from torch_pathint.reporting import checkpoints

KIND = "policy"
_BUILT_IN = {kind.__name__: kind for kind in (LinearPolicy, NeuralPolicy)}


@autograd_available()
def load_policy(
    checkpoint_dir: str | os.PathLike[str], policy: nn.Module | None = None
) -> nn.Module:
    """The best policy that `train` stored in a folder, on the CPU and ready to call.

    A policy from `tp.nn` is rebuilt from the file. For any other, pass an instance of its class,
    which gets the weights and keeps its device.
    """
    path = checkpoints.locate(checkpoint_dir)
    state = checkpoints.read(path, KIND)
    policy = policy_for(state, path, policy)
    policy.load_state_dict(state["best"])
    return clamped(policy, state["control_bounds"]).eval()


def clamped(policy: nn.Module, bounds: tuple[Tensor, Tensor] | None) -> nn.Module:
    return policy if bounds is None else Clamped(policy, *bounds)


def unclamped(policy: Any) -> nn.Module:
    if not isinstance(policy, nn.Module):
        raise TypeError(f"`policy` must be None or an nn.Module, not {type(policy).__name__}")
    return policy.policy if isinstance(policy, Clamped) else policy


def describe(policy: nn.Module) -> dict[str, Any]:
    """Its class, and what it takes to rebuild one of ours."""
    built_in = type(policy) in _BUILT_IN.values()
    return {"class": type(policy).__name__, "arguments": policy.arguments if built_in else None}


def policy_for(state: dict[str, Any], path: Path, policy: nn.Module | None) -> nn.Module:
    """A module that the stored weights fit: the one given, unchanged, or a new one."""
    stored, weights = state["policy"], state["best"]
    if policy is None:
        if stored["arguments"] is None:
            raise CheckpointError(
                f"{path} holds a {stored['class']}, which is no class of torch_pathint. Pass a new "
                "one as `policy`"
            )
        with global_seed(0, torch.device("cpu")):
            return _BUILT_IN[stored["class"]](**stored["arguments"]).to(weights["centre"].dtype)
    policy = unclamped(policy)
    if describe(policy) != stored or _shapes(policy.state_dict()) != _shapes(weights):
        raise CheckpointError(
            f"{path} holds another policy (a {stored['class']}) than this {type(policy).__name__}: "
            "the class, the sizes or the names of the weights differ. Use another folder"
        )
    return policy


def _shapes(weights: dict[str, Any]) -> dict[str, Any]:
    return {name: getattr(value, "shape", None) for name, value in weights.items()}


@torch.no_grad()
def fingerprint(task: ControlProblem, model: Model, x: Tensor) -> list[Tensor]:
    """Numbers that tell tasks apart: settings, and functions at states `(K, n, *batch, d)`."""
    t0, tf = model.t_span
    times = torch.linspace(t0, tf, len(x), dtype=torch.float64, device=model.device)
    terms, x = (model.drift, model.potential, model.terminal), x.to(model.origin)
    values = [term.along(times, x) for term in terms if term] + [model.diffusion.along(times, x)]
    values += [model.start.mean, model.start.cov, task.temperature, task.control_cost]
    values += [*(task.control_bounds or ()), *(task.bounds or ()), times[:1], times[-1] - times[:1]]
    found = [value.flatten().double().nan_to_num(0, 0, 0).cpu() for value in values]
    return [torch.stack([part.sum() for part in value.chunk(256)]) for value in found]


def identity(task: ControlProblem, model: Model, paths: Tensor) -> dict[str, Any]:
    """What a checkpoint keeps of its task: states that paths visit, and a fingerprint there."""
    x = paths[torch.linspace(0, len(paths) - 1, 16).long(), ::32].cpu()
    return {"states": x, "fingerprint": fingerprint(task, model, x)}


def same_task(stored: dict[str, Any], task: ControlProblem, model: Model) -> bool:
    """Whether the fingerprints agree, but for the rounding of another machine."""
    if stored["states"].shape[2:] != model.origin.shape:
        return False
    before, own = stored["fingerprint"], fingerprint(task, model, stored["states"])
    return [a.shape for a in before] == [b.shape for b in own] and all(
        (a - b).abs().max() <= 1e-4 * a.abs().max() for a, b in zip(before, own, strict=True)
    )
