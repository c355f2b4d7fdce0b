"""Turns what a user passes as `calibration` into calls of the model."""

import inspect
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn import Module

from dsops._quant import pretrained

_PER_TOKEN_INPUTS = {"input_ids", "attention_mask", "token_type_ids", "position_ids"}
_EXPECTED = "expected tensors of inputs, or dicts of them as a tokenizer gives"


class Arguments(NamedTuple):
    args: tuple[Any, ...]
    kwargs: dict[str, Any]


def moved(value: Any, device: Any) -> Any:
    """A dict inside the arguments stays the same object, as blocks may pass state through it."""
    if isinstance(value, Arguments):
        kwargs = {name: moved(item, device) for name, item in value.kwargs.items()}
        return Arguments(moved(value.args, device), kwargs)
    if type(value) in (tuple, list):
        return type(value)(moved(item, device) for item in value)
    if not isinstance(value, Tensor):
        return value
    return (value.detach() if value.requires_grad else value).to(device)  # so it can be copied


def _without_padding(batch: dict[str, Any]) -> list[dict[str, Any]]:
    """Padding is no sample of what a model reads, so each padded sequence is taken alone."""
    mask = batch.get("attention_mask")
    if mask is None or mask.dim() != 2 or batch.keys() - _PER_TOKEN_INPUTS or mask.all():
        return [batch]
    return [
        {name: tensor[row, is_real][None] for name, tensor in batch.items()}
        for row, is_real in enumerate(mask.bool())
        if is_real.any()
    ]


def _as_batch(inputs: dict[str, Any]) -> dict[str, Any]:
    """A row of a tokenized data set is one sequence."""
    ids = inputs.get("input_ids")
    if not isinstance(ids, Tensor) or ids.dim() != 1:
        return inputs
    per_token = {*_PER_TOKEN_INPUTS, "labels", "decoder_input_ids", "decoder_attention_mask"}
    return {name: value[None] if name in per_token else value for name, value in inputs.items()}


def _with_decoder_tokens(model: Module, call: Arguments) -> Arguments:
    """Without them, an encoder-decoder would fail once its encoder had been quantized."""
    language_model = pretrained.token_model(model)
    ids = call.args[0] if call.args else call.kwargs.get("input_ids")
    has_only_tokens = ids is not None and not ids.is_floating_point() and len(call.args) <= 2
    takes_them = "decoder_input_ids" in inspect.signature(model.forward).parameters
    has_them = call.kwargs.keys() & {"labels", "decoder_input_ids", "decoder_inputs_embeds"}
    if language_model is None or not has_only_tokens or not takes_them or has_them:
        return call
    tokens = pretrained.decoder_tokens(language_model, ids)
    return Arguments(call.args, call.kwargs | {"decoder_input_ids": tokens})


def _calls_for(model: Module, batch: Any) -> list[Arguments]:
    language_model = pretrained.token_model(model)
    options = pretrained.forward_options(model)
    if isinstance(batch, Tensor):
        is_one_sequence = language_model is not None and batch.dim() == 1
        return [Arguments((batch[None] if is_one_sequence else batch,), options)]
    if isinstance(batch, Mapping):
        if isinstance(batch.get("input_ids"), list):
            raise TypeError(
                "calibration has lists of tokens. Give the tokenizer return_tensors='pt'."
            )
        inputs = dict(batch)
        if language_model is not None and not language_model.config.is_encoder_decoder:
            inputs.pop("labels", None)
        if language_model is not None:
            inputs = _as_batch(inputs)
        return [Arguments((), options | part) for part in _without_padding(inputs)]
    if isinstance(batch, tuple | list) and batch and isinstance(batch[0], Tensor):
        return [Arguments(tuple(batch), options)]
    raise TypeError(f"calibration has a {type(batch).__name__}; {_EXPECTED}")


def _check_tokens(model: Any, call: Arguments) -> None:
    """On a GPU, a token that the embedding lacks would end the process's use of CUDA."""
    ids = call.args[0] if call.args else call.kwargs.get("input_ids")
    if pretrained.token_model(model) is not model or ids is None or ids.numel() == 0:
        return
    vocabulary = len(model.get_input_embeddings().weight)
    if ids.min() < 0 or ids.max() >= vocabulary:
        raise ValueError(
            f"calibration has tokens from {ids.min()} to {ids.max()}, and the model has "
            f"{vocabulary}. Use the model's own tokenizer."
        )


def as_calls(model: Module, calibration: Any) -> list[Arguments]:
    if isinstance(calibration, Tensor | Mapping):
        calibration = [calibration]
    if not isinstance(calibration, Iterable):
        raise TypeError(f"calibration is a {type(calibration).__name__}; {_EXPECTED}")
    calls = [call for batch in calibration for call in _calls_for(model, batch)]
    if not calls:
        raise ValueError("calibration has no batches")
    for call in calls:
        _check_tokens(model, call)
    return [_with_decoder_tokens(model, call) for call in calls]
