"""Commands: the only place that wires producers, streams and sinks together."""
