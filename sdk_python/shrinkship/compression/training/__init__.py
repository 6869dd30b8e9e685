"""Distillation: the batches and the training loop."""
