"""Spares a test process the fixed costs that it would pay again for each of its many runs.

Commands that tests start as processes run without any of this.
"""

import functools
import gc
import importlib
import sys

from caption_assets.steps import resize_pool

_STORAGES = ("event_log.sqlite.sqlite_event_log", "runs.sqlite.sqlite_run_storage")


def spare_fixed_costs():
    """Once the tests are imported. Those that need no Dagster do not wait for it here."""
    resize_pool._IDLE_SECONDS = 3600  # or its processes end between two tests, and start anew
    if "dagster" in sys.modules:
        _share_compiled_sql()
        _read_migrations_once()
    gc.freeze()  # what is imported stays for good, so the collector need not walk through it


def _share_compiled_sql():
    """Dagster makes an engine for each query to SQLite, and so compiles each statement anew.

    Each query still gets a connection of its own.
    """
    import sqlalchemy

    first = sqlalchemy.create_engine("sqlite://")
    first.connect().close()
    compiled = sqlalchemy.util.LRUCache(2000)

    @functools.lru_cache(64)
    def engine_of(url, poolclass, arguments):
        engine = sqlalchemy.create_engine(url, poolclass=poolclass, connect_args=dict(arguments))
        engine.dialect = first.dialect  # which is part of a compiled statement's key
        engine.update_execution_options(compiled_cache=compiled)
        return engine

    def create_engine(url, poolclass, connect_args=()):
        return engine_of(url, poolclass, tuple(dict(connect_args).items()))

    for name in _STORAGES:
        importlib.import_module(f"dagster._core.storage.{name}").create_engine = create_engine


def _read_migrations_once():
    """Alembic imports all of Dagster's migrations anew, twice for each database that is made."""
    from alembic.script import ScriptDirectory

    read, known = ScriptDirectory.from_config, {}

    def from_config(config):
        if (location := config.get_main_option("script_location")) not in known:
            known[location] = read(config)
        return known[location]

    ScriptDirectory.from_config = staticmethod(from_config)
