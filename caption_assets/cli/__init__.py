"""The commands. Each parses its arguments, calls `api`, and prints the result."""
