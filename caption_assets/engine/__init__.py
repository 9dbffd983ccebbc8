"""Batched generation. Knows no files and no model family."""
