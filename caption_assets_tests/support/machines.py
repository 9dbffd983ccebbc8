"""Stand-ins for a large machine."""

import duckdb

from caption_assets.backends.base import Scored

_connect = duckdb.connect


def duckdb_sees(patch, cores, gigabytes):
    """Gives DuckDB the defaults that it would take on such a machine."""

    def connect(*path, config=None, **options):
        defaults = {"threads": cores, "memory_limit": f"{gigabytes}GiB"}
        return _connect(*path, config=defaults | (config or {}), **options)

    patch.setattr(duckdb, "connect", connect)


class InstantScorer:
    """Costs nothing, and gives each text a score of its own."""

    def __init__(self, model, settings, placement):
        self.provenance = {"engine": "instant"}

    def score(self, requests):
        for request in requests:
            scores = [0.05 + hash(text) % 1000 / 1e4 for text in request.texts]
            yield Scored(request.id, bytes(8), scores)
