"""Rewrites of operators that the runtimes lack or get wrong."""
