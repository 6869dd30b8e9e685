"""Answering devices: check-ins, files and reports."""
