"""Finds the first real error in a build log, and names its cause."""
