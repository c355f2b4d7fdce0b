"""Writes what was inferred as a commented manifest."""
