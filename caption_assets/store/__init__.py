"""Every path, schema and commit."""
