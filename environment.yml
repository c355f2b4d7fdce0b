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
  - rattler-build
  - shellcheck
  # recipe-gen's own needs, so that pip changes nothing that the tools rely on.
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
variables:
  CONDA_CHANNELS: conda-forge
  # The CUDA variants need __cuda to be tested. This stands in for the driver that a runner lacks.
  CONDA_OVERRIDE_CUDA: "13.0"
