"""One module per trace format. Each turns its records into core events."""
