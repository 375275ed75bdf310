"""The first stage: pairs begins with ends, and sums each process up in a window."""
