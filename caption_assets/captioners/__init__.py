"""Turns a stream of requests into a stream of captions."""
