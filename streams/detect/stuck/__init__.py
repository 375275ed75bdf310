"""Detectors of a job that stands still or has died."""
