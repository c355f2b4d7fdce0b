"""transformers' loss for causal language models, on dsops's kernels."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from dsops._core import modes
from dsops._ops import loss
from dsops._patch import calls, probe
from dsops._patch.logits import can_fuse, fused_summed_loss

_IGNORED_KEYWORDS = calls.COMMON_KEYWORDS | {"pad_token_id"}


def _next_token_loss(
    cross_entropy: Callable[[Tensor, Tensor, int, str], Tensor],
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
) -> Tensor:
    """After `cross_entropy`, the arguments are those of transformers' ForCausalLMLoss."""
    if shift_labels is None:
        shift_labels = functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    target = shift_labels.reshape(logits.shape[:-1]).to(logits.device)
    if num_items_in_batch is None:
        return cross_entropy(logits, target, ignore_index, "mean")
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(logits.device)
    return cross_entropy(logits, target, ignore_index, "sum") / num_items_in_batch


def _torch_cross_entropy(logits: Tensor, target: Tensor, ignore_index: int, reduction: str) -> Any:
    """Not through torch.nn.functional, whose cross_entropy another library may have replaced."""
    rows = logits.flatten(0, -2).float()
    reduction_code = {"mean": 1, "sum": 2}[reduction]
    return torch.ops.aten.cross_entropy_loss(
        rows, target.flatten(), None, reduction_code, ignore_index
    )


def _dsops_cross_entropy(
    logits: Tensor, target: Tensor, ignore_index: int, reduction: str
) -> Tensor:
    if not modes.is_compiling():
        if can_fuse(logits):
            total = fused_summed_loss(logits, target, ignore_index)
            return loss.reduce(total, reduction, target, ignore_index)
        if logits.requires_grad and torch.is_grad_enabled():
            logits = logits.clone()  # backward reads them, and the caller may change them first
    return loss.cross_entropy(logits, target, ignore_index=ignore_index, reduction=reduction)


def compute(logits: Tensor, labels: Tensor, options: dict[str, Any]) -> Tensor:
    """`options` are from `parse_call`."""
    return _next_token_loss(_dsops_cross_entropy, logits, labels, logits.shape[-1], **options)


def parse_call(
    logits: Any, labels: Any, vocab_size: Any = None, *more_args: Any, **kwargs: Any
) -> dict[str, Any] | None:
    """The options in a call of a model's loss_function, or None unless all of it is understood."""
    options = {key: value for key, value in kwargs.items() if key not in _IGNORED_KEYWORDS}
    if more_args or not all(key in calls.LOSS_KEYWORDS for key in options):
        return None
    if type(options.get("ignore_index", -100)) is not int:
        return None
    if not calls.kernels_accept(logits) or logits.dim() < 2 or logits.shape[-1] != vocab_size:
        return None
    target = labels if options.get("shift_labels") is None else options["shift_labels"]
    if not isinstance(target, Tensor) or target.dtype is not torch.int64 or target.dim() == 0:
        return None
    if logits.numel() == 0 or target.numel() * vocab_size != logits.numel():
        return None
    return options


def check_is_equivalent(model_loss: Callable[..., Any]) -> None:
    """The probe of a model's loss_function."""
    vocab_size = 7
    padded_labels = torch.tensor([[3, 1, -100, 6, 0], [-100, 2, 2, 5, -100]], device="cpu")
    full_labels = padded_labels.clamp(min=0)
    expected = functools.partial(_next_token_loss, _torch_cross_entropy)

    def check(labels: Tensor, scale: float = 1.0, **keywords: Any) -> None:
        options = {key: value for key, value in keywords.items() if key in calls.LOSS_KEYWORDS}
        probe.check_matches(
            functools.partial(model_loss, **keywords),
            functools.partial(expected, **options),
            (probe.sample(2, 5, vocab_size, scale=scale), labels, vocab_size),
        )

    check(padded_labels)
    check(padded_labels, scale=30.0, num_items_in_batch=3)
    check(full_labels, ignore_index=2)
    must_be_ignored: dict[str, Any] = {name: probe.Opaque() for name in _IGNORED_KEYWORDS}
    check(padded_labels, shift_labels=full_labels, **must_be_ignored)
    for dtype in probe.HALF_DTYPES:
        logits = probe.sample(2, 5, vocab_size).to(dtype)
        probe.check_half_precision(model_loss, expected, (logits, padded_labels, vocab_size))
