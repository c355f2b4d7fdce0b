"""Writes the findings as a commented manifest."""
