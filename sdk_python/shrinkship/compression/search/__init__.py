"""The search for each tier's student, within the time that the caller allows."""
