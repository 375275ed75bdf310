"""The HTTP server: the page, the JSON API and metrics."""
