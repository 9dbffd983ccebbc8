"""Races the native engine against transformers on the same images."""
