"""A debian/ folder: the CPU package, and a build profile for each kind of GPU."""

import datetime
import email.utils
import re
import shlex
from collections.abc import Iterator
from importlib import resources
from pathlib import Path

from recipe_gen.errors import InputError
from recipe_gen.files.output import MARK, NOTICE, Layout, is_generated
from recipe_gen.formats import build_script, jobs, runtime_files
from recipe_gen.formats.debian import control
from recipe_gen.formats.format import Format, Reader
from recipe_gen.model import bundling, debian_variants
from recipe_gen.model.runtime_use import UNPACKERS
from recipe_gen.model.conditions import ALWAYS, NEVER, Entry
from recipe_gen.model.manifest import Manifest
from recipe_gen.model.plan import Plan
from recipe_gen.model.runtime_package import DATA_FILE, FOLDER
from recipe_gen.model.variant import Variant

# Debian has these texts in /usr/share/common-licenses, and a package must not repeat them.
_COMMON = re.compile(r"Apache-2\.0|CC0-1\.0|MPL-2\.0|\bL?GPL-(?:2\.1|2|3)")


_CHANGELOG, _SOURCE_FORMAT = "debian/changelog", "debian/source/format"
_NVIDIA_LICENSE = "/usr/share/doc/nvidia-cuda-toolkit/copyright"


def _is_native(manifest: Manifest) -> bool:
    """Whether the source is a folder, with no upstream archive."""
    return manifest.sources[0].sha256 is None


def _changelog(manifest: Manifest) -> str:
    build, version = manifest.package.build_number, control.version(manifest.package.version)
    version += (f"+build{build}" if build else "") if _is_native(manifest) else f"-{build + 1}"
    date = datetime.datetime.combine(manifest.debian.date, datetime.time(), datetime.timezone.utc)
    return (
        f"{control.source_name(manifest)} ({version}) UNRELEASED; urgency=medium\n\n  * {MARK}.\n\n"
        f" -- {control.maintainer(manifest)}  {email.utils.format_datetime(date)}\n"
    )


def _is_packagers(changelog: str) -> bool:
    """Whether someone has written it, added to it or released it."""
    is_released = " UNRELEASED;" not in changelog
    return not is_generated(changelog) or changelog.count("\n  * ") > 1 or is_released


def _refuse_other_version(changelog: str, manifest: Manifest) -> None:
    """dpkg takes the version from the changelog, and would put it on another release's files."""
    newest = re.match(r"\s*\S+ \(([^)]+)\)", changelog)
    version = control.version(manifest.package.version)
    # A packager may add an epoch, a revision, or a suffix such as +dfsg.
    same_release = rf"(\d+:)?{re.escape(version)}([-+~.](?!\d).*|-.*)?"
    if newest and not re.fullmatch(same_release, newest[1]):
        revision = "" if _is_native(manifest) else "-1"
        raise InputError(
            f"{_CHANGELOG} is at {newest[1]}, and the manifest at {version}. You have edited it, "
            f"so add the next entry yourself: dch --newversion {version}{revision}"
        )


def _copyright(manifest: Manifest) -> str:
    package = manifest.package
    header = {
        "Format": "https://www.debian.org/doc/packaging-manuals/copyright-format/1.0/",
        "Comment": NOTICE,
        "Upstream-Name": package.name,
        "Source": package.homepage,
    }
    texts = [f"/usr/share/common-licenses/{name}" for name in _COMMON.findall(package.license)]
    where = ", ".join(texts or package.license_files) or "the source"
    licence = re.sub(r" (AND|OR|WITH) ", lambda word: word[0].lower(), package.license)
    everything = {
        "Files": "*",
        "Copyright": f"The {package.name} authors",
        "License": f"{licence}\n The full text is in {where}.",
    }
    runtime = {
        "Files": f"debian/{FOLDER}/*",
        "Copyright": "The recipe-gen authors",
        "License": f"Expat\n The full text is in debian/{FOLDER}/LICENSE.",
    }
    return "\n".join([control.paragraph(header), control.paragraph(everything), control.paragraph(runtime)])


