"""Adds the op test and the forced toolchain to a recipe that stays its maintainer's."""
