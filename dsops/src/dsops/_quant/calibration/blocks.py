"""Quantizes a model one block at a time, so that only one need be on the GPU."""

import contextlib
import copy
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module, ModuleList, Sequential

from dsops._quant.calibration import gptq, lockstep
from dsops._quant.calibration.batches import Arguments, moved
from dsops._quant.calibration.inputs import Inputs, observing
from dsops._quant.layer_choice import Target
from dsops._quant.replace import Replacer, wide_weights
from dsops._quant.scheme import Scheme
from dsops._quant.tensor import QuantizedTensor


def _block_of(model: Module, module_name: str) -> str:
    """The outermost member of a list that the module is in, or else the module itself."""
    parts = module_name.split(".")
    for end in range(1, len(parts)):
        parent = model.get_submodule(".".join(parts[: end - 1]))
        name = ".".join(parts[:end])
        is_list = isinstance(model.get_submodule(name), ModuleList | torch.nn.ModuleDict)
        if isinstance(parent, ModuleList | Sequential) and not is_list:
            return name
    return module_name


def device_of(module: Module) -> torch.device:
    return next(iter((*module.parameters(recurse=True), *module.buffers()))).device


@contextlib.contextmanager
def evaluating(model: Module) -> Iterator[None]:
    """Turns dropout off. A module that replaces another gets the mode that the other had."""
    modes = {name: module.training for name, module in model.named_modules()}
    for module in model.modules():
        module.training = False
    try:
        yield
    finally:
        for name, module in model.named_modules():
            module.training = modes[name]


class BlockQuantizer:
    """`methods` says how each weight that it has quantized was rounded."""

    def __init__(
        self,
        model: Module,
        targets: Sequence[Target],
        scheme: Scheme,
        device: torch.device | None,
        count_one: Callable[[], Any],
        read_weights: Callable[[Target], Mapping[str, Tensor]] | None = None,
    ) -> None:
        """`read_weights` gives a target's wide weights, if the model does not hold them."""
        self.read_weights = read_weights or functools.partial(wide_weights, model)
        self.model, self.scheme, self.device, self.count_one = model, scheme, device, count_one
        self.replacer = Replacer(model)
        self.methods: dict[str, str] = {}
        self.remaining: dict[str, list[Target]] = defaultdict(list)
        for target in targets:
            self.remaining[_block_of(model, target.module_name)].append(target)

    def _quantized(self, weight: Tensor, inputs: Inputs | None) -> tuple[QuantizedTensor, str]:
        if inputs is None or not inputs.are_usable():
            method = "from the weights alone" if self.scheme.search else "rounded to nearest"
            return self.scheme.quantize(weight), method
        q = self.scheme.quantize(weight, inputs.importance())
        if inputs.products is None:
            return q, "by inputs from random tokens"
        return gptq.round_for_outputs(weight, q, inputs), "calibrated"

    def _finish(
        self, target: Target, wide: Mapping[str, Tensor], inputs: dict[str, Inputs]
    ) -> None:
        weights = {}
        for name, weight in wide.items():
            on_device = weight.to(self.device or weight.device)
            q, method = self._quantized(on_device, inputs.pop(name, None))
            weights[name] = q.to(weight.device)
            self.methods[f"{target.module_name}.{name}"] = method
        self.replacer.replace(target, weights)
        self.count_one()

    def _run(self, block_name: str, calls: list[Arguments]) -> list[Any]:
        """Its hooks have already run, in the forward that is waiting for these results."""
        block = self.model.get_submodule(block_name)
        return [block.forward(*call.args, **call.kwargs) for call in calls]

    def _try_out(self, block_name: str, calls: list[Arguments]) -> None:
        """Runs the block on copies, as it may add to a cache or write to its input."""
        for call in calls:
            self._run(block_name, [copy.deepcopy(call)])

    def _quantize_block(self, name: str, calls: list[Arguments], is_calibrating: bool) -> list[Any]:
        """The inputs are seen on roughly quantized weights, as all products then pass one place."""
        targets = self.remaining.pop(name)
        wide = [self.read_weights(target) for target in targets]
        modules, inputs = [], {}
        try:
            for target, weights in zip(targets, wide, strict=True):
                rough = {
                    key: self.scheme.round_to_nearest(weight) for key, weight in weights.items()
                }
                modules.append(self.replacer.replace(target, rough))
            with observing(modules, keeps_products=is_calibrating) as seen:
                if is_calibrating:
                    self._try_out(name, calls)
                else:
                    results = self._run(name, calls)
            inputs = seen
        finally:
            for target, weights, module in zip(targets, wide, modules, strict=False):
                self._finish(target, weights, inputs.get(module, {}))
        return self._run(name, calls) if is_calibrating else results

    def _visit(self, name: str, calls: list[Arguments], is_calibrating: bool) -> list[Any]:
        if name not in self.remaining:  # another batch came here first
            return self._run(name, calls)
        home = device_of(self.model.get_submodule(name))
        device = self.device or home
        try:
            self.model.get_submodule(name).to(device)
            calls = [moved(call, device) for call in calls]
            if is_calibrating and not self.methods:
                self._try_out(name, calls[:1])  # so that bad batches fail before any change
            return [
                moved(result, home) for result in self._quantize_block(name, calls, is_calibrating)
            ]
        finally:
            self.model.get_submodule(name).to(home)

    def quantize_by_running(
        self, runner: Module, calls: Sequence[Arguments], is_calibrating: bool
    ) -> None:
        """Quantizes the blocks that these calls reach. The runner holds them."""
        visit = functools.partial(self._visit, is_calibrating=is_calibrating)
        calls = [moved(call, device_of(runner)) for call in calls]
        with evaluating(runner), torch.random.fork_rng([]):
            lockstep.run(runner, calls, list(self.remaining), self.model.get_submodule, visit)

    def quantize_the_rest(self) -> None:
        for name in list(self.remaining):
            for target in self.remaining.pop(name):
                self._finish(target, self.read_weights(target), {})
