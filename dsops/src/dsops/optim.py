"""Optimizers, with the arguments and state_dict of torch's."""

import math
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from dsops._core import checks
from dsops._core.launch import LOW_ADDRESS, is_freed, mark_written, shim
from dsops._core.modes import PLAIN_TYPES
from dsops._ops import adamw

__all__ = ["AdamW"]

# Torch's forms of a parameter group, and of one parameter's state.
_Group = dict[str, Any]
_State = dict[str, Any]

_MOMENTS = ("exp_avg", "exp_avg_sq")
_MOMENTS_WITH_AMSGRAD = (*_MOMENTS, "max_exp_avg_sq")

# The options that torch's AdamW lacks, with their defaults.
_EXTRA_OPTIONS = {"fp32_moments": False, "stochastic_rounding": True}


def _moment_dtype(parameter_dtype: torch.dtype, group: _Group) -> torch.dtype:
    """fp16 cannot hold the square of an ordinary gradient, so its moments are always fp32."""
    if parameter_dtype == torch.float16 or group.get("fp32_moments"):
        return torch.float32
    return parameter_dtype


def _widen_moments(state: _State, group: _Group) -> None:
    """Converts the moments of a checkpoint to fp32."""
    was_fp16 = state["exp_avg_sq"].dtype == torch.float16
    for name in _MOMENTS_WITH_AMSGRAD:
        if name in state:
            state[name] = state[name].float()
    if was_fp16:
        # Where the square underflowed, the next step would divide the mean by eps alone. The square
        # of the mean, with the square's bias, gives a step of about the learning rate instead.
        step = max(float(state["step"]), 1)
        first_bias, second_bias = (1 - float(beta) ** step for beta in group["betas"])
        estimate = (state["exp_avg"] / first_bias).square() * second_bias
        square = state["exp_avg_sq"]
        state["exp_avg_sq"] = torch.where(square == 0, estimate, square)


def _is_expanded(tensor: Tensor) -> bool:
    dims = zip(tensor.shape, tensor.stride(), strict=True)
    return any(size > 1 and stride == 0 for size, stride in dims)


def _local_shard(name: str, tensor: Any, parameter: Any) -> Any:
    placements = parameter.placements
    if name == "grad" and tensor.placements != placements:
        tensor = tensor.redistribute(placements=placements)
    if tensor.placements != placements or any(placement.is_partial() for placement in placements):
        raise ValueError(f"{name} is placed as {tensor.placements}; expected shards or copies")
    return tensor.to_local()


def _local_memory(name: str, tensor: Tensor, parameter: Tensor) -> Tensor:
    """The memory that this process updates, which for a DTensor is its shard."""
    is_subclass = type(tensor) not in PLAIN_TYPES
    if is_subclass and hasattr(tensor, "to_local") and hasattr(parameter, "to_local"):
        tensor = _local_shard(name, tensor, parameter)
    if is_freed(tensor):
        raise ValueError(f"{name} has no memory: its storage has been freed, or it is a wrapper")
    if name != "grad" and not tensor.is_contiguous() and _is_expanded(tensor):
        raise ValueError(f"{name} is an expanded view; expected one that can be written")
    return tensor


def _checked_update(parameter: Tensor, state: _State, group: _Group, position: int) -> adamw.Update:
    """Checks a parameter, its gradient and its state. The first step creates the state."""
    checks.first_input("parameter", parameter if parameter.dim() else parameter[None])
    moment_names = _MOMENTS_WITH_AMSGRAD if group["amsgrad"] else _MOMENTS
    moment_dtype = _moment_dtype(parameter.dtype, group)
    if not state:
        counts_on_device = group.get("capturable") or group.get("fused")
        step_device = parameter.device if counts_on_device else "cpu"
        state["step"] = torch.zeros((), dtype=torch.float32, device=step_device)
        for name in moment_names:
            state[name] = torch.zeros_like(parameter, dtype=moment_dtype)

    shape, step = parameter.shape, state["step"]
    tensors: dict[str, Any] = {"parameter": parameter, "grad": parameter.grad}
    checks.other_input("grad", tensors["grad"], (parameter.dtype,), parameter)
    checks.shape("grad", tensors["grad"], shape)
    for name in moment_names:
        tensors[name] = state.get(name)
        checks.other_input(name, tensors[name], (moment_dtype,), parameter)
        checks.shape(name, tensors[name], shape)
    if step.is_cuda:
        checks.other_input("step", step, (torch.float32,), parameter)

    local_tensors = []
    for name, tensor in tensors.items():
        # Nearly every tensor passes this quick test, and a step may have thousands.
        if (
            type(tensor) in PLAIN_TYPES
            and tensor.is_contiguous()
            and tensor.data_ptr() >= LOW_ADDRESS
        ):
            local_tensors.append(tensor)
        else:
            local_tensors.append(_local_memory(name, tensor, parameter))
    return adamw.Update(local_tensors, step, position)


