"""Compiler command lines as typed values."""
