"""The Dagster definitions: the only code that imports dagster."""
