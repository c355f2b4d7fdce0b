"""Runs a model on several batches so that all of them pass through one block before the next.

What a model does between its blocks differs from family to family, so its own forward does that.
Each batch's forward runs in a thread that stops at every block, and is then handed the block's
result. Only one thread runs at a time.

Some models reconfigure themselves when they run, so the threads run a copy that shares its tensors.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module, Parameter
from torch.overrides import TorchFunctionMode

from dsops._core import autocast
from dsops._quant.calibration.batches import Arguments
from dsops._quant.weight_view import written_argument

_HOOKS = frozenset(name for name in vars(Module()) if "_hooks" in name)


class _Request(NamedTuple):
    block_name: str
    call: Arguments


class _Stop(BaseException):
    """Ends a forward whose remaining results nobody needs."""


class _KeepParameters(TorchFunctionMode):
    """A few models rescale their weights when they first run, and would then be saved that way."""

    def __init__(self, model: Module) -> None:
        super().__init__()
        self.parameter_ids = set(map(id, model.parameters()))

    def __torch_function__(self, function: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        written = written_argument(function, args, kwargs)
        if isinstance(written, Parameter) and id(written) in self.parameter_ids:
            raise RuntimeError("its forward changes its own weights")
        return function(*args, **kwargs)


def _autocast_dtypes() -> dict[str, torch.dtype]:
    """For each kind of device on which this thread has autocast on."""
    dtypes = {}
    for device in ("cpu", "cuda") if torch.cuda.is_initialized() else ("cpu",):
        probe = torch.empty(0, dtype=torch.float32, device=device)
        if autocast.is_enabled_for(probe):
            dtypes[device] = autocast.cast_for_matmul(probe)[0].dtype
    return dtypes


class _Forward(threading.Thread):
    def __init__(self, model: Module, call: Arguments) -> None:
        super().__init__(daemon=True)
        self.model, self.call = model, call
        self.results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.request: _Request | None = None  # None once it has ended
        # Torch keeps these for each thread.
        self.is_inferring = torch.is_inference_mode_enabled()
        self.autocast_dtypes = _autocast_dtypes()
        self.stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None

    def run(self) -> None:
        try:
            if self.stream is not None:
                torch.cuda.set_stream(self.stream)
            with (
                torch.inference_mode(self.is_inferring),
                torch.no_grad(),
                _KeepParameters(self.model),
                contextlib.ExitStack() as stack,
            ):
                for device, dtype in self.autocast_dtypes.items():
                    stack.enter_context(torch.autocast(device, dtype, cache_enabled=False))
                self.model(*self.call.args, **self.call.kwargs)
        except BaseException as error:
            self.events.put(error)
        else:
            self.events.put(None)

    def ask(self, request: _Request) -> Any:
        """Called in this thread."""
        self.events.put(request)
        result = self.results.get()
        if result is _Stop:
            raise _Stop
        return result

    def wait(self) -> None:
        """Until this thread stops at a block or ends."""
        self.request = None
        event = self.events.get()
        if isinstance(event, BaseException):
            raise event
        self.request = event


def _copy_hooks(module: Module) -> dict[str, Any]:
    """transformers adds hooks when a forward first asks for hidden states. On the original they
    would be added again later, and it would then give each hidden state twice.
    """
    return {name: hooks.copy() for name, hooks in vars(module).items() if name in _HOOKS}


def _copy_modules(module: Module, copies: dict[int, Module]) -> Module:
    """`copies` gets each one under the id of its original."""
    if id(module) not in copies:
        twin = copies[id(module)] = object.__new__(type(module))
        state = vars(twin)
        state.update(vars(module), **_copy_hooks(module), training=False)
        state.pop("_compiled_call_impl", None)  # which would call the original
        state["_parameters"], state["_buffers"] = dict(module._parameters), dict(module._buffers)
        state["_modules"] = {
            name: None if child is None else _copy_modules(child, copies)
            for name, child in module._modules.items()
        }
    return copies[id(module)]


def _stop_at(block: Module, name: str) -> None:
    def forward(*args: Any, **kwargs: Any) -> Any:
        thread: Any = threading.current_thread()
        return thread.ask(_Request(name, Arguments(args, kwargs)))

    vars(block)["forward"] = forward


def _copy_that_stops(
    model: Module, blocks: Mapping[str, Module]
) -> tuple[Module, dict[str, Module]]:
    copies: dict[int, Module] = {}
    twin = _copy_modules(model, copies)
    stops = {name: copies[id(block)] for name, block in blocks.items() if id(block) in copies}
    # Another library's forward on a module around them, such as accelerate's, calls the original.
    stop_ids = set(map(id, stops.values()))
    for module in twin.modules():
        if "forward" in vars(module) and not stop_ids.isdisjoint(map(id, module.modules())):
            del vars(module)["forward"]
            if "_orig_mod" in module._modules:  # torch.compile's wrapper has no other forward
                vars(module)["forward"] = module._modules["_orig_mod"]
    for name, block in stops.items():
        _stop_at(block, name)
    return twin, stops


def run(
    model: Module,
    calls: Sequence[Arguments],
    block_names: Collection[str],
    get_block: Callable[[str], Module],
    run_block: Callable[[str, list[Arguments]], Collection[Any]],
) -> None:
    """Calls run_block(name, calls) for the results of each block that the calls reach."""
    twin, unvisited = _copy_that_stops(model, {name: get_block(name) for name in block_names})
    forwards = [_Forward(twin, call) for call in calls]
    try:
        for forward in forwards:
            forward.start()
            forward.wait()
        while requests := {forward: forward.request for forward in forwards if forward.request}:
            name = next(iter(requests.values())).block_name
            waiting = {f: each.call for f, each in requests.items() if each.block_name == name}
            results = run_block(name, list(waiting.values()))
            if name in unvisited:  # the copy takes the block's new weights, and frees the old
                stop, now = unvisited.pop(name), _copy_modules(get_block(name), {})
                stop.__class__, stop.__dict__ = type(now), vars(now) | _copy_hooks(stop)
            if not unvisited:
                break
            for forward, result in zip(waiting, results, strict=True):
                forward.results.put(result)
                forward.wait()
    finally:
        for forward in forwards:
            if forward.is_alive():
                forward.results.put(_Stop)
                forward.join()
