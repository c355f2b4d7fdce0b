"""Optimizers, with the arguments and state_dict of torch's."""

import array
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from dsops._core import checks as _check
from dsops._core.launch import LOW_ADDRESS, address, invoke, is_freed, mark_written, shim, view
from dsops._core.modes import PLAIN

__all__ = ["AdamW"]

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")

# The options that torch's AdamW lacks, with their defaults.
_EXTRA_OPTIONS = {"fp32_moments": False, "stochastic_rounding": True}


class _Entry(NamedTuple):
    tensors: list[Tensor]  # a parameter, its gradient and its moments
    step: Tensor
    number: int  # the parameter's place in the optimizer


def _repeats(tensor: Tensor) -> bool:
    return any(n > 1 and not step for n, step in zip(tensor.shape, tensor.stride(), strict=True))


def _local(name: str, tensor: Any, parameter: Any) -> Tensor:
    """The memory that this process updates, which for a DTensor is its shard."""
    if type(tensor) not in PLAIN and hasattr(tensor, "to_local") and hasattr(parameter, "to_local"):
        places = parameter.placements
        if name == "grad" and tensor.placements != places:
            tensor = tensor.redistribute(placements=places)
        if tensor.placements != places or any(place.is_partial() for place in places):
            raise ValueError(f"{name} is placed as {tensor.placements}; expected shards or copies")
        tensor = tensor.to_local()
    if is_freed(tensor):
        raise ValueError(f"{name} has no memory: its storage has been freed, or it is a wrapper")
    if name != "grad" and not tensor.is_contiguous() and _repeats(tensor):
        raise ValueError(f"{name} is an expanded view; expected one that can be written")
    return cast("Tensor", tensor)


def _moment_dtype(parameter_dtype: torch.dtype, group: dict[str, Any]) -> torch.dtype:
    """fp16 cannot hold the square of an ordinary gradient, so its moments are always fp32."""
    if parameter_dtype == torch.float16 or group.get("fp32_moments"):
        return torch.float32
    return parameter_dtype


def _widen_moments(state: dict[str, Any], group: dict[str, Any]) -> None:
    """Converts the moments of a checkpoint to fp32."""
    was_fp16 = state["exp_avg_sq"].dtype == torch.float16
    for name in state.keys() & _MOMENTS:
        state[name] = state[name].float()
    if was_fp16:
        # Where the square underflowed, the next step would divide the mean by eps alone. The mean's
        # own square, with the square's bias, gives a step of about the learning rate instead.
        step, square = float(state["step"]), state["exp_avg_sq"]
        first_bias, second_bias = (1 - float(beta) ** max(step, 1) for beta in group["betas"])
        estimate = (state["exp_avg"] / first_bias).square() * second_bias
        state["exp_avg_sq"] = torch.where(square == 0, estimate, square)


def _entry(parameter: Tensor, state: dict[str, Any], group: dict[str, Any], number: int) -> _Entry:
    _check.primary("parameter", parameter if parameter.dim() else parameter[None])
    names = _MOMENTS if group["amsgrad"] else _MOMENTS[:2]
    dtype = _moment_dtype(parameter.dtype, group)
    if not state:
        on_device = group.get("capturable") or group.get("fused")
        device = parameter.device if on_device else "cpu"
        state["step"] = torch.zeros((), dtype=torch.float32, device=device)
        state.update({name: torch.zeros_like(parameter, dtype=dtype) for name in names})
    others: dict[str, Any] = {"grad": parameter.grad, **{name: state.get(name) for name in names}}
    shape, step = parameter.shape, state["step"]
    for name, tensor in others.items():
        _check.beside(parameter, name, tensor, (parameter.dtype if name == "grad" else dtype,))
        _check.shaped(name, tensor, shape)
    if step.is_cuda:
        _check.beside(parameter, "step", step, (torch.float32,))
    tensors = {"parameter": parameter, **others}
    local = [
        tensor
        if type(tensor) in PLAIN and tensor.is_contiguous() and tensor.data_ptr() >= LOW_ADDRESS
        else _local(name, tensor, parameter)
        for name, tensor in tensors.items()
    ]
    return _Entry(local, step, number)


