"""What a node does for a captioner, under any launcher."""

import contextlib

from caption_assets.config.schema import Compute
from caption_assets.launch.base import Steps
from caption_assets.launch.devices import Layout, lay_out, take_gpus
from caption_assets.launch.torchrun import Torchrun
from caption_assets.models.locate import ModelName
from caption_assets.worker.events import Event
from caption_assets.worker.job import Job


def caption_on_node(job: Job, compute: Compute, model: ModelName, version: str) -> Steps:
    """Completes the job with this node's devices and copy of the model, and runs it."""
    images = sum(shard.count for shard in job.shards)
    # A server does the work, and one rank keeps `concurrency` a bound.
    layout = Layout("cpu", 1, 1) if job.settings.endpoint else lay_out(compute, images)
    here = {name: getattr(layout, name) for name in ("device", "ranks", "threads", "sharing")}
    job = job.model_copy(update={**here, "model": job.model or model.fetch(version)})
    with contextlib.ExitStack() as stack:
        for notes in take_gpus(layout, stack):
            yield [Event("note", message=text) for text in notes]
        torchrun = stack.enter_context(Torchrun(job, layout.environment(), compute.stall_seconds))
        while torchrun.running:
            yield torchrun.poll()
