"""The input of an attention's q, k and v projections, whose gradients are summed as they are made.

Autograd would add the three in passes of its own. Here each projection also returns its input,
and the next one takes that instead. So in the backward pass each gets the sum so far, and adds to
it in its product. fp8 projections share one cast of the input too.

The attention keeps its code. For anything but a projection, the input is an ordinary tensor.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, functional

from dsops._core import autocast, modes
from dsops._fp8 import casts, layers
from dsops._ops.matmul import column_sums
from dsops._patch import calls

# With fewer, the host's extra work takes longer than the passes that it saves, except in fp8.
MIN_ELEMENTS = 2**25

_PROJECTION_NAMES = ("q_proj", "k_proj", "v_proj")


class _LinearAndInput(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        ctx.set_materialize_grads(False)
        # The result may be a view, and autograd would let nobody write to that.
        return functional.linear(x, weight, bias).detach(), x.detach()

    @staticmethod
    def backward(ctx: Any, dy: Tensor | None, dx: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return dx, None, None
        x, weight = ctx.saved_tensors
        _, needs_dweight, needs_dbias = ctx.needs_input_grad
        features, width = weight.shape
        dy_rows = dy.reshape(-1, features)
        if dx is None:
            dx = (dy_rows @ weight).view(*dy.shape[:-1], width)
        else:
            dx.view(-1, width).addmm_(dy_rows, weight)  # only the next projection has seen it
        dweight = dy_rows.T @ x.reshape(-1, width) if needs_dweight else None
        dbias = column_sums(dy, dy.dtype) if needs_dbias else None
        return dx, dweight, dbias


class SharedInput(Tensor):
    _next_input: Tensor  # what the last projection returned
    _fp8_rows: casts.Fp8Rows | None
    _first_version: int
    _was_under_autocast: bool

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is calls.FUNCTIONAL_LINEAR and len(args) == 3 and not kwargs:
            x, weight, bias = args
            is_projection = type(x) is cls and modes.are_plain_tensors((weight, bias))
            if is_projection and weight.dim() == 2 and x.can_continue():
                return x._linear(weight, bias)
        return torch._C._disabled_torch_function_impl(func, types, args, kwargs or {})

    def plain(self) -> Tensor:
        return self.as_subclass(Tensor)

    def can_continue(self) -> bool:
        """Whether a projection of this tensor may take `_next_input` in its place."""
        return (
            torch.is_grad_enabled()
            and self._version == self._first_version
            and autocast.is_enabled_for(self._next_input) == self._was_under_autocast
        )

    def _linear(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        inputs = autocast.cast_for_matmul(self._next_input, weight, bias)
        y, self._next_input = _LinearAndInput.apply(*inputs)
        return y  # type: ignore[no-any-return]

    def fp8_linear(self, weight: Tensor, bias: Tensor | None) -> Tensor:
        (x,) = autocast.cast_for_matmul(self._next_input)
        if self._fp8_rows is None:
            self._fp8_rows = casts.cast(x)
        y, self._next_input = layers.linear_and_input(x, self._fp8_rows, weight, bias)
        return y


def can_share(attention: Module, x: Any) -> bool:
    """Hooks and adapters on the projections never get to see a SharedInput."""
    if modes.is_compiling() or type(x) is not Tensor or not x.requires_grad:
        return False
    projections = [attention._modules.get(name) for name in _PROJECTION_NAMES]
    if x.numel() < MIN_ELEMENTS and not calls.is_plain_fp8_linear(projections[0]):
        return False
    if not calls.kernels_accept(x) or modes.needs_dispatcher((x,)):
        return False
    return all(calls.is_plain_linear(layer) for layer in projections)


def share(x: Tensor) -> SharedInput:
    shared = x.as_subclass(SharedInput)
    shared._next_input = shared.plain()
    shared._fp8_rows = None
    shared._first_version = x._version
    shared._was_under_autocast = autocast.is_enabled_for(x)
    return shared
