"""What the detect stage knows of a job: its attempts, ranks, groups and steps."""
