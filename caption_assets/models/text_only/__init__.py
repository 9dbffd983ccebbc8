"""Llama and Qwen3, which read only text: for captioners with `image = false`."""

from caption_assets.models.entry import Entry, unsupported_in_decoder

NO_IMAGES = (
    "This model reads only text. Set image = false for its captioner in captions.toml, or choose "
    "a vision model."
)

FAMILY = Entry(
    ("llama", "qwen3"),
    f"{__name__}.model:TextModel",
    unsupported=unsupported_in_decoder,
    sees_images=False,
)
