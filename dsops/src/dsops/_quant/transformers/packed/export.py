"""Decides how each weight of a model goes into a compressed-tensors checkpoint."""

import copy
import dataclasses
import math
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import WeightConverter, revert_weight_conversion

from dsops._core.modules import name_pattern, unpatched_class
from dsops._quant.experts import stack_size
from dsops._quant.module import QuantizedModule
from dsops._quant.tensor import QuantizedTensor
from dsops._quant.transformers.packed.compressed_tensors import packed_parts, zero_points_of
from dsops._quant.transformers.packed.export_config import (
    EXPERTS,
    VLLM_GROUP_SIZES,
    WeightScheme,
    quantization_config,
)
from dsops._quant.transformers.packed.rows import llama4_rules, numbered_rows, rows_in
from dsops._quant.transformers.saving import default_rules, update_configs

_JOINED_BY_VLLM = (("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj"))
_USE_OWN_FORMAT = "or use save_pretrained, whose files only dsops reads"


def _check_model(model: Any) -> None:
    if not any(isinstance(module, QuantizedModule) for module in model.modules()):
        raise ValueError("model has no quantized weight. Call dsops.quantize_model first.")
    if getattr(model, "hf_quantizer", None) is not None:
        raise ValueError("model was also quantized by another library")
    for name, module in model.named_modules():
        if hasattr(module, "base_layer"):
            raise ValueError(f"model has an adapter on {name!r}. Merge or unload it first.")
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        if tensor.is_meta:
            raise ValueError(f"model has {name!r} on the meta device, or has offloaded it")


def _check_scheme(name: str, q: QuantizedTensor) -> None:
    if q.format == "fp8":
        raise ValueError(
            f"{name!r} is in fp8, and only int4 and int8 can be saved as compressed-tensors. "
            f"Quantize to one of those, {_USE_OWN_FORMAT}."
        )
    if q.offset is not None and zero_points_of(q) is None:
        raise ValueError(
            f"{name!r} has offsets that are no whole zero points, which compressed-tensors needs. "
            f"Quantize with search=True or symmetric=True, {_USE_OWN_FORMAT}."
        )


def _whole_group_size(q: QuantizedTensor) -> int:
    """The largest size that divides both its groups and its rows."""
    return math.gcd(min(q.group_size, q.shape[-1]), q.shape[-1])


def _in_groups_of(size: int, q: QuantizedTensor) -> QuantizedTensor:
    """The same values. The size divides its groups, whose scales are repeated."""
    if size == q.group_size:
        return q
    groups = torch.arange(0, q.shape[-1], size, device=q.device) // q.group_size
    offset = None if q.offset is None else q.offset[..., groups]
    return dataclasses.replace(q, scale=q.scale[..., groups], offset=offset, group_size=size)


def _can_be_in_groups_of(size: int, q: QuantizedTensor) -> bool:
    return size == min(q.group_size, q.shape[-1]) or size >= VLLM_GROUP_SIZES[0]


def _cannot_save_experts(name: str, problem: str) -> ValueError:
    return ValueError(
        f"the experts in {name!r} {problem}. vLLM and transformers load this model's experts only "
        "if all are quantized alike, symmetrically and in whole groups. Quantize them so, "
        f"{_USE_OWN_FORMAT}."
    )


def _layer_of(key: str) -> str:
    return key.rpartition(".")[0]


def _listed(names: list[str]) -> str:
    return ", ".join(dict.fromkeys(name_pattern(name).removesuffix(".weight") for name in names))


