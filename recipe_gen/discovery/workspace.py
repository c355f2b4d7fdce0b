"""The layout of the scratch folder, and how much time and disk a project's build may use."""

from dataclasses import dataclass

# Subfolders of the scratch folder.
STAND_INS = "stand-ins"  # the stand-in toolkit and packages
SOURCE = "source"  # the project's copy, a few levels down


@dataclass(frozen=True)
class Limits:
    script_seconds: int = 60  # for one run of a project's script
    configure_seconds: int = 300  # for all of a project's configures together
    trace_bytes: int = 2**27  # CMake's trace of a loop over a file's bytes would fill the disk
