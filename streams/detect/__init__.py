"""The second stage: windows in, incidents out."""
