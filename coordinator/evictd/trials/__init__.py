"""`evictd demo` and `evictd replay`: the one part of the coordinator's package that loads the worker."""
