"""What a task's metric reads of a model's outputs, and the limit on how far the rest may change."""
