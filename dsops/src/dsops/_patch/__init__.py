"""Makes a model's own modules run on dsops's kernels.

Nothing is known by its name. A module is replaced if a probe shows that it computes what a kernel
does, and then only its class changes, to a subclass with another `forward`. That takes the
fast path only while the code and attributes that the probe saw are unchanged (guard.py), and only
for arguments that it knows. Otherwise it runs the module's own forward.
"""

import dataclasses
import re
from collections import Counter

from torch.nn import Module

from dsops._core.modules import check_model
from dsops._patch import attention, block, head, layers, mlp, swap
from dsops._patch.probe import Unsuitable

# Each gives the replacement for a module, or None if that is of another kind.
_KINDS = (
    layers.norm,
    layers.activation,
    mlp.gated,
    attention.rotary,
    block.pre_norm,
    head.language_model,
)
_WORTH_A_WORD = re.compile("norm|mlp|feedforward|experts|attention", re.IGNORECASE)


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """By the modules' names: the ops that now serve them, and why others were left as they are."""

    replaced: dict[str, str]
    left: dict[str, str]

    def __repr__(self) -> str:
        lines = []
        for title, entries in (("Replaced", self.replaced), ("Left", self.left)):
            alike = Counter((re.sub(r"\b\d+\b", "*", name), text) for name, text in entries.items())
            lines.append(f"{title}:" if alike else f"{title}: nothing")
            for (name, text), count in alike.items():
                times = f" ({count})" if count > 1 else ""
                lines.append(f"  {name or '(the model)'}{times}: {text}")
        return "\n".join(lines)


def _replacements(module: Module) -> dict[Module, swap.Replacement]:
    replacements = next(filter(None, (kind(module) for kind in _KINDS)), {})
    if not replacements and _WORTH_A_WORD.search(type(module).__name__):
        raise Unsuitable("dsops has no op of this shape")
    if any("forward" in vars(each) for each in replacements):
        raise Unsuitable("its forward has been replaced, as by a device_map or another library")
    return replacements


def patch_module(module: Module) -> str | None:
    """Patches the module and not its children, or says why it is left."""
    try:
        replacements = _replacements(module)
    except Unsuitable as reason:
        return str(reason)
    for each, replacement in replacements.items():
        if not swap.replacement_of(each):
            swap.replace(each, replacement)
    return None


def _wrapped_since_patch(model: Module) -> set[Module]:
    """The patched modules that cannot be given back their class, and their output layers."""
    wrapped = {m for m in model.modules() if swap.replacement_of(m) and not swap.is_outermost(m)}
    return wrapped | {head.output_layer(m) for m in wrapped if head.claims_fused_loss(m)}


def _report(names: dict[Module, str], reasons: dict[Module, str | None]) -> Report:
    report = Report({}, {})
    for module, name in names.items():
        replacement = swap.replacement_of(module)
        if replacement is None:
            if reason := reasons.get(module):
                report.left[name] = reason
        elif not swap.is_unchanged(module):
            report.left[name] = "it has changed since it was patched, or a child of it has a hook"
        elif head.claims_fused_loss(module) and not head.defers_logits(head.output_layer(module)):
            report.replaced[name] = "cross_entropy"
        elif head.is_deferring_layer(module) and not head.defers_logits(module):
            report.left[name] = "it has a hook, or its weight is sharded or wrapped"
        else:
            report.replaced[name] = replacement.ops
    return report


def patch(model: Module) -> Report:
    """Replaces, in place, the norms, MLPs, rotary embeddings and loss that dsops can compute.

    On a patched model, it examines the modules again as they are now.
    """
    check_model(model)
    names = {module: name for name, module in model.named_modules()}
    wrapped = _wrapped_since_patch(model)
    for module in names:
        if swap.replacement_of(module) and module not in wrapped:
            swap.restore(module)
    reasons = {module: patch_module(module) for module in names if not swap.replacement_of(module)}
    return _report(names, reasons)


def unpatch(model: Module) -> None:
    """Undoes `patch`."""
    check_model(model)
    patched = {name: m for name, m in model.named_modules() if swap.replacement_of(m)}
    if later := [name for name, module in patched.items() if not swap.is_outermost(module)]:
        raise ValueError(
            f"model has had the class or forward of {later[0] or 'itself'!r} replaced since "
            "dsops.patch, as FSDP and accelerate do. Undo that first."
        )
    for module in patched.values():
        swap.restore(module)
