"""Makes partitions of an asset count as missing. Only for the project's own instance.

Dagster can wipe only a whole asset, and reporting all its other shards again would take minutes.
So this edits the event log's tables, which is why Dagster's minor version is pinned. The events
stay in their runs' logs: they only stop being the asset's.
"""

from collections.abc import Collection

import dagster as dg
from dagster._core.instance.utils import RUNLESS_RUN_ID
from dagster._core.storage.event_log.schema import (
    AssetCheckExecutionsTable,
    AssetKeyTable,
    SqlEventLogStorageTable,
)
from dagster._core.storage.event_log.sql_event_log import SqlEventLogStorage
from dagster._serdes import serialize_value

_RESULTS = ("ASSET_MATERIALIZATION", "ASSET_OBSERVATION")


def withdraw(
    instance: dg.DagsterInstance, asset: dg.AssetKey, shards: Collection[str], last_event: int
) -> None:
    """Takes back their results and checks, but for what was logged after `last_event`."""
    events, checks, name = SqlEventLogStorageTable, AssetCheckExecutionsTable, asset.to_string()
    with _storage(instance).index_connection() as database:
        database.execute(
            events.update()
            .where(events.c.asset_key == name, events.c.partition.in_(shards))
            .where(events.c.dagster_event_type.in_(_RESULTS), events.c.id <= last_event)
            .values(asset_key=None)
        )
        database.execute(
            checks.delete()
            .where(checks.c.asset_key == name, checks.c.evaluation_event_storage_id <= last_event)
            .where(checks.c.partition.in_(shards) | checks.c.partition.is_(None))
        )
    latest = instance.fetch_materializations(asset, limit=1).records
    with _storage(instance).index_connection() as database:
        database.execute(
            AssetKeyTable.update()
            .where(AssetKeyTable.c.asset_key == name)
            .values(
                last_materialization=serialize_value(latest[0]) if latest else None,
                cached_status_data=None,
            )
        )


def drop_runless_checks(
    instance: dg.DagsterInstance, asset: dg.AssetKey, shards: Collection[str]
) -> None:
    """Dagster stores one result of a check for each partition and run, and "no run" is one run."""
    checks = AssetCheckExecutionsTable
    with _storage(instance).index_connection() as database:
        database.execute(
            checks.delete()
            .where(checks.c.asset_key == asset.to_string(), checks.c.partition.in_(shards))
            .where(checks.c.run_id == RUNLESS_RUN_ID)
        )


def _storage(instance: dg.DagsterInstance) -> SqlEventLogStorage:
    storage = instance.event_log_storage
    assert isinstance(storage, SqlEventLogStorage)  # SQLite, Postgres and MySQL all are
    return storage
