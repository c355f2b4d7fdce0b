"""Makes the same build cheaper: the job scheduler, the cache and lean headers.

part.py joins it to the forced toolchain. One compile then goes through:

  retries.py     tries it lean, then with whole headers, then as written
  split.py       splits the call into steps, if safe_flags.py allows that
  preprocess.py  runs the preprocessor, and rewrite.py on each of its outputs (see lean/)
  pipeline.py    compiles those texts, each step through scheduler.py and cache.py
"""
