"""Keeps a model up to date on a device, and runs it offline."""
