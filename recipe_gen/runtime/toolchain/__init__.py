"""Makes a build follow its declared target, from outside: compiler wrappers and GPU probes."""
