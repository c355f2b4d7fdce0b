"""What a manifest may hold while it is drafted, but a recipe may not."""

import re
from collections.abc import Iterator

from packaging import licenses
from recipe_gen.errors import InputError
from recipe_gen.model import requirements, windows
from recipe_gen.model.conditions import NEVER, Entry
from recipe_gen.model.entries import Expand, Jinja
from recipe_gen.model.manifest import Manifest, Table
from recipe_gen.model.variant import Variant
from recipe_gen.urls import Url, has_evident_secret

_PLACEHOLDER = re.compile(r"(^|[/.])(TODO|FIXME)(?![A-Za-z\d])|^LicenseRef-Unknown$")
_FREE_TEXT = {"description", "before", "install", "after", "commands", "reason"}


def _texts(value: object, key: str) -> Iterator[tuple[str, str]]:
    """Every text in a manifest, with its key."""
    if isinstance(value, str | Url):
        yield key, str(value)
    elif isinstance(value, Expand):
        yield key, value.template
    elif isinstance(value, Jinja):
        yield key, value.text
    elif isinstance(value, Entry):
        yield from _texts(value.value, key)
    elif isinstance(value, list):
        for item in value:
            yield from _texts(item, key)
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _texts(item, f"{key}.{name}")
    elif isinstance(value, Table):
        for name, field in type(value).model_fields.items():
            yield from _texts(getattr(value, name), f"{key}.{field.alias}".lstrip("."))


def _placeholders(manifest: Manifest) -> Iterator[str]:
    for key, text in _texts(manifest, ""):
        if key.rpartition(".")[2] not in _FREE_TEXT and _PLACEHOLDER.search(text):
            yield f"`{key}` is {text[:60]!r}, a placeholder. Put the real value in its place."


def _credentials(manifest: Manifest) -> Iterator[str]:
    for key, text in _texts(manifest, ""):
        if has_evident_secret(text):
            yield (
                f"`{key}` has a URL with a login or a token, which the recipe would publish. "
                "Keep it in ~/.netrc, or take it from an environment variable."
            )


def _licence(manifest: Manifest) -> Iterator[str]:
    try:
        licenses.canonicalize_license_expression(manifest.package.license)
    except licenses.InvalidLicenseExpression:
        yield (
            f"`package.license` is {manifest.package.license[:60]!r}, which is no SPDX expression. "
            "Expected one like BSD-3-Clause, `MIT OR Apache-2.0` or LicenseRef-Proprietary."
        )


def _outputs(manifest: Manifest) -> Iterator[str]:
    outputs = manifest.every_output()
    names = [output.name for output in outputs]
    if twice := {name for name in names if names.count(name) > 1}:
        yield f"there are two outputs called {min(twice)}."
    for module in manifest.modules:
        if module.output not in (None, *names):
            yield (
                f"{module.name} is in the output {module.output}, and there are {', '.join(names)}."
            )
    if bool(manifest.build.files) != any(output.build.files for output in manifest.outputs):
        yield "to divide a build, both the package and another output need `build.files`."
    needs = map(requirements.name_of, [*manifest.requirements.build, *manifest.requirements.host])
    if manifest.build.files and (siblings := set(names[1:]).intersection(needs)):
        yield f"a divided build comes before every output, so it cannot use {min(siblings)}."
    if not (manifest.build.python or manifest.build.install):
        yield "with `build.python = false` there is no pip. Give the steps as `build.install`."
    in_host = set(map(requirements.name_of, manifest.requirements.host))
    for output in manifest.outputs:
        build = output.build
        if build.labels:
            yield f"{output.name} has `labels`, which are the whole recipe's. Put them in [build]."
        if output.prefix_variable and not (build.install and output.name in in_host):
            yield (
                f"{output.name} has a `prefix-variable`, so it needs its own `build.install`, "
                "and a place in the package's `requirements.host`."
            )
        if build.files and build.install:
            yield f"{output.name} has both `files` of the package's build and its own `install`."
        if (
            build.before or build.after or build.cmake_args or build.config_settings
        ) and not build.install:
            yield f"{output.name} has settings for a build of its own, but no `build.install`."


def _torch_bounds(manifest: Manifest, variants: list[Variant]) -> Iterator[str]:
    """The run export pins the torch that was linked, so a bound that excludes it cannot be met."""
    bounds = [
        entry
        for wanted in (output.requirements for output in manifest.every_output())
        for entry in (*wanted.host, *wanted.run, *wanted.constraints)
        if requirements.name_of(entry) in ("pytorch", "libtorch") and re.search(r"\d", entry.value)
    ]
    built = {
        (entry.value, variant.torch.version): None
        for variant in variants
        for entry in bounds
        if variant.torch and variant.remainder(entry.when) != NEVER
    }
    for spec, version in built:
        if not requirements.admits(spec, version):
            yield (
                f"the project is built against torch {version}, but requires `{spec}`. "
                "Change `matrix.torch` or --torch, or the requirement."
            )


def check(manifest: Manifest, variants: list[Variant]) -> None:
    problems = [*_placeholders(manifest), *_licence(manifest), *_outputs(manifest)]
    problems += _credentials(manifest)
    problems += windows.problems(manifest, variants)
    if problems := list(dict.fromkeys([*problems, *_torch_bounds(manifest, variants)])):
        raise InputError("\n  ".join(problems[:5]))
