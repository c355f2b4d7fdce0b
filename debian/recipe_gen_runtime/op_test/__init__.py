"""Proves, with no GPU and no compiler, that an installed package holds what its recipe promised."""
