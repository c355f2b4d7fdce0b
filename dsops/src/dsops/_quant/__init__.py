"""Quantized tensors, the ops on them, and quantized models."""
