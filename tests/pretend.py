"""A pretend accelerator, which computes on the CPU and keeps CUDA's rules.

Meta tensors hold no values, and so cannot follow an adaptive method. Here storage is marked as
being on `DEVICE`. An operation that mixes it with other tensors fails, and waits are counted.
"""

import torch
from torch._C import _functorch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only

DEVICE = torch.device("cpu", 0)
WAITS = {"item", "tolist", "__bool__", "__float__", "__int__", "__index__", "cpu", "nonzero"}
MAY_MIX = {"copy_", "to", "expand_as", "view_as", "grad", "backward", "new_tensor", "__set__"}
MAY_MIX |= {"_has_compatible_shallow_copy_type"}


def storage(tensor):
    while _functorch.is_functorch_wrapped_tensor(tensor):
        tensor = _functorch.get_unwrapped(tensor)
    return tensor.untyped_storage()


def away(tensor):
    return getattr(storage(tensor), "away", False)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def destination(name, args, kwargs):
    """Whether the call asks for the pretend device; None if it names none."""
    named = [kwargs.get("device"), *(args[1:] if name == "to" else ()), "cpu" * (name == "cpu")]
    for place in named:
        if isinstance(place, torch.Tensor):
            return away(place)
        if place and isinstance(place, str | torch.device):
            return torch.device(place) == DEVICE
    return None


class Accelerator(TorchFunctionMode):
    waits = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs, name = kwargs or {}, function.__name__
        if function == torch.Tensor.device.__get__:
            return DEVICE if away(args[0]) else function(*args)
        given = tensors((args, kwargs))
        there, wanted = any(map(away, given)), destination(name, args, kwargs)
        self.waits += there and name in WAITS
        if isinstance(function, torch._ops.OpOverload):  # a replay has lost the names of devices
            there, given, wanted = there or "device" in kwargs, [], None
        if name in ("__getitem__", "__setitem__"):  # indices may stay behind
            assert away(args[0]) or not any(map(away, tensors(args[1]))), "indices on the device"
            given = tensors((args[0], args[2:]))
        if there and name not in MAY_MIX:
            assert name not in ("numpy", "__array__"), "NumPy cannot read a device"
            assert all(away(t) or not (t.ndim and t.numel()) for t in given), (
                f"{name} mixes devices"
            )
        if name == "to":
            args = tree_map_only(torch.device, lambda _: "cpu", args)
        if kwargs.get("device") is not None:
            kwargs = kwargs | {"device": "cpu"}
        result = function(*args, **kwargs)
        if name in ("to", "cpu", "as_tensor") and wanted is not None:
            result = result.clone() if away(result) != wanted else result
        if (there if wanted is None else wanted) and name not in ("copy_", "expand_as", "view_as"):
            for tensor in tensors(result):
                storage(tensor).away = True
        if (stream := kwargs.get("generator")) is not None:
            assert getattr(stream, "away", False) == away(tensors(result)[0]), (
                "the generator's place"
            )
        return result


class Generator(torch.Generator):
    """One that knows where it is."""

    def __new__(cls, device="cpu"):
        stream = super().__new__(cls)
        stream.away = torch.device(device) == DEVICE
        return stream

    @property
    def device(self):
        return DEVICE if self.away else torch.device("cpu")
