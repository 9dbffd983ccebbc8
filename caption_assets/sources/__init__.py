"""Finds images and reads their bytes: one reader per format."""
