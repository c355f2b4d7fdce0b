"""Checks of AdamW."""

from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

import dsops
from dsops._selftest.compare import TOLERANCE, Check, max_magnitude


def _random_gradient(parameter: Tensor) -> Tensor:
    """Away from 0, where a rounding could change the sign of the update."""
    signs = torch.randn(parameter.shape).sign()
    return (signs * (torch.rand(parameter.shape) + 0.5)).to(parameter)


def check_adamw(
    parameters: list[Tensor],
    steps: int = 3,
    extra_options: dict[str, bool] | None = None,
    **options: Any,
) -> None:
    """Raises AssertionError unless parameters and moments follow torch's AdamW in float64."""
    exact_parameters = [parameter.detach().to("cpu", torch.float64) for parameter in parameters]
    pairs = list(zip(parameters, exact_parameters, strict=True))
    optimizer = dsops.optim.AdamW(parameters, **(extra_options or {}), **options)
    exact_optimizer = torch.optim.AdamW(exact_parameters, **options)
    for _ in range(steps):
        for parameter, exact_parameter in pairs:
            parameter.grad = _random_gradient(parameter)
            exact_parameter.grad = parameter.grad.to(exact_parameter)
        optimizer.step()
        exact_optimizer.step()

    for parameter, exact_parameter in pairs:
        state = {"value": parameter, **optimizer.state[parameter]}
        exact_state = {"value": exact_parameter, **exact_optimizer.state[exact_parameter]}
        for name, exact in exact_state.items():
            size = max_magnitude(exact)
            if "sq" not in name:  # terms of this size may cancel, except in the squares
                size = max(size, 0.5)
            limit = TOLERANCE[state[name].dtype] * size
            torch.testing.assert_close(state[name].to(exact), exact, rtol=0, atol=limit)


def checks(x: Tensor) -> Iterator[Check]:
    variants = {"AdamW": {}, "AdamW, stochastic_rounding=False": {"stochastic_rounding": False}}
    if x.dtype == torch.bfloat16:
        variants["AdamW, fp32_moments=True"] = {"fp32_moments": True}
    for label, extra_options in variants.items():
        parameters = [x.clone(), x[0].clone()]
        yield (
            label,
            partial(check_adamw, parameters, extra_options=extra_options, lr=0.3, weight_decay=0.5),
        )
