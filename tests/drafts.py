"""Tiny projects for `init`."""

import re
import shutil

from support import TINY

PRELUDE = """\
import os, subprocess, urllib.request, torch
from setuptools import setup
from torch.utils.cpp_extension import CUDA_HOME, CppExtension, CUDAExtension
about = dict(name="My_Ops", version="1.10", description="Ops", url="http://o", packages=["my_ops"])
both = ["bind.cpp", "kernel.cu"]
"""
SOURCES = {
    "bind.cpp": """\
#include <torch/extension.h>
PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) {
  m.def("scale_fp16", &scale);  // m.def("commented", &scale);
#ifdef WITH_BF16
  m.def("scale_bf16", &scale);
#endif
}
""",
    "library.cpp": 'TORCH_LIBRARY(my_ops, m) { m.def("scale(Tensor x) -> Tensor"); }\n',
    "kernel.cu": '#include "kernel.cuh"\n',
    "kernel.cuh": "#include <curand_kernel.h>\n",
    "my_ops/__init__.py": "",
}


def write(folder, setup, **other_files):
    """`setup` is the end of setup.py, or None for a project that has none."""
    files = dict(SOURCES)
    if setup:
        files["setup.py"] = PRELUDE + setup
    for name, text in (files | other_files).items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    shutil.copy(TINY / "LICENSE", folder)
    return folder


def todos(draft):
    """Its TODOs, without the one about maintainers that every draft has."""
    return re.findall(r"TODO: (?!your GitHub name)(.*)", draft["text"])
