"""What the benchmarks of the coordinator share: a bare server to compare with, and a fleet of fake workers."""
