"""Every operation on a project, once: what the CLI, Dagster and Python programs call."""
