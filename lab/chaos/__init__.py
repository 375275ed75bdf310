"""Breaks the parts of a real pipeline while jobs stream, for tests/survival and the soak."""
