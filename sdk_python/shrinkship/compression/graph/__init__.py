"""A model as a graph of ATen operators, and what can be worked out from one."""
