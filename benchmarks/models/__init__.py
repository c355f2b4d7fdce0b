"""Whole language models: a training step, and decoding."""
