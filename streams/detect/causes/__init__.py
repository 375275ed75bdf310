"""Joins node facts to jobs, and names the hardware cause of an incident."""
