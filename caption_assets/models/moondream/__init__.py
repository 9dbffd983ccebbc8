"""Moondream2."""
