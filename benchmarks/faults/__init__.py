"""Real bridge processes that meet faults, against a real server."""
