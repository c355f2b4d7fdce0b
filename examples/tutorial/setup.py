"""Like many real extensions, this one leaves out its kernel on a machine with no GPU."""

import os
import shutil
import subprocess

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

WITH_CUDA = os.environ.get("FORCE_CUDA") == "1" or shutil.which("nvidia-smi") is not None


class BuildWithNvcc(build_ext):  # type: ignore[misc]
    def build_extension(self, extension: Extension) -> None:
        output = self.get_ext_fullpath(extension.name)
        os.makedirs(os.path.dirname(output), exist_ok=True)
        flags = ["-shared", "-Xcompiler=-fPIC", "-arch=native", "-DWITH_CUDA"]
        includes = [f"-I{folder}" for folder in self.include_dirs]
        subprocess.check_call(["nvcc", *flags, *includes, *extension.sources, "-o", output])


sources = ["module.cpp"]
commands = {}
if WITH_CUDA:
    sources.append("kernel.cu")
    commands["build_ext"] = BuildWithNvcc

setup(
    name="square",
    version="1.0",
    description="Squares a number on the GPU",
    url="https://square.example",
    license="MIT",
    license_files=["LICENSE"],
    py_modules=[],
    ext_modules=[Extension("square", sources)],
    cmdclass=commands,
)
