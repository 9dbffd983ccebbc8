"""Scans: finds what has changed in the sources, and cuts it into shards."""
