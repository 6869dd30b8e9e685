"""The Flask server: selection, reports and the admin API."""
