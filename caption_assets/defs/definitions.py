"""A project's assets, jobs and resources."""

import dagster as dg
from pydantic import Field

from caption_assets.defs.assets import ComputeResource, LoggedProgress, build_assets, sync_in_run
from caption_assets.defs.automation import build_schedules, build_sensors, catalog_sensor
from caption_assets.defs.instance import owner_resource
from caption_assets.defs.specs import OWN, Names
from caption_assets.errors import UsageError
from caption_assets.project import Project
from caption_assets.steps.progress import Progress
from caption_assets.steps.scan.scan import scan
from caption_assets.steps.workspace import Workspace


class ScanConfig(dg.Config):
    allow_removals: bool = Field(False, description="Go on if over half of a source is gone.")
    patient: bool = Field(False, description="Leave fresh files, and too few for a shard.")


def build_definitions(
    project: Project, progress: Progress | None = None, names: Names = OWN
) -> dg.Definitions:
    """`progress` hears of the runs that are executed in this process.

    Under other `names` they are guests in a code location, and set none of its defaults.
    """
    listener = progress or Progress()
    pipeline, quality_stats = build_assets(project, listener, names)

    @dg.op(name=names.of("scan_sources"), required_resource_keys={names.of("owner")})
    def scan_sources(context: dg.OpExecutionContext, config: ScanConfig) -> None:
        try:
            with LoggedProgress(context.log, listener) as logged:
                workspace = Workspace(project)
                found = scan(workspace, logged, config.allow_removals, patient=config.patient)
        except UsageError as error:
            raise dg.Failure(str(error)) from error
        keys = [shard.key for shard in workspace.store.shards()]
        context.instance.add_dynamic_partitions(names.shards, keys)
        for key in set(context.instance.get_dynamic_partitions(names.shards)) - set(keys):
            context.instance.delete_dynamic_partition(names.shards, key)  # its scan is lost
        if progress is None:  # our own commands do that when their work is done
            sync_in_run(project, context.instance, names, logged)
        context.add_output_metadata({changes.source: changes.counts() for changes in found})

    @dg.job(name=names.of("scan"), executor_def=dg.in_process_executor)
    def scan_job() -> None:
        """Looks for new, changed and removed images, and adds a partition for each new shard."""
        scan_sources()

    compute = project.config.compute.model_dump(include=set(ComputeResource.model_fields))
    resources: dict[str, object] = {names.of("compute"): ComputeResource(**compute)}
    sensors = build_sensors(project, names)
    if names == OWN:
        # Results go to the store, never through Dagster.
        resources |= {"owner": owner_resource(project), "io_manager": dg.mem_io_manager}
    else:  # a host's run may outlive the process of our step, and is the host's to watch
        resources[names.of("owner")] = dg.ResourceDefinition.none_resource()
        sensors.append(catalog_sensor(project.folder, names))
    return dg.Definitions(
        assets=[pipeline, quality_stats],
        jobs=[
            scan_job,
            dg.define_asset_job(
                names.of("caption"),
                [pipeline],
                description="Resizes, captions and merges shards, then updates the tables.",
                executor_def=dg.in_process_executor,
            ),
            dg.define_asset_job(
                names.of("tables"),
                [quality_stats],
                description="Brings the DuckDB tables up to date.",
                executor_def=dg.in_process_executor,
            ),
        ],
        schedules=build_schedules(project, names),
        sensors=sensors,
        resources=resources,
        executor=dg.in_process_executor if names == OWN else None,
    )
