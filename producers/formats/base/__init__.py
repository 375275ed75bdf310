"""What every trace format builds on."""
