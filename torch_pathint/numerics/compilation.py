"""`torch.compile` for functions that call user code, which the compiler may reject."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import torch

_log = logging.getLogger("torch_pathint")
_MODELS_PER_PROCESS = 256


@functools.cache
def _compiled(function: Callable[..., Any]) -> Callable[..., Any]:
    # Every model is one more specialisation of the same function, and the default allows eight.
    config = torch._dynamo.config
    config.recompile_limit = max(config.recompile_limit, _MODELS_PER_PROCESS)
    options: Any = {"cpp.enable_floating_point_contract_flag": "fast"}
    return torch.compile(function, fullgraph=True, dynamic=True, options=options)


class Kernel:
    """A function that runs compiled if asked to, and eagerly once compilation has failed.

    It fails when the model branches in Python on a tensor, or when there is no C++ compiler.
    """

    def __init__(self, function: Callable[..., Any], compile: bool) -> None:
        self.function = function
        self.compiled = compile

    def __call__(self, *args: Any) -> Any:
        if self.compiled:
            try:
                return _compiled(self.function)(*args)
            except (
                torch._dynamo.exc.TorchDynamoException,
                torch._dynamo.exc.FailOnRecompileLimitHit,
            ) as error:
                _log.info("%s runs without compilation: %s", self.function.__name__, error)
                self.compiled = False
        return self.function(*args)
