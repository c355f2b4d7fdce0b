"""Recipes for conda-build and rattler-build."""
