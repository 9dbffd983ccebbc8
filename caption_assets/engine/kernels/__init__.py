"""Products, attention and the steps between them: a plain path for each, and faster ones."""
