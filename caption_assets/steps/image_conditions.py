"""What a project's conditions read of the `images` table, and so what must precede captioning."""

import functools

import pyarrow as pa

from caption_assets.config.schema import Config
from caption_assets.errors import UsageError
from caption_assets.steps.conditions import Condition
from caption_assets.store import schemas


def similarity_columns(config: Config) -> dict[str, str]:
    """The phrase of each."""
    return {f"similarity_{name}": phrase for name, phrase in config.similarity.items()}


def image_schema(config: Config) -> pa.Schema:
    """The columns of the project's `images` table."""
    similarities = [(name, pa.float64()) for name in similarity_columns(config)]
    return pa.schema([*schemas.IMAGES, *similarities])


class ImageConditions:
    """`[filter] where`, and the columns of `images` that captioners' conditions name."""

    def __init__(self, config: Config) -> None:
        self._config = config
        where = config.filter.where
        self.where = Condition.parse(where, "[filter] where") if where else None
        self.routes = {  # each captioner's `where`, by its name
            captioner.name: Condition.parse(captioner.where, f"The `where` of {captioner.name}")
            for captioner in config.captioners
            if captioner.where
        }
        routes = list(self.routes.values())
        self.exist = bool(where or routes)
        self.carried = self._columns_in(routes)  # that captioners read from the filter's rows
        self.columns = self._columns_in([*routes, *filter(None, [self.where])])

    def _columns_in(self, conditions: list[Condition]) -> list[str]:
        names = {name for condition in conditions for name in condition.names}
        return [name for name in image_schema(self._config).names if name.lower() in names]

    @property
    def need_duplicates(self) -> bool:
        return "duplicate_of" in self.columns

    @property
    def need_measures(self) -> bool:
        return self.need_duplicates or not set(schemas.MEASURES.names).isdisjoint(self.columns)

    @functools.cached_property
    def phrases(self) -> dict[str, str]:
        """By column, those that a condition names."""
        return {k: v for k, v in similarity_columns(self._config).items() if k in self.columns}

    @property
    def need_embeddings(self) -> bool:
        return bool(self.phrases) or "source_score" in self.columns

    def check(self) -> None:
        """Raises `UsageError` for a filter that cannot be evaluated on any image."""
        self.verdicts(image_schema(self._config).empty_table())
        if self.need_embeddings and self._config.score.enabled is False:
            raise UsageError(
                f"A condition reads {next(iter(self.phrases), 'source_score')}, which takes the "
                "scoring model, and that is turned off. Use --score, or remove the condition."
            )

    def verdicts(self, images: pa.Table) -> list[pa.BooleanArray]:
        """For each condition that `and` joins in the filter: true, false or null for each image."""
        if self.where is None:
            return []
        images = images.drop_columns(["skipped"])
        return [part.holds(images) for part in self.where.parts]
