"""The process that torchrun starts, and the files that it shares with its parent."""
