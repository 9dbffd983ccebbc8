"""The graph of steps, and the runner that takes shards through it."""
