"""The parts of `rankwatch attach`."""
