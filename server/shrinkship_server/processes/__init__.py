"""The server's processes: starting them, the workers and their supervisor, and background tasks."""
