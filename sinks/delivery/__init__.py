"""How an alert gets from the outbox to any sink."""
