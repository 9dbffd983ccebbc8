"""Model backends: each turns a stream of requests into a stream of captions or scores."""
