"""Ways to speed up a model in place."""

import functools
import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch

import dsops


def compiled(model: Any) -> None:
    """By layer and loss."""
    for layer in model.model.layers:
        layer.compile()
    model.loss_function = torch.compile(model.loss_function)


def liger(model: Any) -> None:
    """Liger changes transformers for the whole process. This confines that to the model's calls."""
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    names = vars(sys.modules[type(model).__module__])
    before = dict(names)
    apply_liger_kernel_to_llama(model=model)
    after = dict(names)
    names.update(before)
    model.register_forward_pre_hook(lambda *_: names.update(after))
    model.register_forward_hook(lambda *_: names.update(before))


def torchao_float8(model: Any) -> None:
    """Its default and fastest recipe, with one scale for each tensor, compiled."""
    from torchao.float8 import convert_to_float8_training

    convert_to_float8_training(model, module_filter_fn=lambda _, name: name != "lm_head")
    compiled(model)


def int4(model: Any, **options: Any) -> None:
    dsops.patch(dsops.quantize_model(model, progress=False, **options))


WAYS: dict[str, Callable[[Any], Any]] = {
    "eager": lambda model: None,
    "dsops": dsops.patch,
    "compile": compiled,
    **({"Liger": liger} if importlib.util.find_spec("liger_kernel") else {}),
}
# These change only training.
FP8_WAYS: dict[str, Callable[[Any], Any]] = {
    "dsops-fp8": functools.partial(dsops.patch, fp8=True),
    **({"torchao": torchao_float8} if importlib.util.find_spec("torchao") else {}),
}
ALL_WAYS = WAYS | FP8_WAYS
