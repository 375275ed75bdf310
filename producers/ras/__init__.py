"""Asks the RAS of a running NCCL job."""
