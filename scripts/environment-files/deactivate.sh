# shellcheck shell=bash
# Puts back the `conda` function that activate.sh replaced.

if [ -n "${_recipe_gen_conda_function:-}" ]; then
  eval "${_recipe_gen_conda_function}"
  unset -f _recipe_gen_base_conda
  unset _recipe_gen_conda_function
fi
