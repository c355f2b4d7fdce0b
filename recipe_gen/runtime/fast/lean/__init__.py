"""Leaves out of a preprocessed file the declarations that its code cannot reach."""
