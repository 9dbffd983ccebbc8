"""The steps of the pipeline: scan, resize, generate, score and merge."""
