"""`torch.compile` for functions that call user code, which the compiler may reject."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

_log = logging.getLogger("torch_pathint")
_MODELS_PER_PROCESS = 256
_no_compiler: set[torch.device] = set()


@functools.cache
def _compiled(
    function: Callable[..., Any], derivatives: bool, fuse: bool, static: bool, graphs: bool
) -> Callable[..., Any]:
    options: Any = {"cpp.enable_floating_point_contract_flag": "fast", "force_pointwise_cat": fuse}
    if graphs:
        options["triton.cudagraphs"] = True
    if fuse:
        from torch_pathint.numerics.columns import SplitColumns  # imports the compiler

        options["post_grad_custom_pre_pass"] = SplitColumns()
    compiled = torch.compile(function, fullgraph=True, dynamic=not static, options=options)
    # Every model is one more specialisation of the same function, and the default allows eight.
    changes: dict[str, Any] = {"recompile_limit": _MODELS_PER_PROCESS}
    changes |= {"trace_autograd_ops": True} if derivatives else {}
    return torch._dynamo.config.patch(changes)(compiled)


@functools.cache
def _can_compile(device: torch.device) -> bool:
    """Whether the compiler works at all, as against failing on one model."""
    try:
        torch.compile(lambda x: x + 1, fullgraph=True)(torch.ones(2, device=device))
    except torch._dynamo.exc.TorchDynamoException:
        return False
    return True


def for_compiler(tensor: Tensor, particles: int | None = None) -> Tensor:
    """The tensor with every axis but that of the particles marked as fixed in length."""
    torch._dynamo.mark_static(tensor, [axis for axis in range(tensor.ndim) if axis != particles])
    return tensor


def coordinates_first(x: Tensor) -> Tensor:
    """The same values with each coordinate contiguous, so that loops vectorise over particles."""
    return x.movedim(-1, 0).contiguous().movedim(0, -1)


class Kernel:
    """A function that runs compiled if asked to, and eagerly once compilation has failed.

    It fails when the model branches in Python on a tensor, or when there is no C++ compiler.
    No kernel tries again after the second. Nor does one that is made `after` a kernel that failed.
    With `derivatives` it may call `torch.autograd.grad`. Then, or with `static`, each size
    compiles anew.
    With `fuse`, the `torch.stack` that ends most drifts is merged into the loops around it.
    With `graphs`, CUDA replays the whole call as one graph; that is for calls without gradients.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        compile: bool,
        derivatives: bool = False,
        fuse: bool = False,
        static: bool = False,
        graphs: bool = False,
        after: "Kernel | None" = None,
    ) -> None:
        self.function, self.options = function, (derivatives, fuse, static or derivatives, graphs)
        self.failed: bool = after is not None and after.failed
        self.compiled, self.graphs = compile and not self.failed, graphs

    def __call__(self, *args: Any) -> Any:
        if self.compiled and _no_compiler and _device(args) in _no_compiler:
            self.compiled = False
        if self.compiled:
            try:
                compiled = _compiled(self.function, *self.options)
                if not self.graphs:
                    return compiled(*args)
                torch.compiler.cudagraph_mark_step_begin()
                return tuple(part.clone() for part in compiled(*args))  # a replay overwrites them
            except (
                torch._dynamo.exc.TorchDynamoException,
                torch._dynamo.exc.FailOnRecompileLimitHit,
            ) as error:
                _log.info("%s runs without compilation: %s", self.function.__name__, error)
                self.compiled, self.failed = False, True
                late = isinstance(error, torch._dynamo.exc.BackendCompilerFailed)
                if late and not _can_compile(device := _device(args)):
                    _no_compiler.add(device)
        return self.function(*args)


def _device(args: Any) -> torch.device:
    """That of the last tensor, since times on the CPU may come first."""
    found = [leaf.device for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    return found[-1] if found else torch.device("cpu")
