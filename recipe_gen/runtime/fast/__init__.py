"""Makes the same build cheaper: the job scheduler, the cache and lean headers."""
