"""Makes a model's own modules run on dsops's kernels.

Nothing is known by its name. A module is replaced if a probe shows that it computes what a kernel
does, and then only its class changes, to a subclass with another `forward`.
"""

import dataclasses
import re
from collections import Counter

from torch.nn import Module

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
                lines.append(f"  {name or '(the model)'}{f' ({count})' * (count > 1)}: {text}")
        return "\n".join(lines)


def check_model(model: Module) -> None:
    if not isinstance(model, Module):
        raise TypeError(f"model must be a torch.nn.Module, not {type(model).__name__}")


def _replacements(module: Module) -> dict[Module, swap.Replacement]:
    found = next(filter(None, (kind(module) for kind in _KINDS)), {})
    if not found and _WORTH_A_WORD.search(type(module).__name__):
        raise Unsuitable("dsops has no op of this shape")
    if any("forward" in vars(each) for each in found):
        raise Unsuitable("its forward has been replaced, as by a device_map or another library")
    return found


def patch(model: Module) -> Report:
    """Replaces, in place, the norms, MLPs, rotary embeddings and loss that dsops can compute."""
    check_model(model)
    names = {module: name for name, module in model.named_modules()}
    report, chosen = Report({}, {}), {}
    for module, name in names.items():
        try:
            if module not in chosen and not swap.replacement_of(module):
                chosen.update(_replacements(module))
        except Unsuitable as reason:
            report.left[name] = str(reason)
    for module, name in names.items():
        if module in chosen and not swap.replacement_of(module):
            swap.replace(module, chosen[module])
        if replacement := swap.replacement_of(module):
            report.replaced[name] = replacement.ops
    return report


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
