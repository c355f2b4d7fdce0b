"""Runs a model on several batches so that all of them pass through one block before the next.

What a model does between its blocks differs from family to family, so its own forward does that.
Each batch's forward runs in a thread that stops at every block, and is then handed the block's
result. Only one thread runs at a time.
"""

import queue
import threading
from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn import Module

from dsops._quant.calibration.batches import Arguments


class _Request(NamedTuple):
    block_name: str
    call: Arguments


class _Stop(BaseException):
    """Ends a forward whose remaining results nobody needs."""


class _Forward(threading.Thread):
    def __init__(self, model: Module, call: Arguments) -> None:
        super().__init__(daemon=True)
        self.model, self.call = model, call
        self.results: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.events: queue.SimpleQueue[Any] = queue.SimpleQueue()
        self.request: _Request | None = None  # None once it has ended

    def run(self) -> None:
        try:
            with torch.no_grad():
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


def _stop_at(block: Module, name: str) -> None:
    def forward(*args: Any, **kwargs: Any) -> Any:
        thread = threading.current_thread()
        if isinstance(thread, _Forward):
            return thread.ask(_Request(name, Arguments(args, kwargs)))
        return type(block).forward(block, *args, **kwargs)

    vars(block)["forward"] = forward


def run(
    model: Module,
    calls: Sequence[Arguments],
    blocks: dict[str, Module],
    run_block: Callable[[str, list[Arguments]], Collection[Any]],
) -> None:
    """Calls run_block(name, calls) for each block when it is first reached, to get its results."""
    unvisited = dict(blocks)
    forwards = [_Forward(model, call) for call in calls]
    try:
        for name, block in blocks.items():
            _stop_at(block, name)
        for forward in forwards:
            forward.start()
            forward.wait()
        while requests := {forward: forward.request for forward in forwards if forward.request}:
            name = next(iter(requests.values())).block_name
            waiting = {
                f: request.call for f, request in requests.items() if request.block_name == name
            }
            if name in unvisited:
                del vars(unvisited.pop(name))["forward"]
            results = run_block(name, list(waiting.values()))
            if not unvisited:
                break
            for forward, result in zip(waiting, results, strict=True):
                forward.results.put(result)
                forward.wait()
    finally:
        for block in unvisited.values():
            vars(block).pop("forward", None)
        for forward in forwards:
            if forward.is_alive():
                forward.results.put(_Stop)
                forward.join()
