"""A source tree -> a draft manifest. `drafting` starts it, and `pipeline` lists the stages."""
