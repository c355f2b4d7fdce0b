"""Reads the GPU code in a binary, without loading it: fatbins, kernels and their coverage."""
