"""Reads GPU exporters."""
