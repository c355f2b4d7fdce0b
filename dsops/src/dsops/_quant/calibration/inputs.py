"""What is kept of the inputs that a weight meets."""

import contextlib
from collections.abc import Iterable, Iterator

import torch
from torch import Tensor

from dsops._quant.module import QuantizedModule

# An expert with few rows of its own is taken to have met this many more, like those of all experts.
_SHARED_ROWS = 128
# A column that was silent here still counts this much, as a share of the mean.
_FLOOR = 0.01


def _products(x: Tensor) -> Tensor:
    """In place, which autocast leaves in fp32."""
    x = x.float()
    return x.new_zeros(x.shape[1], x.shape[1]).addmm_(x.T, x)


class Inputs:
    """An observer of one weight. A weight that is no stack counts as one expert."""

    def __init__(self, shape: torch.Size, device: torch.device, keeps_products: bool) -> None:
        self.is_stack = len(shape) == 3
        count, width = shape[0] if self.is_stack else 1, shape[-1]
        self.row_counts = torch.zeros(count, 1, dtype=torch.float32, device=device)
        self.squares = self.row_counts.new_zeros(count, width)
        self.products = self.row_counts.new_zeros(width, width) if keeps_products else None
        # Each expert's own products would take far more memory than its rows.
        self.expert_rows: list[tuple[Tensor, Tensor]] = []

    def __call__(self, x: Tensor, experts: Tensor | None) -> None:
        x = x.detach()
        chosen = x.new_zeros(len(x), dtype=torch.int64) if experts is None else experts
        is_chosen = (torch.arange(len(self.squares), device=x.device)[:, None] == chosen).float()
        self.row_counts += is_chosen.sum(1, keepdim=True)
        self.squares.addmm_(is_chosen, x.float().square())
        if self.products is not None:
            self.products += _products(x)
            if experts is not None:
                self.expert_rows.append((x.clone(), experts))

    def are_usable(self) -> bool:
        """False if the weight met nothing, only zeros, or values that overflowed."""
        total = self.squares.sum()
        return bool(total.isfinite() and total > 0)

    def importance(self) -> Tensor:
        """Each column's mean square, up to a factor, in a shape that broadcasts to the weight."""
        shared = self.squares.sum(0) / self.row_counts.sum()
        squares = self.squares + _SHARED_ROWS * shared
        importance = squares / squares.mean(1, keepdim=True) + _FLOOR
        return importance[:, None] if self.is_stack else importance

    def covariances(self, experts: range) -> Tensor:
        """For each of these experts, the mean of x.T @ x, scaled to a diagonal of about 1."""
        assert self.products is not None
        shared = self.products / self.row_counts.sum()
        products = (_SHARED_ROWS * shared).repeat(len(experts), 1, 1)
        if self.expert_rows:
            for index, expert in enumerate(experts):
                products[index] += _products(
                    torch.cat([x[e == expert] for x, e in self.expert_rows])
                )
        diagonal = products.diagonal(dim1=1, dim2=2)
        products /= diagonal.mean(1)[:, None, None]
        # With few rows for its width, most of what seems to be correlation does not carry over to
        # other text, and making up for errors by it does harm.
        rows = self.row_counts[experts.start : experts.stop] + _SHARED_ROWS
        variances = diagonal + _FLOOR
        products *= (rows / (rows + 3 * diagonal.shape[1]))[..., None]
        diagonal.copy_(variances)
        return products


@contextlib.contextmanager
def observing(
    modules: Iterable[QuantizedModule], keeps_products: bool
) -> Iterator[dict[QuantizedModule, dict[str, Inputs]]]:
    """Gives the inputs of each module's weights by name, which fill as the modules run."""
    inputs: dict[QuantizedModule, dict[str, Inputs]] = {}
    for module in modules:
        weights = {name: module.quantized_weight(name) for name in module._layouts}
        inputs[module] = {
            name: Inputs(q.shape, q.device, keeps_products) for name, q in weights.items()
        }
    try:
        for module, observers in inputs.items():
            module._observers = observers
        yield inputs
    finally:
        for module in inputs:
            vars(module).pop("_observers", None)
