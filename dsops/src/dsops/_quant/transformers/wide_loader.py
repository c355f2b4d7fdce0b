"""Quantizes a wide checkpoint while it is loaded.

This is quantize_model's own procedure, on weights that are read from the files whenever it asks for
one. So one wide weight is in memory at a time, and the result is the same.
"""

import math
from collections.abc import Collection, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsops._quant import summary
from dsops._quant.calibration.blocks import BlockQuantizer
from dsops._quant.layer_choice import NEW, Choice, Target
from dsops._quant.model import checked_choice, finish_model, is_finite, quantize_on_random_tokens
from dsops._quant.replace import wide_weights
from dsops._quant.scheme import Scheme
from dsops._quant.tensor import QuantizedTensor
from dsops._quant.transformers.checkpoint import Checkpoint
from dsops._quant.transformers.conversions import Rules
from dsops._quant.transformers.loader import Loader


class Options(NamedTuple):
    scheme: Scheme
    skip: Collection[str] | None
    has_default_group_size: bool
    progress: bool


class _WeightsOnDisk(Mapping[str, Tensor]):
    """Like the result of `wide_weights`, but it keeps none of them."""

    def __init__(self, loader: "WideLoader", target: Target) -> None:
        self.loader, self.target = loader, target

    def __iter__(self) -> Iterator[str]:
        return iter(self.target.is_transposed)

    def __len__(self) -> int:
        return len(self.target.is_transposed)

    def __getitem__(self, name: str) -> Tensor:
        weight = self.loader.read(self.target.module_name, name)
        return weight.mT if self.target.is_transposed[name] else weight


def _tie_weights(model: Any) -> None:
    """from_pretrained does this last, and the choice of weights depends on it."""
    for name, source in model.all_tied_weights_keys.items():
        module_name, _, weight_name = name.rpartition(".")
        setattr(
            model.get_submodule(module_name), weight_name, model.get_parameter_or_buffer(source)
        )


def _free_empty_weights(module: Any) -> None:
    """They have found their device. Code that uses one before its block's turn gets NaN."""
    for name in module._layouts:
        for part, value in (("codes", 0), ("scale", math.nan), ("offset", 0)):
            empty = module._buffers[f"{name}_{part}"]
            if empty is not None:
                module._buffers[f"{name}_{part}"] = empty.new_full((), value).expand(empty.shape)


class WideLoader(Loader):
    def __init__(self, options: Options, model: Any, checkpoint: Checkpoint, rules: Rules) -> None:
        self.options, self.model, self.checkpoint = options, model, checkpoint
        self.converter, self.rules = rules, rules.all
        self.conversions = rules.conversions(checkpoint)
        self.provided = self.conversions.keys()
        _tie_weights(model)
        self.size_before = summary.size_of(model)
        self.choice = self._choose()
        self.targets = self.choice.targets

        names = {name for target in self.targets for name in target.weight_names()}
        self.shapes = {name: model.get_parameter(name).shape for name in names}
        self.keys = {key for name in names for key in self.conversions[name].patterns}
        for name in sorted(names):
            if left_wide := set(self.conversions[name].names) - names:
                raise ValueError(
                    f"{name!r} and {min(left_wide)!r} are one tensor in the checkpoint, so name "
                    "both or neither in `skip`"
                )

    def _choose(self) -> Choice:
        choice = checked_choice(self.model, self.options.skip, self.options.scheme)
        targets, reasons = [], dict(choice.reasons)
        for target in choice.targets:
            if all(name in self.provided for name in target.weight_names()):
                targets.append(target)
            else:
                reasons |= dict.fromkeys(target.weight_names(), NEW)
        if not targets:
            raise ValueError(
                f"the checkpoint has none of the weights of {type(self.model).__name__} that are "
                f"to be quantized, such as {choice.targets[0].weight_names()[0]!r}"
            )
        return Choice(targets, reasons)

    def empty_weights(self, target: Target) -> dict[str, QuantizedTensor]:
        weights = wide_weights(self.model, target)
        return {name: self.options.scheme.quantize(weight) for name, weight in weights.items()}

    def read(self, module_name: str, weight_name: str) -> Tensor:
        """A wide weight, on the device and in the dtype that from_pretrained would give it."""
        name = f"{module_name}.{weight_name}"
        q = self.model.get_submodule(module_name).quantized_weight(weight_name)
        device, dtype = q.device, q.dtype
        del q

        def read_tensor(key: str) -> Tensor:
            tensor = self.checkpoint[key]
            if not tensor.is_floating_point() or tensor.element_size() < 2:
                raise TypeError(f"the checkpoint has {key!r} in {tensor.dtype}; expected it wide")
            return tensor.to(device, dtype)

        weight = self.converter.convert(self.conversions[name], name, read_tensor)
        if weight.shape != self.shapes[name]:
            raise ValueError(
                f"the checkpoint has {name!r} in shape {list(weight.shape)}; expected "
                f"{list(self.shapes[name])}. Load it with the config that it was saved with."
            )
        if not is_finite(weight):
            raise ValueError(f"the checkpoint has a NaN or an infinity in {name!r}")
        return weight

    def _quantize(self, targets: list[Target], bar: Any, runs_model: bool) -> dict[str, str]:
        quantizer = BlockQuantizer(
            self.model,
            targets,
            self.options.scheme,
            device=None,
            count_one=lambda: bar.update(1),
            read_weights=lambda target: _WeightsOnDisk(self, target),
        )
        if runs_model:
            quantize_on_random_tokens(quantizer, self.model)
        quantizer.quantize_the_rest()
        return quantizer.methods

    def fill(self) -> None:
        model, options = self.model, self.options
        if any(parameter.is_meta for parameter in model.parameters()):
            raise ValueError(
                "device_map offloads a part of the model, and quantized weights cannot be "
                "offloaded. Pass a device_map that has only GPUs, or only the CPU."
            )
        for target in self.targets:
            _free_empty_weights(model.get_submodule(target.module_name))

        tqdm = torch.hub.tqdm  # type: ignore[attr-defined]
        with tqdm(total=len(self.targets), unit="layer", disable=not options.progress) as bar:
            methods = self._quantize(self.targets, bar, runs_model=options.scheme.search)
            # The run turns any error into a warning. One from reading is raised here instead.
            if unread := [t for t in self.targets if not methods.keys() >= {*t.weight_names()}]:
                methods |= self._quantize(unread, bar, runs_model=False)

        finish_model(model, self.targets, options.has_default_group_size)
        summary.report(
            model, self.choice, methods, options.scheme, self.size_before, options.progress
        )