def _span(tensor: Tensor) -> tuple[int, int]:
    start, count = tensor.data_ptr(), tensor.numel()
    if count and not tensor.is_contiguous():
        count = 1 + sum((n - 1) * s for n, s in zip(tensor.shape, tensor.stride(), strict=True))
    return start, start + count * tensor.element_size()


def _apart(entries: list[_Entry]) -> list[list[_Entry]]:
    """Parameters that share memory, as tied ones can, take turns as they do in torch."""
    spans = sorted((*_span(entry.tensors[0]), index) for index, entry in enumerate(entries))
    shared, reach, farthest = set(), 0, 0
    for start, end, index in spans:
        if start < reach:
            shared |= {index, farthest}
        if end > reach:
            reach, farthest = end, index
    alone = [entry for index, entry in enumerate(entries) if index not in shared]
    return [*filter(None, [alone]), *([entries[index]] for index in sorted(shared))]


def _settings(group: dict[str, Any]) -> tuple[Tensor | None, dict[str, float]]:
    """The learning rate if it is on a GPU, and the kernel's numbers."""
    lr = group["lr"]
    on_gpu = lr.float() if getattr(lr, "is_cuda", False) else None
    first, second = (_check.number("betas", float(beta), 0, 1) for beta in group["betas"])
    numbers = {"lr": float(lr) if on_gpu is None else 0.0, "beta1": first, "beta2": second}
    numbers |= {name: float(group[name]) for name in ("weight_decay", "eps")}
    numbers["maximize"] = bool(group.get("maximize"))
    numbers["stochastic_rounding"] = bool(group.get("stochastic_rounding", True))
    if spoilt := [name for name, value in numbers.items() if math.isnan(value)]:
        raise ValueError(f"{spoilt[0]} is nan; expected a number")
    return on_gpu, numbers


def _in_memory_order(tensors: list[Tensor]) -> list[Tensor]:
    """The update is elementwise, so a layout such as channels_last needs no copy."""
    first = tensors[0]
    if first.is_contiguous():
        return tensors
    order = sorted(range(first.dim()), key=first.stride, reverse=True)
    return [tensor.permute(order) for tensor in tensors]


def _update(entries: list[_Entry], lr: Tensor | None, numbers: dict[str, float]) -> None:
    """One launch for parameters of one dtype and device, whose steps have been counted."""
    table, copies, like = array.array("q"), [], None  # rows of csrc's AdamWTensor
    held: list[Tensor] = []
    for tensors, step, number in entries:
        if not (size := tensors[0].numel()):
            continue
        like = tensors[0]
        for index, tensor in enumerate(_in_memory_order(tensors)):
            before = len(held)
            table.append(address(tensor, held))
            if len(held) > before and index != 1:  # all but the gradient are written
                copies.append((tensor, held[-1]))
        if len(tensors) < 2 + len(_MOMENTS):  # with no amsgrad
            table.append(0)
        table.extend((address(step, held), 0, size) if step.is_cuda else (0, int(step), size))
        table.append(number)
    if like is None or like.is_meta:
        return
    views = [view("like", (0,), like.dtype), view("tensors", (len(table),), torch.int64)]
    addresses, gpu = [0, table.buffer_info()[0]], like.get_device()
    if lr is not None:
        held.append(lr := lr.to(like.device))
        views.append(view("device_lr", (1,), torch.float32))
        addresses.append(lr.data_ptr())
    first_moment = entries[0].tensors[2]
    numbers = {**numbers, "fp32_moments": first_moment.dtype != like.dtype}
    invoke(shim(gpu).prepare("adamw", views, list(numbers.items())), gpu, addresses)
    for tensor, copy in copies:
        tensor.copy_(copy)


