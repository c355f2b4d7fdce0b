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
  CONDA_CHANNELS: conda-forge  # activation puts the builder's output, CONDA_CROOT, in front
  CONDA_CROOT: $CONDA_PREFIX/conda-bld
