"""What int8 costs in quality, by SigLIP's image-text cosine on COCO photos."""

import pytest
import torch
import transformers

from caption_assets import images
from caption_assets.captioners.base import Request
from caption_assets.config.schema import DEFAULT_PROMPT
from caption_assets_tests.support.captioning import by_id, load
from caption_assets_tests.support.data import real_model, resized, shared

pytestmark = pytest.mark.acceptance
SIGLIP = "google/siglip-base-patch16-224"


@torch.inference_mode()
def test_int8_loses_little_similarity(report):
    files = sorted(shared("coco").rglob("*.jpg"))
    requests = [
        Request(id, resized(file.read_bytes()).jpeg, DEFAULT_PROMPT)
        for id, file in enumerate(files)
    ]
    captions = []
    for quantize in ("none", "int8"):
        captioner = load(real_model(), dtype="auto", quantize=quantize, max_new_tokens=128)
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
    report(
        f"SigLIP similarity on {len(files)} photos: {plain.mean():.4f}, int8 {int8.mean():.4f}; "
        f"standard error of the difference {loss.std() / len(files) ** 0.5:.4f}"
    )
    assert plain.mean() > 0.08
    assert loss.mean() < 0.005
