"""The transformer ops, one module for each family of kernels."""
