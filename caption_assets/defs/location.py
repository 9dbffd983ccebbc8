"""The code location that workspace.yaml names: the project in the environment, or ./captions."""

import dagster as dg

from caption_assets.config.schema import Config
from caption_assets.defs.definitions import build_definitions
from caption_assets.project import CONFIG_NAME, Project, project_folder


@dg.definitions
def defs() -> dg.Definitions:
    folder = project_folder()
    exists = (folder / CONFIG_NAME).exists()
    return build_definitions(Project.open(folder) if exists else Project(folder, Config()))
