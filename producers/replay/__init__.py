"""Replays finished trace files, for `analyze`."""
