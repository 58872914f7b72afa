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
from torch_pathint.numerics.noise import global_seed
from torch_pathint.reporting import checkpoints

KIND = "policy"
_BUILT_IN = {kind.__name__: kind for kind in (LinearPolicy, NeuralPolicy)}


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
def fingerprint(task: ControlProblem, model: Model) -> list[Tensor]:
    """Numbers that tell one task from another: its settings, and its functions at some points."""
    times, origin = model.probe.spread(), model.origin
    steps = torch.arange(len(times) * 4 * origin.numel(), device=origin.device)
    x = origin + 2 * (steps % 97).double().sin().to(origin).view(len(times), 4, *origin.shape)
    values = [
        term.along(times, x) for term in (model.drift, model.potential, model.terminal) if term
    ]
    values += [model.diffusion.along(times, x), model.start.mean, model.start.cov]
    values += [task.temperature, task.control_cost, *(task.control_bounds or ())]
    found = [value.flatten().double().nan_to_num(0, 0, 0).cpu() for value in values]
    span = torch.tensor([model.span, model.dim, task.controls], dtype=torch.float64)
    return [span, *(value[:: 1 + len(value) // 251].clone() for value in found)]


def same_task(stored: list[Tensor], own: list[Tensor]) -> bool:
    """Whether two fingerprints agree, but for the rounding of another machine."""
    return [a.shape for a in stored] == [b.shape for b in own] and all(
        (a - b).abs().max() <= 1e-4 * a.abs().max() for a, b in zip(stored, own, strict=True)
    )
