"""The code location that workspace.yaml names: the project in the environment, or ./captions."""

import os

import dagster as dg

from caption_assets.config.schema import Config
from caption_assets.defs.automation import catalog_sensor
from caption_assets.defs.definitions import build_definitions
from caption_assets.defs.serve import SERVED_VARIABLE
from caption_assets.defs.specs import OWN
from caption_assets.project import CONFIG_NAME, Project, project_folder


@dg.definitions
def defs() -> dg.Definitions:
    folder = project_folder()
    if not (folder / CONFIG_NAME).exists():
        return build_definitions(Project(folder, Config()))
    own = build_definitions(Project.open(folder))
    if SERVED_VARIABLE in os.environ:
        return own
    return dg.Definitions.merge(own, dg.Definitions(sensors=[catalog_sensor(folder, OWN)]))
