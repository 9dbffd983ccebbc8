"""`captions.toml`: its schema, and reading and editing it."""
