"""Figures as text, plots and CSV, for the report, the command line and the dashboard."""
