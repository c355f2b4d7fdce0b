"""Finds out how a model's code uses its parameters, by a run that does no arithmetic with them.

A copy of the model gets uninitialized memory for its matrices, which is never touched and so costs
nothing. Each op that would read one is noted, and gives zeros. So the answer is the same for a
model on a GPU and for one on the meta device.
"""

import copy
import dataclasses
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_map

from dsops._core.launch import storage_address
from dsops._quant import pretrained

# The position of each product's left factor among its arguments.
_PRODUCTS = {
    "mm": 0,
    "bmm": 0,
    "_grouped_mm": 0,
    "grouped_mm_fallback": 0,
    "addmm": 1,
    "baddbmm": 1,
}
_COPIES = ("_to_copy", "clone")
_VIEWS = ("_unsafe_view",)  # besides those that torch marks


@dataclasses.dataclass
class Use:
    in_products: bool = False
    otherwise: bool = False
    is_transposed: bool = False  # a product sums over its last dimension but one


def _shape_of_result(op: Any, args: Any, kwargs: Any) -> Any:
    def on_meta(arg: Any) -> Any:
        return torch.empty_like(arg, device="meta") if isinstance(arg, Tensor) else arg

    return op(*tree_map(on_meta, args), **tree_map(on_meta, kwargs))


class _Recorder(TorchDispatchMode):
    def __init__(self, matrices: Mapping[Parameter, Tensor]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.uses = {parameter: Use() for parameter in matrices}
        self.origins = {
            storage_address(stand_in): parameter for parameter, stand_in in matrices.items()
        }
        self.copies: list[Tensor] = []  # kept, so that no other tensor gets their addresses

    def _origin(self, arg: Any) -> Parameter | None:
        return self.origins.get(storage_address(arg)) if isinstance(arg, Tensor) else None

    def _copy(self, parameter: Parameter, memory: Tensor) -> Tensor:
        if memory.numel() > 0:
            self.copies.append(memory)
            self.origins[storage_address(memory)] = parameter
        return memory

    def _product(self, left: Tensor, right: Tensor) -> Tensor:
        for factor, summed_dim in ((left, -1), (right, -2)):
            parameter = self._origin(factor)
            if parameter is not None:
                self.uses[parameter].in_products = True
                self.uses[parameter].is_transposed = (
                    factor.stride(summed_dim) == parameter.shape[-1]
                )
        return left.new_zeros(*left.shape[:-1], right.shape[-1])

    def __torch_dispatch__(self, op: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        origins = [self._origin(arg) for arg in tree_flatten((args, kwargs))[0]]
        parameters = [parameter for parameter in origins if parameter is not None]
        if not parameters or op.is_view or name in _VIEWS:
            return op(*args, **kwargs)
        if name in _COPIES:
            dtype = kwargs.get("dtype") or args[0].dtype
            layout = kwargs.get("memory_format") or torch.preserve_format
            return self._copy(
                parameters[0], torch.empty_like(args[0], dtype=dtype, memory_format=layout)
            )
        if name in _PRODUCTS:
            left, right = args[_PRODUCTS[name] :][:2]
            for parameter in origins[: _PRODUCTS[name]]:  # what the product is added to
                if parameter is not None:
                    self.uses[parameter].otherwise = True
            return self._product(left, right)
        if name == "index" and args[0].dim() == 3:  # some of a stack's experts
            shape = _shape_of_result(op, args, kwargs).shape
            return self._copy(parameters[0], args[0].new_empty(shape))

        for parameter in parameters:
            self.uses[parameter].otherwise = True
        if op._schema.is_mutable:
            return args[0]
        result = _shape_of_result(op, args, kwargs)
        return tree_map(lambda t: torch.zeros(t.shape, dtype=t.dtype, device="cpu"), result)


def _stand_in(tensor: Tensor) -> Tensor:
    dtype = torch.float32 if tensor.is_floating_point() else tensor.dtype
    if isinstance(tensor, Parameter) and tensor.dim() >= 2:
        return Parameter(torch.empty(tensor.shape, dtype=dtype, device="cpu"), requires_grad=False)
    if tensor.is_floating_point() or tensor.is_meta:
        values = torch.zeros(tensor.shape, dtype=dtype, device="cpu")
    else:
        values = tensor.cpu()
    return Parameter(values, requires_grad=False) if isinstance(tensor, Parameter) else values


def observe(module: Module) -> dict[Parameter, Use] | None:
    """The use of each matrix, or None if this is no model that dsops can run on tokens."""
    model = pretrained.token_model(module)
    if model is None:
        return None
    stand_ins = {tensor: _stand_in(tensor) for tensor in (*model.parameters(), *model.buffers())}
    matrices = {p: stand_ins[p] for p in model.parameters() if p.dim() >= 2 and p.numel() > 0}
    recorder = _Recorder(matrices)
    try:
        twin = copy.deepcopy(model, {id(real): fake for real, fake in stand_ins.items()}).eval()
        for part in twin.modules():
            part._forward_hooks.clear()
            part._forward_pre_hooks.clear()
        twin.config._attn_implementation = "eager"
        inputs = pretrained.random_inputs(twin, count=1, length=8)
        with warnings.catch_warnings(), torch.random.fork_rng([]), torch.no_grad(), recorder:
            warnings.simplefilter("ignore")
            twin(**inputs)
    except Exception:  # it needs other inputs, or a GPU
        return None
    return recorder.uses
