"""The score's threshold, with real weights."""

import json
import tarfile
from collections import defaultdict

import numpy as np
import pytest
import torch

from caption_assets.backends.base import Placement, ToScore
from caption_assets.backends.scorer import SiglipScorer
from caption_assets.config.schema import CaptionerSettings, Flags, Score
from caption_assets.engine.kernels import config as kernel_config
from caption_assets.system.processes import compute_cores
from caption_assets_tests.support.data import imagenet_flags, real_model, resized, shared

pytestmark = pytest.mark.acceptance


@pytest.fixture(scope="module")
def scorer():
    """In float32, so that the same few captions fall under the threshold on every CPU."""
    folder, placement = real_model(Score().model), Placement("cpu", threads=compute_cores())
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernel_config, "has_fast_bf16", lambda _: False)
        return SiglipScorer(folder, CaptionerSettings(name="s", model="s"), placement)


@torch.inference_mode()
def own_and_swapped(scorer, photos):
    """`photos` are (bytes, texts). Each text's score on its own photo, and on every other."""
    requests = [ToScore(id, resized(data).jpeg, None, []) for id, (data, _) in enumerate(photos)]
    pictures = np.stack([np.frombuffer(r.embedding, np.float16) for r in scorer.score(requests)])
    own, swapped = [], []
    for id, (_, texts) in enumerate(photos):
        for pieces in map(scorer._texts.pieces, texts):
            cosines = scorer._texts(pieces).numpy() @ pictures.T
            scores = np.average(cosines, 0, [len(piece) + 1 for piece in pieces])
            own.append(scores[id])
            swapped += [*scores[:id], *scores[id + 1 :]]
    return np.array(own), np.array(swapped)


def test_the_threshold_lies_between_own_and_swapped_alt_texts(scorer, report):
    """It is set on these photos, and judged on COCO's."""
    samples = defaultdict(dict)
    with tarfile.open(shared("containers/cc12m-train-0000.tar")) as tar:
        for member in filter(tarfile.TarInfo.isfile, tar):
            key, _, kind = member.name.rpartition(".")
            samples[key][kind] = tar.extractfile(member).read()
    photos = [(sample["jpg"], [sample["txt"].decode()]) for sample in samples.values()]
    own, swapped = own_and_swapped(scorer, photos)
    low, high = np.quantile(swapped, 0.95), np.quantile(own, 0.03)
    report(f"CC12M: 95% of swapped texts are under {low:.3f}, and 3% of own ones under {high:.3f}")
    assert low < Flags().mismatch_below < high


def test_mismatch_catches_swapped_coco_captions(scorer, figures):
    coco, captions = json.loads(shared("coco/captions_val2017.json").read_text()), defaultdict(list)
    for note in coco["annotations"]:
        captions[note["image_id"]].append(note["caption"])
    folder = shared("coco/val2017")
    photos = [
        ((folder / i["file_name"]).read_bytes(), captions[i["id"]][:5]) for i in coco["images"]
    ]
    own, swapped = own_and_swapped(scorer, photos)
    flagged, caught = ((scores < Flags().mismatch_below).mean() for scores in (own, swapped))
    assert (len(own), len(swapped)) == (250, 12_250)
    figures.at_most("The annotators' 250 captions: flagged", f"{flagged:.1%}")
    figures.at_most("All 12,250 pairings with another photo: not flagged", f"{1 - caught:.1%}")


def test_captions_to_read(cli, report, pytestconfig):
    """Those that docs/quality.md judges. Another CPU may word a few differently."""
    if "captions_to_read" not in pytestconfig.option.keyword:
        pytest.skip(
            "it prints captions for a reader, and takes long; ONLY=captions_to_read runs it"
        )
    cli("run", *imagenet_flags(), "--model", "smolvlm2-256m", "--model", "smolvlm2-500m")
    for model in ("smolvlm2-256m", "smolvlm2-500m"):
        quarter = ("--where", "hash(key) % 4 = 0")
        cli("redo", *quarter, "--model", model, "--prompt", "Describe this image.")
    report(cli("sql", "select captioner, ok, flagged_rate from quality").out)
    for which, first in (("> 0", "captioner like '%redo', "), ("= 0", "")):
        rows = cli.sql(
            f"select key, captioner, flags, caption from captions where len(flags) {which} "
            f"order by {first}md5(key || captioner) limit 50"
        )
        assert len(rows) == 50
        report("\n".join(map(json.dumps, rows)))
