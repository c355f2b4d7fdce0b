"""A name, a URL or a folder -> a source tree on disk."""
