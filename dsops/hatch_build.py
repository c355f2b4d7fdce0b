"""Hatch's build hook: compiles the native modules for a wheel, and bundles them for an sdist."""

import os
import shutil
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class NativeModules(BuildHookInterface[Any]):
    def dependencies(self) -> list[str]:
        # conda's and Debian's ninja are programs, which pip's dependency check does not see.
        return [] if self.target_name == "sdist" or shutil.which("ninja") else ["ninja>=1.10"]

    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        project = Path(self.root)
        # In an sdist these folders are inside the project; in a checkout they are beside it.
        home = project if (project / "op_builder").is_dir() else project.parent
        if self.target_name == "sdist":
            for name in ("csrc", "op_builder"):
                build_data["force_include"][str(home / name)] = name
            return

        sys.path.insert(0, str(home))
        from op_builder.build import build, runtime_license
        from op_builder.errors import BuildError

        if version == "editable":
            folder = project / "build" / sysconfig.get_config_var("SOABI")
        else:
            self.scratch = tempfile.TemporaryDirectory(prefix="dsops-build-")
            folder = Path(self.scratch.name)
        try:
            nvidia_license = None if version == "editable" else runtime_license(os.environ)
            files = build(folder, os.environ)
        except BuildError as error:
            raise SystemExit(f"dsops: {error}") from None

        build_data.update(pure_python=False, infer_tag=True)
        if nvidia_license:
            licenses = f"dsops-{self.metadata.version}.dist-info/licenses"
            build_data["force_include"][str(nvidia_license)] = f"{licenses}/NVIDIA-CUDA-EULA.txt"
        for file in files:
            name = file.relative_to(folder).as_posix()
            if version == "editable":
                installed = project / "src" / "dsops" / name
                installed.parent.mkdir(exist_ok=True)
                installed.unlink(missing_ok=True)  # a running process may have it mapped
                shutil.copy(file, installed)
            else:
                build_data["force_include"][str(file)] = f"dsops/{name}"
