"""Resolves a manifest into the variants to build, and those into a plan for a format to write."""
