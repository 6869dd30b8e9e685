"""Teachers, families, releases and the patches between them."""
