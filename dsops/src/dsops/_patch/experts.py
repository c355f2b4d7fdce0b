"""The gate of an expert layer, activation(gate) * up. Routing and products stay the model's.

transformers' grouped and batched implementations call the module's `_apply_gate`, which is
overridden. A forward that spells the gate out gets a call in its place (gate_rewrite.py). Neither
reads the experts' weights, which may be quantized.
"""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.nn import Module

from dsops._ops.gates import GATES
from dsops._patch import copying, gate_rewrite, probe
from dsops._patch.bytecode import names_in
from dsops._patch.calls import kernels_accept
from dsops._patch.gate_rewrite import Rewritten
from dsops._patch.guard import Guard
from dsops._patch.mlp import TORCH_GATES
from dsops._patch.swap import Methods, Replacement
from dsops._patch.verify import verify_members

_APPLY_GATE = "_apply_gate"


def _kernel_takes(gate: Any, up: Any) -> bool:
    return (
        kernels_accept(gate)
        and kernels_accept(up)
        and up.dtype is gate.dtype
        and up.shape == gate.shape
    )


def _with_code(forward: Any, code: types.CodeType) -> Any:
    return copying.with_innermost_replaced(
        forward, functools.partial(copying.copy_function, code=code)
    )


def _make_methods(
    original: Any, guard: Guard, gate_name: str, rewritten: Rewritten | None
) -> Methods:
    forward_with_kernel = rewritten and _with_code(original.forward, rewritten.code)

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if forward_with_kernel is not None and guard(self):
            return forward_with_kernel(self, *args, **kwargs)
        return original.forward(self, *args, **kwargs)

    def spelled_out_gate(self: Any, activation: str, gate: Any, up: Any) -> Any:
        if _kernel_takes(gate, up):
            return GATES[gate_name].forward(gate, up)
        return getattr(self, activation)(gate) * up

    def apply_gate(self: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and kernels_accept(args[0]) and guard(self):
            gate_up = args[0]
            if gate_up.dim() == 2 and gate_up.shape[1] % 2 == 0:  # as in the probe
                return GATES[gate_name].forward(*gate_up.chunk(2, -1))
        return original._apply_gate(self, *args, **kwargs)

    methods: Methods = {"forward": forward, gate_rewrite.METHOD_NAME: spelled_out_gate}
    if hasattr(original, _APPLY_GATE):
        methods[_APPLY_GATE] = apply_gate
    return methods


def _on_halves(gate: Callable[[Tensor, Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
    return lambda gate_up: gate(*gate_up.chunk(2, -1))


def _gate_of(module: Module, name: str) -> Callable[..., Any]:
    """The gate that `_apply_gate` or an activation stands for, as a function of gate_up."""
    member: Callable[..., Any] = getattr(module, name)
    if name == _APPLY_GATE:
        return member
    return _on_halves(lambda gate, up: member(gate) * up)


def _probe(module: Module, names: tuple[str, ...]) -> str:
    """Which of GATES all these members compute."""
    stand_ins = [probe.stand_in(module, training) for training in (True, False)]
    gates = [_gate_of(stand_in, name) for stand_in in stand_ins for name in names]
    candidates: dict[str, Callable[..., Tensor]] = {
        gate_name: _on_halves(gate) for gate_name, gate in TORCH_GATES.items()
    }
    for gate in gates:
        for scale in probe.ACTIVATION_SCALES:
            candidates, _ = probe.narrow_down(gate, candidates, [probe.sample(5, 48, scale=scale)])
    gate_name = next(iter(candidates))
    for gate in gates:
        for dtype in probe.HALF_DTYPES:
            probe.check_half_precision(gate, candidates[gate_name], [probe.sample(5, 48).to(dtype)])
    return gate_name


def _rewrite_forward(module: Module) -> Rewritten | None:
    forward = inspect.unwrap(type(module).forward)
    if not isinstance(forward, types.FunctionType):
        return None
    code = forward.__code__
    members = module._modules.keys() | vars(module).keys()
    # A name only says which attributes are worth reading the source for.
    activations = frozenset(
        name
        for name in names_in(code).attributes & members
        if "act" in name and callable(getattr(module, name))
    )
    return gate_rewrite.rewrite(code, code.co_filename, activations) if activations else None


def _chosen_implementation(module: Any) -> Any:
    """The function that transformers' decorator chooses by the config, or else the forward."""
    forward = type(module).forward
    own_forward = inspect.unwrap(forward)
    if isinstance(forward, types.FunctionType):
        interface = inspect.getclosurevars(forward).nonlocals.get("experts_interface")
        if interface is not None:
            return interface.get(module.config._experts_implementation, own_forward)
    return own_forward


def _calls_apply_gate(implementation: Any, module_class: type) -> bool:
    """Whether it does so itself, or through functions and methods that it names."""
    pending, seen = [implementation], set()
    while pending:
        function = inspect.unwrap(pending.pop())
        if not isinstance(function, types.FunctionType) or function in seen:
            continue
        seen.add(function)
        names = names_in(function.__code__)
        if _APPLY_GATE in names.attributes:
            return True
        named = [function.__globals__.get(name) for name in names.globals]
        for base in module_class.__mro__:
            if base is not Module:
                named += [vars(base).get(name) for name in names.attributes]
        pending += [value for value in named if isinstance(value, types.FunctionType)]
    return False


def _check_reaches_gate(module: Module, is_rewritten: bool) -> None:
    implementation = _chosen_implementation(module)
    if is_rewritten and implementation is inspect.unwrap(type(module).forward):
        return
    if not getattr(module, "has_gate", True):
        raise probe.Unsuitable("its experts have no gate")
    if not _calls_apply_gate(implementation, type(module)):
        raise probe.Unsuitable("its experts implementation does not call _apply_gate")


def match(module: Module) -> dict[Module, Replacement]:
    module_class = type(module)
    rewritten = _rewrite_forward(module)
    names = rewritten.activations if rewritten else ()
    if hasattr(module_class, _APPLY_GATE):
        if _APPLY_GATE in vars(module):
            raise probe.Unsuitable("its _apply_gate has been replaced")
        _check_reaches_gate(module, is_rewritten=rewritten is not None)
        names += (_APPLY_GATE,)
    if not names:
        return {}
    snapshot, gate_name = verify_members(_probe, module, names)
    if rewritten:
        _with_code(module_class.forward, rewritten.code)  # raises if it cannot be copied
        snapshot = snapshot._replace(code=(*copying.copied_code(module_class), *snapshot.code))
    return {module: Replacement(gate_name, _make_methods, (gate_name, rewritten), snapshot)}
