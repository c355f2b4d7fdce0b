"""Judges a built package without loading it: facts -> rules -> report."""
