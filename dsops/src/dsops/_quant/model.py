"""Quantizes a model's weights."""

import warnings
import weakref
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, Parameter

from dsops._core import install
from dsops._core.checks import list_dtypes
from dsops._core.launch import DTYPES
from dsops._core.modules import check_model, has_hooks
from dsops._quant import frozen, load_hooks, pretrained, summary
from dsops._quant.calibration import batches
from dsops._quant.calibration.batches import Arguments
from dsops._quant.calibration.blocks import BlockQuantizer
from dsops._quant.layer_choice import Choice, Target, choose_weights, wide_weight
from dsops._quant.module import QuantizedModule
from dsops._quant.replace import wide_weights
from dsops._quant.scheme import Scheme
from dsops._quant.transformers.saving import update_configs


def is_finite(weight: Tensor) -> bool:
    low, high = weight.aminmax()  # unlike weight.isfinite(), this allocates nothing large
    return bool(low.isfinite() and high.isfinite())


def _check_target(model: Module, target: Target, scheme: Scheme) -> None:
    name = target.module_name
    module = model.get_submodule(name)
    has_plain_weights = all(type(getattr(module, key)) is Parameter for key in target.is_transposed)
    if not isinstance(module, QuantizedModule) and (
        not has_plain_weights or has_hooks(vars(module))
    ):
        raise ValueError(
            f"model has hooks on {name!r}, or has sharded or wrapped its weight. Quantize it "
            "before that, or name the layer in `skip`."
        )
    for weight in wide_weights(model, target).values():
        if weight.dtype not in DTYPES:
            raise TypeError(f"model has {weight.dtype} in {name!r}; expected {list_dtypes(DTYPES)}")
        if not weight.is_meta and not is_finite(weight):
            raise ValueError(f"model has a NaN or an infinity in {name!r}")
        scheme.check(weight)


def checked_choice(model: Module, skip: Collection[str] | None, scheme: Scheme) -> Choice:
    check_model(model)
    if wide_weight(model) is not None:
        raise TypeError("model is itself a layer. Use dsops.nn.QuantizedLinear.from_weight.")
    pretrained.tie_meta_weights(model)
    choice = choose_weights(model, skip)
    if not choice.targets and not any(isinstance(m, QuantizedModule) for m in model.modules()):
        reasons = ", or ".join(sorted(set(choice.reasons.values()))) or "absent"
        raise ValueError(
            f"model has no weight to quantize: each matrix is {reasons}. Pass skip=() to quantize "
            "its heads too."
        )
    for target in choice.targets:
        _check_target(model, target, scheme)
    return choice


def _has_values(model: Module) -> bool:
    return not any(tensor.is_meta for tensor in (*model.parameters(), *model.buffers()))


def _calibration_calls(model: Module, calibration: Any, scheme: Scheme) -> list[Arguments]:
    if scheme.format == "fp8":
        raise ValueError("calibration needs int8 or int4, and format is 'fp8'")
    if not _has_values(model):
        raise ValueError("calibration needs the model's weights, and some are on the meta device")
    return batches.as_calls(model, calibration)


def _gpu_for_calibration(model: Module) -> torch.device | None:
    """Calibration is slow on a CPU, so a model that is there borrows a GPU, a block at a time."""
    is_on_cpu = all(parameter.is_cpu for parameter in model.parameters())
    has_gpu = torch.cuda.is_available() and install.build_record().backend == install.GPU_BACKEND
    return torch.device("cuda") if is_on_cpu and has_gpu else None


def quantize_on_random_tokens(quantizer: BlockQuantizer, whole_model: Module) -> None:
    runner = pretrained.token_model(whole_model)
    if runner is None or not _has_values(runner):
        return
    try:
        call = Arguments((), pretrained.random_inputs(runner))
        quantizer.quantize_by_running(runner, [call], is_calibrating=False)
    except Exception as error:
        warnings.warn(
            f"the model did not run on random tokens ({type(error).__name__}: {error}), so its "
            "remaining weights are quantized a little less accurately. Pass calibration=.",
            stacklevel=4,
        )


def finish_model(model: Module, targets: Sequence[Target], has_default_group_size: bool) -> None:
    """Makes a model whose targets are now quantized refuse to train them, and save and load."""
    whole_model = pretrained.outermost_model(model)
    modules: list[Any] = [model.get_submodule(target.module_name) for target in targets]
    for module in modules:
        module._has_default_group_size = has_default_group_size
    frozen.guard_layers(whole_model, modules)
    load_hooks.install(model)
    load_hooks.install(whole_model)
    update_configs(whole_model)


@torch.no_grad()
def quantize_model(
    model: Module,
    format: str = "int4",
    group_size: int | None = None,
    symmetric: bool = True,
    *,
    search: bool | None = None,
    calibration: Iterable[Any] | None = None,
    skip: Collection[str] | None = None,
    device: torch.device | str | None = None,
    progress: bool = True,
) -> Module:
    """Quantizes the weights of the model's matrix products in place, and returns the model.

    By default a weight takes 4.5 bits. `calibration`, a few batches of inputs, makes the result
    more accurate. `device` is where the work is done, a block at a time.

    `skip` names modules to leave, and by default is the output layer. Heads and other layers
    outside the model's blocks are left too, unless `skip` is empty. Routers and tied weights are
    always left, and so are weights that require a gradient when others have been frozen.
    """
    # All checks come first, so that a refused call changes nothing.
    scheme = Scheme.from_options(format, group_size, symmetric, search)
    choice = checked_choice(model, skip, scheme)
    calls = None if calibration is None else _calibration_calls(model, calibration, scheme)
    if device is not None:
        device = torch.empty(0, device=device).device
    elif calls:
        device = _gpu_for_calibration(model)

    whole_model = pretrained.outermost_model(model)
    is_only_constructed = pretrained.is_only_constructed(whole_model)
    size_before = summary.size_of(model)
    # After the replacement this holds only the weights that something else keeps alive.
    old_weights: weakref.WeakValueDictionary[str, Tensor] = weakref.WeakValueDictionary()
    for target in choice.targets:
        module = model.get_submodule(target.module_name)
        old_weights[target.module_name] = getattr(module, next(iter(target.is_transposed)))

    # This is tqdm's bar if that is installed, and otherwise torch's substitute.
    with torch.hub.tqdm(total=len(choice.targets), unit="layer", disable=not progress) as bar:  # type: ignore[attr-defined]
        quantizer = BlockQuantizer(model, choice.targets, scheme, device, lambda: bar.update(1))
        try:
            if calls:
                quantizer.quantize_by_running(model, calls, is_calibrating=True)
                if choice.targets and not quantizer.methods:
                    raise ValueError("calibration reached none of the layers to be quantized")
            elif scheme.search and choice.targets:
                quantize_on_random_tokens(quantizer, whole_model)
            quantizer.quantize_the_rest()
        finally:  # what an interrupted call has quantized is in order too
            done = [t for t in choice.targets if t.weight_names()[0] in quantizer.methods]
            if done:
                finish_model(model, done, has_default_group_size=group_size is None)

    for target in choice.targets:
        module = model.get_submodule(target.module_name)
        vars(module)["_has_default_mode"] = is_only_constructed and module.training
    frozen.guard_optimizers(dict(old_weights))
    summary.report(model, choice, quantizer.methods, scheme, size_before, progress)
    return model
