"""Works out which of the manifest's [[modules]] a variant has."""

from collections.abc import Sequence

from recipe_gen.errors import InputError
from recipe_gen.model import environment
from recipe_gen.model.conditions import ALWAYS, Entry
from recipe_gen.model.manifest import Manifest, Module
from recipe_gen.model.variant import Variant

_OFF_VALUES = ("", "0", "false", "no", "off")
_BACKEND = "{backend}"


def _switch_value(manifest: Manifest, module: Module, variant: Variant) -> Entry:
    """The value of the switch that `when` names, or if that is not set, of the one in `or-when`."""
    if not module.when:
        return Entry("1")
    values = {name: Entry(value) for name, value in environment.shared(manifest.switches).items()}
    values.update(variant.env)
    for name in (module.when, module.or_when):
        if name and name in values:
            return values[name]
    return Entry("")


def _is_built(manifest: Manifest, module: Module, variant: Variant) -> bool:
    if module.variants not in ("all", variant.backend) or not variant.may_hold(module.condition):
        return False
    switch = _switch_value(manifest, module, variant)
    is_switch_known = switch.when == ALWAYS and isinstance(switch.value, str)
    if not (variant.always_holds(module.condition) and is_switch_known):
        raise InputError(
            f"whether {variant.name} has the module {module.name} is not known until it is built. "
            "Its `if`, and the switch that its `when` names, may depend only on the platform, the "
            "backend and the releases in `matrix.cuda`."
        )
    if module.archs and variant.archs and not variant.archs.narrowed(module.archs).native:
        return False
    return switch.value.lower() not in _OFF_VALUES


def _for_backend(module: Module, backend: str) -> Module:
    changes: dict[str, object] = {"name": module.name.replace(_BACKEND, backend)}
    if module.file:
        changes["file"] = module.file.replace(_BACKEND, backend)
    if backend == "cpu":
        changes.update(device_code=False, uses_cuda=False)
    else:
        changes["variants"] = backend
    return module.model_copy(update=changes)


def forms(module: Module, variant: Variant) -> list[Module]:
    """Fills in {backend}. A GPU variant has both the module for the CPU and the one for its GPU."""
    if _BACKEND not in module.name:
        return [module]
    if variant.backend == "cpu":
        return [_for_backend(module, "cpu")]
    return [_for_backend(module, "cpu"), _for_backend(module, variant.backend)]


def left_out(manifest: Manifest, variant: Variant) -> dict[str, str]:
    """Maps each module that is switched on but marked `left-out` to the reason for that."""
    return {
        module.name: module.left_out
        for module in manifest.modules
        if module.left_out and _is_built(manifest, module, variant)
    }


def _check_load_order(modules: Sequence[Module], variant: Variant) -> None:
    names = {module.name for module in modules}
    for module in modules:
        unknown = set(module.loads_after) - names
        if unknown:
            raise InputError(
                f"`loads-after` of the module {module.name} names {min(unknown)}, which is not "
                f"among the [[modules]] of {variant.name}. Declare it, or turn on its switch."
            )


def _check_gpu_use_is_tested(modules: Sequence[Module], variant: Variant) -> None:
    if variant.backend == "cpu" or any(module.device_code for module in modules):
        return
    if variant.toolkit and any(module.uses_cuda for module in modules):
        return
    raise InputError(
        f"no module of the {'CUDA' if variant.toolkit else 'ROCm'} variants has device code, "
        "so a CPU-only build would pass the tests. Declare the module that holds the kernels "
        "under [[modules]], or turn on the switch that its `when` names. If the project only "
        "calls CUDA's libraries, give a module `uses-cuda = true`."
    )


def expected(manifest: Manifest, variant: Variant) -> tuple[Module, ...]:
    """The modules that the variant's packages must hold."""
    modules = []
    for module in manifest.modules:
        if module.left_out or not _is_built(manifest, module, variant):
            continue
        if manifest.outputs and not module.output:
            module = module.model_copy(update={"output": manifest.package.name})
        modules += forms(module, variant)
    _check_load_order(modules, variant)
    _check_gpu_use_is_tested(modules, variant)
    return tuple(modules)
