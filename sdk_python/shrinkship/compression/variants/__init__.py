"""From model files to a family: measuring them, choosing among them, and recording the choice."""
