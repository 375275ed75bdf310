"""What is known of one run of a job, and of the restarts between its runs."""
