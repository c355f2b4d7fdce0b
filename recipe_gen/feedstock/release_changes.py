"""What came and went between two releases, as `init` sees them."""

from collections.abc import Iterator, Mapping

from recipe_gen.model import requirements
from recipe_gen.model.manifest import Manifest

# By kind, each thing's name and what is said of it.
Inventory = dict[str, dict[str, str]]


def inventory(manifest: Manifest) -> Inventory:
    switches, wanted = manifest.switches, manifest.requirements
    tables = (switches.all, switches.cpu, switches.cuda)
    specs = {
        f"{section} requirement": {
            name: entry.value
            for entry in getattr(wanted, section)
            if (name := requirements.name_of(entry))
        }
        for section in ("build", "host", "run")
    }
    return {
        "module": {module.name: module.name for module in manifest.modules},
        "function": {
            f"{module.name}.{name}": f"{module.name}.{name}"
            for module in manifest.modules
            for name in module.function_names()
        },
        "switch": {
            **{name: name for m in manifest.modules for name in (m.when, m.or_when) if name},
            **{
                name: f"{name}={values[-1].value}"
                for t in tables
                for name, values in t.items()
                if values
            },
            **{name: name for name in switches.arch_lists},
        },
        **specs,
        "CUDA library": {name: name for name in wanted.cuda_libraries},
        "forcing part": {name: name for name in manifest.forcing.parts},
        "floor": {key: f"{key} {value}" for key, value in vars(manifest.floors).items() if value},
        "licence": {"licence": manifest.package.license},
    }


def _of_kind(
    old: Mapping[str, str], new: Mapping[str, str], ours: Mapping[str, str]
) -> Iterator[tuple[str, str, bool]]:
    """(what happened, to what, whether the manifest is behind)"""
    for name in {**old, **new}:
        if name not in new:
            yield "went", old[name], name in ours
        elif name not in old:
            yield "came", new[name], name not in ours
        elif old[name] != new[name]:
            yield "changed", f"{old[name]} -> {new[name]}", ours.get(name) != new[name]


def report(old: Manifest, new: Manifest, ours: Manifest) -> list[str]:
    before, after, declared = map(inventory, (old, new, ours))
    # The functions of a module that came or went go without saying.
    staying = before["module"].keys() & after["module"].keys()
    for side in (before, after):
        side["function"] = {n: n for n in side["function"] if n.rpartition(".")[0] in staying}
    # What has to be turned on can be left off.
    optional = {
        name for m in new.modules if m.when for name in (m.name, m.when, m.or_when or m.when)
    }
    # But a switch for all of them builds a new one too, which the tests must then know.
    set_here = {*ours.switches.all, *ours.switches.cuda}
    optional -= {module.name for module in new.modules if module.or_when in set_here}
    for kind in ("module", "switch"):
        declared[kind] |= {name: name for name in optional}
    return [
        f"  {event:8}{kind} {what}{'  <- edit the manifest' * is_behind}"
        for kind in before
        for event, what, is_behind in _of_kind(before[kind], after[kind], declared[kind])
    ]
