"""Leaves out of a preprocessed file the declarations that its code cannot reach.

Start with trim.py. recipe-gen's docs/explanation/lean-headers.md explains the design.
"""