def _make(*words: str) -> str:
    """Words that reach the program unchanged, through make and then the shell."""
    return shlex.join(words).replace("$", "$$")


def _if_built(plan: Plan, variant: Variant, command: str) -> list[str]:
    lines = [f"\t{command}"]
    for profile in control.restrictions(plan, variant):
        test = "ifeq" if profile.startswith("!") else "ifneq"
        lines = [
            f"{test} ($(filter {profile.lstrip('!')},$(DEB_BUILD_PROFILES)),)",
            *lines,
            "endif",
        ]
    return lines


def _rules(plan: Plan) -> str:
    package, builds, overlays = plan.manifest.package, [], []
    for variant in plan.variants.values():
        name = control.package_name(plan, variant)
        builds += _if_built(plan, variant, f"bash debian/build-variant {variant.key} {name}")
        if variant.toolkit:  # nvcc links the CUDA runtime statically
            target = f"debian/{name}/usr/share/doc/{name}/copyright.nvidia"
            builds += _if_built(plan, variant, f"install -Dm644 {_NVIDIA_LICENSE} {target}")
        if base := control.base(plan, variant):
            overlays += _if_built(plan, variant, f"bash debian/overlay {base} {name}")
    built = _make(f"./{plan.manifest.sources[0].subdirectory}/build")
    lines = [
        "#!/usr/bin/make -f",
        f"# {NOTICE}",
        "export DEB_BUILD_MAINT_OPTIONS = hardening=+all optimize=-lto",
        "include /usr/share/dpkg/buildopts.mk",
        "CPUS = $(or $(DEB_BUILD_OPTION_PARALLEL),1)",
        f"JOBS := $(shell bash debian/{FOLDER}/max-jobs.sh $(CPUS) {jobs.gib_per_job(plan)})",
        "export MAX_JOBS ?= $(JOBS)",
        "export CMAKE_BUILD_PARALLEL_LEVEL ?= $(MAX_JOBS)",
        "",
        "%:",
        "\tdh $@",
        "",
        "# Each variant is built and installed in one step, and tested by debian/tests.",
        "override_dh_auto_configure override_dh_auto_build override_dh_auto_test override_dh_dwz:",
        "",
        "override_dh_auto_clean:",
        f"\trm -rf .pybuild {built}/lib.* {built}/temp.* {built}/bdist.*",
        "",
        "override_dh_auto_install:",
        *builds,
    ]
    if overlays:
        lines += ["", "execute_after_dh_python3:", *overlays]
    if package.license_files and not _COMMON.search(package.license):
        texts = _make(*(f"./{file}" for file in package.license_files))
        lines += [
            "",
            "execute_after_dh_installdocs:",
            "\tfor p in $$(dh_listpackages); do \\",
            f"\t  sed 's/\\r//; s/^\\s*$$/./; s/^/ /' {texts} \\",
            "\t    >>debian/$$p/usr/share/doc/$$p/copyright; \\",
            "\tdone",
        ]
    return "\n".join(lines) + "\n"


def _tests(plan: Plan) -> str:
    paragraphs = []
    for variant in plan.variants.values():
        name, optional = control.package_name(plan, variant), control.profile(plan, variant)
        needs = control.holding(variant, plan.manifest.test.requires)
        unpackers = UNPACKERS if variant.toolkit else ()
        fields = {
            "Test-Command": f"bash debian/tests/ops {variant.key}",
            "Features": f"test-name={variant.backend}",
            "Depends": [
                name,
                *control.relations(plan.manifest, [*unpackers, *needs]),
            ],
            "Restrictions": "allow-stderr" + (", skip-not-installable" if optional else ""),
        }
        paragraphs.append(control.paragraph(fields))
    return f"# {NOTICE}\n" + "\n".join(paragraphs)


def _test_lines(plan: Plan, entries: list[Entry], form: str) -> Iterator[str]:
    for entry in entries:
        keys = [key for key, v in plan.variants.items() if control.holding(v, [entry])]
        line = form.format(entry.value)
        if len(keys) == len(plan.variants):
            yield line
        elif keys:
            yield from (f'case "$1" in {" | ".join(keys)})', f"  {line}", "esac")


