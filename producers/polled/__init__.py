"""Joins the sources that are asked instead of read."""
