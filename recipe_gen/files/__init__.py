"""Reads and replaces generated files in a user's folder, and loses none of the user's work."""
