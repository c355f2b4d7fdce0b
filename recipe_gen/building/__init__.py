"""Runs builds: conda's builders, or any command under the forced toolchain."""