class Export:
    """Making one raises an error if the model cannot be saved."""

    def __init__(self, model: Any) -> None:
        _check_model(model)
        self.model = model
        # What a loader will construct. It has the original classes, and does the saving.
        with torch.device("meta"):
            self.twin: Any = unpatched_class(model)(copy.deepcopy(model.config))
        self.twin.to(model.dtype)
        added_rules = llama4_rules(model)
        self.needs_new_transformers = not added_rules
        self.twin._weight_conversions = [*default_rules(self.twin), *added_rules]
        self.converters = [
            rule.reverse_transform()
            for rule in self.twin._weight_conversions
            if isinstance(rule, WeightConverter)
        ]
        self.twin_modules = dict(self.twin.named_modules())

        # All of these are by the weight's name in the model.
        self.layers: dict[str, QuantizedTensor] = {}
        self.experts: dict[str, QuantizedTensor] = {}  # stacks that are saved one by one
        self.dequantized: dict[str, str] = {}  # with the reason
        for module_name, module in model.named_modules():
            for name in module._layouts if isinstance(module, QuantizedModule) else ():
                self._place(f"{module_name}.{name}", module.quantized_weight(name))
        self._give_experts_one_scheme()
        if not self.layers and not self.experts:
            raise ValueError(
                f"compressed-tensors can hold none of the quantized weights: "
                f"{'; '.join(self._dequantized_lines())}. Use save_pretrained."
            )

    def _converter_of(self, name: str) -> Any:
        return next((rule for rule in self.converters if rule.rename_source_key(name)[1]), None)

    def _is_saved_one_by_one(self, name: str) -> bool:
        converter = self._converter_of(name)
        return converter is not None and "experts.*." in converter.target_patterns[0]

    def _why_not_packed(self, name: str, q: QuantizedTensor) -> str | None:
        module = self.twin_modules.get(_layer_of(name))
        if q.dim() > 2:
            return "a stack that this model's checkpoints keep in one tensor"
        if not isinstance(module, torch.nn.Linear) or not name.endswith(".weight"):
            return f"in a {type(module).__name__}, which is no Linear"
        if self._converter_of(name) is not None:
            return "joined or split in this model's checkpoints"
        if not _can_be_in_groups_of(_whole_group_size(q), q):
            return f"a width of {q.shape[-1]} is no multiple of the group size, {q.group_size}"
        return None

    def _place(self, name: str, q: QuantizedTensor) -> None:
        if self._is_saved_one_by_one(name):
            _check_scheme(name, q)
            self.experts[name] = q
        elif reason := self._why_not_packed(name, q):
            self.dequantized[name] = reason
        else:
            _check_scheme(name, q)
            self.layers[name] = _in_groups_of(_whole_group_size(q), q)

    def _give_experts_one_scheme(self) -> None:
        """transformers has one scheme for all experts, and fills any wide ones at random."""
        for name, parameter in self.model.named_parameters():
            if parameter.dim() == 3 and self._is_saved_one_by_one(name):
                raise _cannot_save_experts(name, "are not quantized")
        stacks = list(self.experts.values())
        is_by_row = all(q.group_size >= q.shape[-1] for q in stacks)
        is_by_row &= len({WeightScheme.from_weight(q) for q in stacks}) == 1
        size = math.gcd(*map(_whole_group_size, stacks))
        for name, q in self.experts.items():
            if q.offset is not None:
                raise _cannot_save_experts(name, "are asymmetric")
            if q.format != stacks[0].format:
                raise _cannot_save_experts(name, f"are in {q.format}, and others are not")
            if not is_by_row:
                if not _can_be_in_groups_of(size, q):
                    problem = f"have a width of {q.shape[-1]} and groups of {q.group_size}"
                    raise _cannot_save_experts(name, f"{problem}, while {size} would suit all")
                self.experts[name] = _in_groups_of(size, q)
        if len({WeightScheme.from_weight(q) for q in self.experts.values()}) > 1:
            raise _cannot_save_experts(min(self.experts), "have other groups than other experts")

    def _dequantized_lines(self) -> list[str]:
        names_by_reason = defaultdict(list)
        for name, reason in self.dequantized.items():
            names_by_reason[reason].append(name)
        return [f"{_listed(names)} ({reason})" for reason, names in names_by_reason.items()]

    def _layers_unlike_their_partners(self) -> Iterator[str]:
        schemes = {name: WeightScheme.from_weight(q) for name, q in self.layers.items()}
        for name, scheme in schemes.items():
            parent, _, child = _layer_of(name).rpartition(".")
            partners = next((group for group in _JOINED_BY_VLLM if child in group), ())
            for partner in (f"{parent}.{partner}" for partner in partners):
                if partner in self.twin_modules and schemes.get(f"{partner}.weight") != scheme:
                    yield name

    def warnings(self) -> Iterator[str]:
        if self.dequantized:
            lines = "\n  ".join(self._dequantized_lines())
            yield f"these weights are saved dequantized, at full size:\n  {lines}"
        packed = self.layers | self.experts
        rounded = [n for n, q in packed.items() if (q.scale.to(q.dtype) != q.scale).any()]
        if rounded:
            yield (
                f"the scales of {_listed(rounded)} are rounded to the model's dtype, in which "
                "other programs load them"
            )
        if unlike := list(self._layers_unlike_their_partners()):
            yield (
                "vLLM cannot load this checkpoint, as it joins the projections of attention or of "
                f"an MLP, and these are not quantized like their partners: {_listed(unlike)}"
            )
        if self.experts and self.needs_new_transformers:
            yield (
                "to load these experts without dsops, use vLLM or transformers 5.17 or later. "
                "Earlier versions of transformers may fill them at random."
            )

    def _in_checkpoint(self, state: dict[str, Tensor]) -> dict[str, Tensor]:
        return revert_weight_conversion(self.twin, state)  # type: ignore[no-any-return,unused-ignore]

    def _key_of(self, name: str) -> str:
        """The checkpoint's key for a weight that is only renamed."""
        return next(iter(self._in_checkpoint({name: torch.empty(0)})))

    def _separate_experts(self, name: str, q: QuantizedTensor) -> dict[str, QuantizedTensor]:
        module_name, _, weight_name = name.rpartition(".")
        numbered = numbered_rows(q.shape[:-1])
        if self.model.get_submodule(module_name)._layouts[weight_name].is_transposed:
            numbered = numbered.mT
        refusal = ValueError(
            f"the experts in {name!r} cannot be split as this model's checkpoints have them. Use "
            "save_pretrained."
        )
        try:
            pieces = self._in_checkpoint({name: numbered})
        except (IndexError, KeyError, RuntimeError, ValueError) as error:
            raise refusal from error
        experts = {}
        for key, piece in pieces.items():
            rows = rows_in(piece)
            if (
                rows is None
                or rows.is_transposed
                or piece.dim() != 2
                or not key.endswith(".weight")
            ):
                raise refusal
            numbers = rows.numbers.to(q.device)
            experts[key] = q[numbers // q.shape[1], numbers % q.shape[1]]
        return experts

    def _packed_state(self) -> dict[str, Tensor]:
        state = {}

        def add(key: str, q: QuantizedTensor) -> None:
            state.update({f"{_layer_of(key)}.{part}": t for part, t in packed_parts(q).items()})

        for name, q in self.layers.items():
            add(self._key_of(name), q)
        for name, stack in self.experts.items():
            for key, q in self._separate_experts(name, stack).items():
                add(key, q)
        return state

    def _wide_state(self) -> dict[str, Tensor]:
        """By the model's names, and with each tied weight once."""
        state: dict[str, Tensor] = self.model.state_dict()
        for name, source in self.model.all_tied_weights_keys.items():
            if name in state and source in state and state[name].is_set_to(state[source]):
                del state[name]
        for name in (*self.layers, *self.experts, *self.dequantized):
            module_name, _, weight_name = name.rpartition(".")
            module = self.model.get_submodule(module_name)
            for key in module._flat_weight(weight_name, f"{module_name}."):
                del state[key]
            if name in self.dequantized:
                weight = getattr(module, weight_name).clone().cpu()
                is_conv1d = type(self.twin_modules.get(module_name)).__name__ == "Conv1D"
                state[name] = weight.T.contiguous() if is_conv1d else weight
        return state

    def _both_names(self, name: str) -> list[str]:
        """transformers knows a layer by the model's name, and vLLM by the checkpoint's."""
        keys = [name] if self._converter_of(name) else [name, self._key_of(name)]
        return [_layer_of(key) for key in keys]

    def _config(self) -> dict[str, Any]:
        schemes = {}
        if self.experts:
            schemes[EXPERTS] = WeightScheme.from_weight(next(iter(self.experts.values())))
        for name, q in self.layers.items():
            schemes |= dict.fromkeys(self._both_names(name), WeightScheme.from_weight(q))
        wide_layers = []
        for module_name, module in self.twin_modules.items():
            weight = module._parameters.get("weight")
            name = f"{module_name}.weight"
            is_matrix = weight is not None and weight.dim() >= 2
            if is_matrix and name not in self.layers and not isinstance(module, torch.nn.Embedding):
                wide_layers += self._both_names(name)
        has_stacks = any(map(stack_size, self.twin_modules.values()))
        if has_stacks and not self.experts and not any(".experts." in n for n in self.layers):
            wide_layers.append(EXPERTS)
        return quantization_config(schemes, wide_layers)

    def save(self, folder: Path) -> None:
        state = self._in_checkpoint(self._wide_state()) | self._packed_state()
        update_configs(self.twin)  # which takes dsops's mark off the parts of the config
        self.twin.config.quantization_config = self._config()
        if self.model.can_generate():
            self.twin.generation_config = self.model.generation_config
        self.twin.save_pretrained(folder, state_dict=state, save_original_format=False)
