"""Shrink a model for each class of phone, and ship it."""
