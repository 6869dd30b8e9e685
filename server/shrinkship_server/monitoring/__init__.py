"""The log and the Prometheus metrics."""
