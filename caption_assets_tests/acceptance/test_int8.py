"""What int8 costs in quality, by SigLIP's image-text cosine on COCO photos."""

import pytest
import torch
import transformers

from caption_assets import images
from caption_assets.backends.base import Request
from caption_assets.config.schema import DEFAULT_PROMPT
from caption_assets_tests.support.captioning import by_id, load
from caption_assets_tests.support.data import real_model, resized, shared

pytestmark = pytest.mark.acceptance
SIGLIP = "google/siglip-base-patch16-224"


@torch.inference_mode()
def test_int8_loses_little_similarity(figures):
    files = sorted(shared("coco").rglob("*.jpg"))
    requests = [
        Request(id, resized(file.read_bytes()).jpeg, DEFAULT_PROMPT)
        for id, file in enumerate(files)
    ]
    captions = []
    for quantize in ("none", "int8"):
        captioner = load(real_model(), quantize=quantize, max_new_tokens=128)
        assert captioner.provenance["quantize"] == quantize
        captions += [result.caption for _, result in sorted(by_id(captioner, requests).items())]

    inputs = transformers.AutoProcessor.from_pretrained(SIGLIP)(
        text=captions,
        images=[images.decode(request.image) for request in requests],
        padding="max_length",
        truncation=True,
        return_tensors="pt",
    )
    out = transformers.AutoModel.from_pretrained(SIGLIP)(**inputs)
    plain, int8 = (out.text_embeds.view(2, len(files), -1) * out.image_embeds).sum(-1)
    loss = plain - int8
    error = loss.std() / len(files) ** 0.5
    figures.at_least("Similarity in float32", f"{plain.mean():.4f}")
    figures.at_least("Similarity in int8", f"{int8.mean():.4f}")
    figures.show("Standard error of their difference", f"{error:.3f}")
    assert loss.mean() <= 2.5 * error  # within the noise
