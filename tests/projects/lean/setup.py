"""Four modules that lean headers could break, or change in silence."""

import os

from setuptools import setup
from torch.utils.cpp_extension import BuildExtension, CppExtension

names = ["factory", "gradient", "layers", "pasted"]
if "TOGETHER" in os.environ:  # one library with all four, which reads the headers once
    with open("together.cpp", "w") as file:
        file.writelines(f'#include "{name}.cpp"\n' for name in names)
    names = ["together"]
setup(
    name="lean",
    ext_modules=[CppExtension(n, [f"{n}.cpp"], extra_compile_args=["-O0", "-g0"]) for n in names],
    cmdclass={"build_ext": BuildExtension},
)
