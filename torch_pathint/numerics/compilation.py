"""`torch.compile` for functions that call user code, which the compiler may reject."""

import contextlib
import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution
from torch.utils._pytree import tree_leaves

_log = logging.getLogger("torch_pathint")
_MODELS_PER_PROCESS = 256
_no_compiler: set[torch.device] = set()


@contextlib.contextmanager
def _own_settings(derivatives: bool = False) -> Iterator[None]:
    """The compiler's settings for our calls. The host gets its own back."""
    # Every model is one more specialisation of the same function, and the default allows eight.
    changes: dict[str, Any] = {"recompile_limit": _MODELS_PER_PROCESS}
    changes |= {"trace_autograd_ops": True} if derivatives else {}
    validates, Distribution._validate_args = Distribution._validate_args, False
    try:
        with torch._dynamo.config.patch(changes):
            yield
    finally:
        Distribution._validate_args = validates


def _compile(function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
    compiled = torch.compile(function, fullgraph=True, **options)
    # torch stops validating distributions at its first `compile` only. Let the host's be that one.
    torch._dynamo.eval_frame.TorchPatcher.patch.cache_clear()
    return compiled


@functools.cache
def _compiled(
    function: Callable[..., Any], fuse: bool, static: bool, graphs: bool
) -> Callable[..., Any]:
    options: Any = {"cpp.enable_floating_point_contract_flag": "fast", "force_pointwise_cat": fuse}
    if graphs:
        options["triton.cudagraphs"] = True
    if fuse:
        from torch_pathint.numerics.columns import SplitColumns  # imports the compiler

        options["post_grad_custom_pre_pass"] = SplitColumns()
    return _compile(function, dynamic=not static, options=options)


@functools.cache
def _can_compile(device: torch.device) -> bool:
    """Whether the compiler works at all, as against failing on one model."""
    try:
        with _own_settings():
            _compile(lambda x: x + 1)(torch.ones(2, device=device))
    except torch._dynamo.exc.TorchDynamoException:
        return False
    return True


@functools.cache
def keep_freed_memory() -> None:
    """Freeing one large array raises glibc's threshold for handing memory back to the system.

    Below that threshold, a loop's temporaries are reused in place of being faulted in anew.
    """
    torch.empty(31 * 2**20, dtype=torch.uint8)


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
        self.function, self.options = function, (fuse, static or derivatives, graphs)
        self.derivatives = derivatives
        self.failed: bool = after is not None and after.failed
        self.compiled, self.graphs = compile and not self.failed, graphs

    def __call__(self, *args: Any) -> Any:
        if self.compiled and _no_compiler and _device(args) in _no_compiler:
            self.compiled = False
        if self.compiled:
            try:
                with _own_settings(self.derivatives):
                    return self._run_compiled(args)
            except (
                torch._dynamo.exc.TorchDynamoException,
                torch._dynamo.exc.FailOnRecompileLimitHit,
                torch.fx.experimental.symbolic_shapes.GuardOnDataDependentSymNode,
            ) as error:
                _log.info("%s runs without compilation: %s", self.function.__name__, error)
                self.compiled, self.failed = False, True
                late = isinstance(error, torch._dynamo.exc.BackendCompilerFailed)
                if late and not _can_compile(device := _device(args)):
                    _no_compiler.add(device)
        return self.function(*args)

    def _run_compiled(self, args: tuple[Any, ...]) -> Any:
        compiled = _compiled(self.function, *self.options)
        if not self.graphs:
            return compiled(*args)
        torch.compiler.cudagraph_mark_step_begin()
        return tuple(part.clone() for part in compiled(*args))  # a replay overwrites them


def _device(args: Any) -> torch.device:
    """That of the last tensor, since times on the CPU may come first."""
    found = [leaf.device for leaf in tree_leaves(args) if isinstance(leaf, Tensor)]
    return found[-1] if found else torch.device("cpu")
