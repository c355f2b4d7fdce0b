"""Makes a model's modules run on dsops's kernels.

A class's name proves nothing. Each kind of module (norm.py, mlp.py and so on) has a `match`:

1. It takes a snapshot of the code and attributes that the module's forward can read
   (dependencies.py).
2. It runs the module on samples, to see whether it computes what a kernel does (probe.py).
3. It returns a Replacement, from which swap.py makes a subclass with another `forward`.

That forward takes the fast path only while the snapshot holds (guard.py), and only for arguments
that it knows. Otherwise it runs the original forward.
"""

import dataclasses
from collections import Counter

from torch.nn import Module

from dsops._core.modules import check_model, name_pattern
from dsops._fp8.products import check_device
from dsops._patch import fp8_linear, head, swap
from dsops._patch.patcher import patch_for_fp8, patch_module


def _format_section(title: str, texts: dict[str, str]) -> list[str]:
    """Modules whose names differ only in their numbers share a line."""
    if not texts:
        return [f"{title}: nothing"]
    counts = Counter((name_pattern(name), text) for name, text in texts.items())
    lines = [f"{title}:"]
    for (pattern, text), count in counts.items():
        times = f" ({count})" if count > 1 else ""
        lines.append(f"  {pattern or '(the model)'}{times}: {text}")
    return lines


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """By the modules' names: the ops that now serve them, and why others were left as they are."""

    replaced: dict[str, str]
    left: dict[str, str]

    def __repr__(self) -> str:
        lines = _format_section("Replaced", self.replaced) + _format_section("Left", self.left)
        return "\n".join(lines)


def _has_unfused_loss(module: Module) -> bool:
    """The fused loss needs deferred logits. If the output layer computes them, it falls back."""
    if not head.expects_deferred_logits(module):
        return False
    return not head.defers_logits(head.output_layer(module))


def _report(model: Module, reasons: dict[Module, str]) -> Report:
    replaced, left = {}, {}
    for name, module in model.named_modules():
        replacement = swap.replacement_of(module)
        if replacement is None:
            if module in reasons:
                left[name] = reasons[module]
        elif not swap.is_unchanged(module):
            left[name] = "it has changed since it was patched, or a child of it has a hook"
        elif _has_unfused_loss(module):
            replaced[name] = "cross_entropy"
        elif head.is_patched_output_layer(module) and not head.defers_logits(module):
            left[name] = "it has a hook, or its weight is sharded or wrapped"
        else:
            replaced[name] = replacement.description
    return Report(replaced, left)


def _restore_where_possible(model: Module) -> None:
    """A module that has been wrapped since `patch` stays patched, and so does its output layer."""
    patched = [module for module in model.modules() if swap.is_patched(module)]
    kept = set()
    for module in patched:
        if not swap.can_restore(module):
            kept.add(module)
            if head.expects_deferred_logits(module):
                kept.add(head.output_layer(module))
    for module in patched:
        if module not in kept:
            swap.restore(module)


def _patch_layers_for_fp8(model: Module, reasons: dict[Module, str]) -> None:
    output_layers = fp8_linear.output_layers(model)
    for module in model.modules():
        if swap.is_patched(module):
            continue
        if module in output_layers:
            reasons[module] = "an output layer loses too much in fp8"
        elif reason := patch_for_fp8(module):
            reasons[module] = reason


def patch(model: Module, *, fp8: bool = False) -> Report:
    """Replaces, in place, the norms, gates, rotary embeddings and loss that dsops can compute.

    With `fp8`, large linear layers multiply in fp8 while they are in training mode. On a patched
    model, it examines the modules again as they are now.
    """
    check_model(model)
    if not isinstance(fp8, bool):
        raise TypeError(f"fp8 must be True or False, not {fp8!r}")
    if fp8:
        for parameter in model.parameters():
            check_device(parameter)
    _restore_where_possible(model)
    reasons = {}
    for module in model.modules():
        if not swap.is_patched(module) and (reason := patch_module(module)):
            reasons[module] = reason
    if fp8:
        _patch_layers_for_fp8(model, reasons)
    return _report(model, reasons)


def unpatch(model: Module) -> None:
    """Undoes `patch`."""
    check_model(model)
    patched = {name: module for name, module in model.named_modules() if swap.is_patched(module)}
    for name, module in patched.items():
        if not swap.can_restore(module):
            raise ValueError(
                f"model has had the class or forward of {name or 'itself'!r} replaced since "
                "dsops.patch, as FSDP and accelerate do. Undo that first."
            )
    for module in patched.values():
        swap.restore(module)
