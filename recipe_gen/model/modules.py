"""Which modules a variant has."""

from collections.abc import Iterator

from recipe_gen.errors import InputError
from recipe_gen.model import environment
from recipe_gen.model.conditions import ALWAYS, NEVER, Entry
from recipe_gen.model.manifest import Manifest, Module
from recipe_gen.model.variant import Variant

_OFF = ("", "0", "false", "no", "off")


def _switch(manifest: Manifest, variant: Variant, *names: str | None) -> Entry:
    """The value of the last of these that is set."""
    shared = [(name, Entry(value)) for name, value in environment.shared(manifest.switches).items()]
    values = dict([*shared, *variant.env])
    return [Entry(""), *(values[name] for name in names if name in values)][-1]


def _is_built(manifest: Manifest, module: Module, variant: Variant) -> bool:
    remainder = variant.remainder(module.condition)
    if module.variants not in ("all", variant.backend) or remainder == NEVER:
        return False
    switch = _switch(manifest, variant, module.or_when, module.when) if module.when else Entry("1")
    if remainder != ALWAYS or switch.when != ALWAYS or not isinstance(switch.value, str):
        raise InputError(
            f"whether {variant.name} has the module {module.name} is not known until it is built. "
            "Its `if`, and the switch that its `when` names, may depend only on the platform, the "
            "backend and the releases in `matrix.cuda`."
        )
    if module.archs and variant.archs and not variant.archs.narrowed(module.archs).native:
        return False
    return switch.value.lower() not in _OFF


def forms(module: Module, variant: Variant) -> Iterator[Module]:
    """{backend} stands for cpu, which a GPU build has too, and for the variant's own backend."""
    if "{backend}" not in module.name:
        yield module
        return
    for backend in dict.fromkeys(["cpu", variant.backend]):
        yield module.model_copy(
            update={
                "name": module.name.replace("{backend}", backend),
                "file": module.file and module.file.replace("{backend}", backend),
                "device_code": module.device_code and backend != "cpu",
                "uses_cuda": module.uses_cuda and backend != "cpu",
                "variants": module.variants if backend == "cpu" else backend,
            }
        )


def left_out(manifest: Manifest, variant: Variant) -> dict[str, str]:
    """The modules that the switches ask for and the tests do not, with the reasons."""
    excused = (m for m in manifest.modules if m.left_out and _is_built(manifest, m, variant))
    return {module.name: str(module.left_out) for module in excused}


def of(manifest: Manifest, variant: Variant) -> tuple[Module, ...]:
    built = (m for m in manifest.modules if not m.left_out and _is_built(manifest, m, variant))
    owner = {"output": manifest.package.name} if manifest.outputs else {}
    owned = (module if module.output else module.model_copy(update=owner) for module in built)
    found = tuple(form for module in owned for form in forms(module, variant))
    names = {module.name for module in found}
    for module in found:
        if unknown := set(module.loads_after) - names:
            raise InputError(
                f"`loads-after` of the module {module.name} names {min(unknown)}, which is not "
                f"among the [[modules]] of {variant.name}. Declare it, or turn on its switch."
            )
    is_proven = any(m.device_code or (m.uses_cuda and variant.toolkit) for m in found)
    if variant.backend != "cpu" and not is_proven:
        raise InputError(
            f"no module of the {'CUDA' if variant.toolkit else 'ROCm'} variants has device code, "
            "so a CPU-only build would pass the tests. Declare the module that holds the kernels "
            "under [[modules]], or turn on the switch that its `when` names. If the project only "
            "calls CUDA's libraries, give a module `uses-cuda = true`."
        )
    return found
