"""Sinks: job state in Redis, and the notifiers."""
