"""The pipeline's SQL."""

import functools
from importlib import resources


@functools.cache
def read_sql(name: str) -> str:
    return resources.files(__package__).joinpath(f"{name}.sql").read_text(encoding="utf-8")
