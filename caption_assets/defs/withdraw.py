"""Makes partitions of an asset count as missing, and back. Only for the project's own instance.

Dagster can wipe only a whole asset, and reporting 2,000 shards again takes minutes. So this edits
the event log's tables, which is why Dagster's minor version is pinned. A withdrawn event has no
`asset_key`: it stays in its run's log, and its tags still say whose it was.
"""

from collections.abc import Collection, Mapping
from typing import Any

import dagster as dg
from dagster._core.instance.utils import RUNLESS_RUN_ID
from dagster._core.storage.event_log import schema
from dagster._core.storage.event_log.sql_event_log import SqlEventLogStorage
from dagster._core.storage.sqlalchemy_compat import db_select
from dagster._serdes import serialize_value

from caption_assets.defs.reports import VERSION_TAG

_EVENTS, _TAGS = schema.SqlEventLogStorageTable, schema.AssetEventTagsTable
_CHECKS, _ASSETS = schema.AssetCheckExecutionsTable, schema.AssetKeyTable
_RESULTS = ("ASSET_MATERIALIZATION", "ASSET_OBSERVATION")


def withdraw(
    instance: dg.DagsterInstance, asset: dg.AssetKey, shards: Collection[str], last_event: int
) -> None:
    """Takes back their results and checks, but for what was logged after `last_event`."""
    name = asset.to_string()
    _execute(
        instance,
        _EVENTS.update()
        .where(_EVENTS.c.asset_key == name, _EVENTS.c.partition.in_(shards))
        .where(_EVENTS.c.dagster_event_type.in_(_RESULTS), _EVENTS.c.id <= last_event)
        .values(asset_key=None),
    )
    _execute(
        instance,
        _CHECKS.update()
        .where(_CHECKS.c.asset_key == name, _CHECKS.c.evaluation_event_storage_id <= last_event)
        .where(_CHECKS.c.partition.in_(shards) | _CHECKS.c.partition.is_(None))
        .values(asset_key=None),
    )
    _reset_summary(instance, asset)


def reinstate(
    instance: dg.DagsterInstance, asset: dg.AssetKey, versions: Mapping[str, str]
) -> bool:
    """Brings back each shard's withdrawn events of this data version. False if there are none."""
    name = asset.to_string()
    withdrawn = _execute(
        instance,
        db_select([_EVENTS.c.id, _EVENTS.c.partition, _TAGS.c.value])
        .join(_TAGS, _TAGS.c.event_id == _EVENTS.c.id)
        .where(_TAGS.c.asset_key == name, _TAGS.c.key == VERSION_TAG, _EVENTS.c.asset_key.is_(None))
        .order_by(_EVENTS.c.id),
    )
    found = {id: shard for id, shard, version in withdrawn if versions.get(shard) == version}
    if not found:
        return False
    latest = {shard: id for id, shard in found.items()}
    drop_runless_checks(instance, asset, latest)
    _execute(instance, _EVENTS.update().where(_EVENTS.c.id.in_(found)).values(asset_key=name))
    _execute(
        instance,
        _CHECKS.update()
        .where(_CHECKS.c.materialization_event_storage_id.in_(list(latest.values())))
        .where(_CHECKS.c.partition.is_not(None))
        .values(asset_key=name),
    )
    _reset_summary(instance, asset)
    return True


def drop_runless_checks(
    instance: dg.DagsterInstance, asset: dg.AssetKey, shards: Collection[str]
) -> None:
    """Dagster stores one result of a check for each partition and run, and "no run" is one run."""
    _execute(
        instance,
        _CHECKS.delete()
        .where(_CHECKS.c.asset_key == asset.to_string(), _CHECKS.c.partition.in_(shards))
        .where(_CHECKS.c.run_id == RUNLESS_RUN_ID),
    )


def _reset_summary(instance: dg.DagsterInstance, asset: dg.AssetKey) -> None:
    """The asset's row holds its latest materialization, and a cache of its partitions' status."""
    latest = instance.fetch_materializations(asset, limit=1).records
    _execute(
        instance,
        _ASSETS.update()
        .where(_ASSETS.c.asset_key == asset.to_string())
        .values(
            last_materialization=serialize_value(latest[0]) if latest else None,
            cached_status_data=None,
        ),
    )


def _execute(instance: dg.DagsterInstance, statement: Any) -> list[Any]:
    storage = instance.event_log_storage
    assert isinstance(storage, SqlEventLogStorage)  # SQLite, Postgres and MySQL all are
    with storage.index_connection() as database:
        result = database.execute(statement)
        return list(result) if result.returns_rows else []
