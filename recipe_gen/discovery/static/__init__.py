"""What a project's files show without being run."""
