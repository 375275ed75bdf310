"""What `rankwatch doctor` looks at."""
