"""Where rows and files are kept: SQLite or PostgreSQL, and a folder or S3."""
