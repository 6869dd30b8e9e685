"""Writing `.pte` files."""
