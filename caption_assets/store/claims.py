"""A shard's verified claims: a row for each image, whose `prompt` is the text that makes them."""

from caption_assets.store import schemas
from caption_assets.store.captions import ShardCaptions


class ShardClaims(ShardCaptions):
    area = "claims"
    schema = schemas.CLAIMS
