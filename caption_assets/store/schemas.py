"""The columns of the store's Parquet files. Format 1 is frozen: see docs/store.md."""

import json

import pyarrow as pa

SHARD = pa.schema(
    [
        ("image_id", pa.string()),
        ("key", pa.string()),
        ("locator", pa.binary()),  # where the source reads it; bytes, as file names are
        ("signature", pa.string()),  # differs when the file has changed
        ("label", pa.string()),  # as the source has it, before --labels
        ("source_text", pa.string()),
        ("metadata", pa.string()),  # a JSON object
        ("error", pa.string()),  # why it is rejected without being read
    ]
)

# What one container holds.
LISTING = pa.schema(
    [
        ("key", pa.binary()),
        *map(SHARD.field, ("locator", "label", "source_text", "metadata", "error")),
        ("block", pa.int64()),
    ]
)

# What is taken from the resized picture. An older file has only `phash`.
MEASURES = pa.schema(
    [
        ("phash", pa.int64()),  # differs in few bits between copies of a picture
        ("sharpness", pa.float64()),
        ("brightness", pa.float64()),
        ("entropy", pa.float64()),
    ]
)

# One row for each row of the shard, in the same order.
RESIZED = pa.schema(
    [
        ("image_id", pa.string()),
        ("status", pa.string()),
        ("error", pa.string()),
        ("image", pa.struct([("bytes", pa.binary()), ("path", pa.string())])),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("content_hash", pa.string()),
        *MEASURES,
    ],
    # With this, `datasets` decodes the column to pictures.
    metadata={"huggingface": json.dumps({"info": {"features": {"image": {"_type": "Image"}}}})},
)
# A worker reads no more than this to get at one image. Frozen: readers find a row's group by it.
RESIZED_GROUP_ROWS = 64

CAPTIONS = pa.schema(
    [
        ("image_id", pa.string()),
        ("content_hash", pa.string()),
        ("status", pa.string()),
        ("caption", pa.string()),
        ("error", pa.string()),
        ("prompt", pa.string()),
        ("finish_reason", pa.string()),
        ("prompt_tokens", pa.int32()),
        ("output_tokens", pa.int32()),
        ("seconds", pa.float64()),  # its share of the time that the captioner ran
        ("attempts", pa.int32()),  # over all runs
        ("crashed", pa.bool_()),  # true if it failed by crashing a worker alone
        ("wait_seconds", pa.float64()),  # of `seconds`, those spent waiting for images
        ("engine", pa.string()),
    ]
)

# A `claims.Claim`. Its spans count the characters of the text.
CLAIM = pa.struct(
    [
        ("claim", pa.string()),
        *((name, pa.int32()) for name in ("start", "end", "sentence_start", "sentence_end")),
        ("support", pa.float32()),
    ]
)

CLAIMS = pa.schema(
    [
        *map(CAPTIONS.field, ("image_id", "content_hash", "status", "error")),
        CAPTIONS.field("prompt"),  # the text that was verified
        ("claims", pa.list_(CLAIM)),
        *map(CAPTIONS.field, ("seconds", "attempts", "crashed", "engine")),
    ]
)

SCORES = pa.schema(
    [
        *map(
            CAPTIONS.field, ("image_id", "content_hash", "status", "error", "attempts", "crashed")
        ),
        ("embedding", pa.binary()),  # float16, of length 1
        ("text_ids", pa.list_(pa.string())),  # the MD5 of each
        ("scores", pa.list_(pa.float32())),
    ]
)

# A project adds a column for each of its phrases: see `image_schema`.
IMAGES = pa.schema(
    [
        ("image_id", pa.string()),
        ("source", pa.string()),
        ("key", pa.string()),
        ("shard", pa.string()),
        ("status", pa.string()),
        ("error", pa.string()),
        ("label", pa.string()),
        ("source_text", pa.string()),
        ("width", pa.int32()),
        ("height", pa.int32()),
        ("content_hash", pa.string()),
        ("metadata", pa.string()),
        ("phash", pa.int64()),
        ("source_score", pa.float64()),
        ("skipped", pa.string()),  # why no model is called for it
        *map(MEASURES.field, ("sharpness", "brightness", "entropy")),
        ("duplicate_of", pa.string()),  # an image id, which may be of another shard
    ]
)

MERGED = pa.schema(
    [
        *(field for field in IMAGES if field.name not in ("status", "error", "duplicate_of")),
        ("captioner", pa.string()),
        *map(CAPTIONS.field, ("status", "caption", "error", "prompt", "finish_reason")),
        *map(CAPTIONS.field, ("prompt_tokens", "output_tokens")),
        ("fingerprint", pa.string()),
        ("flags", pa.list_(pa.string())),
        ("score", pa.float64()),
        *map(CAPTIONS.field, ("seconds", "wait_seconds", "engine")),
        ("reply", pa.string()),  # as the model wrote it, if that differs from `caption`
        CLAIMS.field("claims"),  # null unless `caption` is verified
        ("pruned_flags", pa.list_(pa.string())),
        ("pruned", pa.string()),  # null where nothing is dropped
    ]
)

# What verifying finds of an image's `source_text`. Conditions run before it, and so lack these.
SOURCE_VERDICTS = pa.schema(
    MERGED.field(name).with_name(f"source_{name}")
    for name in ("claims", "flags", "pruned_flags", "pruned")
)