class AdamW(torch.optim.AdamW):
    """torch.optim.AdamW, as one pass over the memory of all parameters.

    What is stored in fp16 or bf16 is rounded without bias, so that updates below its last bit are
    not lost; `stochastic_rounding=False` rounds to nearest, as torch does. The moments of fp16
    parameters are fp32, and with `fp32_moments` so are those of bf16 parameters. A parameter group
    may set either option for itself.
    """

    def __init__(
        self,
        *args: Any,
        fp32_moments: bool = False,
        stochastic_rounding: bool = True,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        options = {"fp32_moments": fp32_moments, "stochastic_rounding": stochastic_rounding}
        for name, value in options.items():
            # Defaults are left out, so that the state_dict has exactly torch's keys.
            if bool(value) != _EXTRA_OPTIONS[name]:
                self.defaults[name] = bool(value)
                for group in self.param_groups:
                    group.setdefault(name, bool(value))
        self._step_supports_amp_scaling = False  # so GradScaler unscales, even with fused=True
        if self.defaults.get("differentiable"):
            raise ValueError("differentiable is True, and dsops's AdamW has no gradient")

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._widen_loaded_moments()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """A group keeps its own options unless the checkpoint sets them."""
        options_before = [
            {name: group[name] for name in _EXTRA_OPTIONS if name in group}
            for group in self.param_groups
        ]
        super().load_state_dict(state_dict)
        groups = zip(self.param_groups, options_before, state_dict["param_groups"], strict=True)
        for group, options, saved_group in groups:
            group.update(options | group)
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                if _moment_dtype(parameter.dtype, group) == parameter.dtype:
                    continue
                for name, saved in state_dict["state"].get(key, {}).items():
                    if name in _MOMENTS and saved.dtype != parameter.dtype:
                        # Torch has rounded it to the parameter's dtype.
                        self.state[parameter][name] = saved.to(
                            parameter.device, torch.float32, copy=True
                        )
        self._widen_loaded_moments()

    def _widen_loaded_moments(self) -> None:
        for group in self.param_groups:
            for parameter in group["params"]:
                state = self.state.get(parameter, {})
                if "exp_avg_sq" in state and _moment_dtype(parameter.dtype, group) == torch.float32:
                    _widen_moments(state, group)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        with torch.enable_grad():
            loss = closure() if closure else None
        with torch.no_grad():
            # Everything is checked before anything changes.
            numbers = itertools.count()
            groups = [(self._batches(g, numbers), _settings(g)) for g in self.param_groups]
            for parameter in (p for group in self.param_groups for p in group["params"]):
                if parameter.grad is not None:
                    mark_written(parameter)
            for batches, settings in groups:
                for entries in batches:
                    steps = [entry.step for entry in entries]
                    torch._foreach_add_(steps, 1)
                    try:
                        _update(entries, *settings)
                    except RuntimeError:  # the build does not cover this GPU
                        torch._foreach_add_(steps, -1)
                        raise
        return loss

    def _batches(self, group: dict[str, Any], numbers: Iterator[int]) -> list[list[_Entry]]:
        batches = defaultdict(list)
        for parameter, number in zip(
            {id(p): p for p in group["params"]}.values(), numbers, strict=False
        ):
            if parameter.grad is not None:
                entry = _entry(parameter, self.state[parameter], group, number)
                batches[parameter.device, parameter.dtype, entry.step.is_cuda].append(entry)
        counts_on_host = any(device.type == "cuda" and not on_gpu for device, _, on_gpu in batches)
        if counts_on_host and torch.cuda.is_current_stream_capturing():
            raise ValueError("capturable is False; a CUDA graph needs capturable=True")
        for entries in batches.values():
            shim(entries[0].tensors[0].get_device())  # which may be missing
        return [part for entries in batches.values() for part in _apart(entries)]
