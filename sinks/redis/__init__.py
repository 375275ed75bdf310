"""All that rankwatch keeps in Redis."""
