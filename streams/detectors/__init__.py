"""One module per kind of incident. Detectors read the state of a job and return findings."""
