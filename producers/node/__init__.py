"""Reads what a machine says of its own hardware."""
