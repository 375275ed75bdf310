"""Acts on incidents: marks nodes, and has jobs restarted."""
