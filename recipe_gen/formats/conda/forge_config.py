"""conda-forge.yml, which is the maintainer's and the bot's. Only what the recipe needs is added."""

import io
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML
from ruamel.yaml.error import YAMLError

from recipe_gen.errors import InputError
from recipe_gen.files.output import is_generated
from recipe_gen.model import matrix
from recipe_gen.model.plan import Plan

FILE_NAME = "conda-forge.yml"
_ON_BY_DEFAULT = ("linux-64", "osx-64", "win-64")
# Not win-64: only the manifest adds that, and a recipe without it skips all of Windows.
_FOLLOWED = ("linux-64", "osx-64", "linux-aarch64", "linux-ppc64le", "osx-arm64")
_START = 'conda_build:\n  pkg_format: "2"\n  error_overlinking: true\n'


def _yaml() -> YAML:
    yaml = YAML()
    yaml.preserve_quotes, yaml.width = True, 2**30
    return yaml


def _load(text: str) -> Any:
    try:
        config = _yaml().load(text) or {}
    except (YAMLError, RecursionError) as error:
        raise InputError(f"{FILE_NAME} is not valid YAML: {' '.join(str(error).split())}") from None
    tables = (
        [config.get(k) or {} for k in ("provider", "build_platform")]
        if isinstance(config, dict)
        else [config]
    )
    if not all(isinstance(table, dict) for table in tables):
        raise InputError(f"{FILE_NAME}, its `provider` and its `build_platform` must be mappings.")
    return config


def _is_on(config: Mapping[str, Any], platform: str) -> bool:
    key = platform.replace("-", "_")
    builder = str((config.get("build_platform") or {}).get(key) or key)
    default = "default" if builder.replace("_", "-") in _ON_BY_DEFAULT else None
    return (config.get("provider") or {}).get(builder, default) not in (None, False, "None")


def platforms(text: str | None) -> list[str]:
    """Those that conda-smithy would make jobs for."""
    config = _load(text) if text and ("provider" in text or "build_platform" in text) else {}
    return [name for name in _FOLLOWED if _is_on(config, name)]


def _needs(
    plan: Plan, tool: str, config: Mapping[str, Any], is_ours: bool
) -> dict[tuple[str, ...], str]:
    needs: dict[tuple[str, ...], str] = {}
    # Several of its values stand for conda-build, as does none.
    if (config.get("conda_build_tool") == "rattler-build") != (tool == "rattler-build"):
        needs["conda_build_tool",] = tool
    for platform in plan.platforms:
        key, builder = platform.replace("-", "_"), platform.partition("-")[0] + "_64"
        if platform in matrix.platforms(plan.manifest.matrix.cross) and key != builder:
            if (config.get("build_platform") or {}).get(key) != builder:
                needs["build_platform", key] = builder
            if "test" not in config:
                needs["test",] = "native_and_emulated"
        elif not _is_on(config, platform):
            if key in (config.get("provider") or {}) and not is_ours:
                raise InputError(
                    f"{FILE_NAME} turns off {platform}, which is in `matrix.platform`. "
                    "Remove one or the other."
                )
            needs["provider", key] = "default"
    return needs


def default_text(tool: str) -> str:
    return f"conda_build_tool: {tool}\n{_START}"


def text(plan: Plan, tool: str, current: str | None) -> str:
    start = default_text(tool) if current is None else current
    config = _load(start)
    if not (needs := _needs(plan, tool, config, is_generated(start))):
        return start
    for (*parents, key), value in needs.items():
        for parent in parents:
            config[parent] = config.get(parent) or {}
        (config[parents[0]] if parents else config)[key] = value
    stream = io.StringIO()
    _yaml().dump(config, stream)
    # A file of comments alone holds no document for them to stay with.
    comments = start.rstrip("\n") + "\n" if start.strip() and _yaml().load(start) is None else ""
    result = (comments + stream.getvalue()).replace("\r\n", "\n")
    return result.replace("\n", "\r\n") if "\r\n" in start else result
