# shellcheck shell=bash
# source activate.sh [ARCH_LIST] puts the forced toolchain in force for the rest of a CUDA build on
# Linux, and records the list in the package, for the op test.

if [[ ${cuda_compiler_version:-None} != None && ${target_platform:-} == linux-* && -z ${RECIPE_GEN_FORCING:-} ]]; then
  forcing_python=$(command -v python3 || command -v python) || {
    echo "error: the forced toolchain needs Python. Add 'python >=3.10' to the build requirements." >&2
    exit 1
  }
  forcing_runtime=$(dirname "${BASH_SOURCE[0]}")
  forcing_archs=''
  if [[ ${1:-} == [0-9]* ]]; then  # and not a word such as all or all-major
    forcing_archs=$1
    "${forcing_python}" -B "${forcing_runtime}" record-archs "${PKG_NAME:-staging}" "$1" >/dev/null || exit
  fi
  forcing_exports=$("${forcing_python}" -B "${forcing_runtime}" activate "${RECIPE_DIR}/runtime.json" any "${forcing_archs}") || exit
  eval "${forcing_exports}"
fi
