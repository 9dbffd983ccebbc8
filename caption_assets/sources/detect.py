"""Opens a configured source with the reader for its format."""

from caption_assets.config import schema
from caption_assets.project import Project
from caption_assets.sources.base import Source
from caption_assets.sources.folder import FolderSource


def open_source(project: Project, source: schema.Source) -> Source:
    return FolderSource(project.locate(source.path), (str(project.folder), project.store_url))
