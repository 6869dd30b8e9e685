"""What a model is for: the loss that a student learns by, and the metric that its floor is set in."""
