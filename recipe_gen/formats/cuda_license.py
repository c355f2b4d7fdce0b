"""NVIDIA's licence, for the packages of a CUDA variant. nvcc links its runtime in by default.

The toolkit's conda packages do not install their licence. It stays in the package cache, at the
folder that the record in conda-meta names. The build script copies it from there into the source's
folder, where the builder looks for `license_file`, and stops if that is missing.
"""

from recipe_gen.model.conditions import CUDA, Entry
from recipe_gen.model.plan import Output, Plan

FOLDER = "nvidia-licenses"


def license_files(plan: Plan, output: Output | None = None) -> list[Entry]:
    """Those of one output, or of every output that holds compiled files."""
    files = [Entry(name) for name in plan.manifest.package.license_files]
    has_compiled_files = output is None or not output.is_metapackage
    if plan.has_cuda and has_compiled_files:
        files.append(Entry(f"{FOLDER}/", CUDA))
    return files


def bash_lines(plan: Plan) -> list[str]:
    """Copies the licence. In the CPU variant no record matches, so nothing is copied."""
    toolkits = [variant.toolkit for variant in plan.variants.values() if variant.toolkit]
    records = []
    if any(not toolkit.needs_image for toolkit in toolkits):
        records.append('"${BUILD_PREFIX:-}"/conda-meta/cuda-cudart-static_*.json')
    if any(toolkit.needs_image for toolkit in toolkits):
        records.append('"${PREFIX:-}"/conda-meta/cudatoolkit-[0-9]*.json')
    if not records:
        return []
    return [
        "# nvcc links the CUDA runtime statically, so `license_file` includes its licence.",
        f"for record in {' '.join(records)}; do",
        "  if [[ -f ${record} ]]; then",
        r"""    cached=$(sed -n 's/.*"extracted_package_dir": *"\([^"]*\)".*/\1/p' "${record}")""",
        f'    cp -R "${{cached}}/info/licenses/." "${{SRC_DIR}}/{FOLDER}"',
        "  fi",
        "done",
        "",
    ]


def batch_line(python: str) -> str:
    """As `bash_lines`, for cmd. `python` is the command that runs Python."""
    code = (
        "import json, shutil, sys; "
        "cached = json.load(open(sys.argv[1], 'rb'))['extracted_package_dir']; "
        "shutil.copytree(cached + '/info/licenses', sys.argv[2], dirs_exist_ok=True)"
    )
    records = r'"%BUILD_PREFIX%\conda-meta\cuda-cudart-static_*.json"'
    return f'for %%r in ({records}) do {python} -c "{code}" "%%~r" "%SRC_DIR%\\{FOLDER}"'
