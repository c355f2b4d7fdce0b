"""Checks an installed package against its recipe, with no GPU and no compiler."""
