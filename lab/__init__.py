"""The simulator and the rigs that tests and benchmarks share."""
