"""Runs a project's build system, and reads what it would build."""
