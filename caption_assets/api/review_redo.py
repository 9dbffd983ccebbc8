"""Adds the captioner of a redo that a review has previewed, and starts it."""

import dataclasses

from caption_assets.api.redo import add_captioner
from caption_assets.api.redo_process import RedoProcess
from caption_assets.config import roles
from caption_assets.errors import Conflict
from caption_assets.project import Project
from caption_assets.review.plans import RedoPlan
from caption_assets.review.snapshot import Snapshot
from caption_assets.steps.progress import Progress
from caption_assets.store.parquet import tuples


def start_redo(snapshot: Snapshot, plan: RedoPlan) -> RedoProcess:
    places = snapshot.places_of(plan.ids)
    if gone := int((places < 0).sum()):
        raise Conflict(f"Since the preview, {gone:,} of these images have gone. Look at a new one.")
    rows = snapshot.fetch("images", places, "image_id, content_hash").drop_columns("row")
    project = Project.open(snapshot.project.folder)
    [base] = roles.named(project.config, [plan.captioner])
    given = [
        f"{field.name} = {value!r}"
        for field in dataclasses.fields(plan.view)
        if (value := getattr(plan.view, field.name)) != field.default and field.name != "sort"
    ]
    where = f"review had {', '.join(given) or 'no filter'}"
    images = dict(tuples(rows))
    project = add_captioner(project, base, {"prompt": plan.prompt}, images, where, Progress().note)
    return RedoProcess(project, project.config.captioners[-1].name)
