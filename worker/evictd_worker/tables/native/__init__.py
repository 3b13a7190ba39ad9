"""What every kernel stands on: compiling, memory, threads, and the way a batch is divided among tables."""
