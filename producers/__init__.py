"""Producers: they turn trace files into batches of core events."""
