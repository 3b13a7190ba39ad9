"""The shell around the state machine: gRPC, HTTP, files, signals and the clock."""
