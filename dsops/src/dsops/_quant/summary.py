"""Tells the user what quantize_model has done."""

import sys
import warnings
from collections import Counter
from collections.abc import Mapping

from torch.nn import Module

from dsops._core.modules import name_pattern
from dsops._quant.layer_choice import ADAPTER, SKIPPED, TRAINABLE, Choice
from dsops._quant.module import QuantizedModule
from dsops._quant.scheme import Scheme


def size_of(model: Module) -> int:
    return sum(t.numel() * t.element_size() for t in (*model.parameters(), *model.buffers()))


def _size_if_wide(model: Module) -> int:
    size = size_of(model)
    for module in model.modules():
        if not isinstance(module, QuantizedModule):
            continue
        for name in module._layouts:
            q = module.quantized_weight(name)
            size += q.shape.numel() * getattr(module, name).element_size()
            size -= sum(part.numel() * part.element_size() for part in q._parts().values())
    return size


def _size_text(size: int) -> str:
    if size >= 2**30:
        return f"{size / 2**30:.2f} GiB"
    return f"{size / 2**20:.1f} MiB" if size >= 2**20 else f"{size / 2**10:.1f} KiB"


def _wide_sizes(model: Module, choice: Choice) -> dict[str, int]:
    """A tied weight counts under its first name."""
    sizes = dict.fromkeys(choice.reasons, 0)
    for name, parameter in model.named_parameters():
        if name in sizes:
            sizes[name] = parameter.numel() * parameter.element_size()
    return sizes


def _lines(notes: Mapping[str, str]) -> list[str]:
    """Weights whose names differ only in their numbers share a line."""
    counts = Counter(
        (name_pattern(name).removesuffix(".weight"), note) for name, note in notes.items()
    )
    lines = []
    for (pattern, note), count in counts.items():
        times = f" ({count})" if count > 1 else ""
        lines.append(f"  {pattern}{times}: {note}")
    return lines


def describe(
    model: Module, choice: Choice, methods: Mapping[str, str], scheme: Scheme, size_before: int
) -> str:
    """`methods` says how each quantized weight was rounded."""
    symmetry = "" if scheme.symmetric else "asymmetric "
    lines = [f"Quantized to {symmetry}{scheme.format}, in groups of {scheme.group_size}:"]
    lines += _lines(methods) or ["  nothing more"]
    lines += ["Left wide:", *_lines(choice.reasons)] if choice.reasons else ["Left wide: no matrix"]
    lines.append(f"Size: {_size_text(size_before)} -> {_size_text(size_of(model))}")
    return "\n".join(lines)


def warning_if_mostly_wide(model: Module, choice: Choice) -> str | None:
    """What the user asked to leave does not count. Quantized weights count at their wide size."""
    by_reason: Counter[str] = Counter()
    for name, size in _wide_sizes(model, choice).items():
        if choice.reasons[name] not in (SKIPPED, TRAINABLE, ADAPTER):
            by_reason[choice.reasons[name]] += size
    total, whole_size = sum(by_reason.values()), _size_if_wide(model)
    if 2 * total <= whole_size:
        return None
    causes = "; ".join(
        f"{_size_text(size)}: {why}" for why, size in by_reason.most_common(3) if size
    )
    return f"{total / whole_size:.0%} of the model was not quantized ({causes})"


def report(
    model: Module,
    choice: Choice,
    methods: Mapping[str, str],
    scheme: Scheme,
    size_before: int,
    progress: bool,
) -> None:
    if progress:
        print(describe(model, choice, methods, scheme, size_before), file=sys.stderr)
    if warning := warning_if_mostly_wide(model, choice):
        warnings.warn(warning, stacklevel=4)
