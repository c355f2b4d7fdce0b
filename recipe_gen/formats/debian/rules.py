"""debian/rules, and the script that it runs to build each variant."""

import shlex

from recipe_gen.files.output import NOTICE
from recipe_gen.formats import bash_text, bash_variants, jobs
from recipe_gen.formats.bash_variants import Branch
from recipe_gen.formats.debian import copyright_file, names, profiles
from recipe_gen.model.entries import Expand
from recipe_gen.model.plan import Plan
from recipe_gen.model.runtime_package import DATA_FILE, FOLDER
from recipe_gen.model.variant import Variant

_NVIDIA_LICENSE = "/usr/share/doc/nvidia-cuda-toolkit/copyright"


def _quoted(*words: str) -> str:
    """Words that reach the program unchanged, through make and then the shell."""
    return shlex.join(words).replace("$", "$$")


def _if_built(plan: Plan, variant: Variant, command: str) -> list[str]:
    """A command of a make rule that runs only under the variant's build profiles."""
    lines = [f"\t{command}"]
    for restriction in profiles.restrictions(plan, variant):
        directive = "ifeq" if restriction.startswith("!") else "ifneq"
        profile = restriction.removeprefix("!")
        lines = [f"{directive} ($(filter {profile},$(DEB_BUILD_PROFILES)),)", *lines, "endif"]
    return lines


def _install_rule(plan: Plan) -> list[str]:
    lines = ["override_dh_auto_install:"]
    for variant in plan.variants.values():
        package = names.binary_package(plan.manifest, variant)
        lines += _if_built(plan, variant, f"bash debian/build-variant {variant.key} {package}")
        if variant.toolkit:  # nvcc links the CUDA runtime statically
            target = f"debian/{package}/usr/share/doc/{package}/copyright.nvidia"
            lines += _if_built(plan, variant, f"install -Dm644 {_NVIDIA_LICENSE} {target}")
    return lines


def _overlay_rule(plan: Plan) -> list[str]:
    """Cuts each GPU package down to the files that its base package lacks."""
    commands = []
    for variant in plan.variants.values():
        if base := profiles.base_package(plan, variant):
            package = names.binary_package(plan.manifest, variant)
            commands += _if_built(plan, variant, f"bash debian/overlay {base} {package}")
    return ["", "execute_after_dh_python3:", *commands] if commands else []


def _license_rule(plan: Plan) -> list[str]:
    """Appends the project's licence to each package's copyright file, unless Debian has the text."""
    license_files = plan.manifest.package.license_files
    if not license_files or copyright_file.common_license_files(plan.manifest):
        return []
    paths = _quoted(*(f"./{file}" for file in license_files))
    return [
        "",
        "execute_after_dh_installdocs:",
        "\tfor p in $$(dh_listpackages); do \\",
        f"\t  sed 's/\\r//; s/^\\s*$$/./; s/^/ /' {paths} \\",
        "\t    >>debian/$$p/usr/share/doc/$$p/copyright; \\",
        "\tdone",
    ]


def text(plan: Plan) -> str:
    build_folder = _quoted(f"./{plan.manifest.sources[0].subdirectory}/build")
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
        f"\trm -rf .pybuild {build_folder}/lib.* {build_folder}/temp.* {build_folder}/bdist.*",
        "",
        *_install_rule(plan),
        *_overlay_rule(plan),
        *_license_rule(plan),
    ]
    return "\n".join(lines) + "\n"


def _expands_variables(variant: Variant) -> bool:
    return any(isinstance(entry.value, Expand) for _, entry in variant.env)


def build_variant_script(plan: Plan) -> str:
    """`build-variant KEY PACKAGE` builds one variant, and installs it in that package's folder."""
    lines = [*bash_text.HEADER, ""]
    if any(_expands_variables(variant) for variant in plan.variants.values()):
        lines.append('PREFIX=/usr BUILD_PREFIX=/usr SRC_DIR="${PWD}"  # as conda has them')

    branches = [
        Branch([label], bash_variants.exports(plan, variant))
        for label, variant in plan.variants.items()
    ]
    refusal = bash_text.fail(f"There is no variant '$1'. There are {', '.join(plan.variants)}.")
    lines += bash_variants.case(plan, "$1", branches, otherwise=refusal)

    folder = bash_text.escaped(plan.manifest.sources[0].subdirectory)
    build = 'dh_auto_build "${project[@]}"'
    if plan.is_forced:
        build = f'python3 -B debian/{FOLDER} force debian/{DATA_FILE} "$1" {build}'
    lines += [
        'export PYBUILD_SYSTEM=pyproject PYBUILD_NAME="$2" PYBUILD_DESTDIR="debian/$2"',
        f'project=(--buildsystem=pybuild "--sourcedirectory={folder}")',
        "# No object of another variant may be taken for one of this.",
        f'rm -rf "./{folder}"/build/{{lib,temp,bdist}}.*',
        build,
        'dh_auto_install "${project[@]}"',
    ]
    return "\n".join(lines) + "\n"
