"""Publishes to Kafka, through kafka-python."""
