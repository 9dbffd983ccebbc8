"""Compares captions with reference captions and object boxes, and captioners with each other."""