def _checked_settings(group: _Group) -> adamw.Settings:
    lr = group["lr"]
    gpu_lr = lr.float() if isinstance(lr, Tensor) and lr.is_cuda else None
    beta1, beta2 = (checks.number("betas", float(beta), 0, 1) for beta in group["betas"])
    numbers = {
        "lr": float(lr) if gpu_lr is None else 0.0,
        "beta1": beta1,
        "beta2": beta2,
        "weight_decay": float(group["weight_decay"]),
        "eps": float(group["eps"]),
        "maximize": bool(group.get("maximize")),
        "stochastic_rounding": bool(group.get("stochastic_rounding", True)),
    }
    for name, value in numbers.items():
        if math.isnan(value):
            raise ValueError(f"{name} is nan; expected a number")
    return adamw.Settings(numbers, gpu_lr)


def _check_can_launch(update: adamw.Update) -> None:
    parameter = update.tensors[0]
    if parameter.is_cuda and not update.step.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError("capturable is False; a CUDA graph needs capturable=True")
    shim(parameter.get_device())  # raises if this build has no library for the device


def _take_step(updates: list[adamw.Update], settings: adamw.Settings) -> None:
    steps = [update.step for update in updates]
    torch._foreach_add_(steps, 1)
    try:
        adamw.launch(updates, settings)
    except RuntimeError:  # the build does not cover this GPU
        torch._foreach_add_(steps, -1)
        raise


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
        """A group keeps its extra options unless the checkpoint sets them."""
        old_groups = list(self.param_groups)
        super().load_state_dict(state_dict)
        groups = zip(self.param_groups, old_groups, state_dict["param_groups"], strict=True)
        for group, old_group, saved_group in groups:
            for name in _EXTRA_OPTIONS:
                if name in old_group:
                    group.setdefault(name, old_group[name])
            for parameter, key in zip(group["params"], saved_group["params"], strict=True):
                if _moment_dtype(parameter.dtype, group) != parameter.dtype:
                    self._reload_wide_moments(parameter, state_dict["state"].get(key, {}))
        self._widen_loaded_moments()

    def _reload_wide_moments(self, parameter: Tensor, saved_state: _State) -> None:
        """Torch's load_state_dict has rounded them to the parameter's dtype."""
        for name, saved in saved_state.items():
            if name in _MOMENTS_WITH_AMSGRAD and saved.dtype != parameter.dtype:
                self.state[parameter][name] = saved.to(parameter.device, torch.float32, copy=True)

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
            launches = self._checked_launches()  # first, so that a refused step changes nothing
            for group in self.param_groups:
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        mark_written(parameter)
            for updates, settings in launches:
                _take_step(updates, settings)
        return loss

    def _checked_launches(self) -> list[tuple[list[adamw.Update], adamw.Settings]]:
        launches = []
        first_position = 0
        for group in self.param_groups:
            parameters = list({id(p): p for p in group["params"]}.values())  # without duplicates
            batches = self._checked_batches(parameters, group, first_position)
            first_position += len(parameters)
            settings = _checked_settings(group)
            for batch in batches:
                _check_can_launch(batch[0])
                launches += [(updates, settings) for updates in adamw.split_into_launches(batch)]
        return launches

    def _checked_batches(
        self, parameters: list[Tensor], group: _Group, first_position: int
    ) -> list[list[adamw.Update]]:
        """The updates of a batch share a device, a dtype and the place where steps are counted."""
        batches = defaultdict(list)
        for position, parameter in enumerate(parameters, first_position):
            if parameter.grad is not None:
                update = _checked_update(parameter, self.state[parameter], group, position)
                batches[parameter.device, parameter.dtype, update.step.is_cuda].append(update)
        return list(batches.values())
