"""Device work, and the replaceable processes that run it."""
