"""Raises an error where a request to train a quantized weight would otherwise do nothing."""

import functools
import types
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Parameter, Sequential
from torch.optim import Optimizer

from dsops._core import modes
from dsops._quant.live_objects import instances_of


def cannot_train(layer_name: str | None) -> RuntimeError:
    layer = "this layer" if layer_name is None else repr(layer_name)
    return RuntimeError(
        f"the weight of {layer} is quantized, so it is frozen and cannot be trained. Name the "
        "layer in quantize_model's `skip`, or train a LoRA adapter on it, or train only its bias."
    )


def _refuse_if_quantized(module: Module) -> None:
    for layer in module.modules():
        if layer_name := vars(layer).get("_name_in_model"):
            raise cannot_train(layer_name)


class WeightStandIn(Parameter):
    """An empty parameter that stands for a quantized weight, and refuses to be trained."""

    layer_name: str | None = None

    @classmethod
    def for_layer(cls, layer_name: str, empty: Tensor) -> "WeightStandIn":
        stand_in = cls(empty, requires_grad=False)
        stand_in.layer_name = layer_name
        return stand_in

    @property
    def requires_grad(self) -> bool:
        return False

    @requires_grad.setter
    def requires_grad(self, requires_grad: bool) -> None:
        if requires_grad:
            raise cannot_train(self.layer_name)

    def requires_grad_(self, mode: bool = True) -> "WeightStandIn":
        self.requires_grad = mode
        return self

    @property
    def is_leaf(self) -> NoReturn:  # type: ignore[override]
        """Every optimizer asks this of the parameters that it is given."""
        raise cannot_train(self.layer_name)


@functools.cache
def guard_requires_grad() -> None:
    """Makes `requires_grad_(True)` refuse a module that contains a quantized layer.

    Torch's method visits only parameters, so the layer itself never hears of the call. The wrapper
    is installed with the first quantized model, and changes nothing for any other module.
    """
    torch_method = Module.requires_grad_

    @functools.wraps(torch_method)
    def requires_grad_(self: Module, requires_grad: bool = True) -> Module:
        if requires_grad:
            _refuse_if_quantized(self)
        return torch_method(self, requires_grad)

    Module.requires_grad_ = requires_grad_  # type: ignore[method-assign,assignment]


def _refuse_quantized_target_parameters(tuner: Any) -> None:
    targets: list[str] = []
    for config in tuner.peft_config.values():
        targets += getattr(config, "target_parameters", None) or ()
    for module_name, module in tuner.named_modules():
        for name in vars(module).get("_layouts", ()):
            if any(f"{module_name}.{name}".endswith(f".{target}") for target in targets):
                raise RuntimeError(
                    f"PEFT's target_parameters has {name!r} of {module_name!r}, which is quantized "
                    "and so is no parameter. Adapt only linear layers, or name that module in "
                    "quantize_model's `skip`."
                )


@functools.cache
def guard_peft() -> None:
    """Refuses quantized weights in `modules_to_save` and `target_parameters`, as PEFT wraps them.

    PEFT goes through a module's parameters one by one, so it never meets a quantized weight.
    """

    def check(parent: Module, name: str, child: Module | None) -> None:
        if child is not None and type(parent).__name__ == "ModulesToSaveWrapper":
            _refuse_if_quantized(child)
        if name == "base_model" and type(child).__name__ == "LoraModel":
            _refuse_quantized_target_parameters(child)

    if hasattr(torch.nn.modules.module, "register_module_module_registration_hook"):  # torch 2.0
        torch.nn.modules.module.register_module_module_registration_hook(check)


def _is_frozen(block: Module) -> bool:
    return not any(parameter.requires_grad for parameter in block.parameters())


def _trains_all_but_its_matrices(block: Module) -> bool:
    """Training only biases is allowed, and an adapter adds matrices, so neither counts."""
    parameters = dict(block.named_parameters())
    if not all(p.requires_grad and p.dim() <= 1 for p in parameters.values()):
        return False
    return any(not name.endswith("bias") for name in parameters)


def check_unfrozen_blocks(model: Module, _: Any) -> None:
    """Catches a loop that has unfrozen whole blocks, parameter by parameter.

    Such a loop never meets a quantized weight. It leaves a block whose norms are all trainable
    beside one that is frozen.
    """
    if not torch.is_grad_enabled() or modes.is_compiling():
        return
    for blocks in model.modules():
        if not isinstance(blocks, ModuleList | Sequential):
            continue
        frozen_classes = {type(block) for block in blocks.children() if _is_frozen(block)}
        for block in blocks.children():
            if type(block) in frozen_classes and _trains_all_but_its_matrices(block):
                _refuse_if_quantized(block)


def guard_layers(model: Module, layers: Iterable[Module]) -> None:
    """Makes these quantized layers, and the modules around them, refuse to be unfrozen."""
    names = {module: name for name, module in model.named_modules()}
    for layer in layers:
        vars(layer)["_name_in_model"] = names[layer]
    guard_requires_grad()
    guard_peft()
    has_blocks = any(isinstance(module, ModuleList | Sequential) for module in model.modules())
    if has_blocks and check_unfrozen_blocks not in model._forward_pre_hooks.values():
        model.register_forward_pre_hook(check_unfrozen_blocks)


def guard_optimizers(replaced_weights: Mapping[str, Tensor]) -> None:
    """Makes an optimizer that still holds one of these wide weights refuse its next step.

    Holding one is no error yet: a model is often trained first and quantized afterwards.
    """
    if not replaced_weights:
        return
    layer_names = {id(weight): name for name, weight in replaced_weights.items()}
    for optimizer in instances_of(Optimizer):
        stale_weights = {}
        for group in vars(optimizer).get("param_groups", ()):
            for parameter in group["params"]:
                if id(parameter) in layer_names:
                    stale_weights[layer_names[id(parameter)]] = parameter
        if stale_weights:
            _check_before_step(optimizer, stale_weights)


def _check_before_step(optimizer: Optimizer, stale_weights: Mapping[str, Tensor]) -> None:
    unchecked_step = optimizer.step

    def step(_: Optimizer, *args: Any, **kwargs: Any) -> Any:
        for layer_name, weight in stale_weights.items():
            # One that has a gradient is still in use, as a layer of another model.
            if weight.requires_grad and weight.grad is None:
                raise RuntimeError(
                    f"this optimizer was given the weight of {layer_name!r}, which has since been "
                    "quantized and is frozen. Name the layer in quantize_model's `skip`, or make "
                    "the optimizer after quantizing."
                )
        return unchecked_step(*args, **kwargs)

    # An LR scheduler marks the step that it has wrapped, and warns if the mark is gone.
    vars(step).update(getattr(unchecked_step, "__dict__", {}))
    vars(optimizer)["step"] = types.MethodType(step, optimizer)
