"""Stream stages: join, windows, detectors, incidents, and the Faust agents that carry them."""
