"""Detectors of a job that runs, but too slowly."""
