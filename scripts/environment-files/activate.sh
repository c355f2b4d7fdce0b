# shellcheck shell=bash
# Not the channel `local`, which also stands for other conda-bld folders, and fails if one has no index.
export CONDA_CHANNELS="${CONDA_PREFIX}/conda-bld,conda-forge"

# In an activated shell, `conda` is a function that calls the base installation. Recent releases of
# that no longer look on PATH for commands such as conda-mambabuild, so the function has to.

if [ -z "${_recipe_gen_conda_function:-}" ] && typeset -f conda >/dev/null 2>&1; then
  _recipe_gen_conda_function=$(typeset -f conda)
  eval "_recipe_gen_base_${_recipe_gen_conda_function}"  # the same function, under another name
  conda() {
    case "${1:-}" in
      build | mambabuild | render | smithy) "conda-$1" "${@:2}" ;;
      *) _recipe_gen_base_conda "$@" ;;
    esac
  }
fi
