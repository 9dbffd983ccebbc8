"""int8's speed and quality on COCO photos, against float32 and against OpenVINO's own int8."""

import importlib.util
import time
from collections import Counter
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers

from caption_assets import images
from caption_assets.backends.base import Request
from caption_assets.config.schema import DEFAULT_PROMPT
from caption_assets.engine.kernels.openvino_encoder import import_openvino
from caption_assets.engine.lanes import Lanes, count_lanes
from caption_assets.models import pixels
from caption_assets.system.processes import compute_cores
from caption_assets_tests.support.captioning import by_id, load
from caption_assets_tests.support.data import real_model, resized, shared

pytestmark = pytest.mark.acceptance
SIGLIP = "google/siglip-base-patch16-224"


@pytest.fixture(scope="module")
def requests():
    files = sorted(shared("coco").rglob("*.jpg"))
    jpegs = [resized(file.read_bytes()).jpeg for file in files]
    return [Request(id, jpeg, DEFAULT_PROMPT) for id, jpeg in enumerate(jpegs)]


@pytest.fixture(scope="module")
def captioners(two_cores):
    loaded = {
        quantize: load(real_model(), warn=print, quantize=quantize, max_new_tokens=128)
        for quantize in ("none", "int8")
    }
    assert loaded["int8"].provenance["int8_tower"] == "openvino"
    return loaded


def take_turns(contenders, turns):
    """Each one's seconds and results. The order is reversed at each turn, to cancel drift."""
    seconds, results, order = Counter(), {name: [] for name in contenders}, list(contenders)
    for items in turns:
        for name in order:
            started = time.perf_counter()
            results[name] += contenders[name](items)
            seconds[name] += time.perf_counter() - started
        order.reverse()
    return seconds, results


class StockTower(torch.nn.Module):
    """transformers' tower for a whole tile, whose positions are all used and in order."""

    def __init__(self, folder):
        super().__init__()
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype="float32")
        self.tower = model.model.vision_model

    def forward(self, tile):
        embeddings = self.tower.embeddings
        x = embeddings.patch_embedding(tile).flatten(2).transpose(1, 2)
        x = x + embeddings.position_embedding.weight
        return self.tower.post_layernorm(self.tower.encoder(x).last_hidden_state)


def nncf_tower(samples, threads):
    """What OpenVINO's own tools make of transformers' model, with their defaults."""
    openvino = import_openvino()  # first, as it turns NNCF's telemetry off too
    import nncf

    with torch.no_grad():
        traced = torch.jit.trace(StockTower(Path(real_model())), samples[0], check_trace=False)
    model = nncf.quantize(
        openvino.convert_model(traced, input=list(samples[0].shape)),
        nncf.Dataset([sample.numpy() for sample in samples]),
        model_type=nncf.ModelType.TRANSFORMER,
        subset_size=len(samples),
    )
    settings = {"NUM_STREAMS": str(count_lanes(threads)), "INFERENCE_NUM_THREADS": str(threads)}
    queue = openvino.AsyncInferQueue(openvino.Core().compile_model(model, "CPU", settings))

    def run(tiles):
        outputs = {}

        def keep(request, at):
            outputs[at] = torch.tensor(request.get_output_tensor().data)

        queue.set_callback(keep)
        for at, tile in enumerate(tiles):
            queue.start_async(tile.numpy(), at)
        queue.wait_all()
        return [outputs[at] for at in range(len(tiles))]

    return run


@pytest.mark.skipif(not importlib.util.find_spec("nncf"), reason="needs pip install '.[nncf]'")
def test_the_int8_tower_against_nncfs(captioners, requests, figures):
    squares = [images.decode(request.image).resize((512, 512)) for request in requests[:28]]
    tiles = [(pixels.to_tensor(each)[None] / 127.5 - 1).contiguous() for each in squares]
    threads = compute_cores()
    lanes = Lanes(count_lanes(threads), threads)
    towers = {
        "float32": lambda some: lanes.map(captioners["none"].model._tower, some),
        "Ours": lambda some: lanes.map(captioners["int8"].model._tower, some),
        "NNCF's": nncf_tower(tiles[16:], threads),
    }
    take_turns(towers, [tiles[:2]])
    seconds, outputs = take_turns(towers, [tiles[at : at + 2] for at in range(0, 16, 2)])

    against_nncf = seconds["NNCF's"] / seconds["Ours"]
    figures.at_least("Our int8 tower against NNCF's", f"{against_nncf:.2f}")
    figures.at_least(
        "Our int8 tower against float32", f"{seconds['float32'] / seconds['Ours']:.2f}"
    )
    figures.show(
        "The tower in float32 / ours / NNCF's, ms an image",
        " / ".join(f"{1000 * seconds[name] / 16:,.0f}" for name in towers),
    )
    exact, ours, theirs = (torch.cat(outputs[name]) for name in towers)
    ours, theirs = (F.cosine_similarity(each, exact, dim=-1).mean() for each in (ours, theirs))
    figures.show("Cosine to float32: ours / NNCF's", f"{ours:.3f} / {theirs:.3f}")
    assert ours > 0.97
    assert against_nncf >= 1


@torch.inference_mode()
def test_int8_captions_are_faster_and_lose_little_similarity(captioners, requests, figures):
    jobs = {
        name: lambda some, each=each: [result for _, result in sorted(by_id(each, some).items())]
        for name, each in captioners.items()
    }
    take_turns(jobs, [requests[:2]])
    seconds, results = take_turns(jobs, [requests[:24], requests[24:]])
    figures.at_least(
        "Captioning in int8 against float32", f"{seconds['none'] / seconds['int8']:.2f}"
    )

    inputs = transformers.AutoProcessor.from_pretrained(SIGLIP)(
        text=[result.caption for name in ("none", "int8") for result in results[name]],
        images=[images.decode(request.image) for request in requests],
        padding="max_length",
        truncation=True,
        return_tensors="pt",
    )
    out = transformers.AutoModel.from_pretrained(SIGLIP)(**inputs)
    plain, int8 = (out.text_embeds.view(2, len(requests), -1) * out.image_embeds).sum(-1)
    loss = plain - int8
    figures.at_least("Similarity in float32", f"{plain.mean():.4f}")
    figures.at_least("Similarity in int8", f"{int8.mean():.4f}")
    figures.show("Standard error of their difference", f"{loss.std() / len(loss) ** 0.5:.3f}")
    assert loss.mean() < 0.005