def _refuse_what_is_condas(plan: Plan) -> None:
    manifest, build = plan.manifest, plan.manifest.build
    steps = [*build.before, *build.install, *build.after, *build.cmake_args, *build.config_settings]
    entries = [entry for variant in plan.variants.values() for _, entry in variant.env]

    def hold(found: list[Entry]) -> bool:
        return any(v.remainder(e.when) != NEVER for e in found for v in plan.variants.values())

    used = {
        "[[outputs]] with no `prefix-variable`": manifest.outputs,
        "the steps and arguments under [build]": hold(steps),
        "more than one source": manifest.sources[1:],
        "patches": hold(manifest.sources[0].patches),
        "`test.files` and `test.source-files`": hold(
            manifest.test.files + manifest.test.source_files
        ),
        "switches by Python version or variant key": any(entry.when != ALWAYS for entry in entries),
    }
    if names := [name for name, is_used in used.items() if is_used]:
        raise InputError(f"a Debian package cannot have {' or '.join(names)}. Only conda's can.")


def _test_script(plan: Plan) -> str:
    lines = [
        "#!/usr/bin/env bash",
        f"# {NOTICE}",
        "set -euo pipefail",
        'cd "$(dirname "$0")"  # away from the source, so that the installed package is tested',
        'python() { python3 "$@"; }',
        "",
        f'python -B ../{FOLDER} test ../{DATA_FILE} "$1"',
        *_test_lines(plan, plan.manifest.test.imports, "python -c 'import {}'"),
        *_test_lines(plan, plan.manifest.test.commands, "{}"),
    ]
    return "\n".join(lines) + "\n"


def _files(plan: Plan, read: Reader) -> dict[str, str]:
    _refuse_what_is_condas(plan)
    manifest = plan.manifest
    found = {
        "debian/control": control.text(plan),
        "debian/rules": _rules(plan),
        _CHANGELOG: _changelog(manifest),
        "debian/copyright": _copyright(manifest),
        _SOURCE_FORMAT: f"3.0 ({'native' if _is_native(manifest) else 'quilt'})\n",
        "debian/build-variant": build_script.for_debian(plan),
        "debian/tests/control": _tests(plan),
        "debian/tests/ops": _test_script(plan),
        **{f"debian/{name}": text for name, text in runtime_files.files(plan.runtime).items()},
    }
    if any(control.base(plan, variant) for variant in plan.variants.values()):
        overlay = resources.files(__package__).joinpath("debian_overlay.sh")
        found["debian/overlay"] = overlay.read_text("utf-8")
    # A changelog with entries of the packager's has nothing to compare with ours.
    changelog = read(_CHANGELOG)
    if changelog is not None and _is_packagers(changelog):
        _refuse_other_version(changelog, manifest)
        del found[_CHANGELOG]
    return found


def _summary(plan: Plan, folder: Path) -> Iterator[str]:
    yield f"Rendered {folder / 'debian'}. In the source's top folder, `dpkg-buildpackage` builds:"
    for variant in plan.variants.values():
        profile = control.profile(plan, variant)
        how = [f"with -P{profile}" if profile else "", *variant.targets]
        yield f"  {control.package_name(plan, variant)} {' '.join(how).strip()}".rstrip()
    if plan.manifest.debian.maintainer is None:
        yield "The maintainer is a placeholder. Set `debian.maintainer` in the manifest."


def _adapted(manifest: Manifest) -> Manifest:
    """Debian has no package of the runtime, and gets no separate package for an output."""
    return bundling.bundled(manifest.with_runtime("carried"), "lib/python3/dist-packages")


_LAYOUT = Layout(
    top="debian",
    record="debian/last-render.json",
    backup="debian/recipe-gen-backup",
    starters=(_CHANGELOG, "debian/copyright", _SOURCE_FORMAT),
    occasional=("debian/overlay",),
    released_folders=("debian/tests/op_test", "debian/forcing"),
)
DEBIAN = Format(
    _LAYOUT,
    debian_variants.resolve,
    _files,
    _summary,
    adapted=_adapted,
)
