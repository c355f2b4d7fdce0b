# The tools that build the recipe:  conda env create && conda activate recipe-gen
name: recipe-gen
channels:
  - conda-forge
  - nodefaults
dependencies:
  - boa
  - conda-build
  - conda-forge-pinning
  - conda-smithy
  - python 3.11.*  # one that recipe/ builds for, so that dsops installs here
  - rattler-build
  - shellcheck
  # recipe-gen's own needs, so that pip changes nothing that the tools rely on.
  - httpx
  - lz4
  - pefile
  - py-rattler
  - pydantic
  - python-debian
  - setuptools >=70.1
  - tomli
  - tomlkit
  - unearth
  - pip
  - pip:
      - --editable .
      - ./scripts/environment-files
variables:
  # `local` is what the builder has made. CONDA_CROOT shows it to a conda outside this environment.
  CONDA_CHANNELS: local,conda-forge
  CONDA_CROOT: $CONDA_PREFIX/conda-bld
