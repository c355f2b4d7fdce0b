"""A debian/ folder."""
