"""What Dagster's catalog shows of a project, read as the webserver reads it."""

import dagster as dg

from caption_assets_tests.support import fakes
from caption_assets_tests.support.projects import project

_LETTERS = {None: ".", "MATERIALIZED": "M", "FAILED": "F", "IN_PROGRESS": "R"}


def scored_project(folder, photos, more=""):
    """Two captioners and the scorer, on a shard for each class of the `photos` fixture."""
    more += f'\n[score]\nenabled = true\nmodel = "{fakes.JUDGE}"\n'
    more += (
        f'[[captioners]]\nname = "shout"\nmodel = "{fakes.OTHER_MODEL}"\nprompt = "{{label}}!"\n'
    )
    return project(folder, photos, more=more, top="shard_size = 4")


def shown(instance, name, partitions="shards"):
    """A letter for each shard: Materialized, Failed, Running, or "." for missing."""
    asset = dg.AssetKey.from_user_string(name)
    if asset.path[-1] == "quality_stats":
        return "M" if instance.get_latest_materialization_event(asset) else "."
    keys = instance.get_dynamic_partitions(partitions)
    definition = dg.DynamicPartitionsDefinition(name=partitions)
    found = instance.get_status_by_partition(asset, keys, definition) or {}
    return "".join(_LETTERS[found.get(key) and found[key].value] for key in keys)


def latest_check(instance, name, check):
    key = dg.AssetCheckKey(dg.AssetKey.from_user_string(name), check)
    return instance.get_latest_asset_check_evaluation_record(key).evaluation


def shard_checks(instance, name, check):
    """The shards with each status, as on the check's page."""
    from dagster._core.definitions.partitions.context import partition_loading_context

    key = dg.AssetCheckKey(dg.AssetKey.from_user_string(name), check)
    with partition_loading_context(None, instance):
        wanted = [(key, dg.DynamicPartitionsDefinition(name="shards"))]
        subsets = instance.event_log_storage.get_asset_check_state(wanted)[key].subsets
        return {
            status.value: sorted(map(int, subset.value.get_partition_keys()))
            for status, subset in subsets.items()
            if not subset.is_empty
        }
