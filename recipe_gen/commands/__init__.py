"""One module for each command. Its `run(args)` reads the flags, makes one call and prints."""
