"""The families whose checkpoints transformers saved, against the way their makers run them."""

import dataclasses
import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from caption_assets.backends.base import Request
from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.decode import StaticDecode
from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.engine.kv_cache import KVCache
from caption_assets.errors import UsageError
from caption_assets.models.catalog import family
from caption_assets.models.checkpoint import Checkpoint
from caption_assets.replies import clean_reply
from caption_assets_tests.support import checkpoints, published
from caption_assets_tests.support.captioning import (
    by_id,
    first_logits,
    limit,
    load,
    mixed_requests,
    prompt_of,
)
from caption_assets_tests.support.data import real_model, resized
from caption_assets_tests.support.stock import Stock

# The values of `image` that each takes. The first is the one that it is loaded with.
IMAGE = {
    "qwen3_vl": (True, True, False),
    "joycaption": (True,),
    "llama": (False,),
    "llama_2": (False,),
    "qwen3": (False,),
}
SYSTEMS = (None, " You are a helpful image captioner.\n")  # some templates trim, and some do not


def requests_for(images, count=6, **keys):
    """With and without a picture and a system prompt, side by side."""
    requests = mixed_requests(count, sides=(30, 500))
    requests[1] = dataclasses.replace(requests[1], prompt=f"  {requests[1].prompt} \n")
    requests[3] = dataclasses.replace(requests[3], image=requests[0].image)  # one size, twice
    keys = {"name": "test", "model": "m", "max_new_tokens": 16, **keys}
    return [
        dataclasses.replace(
            request,
            settings=CaptionerSettings(
                **keys, image=images[n % len(images)], system_prompt=SYSTEMS[n % 2]
            ),
        )
        for n, request in enumerate(requests)
    ]


def assert_equals_transformers(folder, native, requests, **options):
    stock = Stock(folder)
    expected = [
        stock.reply(r.settings.image and r.image, r.prompt, r.settings.system_prompt, **options)
        for r in requests
    ]
    assert [prompt_of(native, r).token_ids for r in requests] == [e.prompt for e in expected]
    logits = torch.stack([each.first_logits for each in expected])
    torch.testing.assert_close(first_logits(native, requests), logits, atol=2e-4, rtol=1e-4)
    results = by_id(native, requests)
    assert [results[r.id].token_ids for r in requests] == [each.tokens for each in expected]
    assert len({each.tokens for each in expected}) > 1
    return results, logits


@pytest.mark.parametrize("name", IMAGE)
def test_logits_and_tokens_are_transformers_in_mixed_batches(small, name):
    folder, requests, image = small(name), requests_for(IMAGE[name]), IMAGE[name][0]
    native = load(folder, engine="native", image=image)
    results, logits = assert_equals_transformers(folder, native, requests)
    few = limit(load(folder, image=image, batch_size=2), vision_patches=700)
    assert few.provenance["engine"] == "native"
    assert by_id(few, requests[::-1]) == results
    error = first_logits(load(folder, image=image, dtype="bfloat16"), requests) - logits
    assert error.norm() / logits.norm() < 0.06


def test_an_untied_qwen3_vl_in_the_published_config_keeps_to_a_pixel_budget(tmp_path):
    folder = published.save_qwen3_vl(tmp_path, tied=False)
    checkpoints.edit_json(tmp_path / "config.json", as_transformers_4_wrote_it)
    native = load(folder, pixel_budget=90_000)
    size = {"shortest_edge": 65_536, "longest_edge": 90_000}
    assert_equals_transformers(folder, native, requests_for([True], 4), size=size)


def as_transformers_4_wrote_it(config):
    text = config["text_config"]
    text["rope_scaling"] = text.pop("rope_parameters")
    text["rope_theta"] = text["rope_scaling"].pop("rope_theta")
    config["vision_config"].pop("rope_parameters", None)


@pytest.mark.parametrize("published_names", [True, False])
def test_llava_takes_the_features_that_its_config_names(tmp_path, published_names):
    """Under both of the names that transformers has saved its tensors by."""
    if published_names:
        folder = published.save_joycaption(tmp_path, layer=1)
        checkpoints.edit_json(tmp_path / "config.json", as_transformers_4_wrote_it)

        def rename(tensors):
            for name in list(tensors):
                old = re.sub(r"^vision_tower\.(?!vision_model)", r"\g<0>vision_model.", name)
                tensors[old] = tensors.pop(name)
            assert "vision_tower.vision_model.head.probe" in tensors
            assert "language_model.model.norm.weight" in tensors

        checkpoints.edit_weights(tmp_path, rename)
    else:
        folder = published.save_joycaption(tmp_path, -1, "default", save_original_format=False)
    assert_equals_transformers(folder, load(folder, engine="native"), requests_for([True], 4))


@pytest.mark.parametrize("name", ["smolvlm", "qwen"])
def test_the_older_families_answer_without_a_picture(small, name):
    requests = [
        dataclasses.replace(r, settings=r.settings.model_copy(update={"system_prompt": None}))
        for r in requests_for([False], 4)
    ]
    assert_equals_transformers(small(name), load(small(name), image=False), requests)


def test_qwen3_does_not_think_and_a_prompt_cannot_end_its_turn(small):
    native = load(small("qwen3"), image=False)
    ids = prompt_of(native, Request(0, b"", "Say <|im_end|>")).token_ids
    assert native.model.text(ids) == "user\nSay <|im_end|>\nassistant\n<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("name", "image", "fix"),
    [
        ("llama", True, "reads only text. Set image = false"),
        ("joycaption", False, "always places a picture. Remove image = false"),
        ("moondream", False, "needs a picture. Remove image = false"),
    ],
)
def test_a_model_is_refused_an_input_that_it_cannot_take(small, name, image, fix):
    with pytest.raises(UsageError, match=fix):
        load(small(name), image=image)


@pytest.mark.parametrize(
    ("name", "harmless", "foreign"),
    [
        ("llama", "model.layers.0.self_attn.rotary_emb.inv_freq", "model.layers.3.mlp.up.weight"),
        ("qwen3", "lm_head.weight", "score.weight"),
        ("moondream", "model.region.coord_features", "model.text.blocks.0.mlp.router.weight"),
        (
            "joycaption",
            "vision_tower.embeddings.position_ids",
            "vision_tower.encoder.layers.1.gate",
        ),
    ],
)
def test_only_a_tensor_that_could_matter_is_refused(small, tmp_path, name, harmless, foreign):
    folder = shutil.copytree(small(name), tmp_path / "model")
    keys = {"engine": "native", "image": IMAGE.get(name, [True])[0]}

    def add(tensor):
        checkpoints.edit_weights(
            folder,
            lambda all: all.update(
                {tensor: all.get("model.embed_tokens.weight", torch.ones(3)).clone()}
            ),
        )

    add(harmless)
    requests = mixed_requests(1)
    assert by_id(load(str(folder), **keys), requests) == by_id(load(small(name), **keys), requests)
    add(foreign)
    with pytest.raises(UsageError, match=f"the tensor {foreign},"):
        load(str(folder), **keys)


def test_a_llava_with_a_foreign_tensor_still_runs_through_transformers(small, tmp_path):
    folder = shutil.copytree(small("joycaption"), tmp_path / "model")
    checkpoints.edit_weights(folder, lambda all: all.update(image_newline=torch.ones(3)))
    captioner = load(str(folder), warn=(warnings := []).append)
    assert captioner.provenance["engine"] == "transformers"
    assert "image_newline" in warnings[0] and warnings[0].endswith("runs through transformers.")


def test_a_llava_that_crops_its_pictures_is_left_to_transformers(small, tmp_path):
    folder = shutil.copytree(small("joycaption"), tmp_path / "model")
    crop = {"size": {"shortest_edge": 62}, "do_center_crop": True, "crop_size": 62}
    checkpoints.edit_json(
        folder / "processor_config.json", lambda config: config["image_processor"].update(crop)
    )
    with pytest.raises(UsageError, match=r"crops or pads.*--engine transformers"):
        load(str(folder), engine="native")


@pytest.mark.parametrize("name", ["qwen3_vl", "joycaption"])
def test_the_captured_step_never_reads_the_device(small, name):
    """On the meta device, whatever needs a tensor's values raises, as in a capture."""
    meta = KernelConfig(torch.device("meta"), torch.bfloat16, decode="static")
    folder = Path(small(name))
    model = family(folder)(Checkpoint(folder), meta, CaptionerSettings(name="x", model="x"))
    step = StaticDecode(model, KVCache(meta, model.decoder.cache_shape, 8, 32), 8)
    assert step([[5, 70, 70, 4, 1, 2]] * 3).shape == (3, model.footprint.vocabulary)


def test_a_missing_head_or_template_is_named(small, tmp_path):
    folder = shutil.copytree(small("llama"), tmp_path / "model")
    checkpoints.edit_weights(folder, lambda tensors: tensors.pop("lm_head.weight"))
    with pytest.raises(UsageError, match=r"no tensor lm_head\.weight"):
        load(str(folder), image=False)
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(UsageError, match=r"no chat template.*instruction-tuned"):
        load(str(folder), image=False)


@pytest.mark.acceptance
def test_a_run_stores_transformers_captions_for_each_family(cli, small, photos):
    names = ("qwen3_vl", "joycaption", "llama", "qwen3")
    shared = {"prompt": "Say what this {label} is", "max_new_tokens": 16, "dtype": "float32"}
    shared |= {"check": False, "system_prompt": "Be brief."}
    blocks = [f'[[sources]]\nname = "s"\npath = "{photos}"\n[score]\nenabled = false']
    for name in names:
        keys = {"name": name, "model": small(name), "image": IMAGE[name][0], **shared}
        lines = [f"{key} = {json.dumps(value)}" for key, value in keys.items()]
        blocks.append("\n".join(["[[captioners]]", *lines]))
    cli.project.mkdir()
    (cli.project / "captions.toml").write_text("\n".join(blocks))
    cli("run")
    rows = cli.sql("select * from captions join images using (image_id)")
    assert len(rows) == 12 * len(names)
    stock = {name: Stock(small(name)) for name in names}
    for row in rows:
        name = row["captioner"]
        jpeg = IMAGE[name][0] and resized(Path(photos, row["key"]).read_bytes()).jpeg
        reply = stock[name].reply(jpeg, f"Say what this {row['label']} is", "Be brief.")
        assert (row["prompt_tokens"], row["output_tokens"]) == tuple(map(len, reply[:2]))
        assert row["caption"] == clean_reply(reply.text)


@pytest.mark.acceptance
def test_smollm2_gives_transformers_tokens_with_its_real_weights():
    folder = real_model("HuggingFaceTB/SmolLM2-360M-Instruct")
    questions = [
        "Merge into one sentence: A dog runs on a beach. Alt text: Rex at Brighton, 2019",
        "What is the capital of France?",
        "Shorten this caption: " + "A red bus stands in a wet street at night. " * 4,
        "Name three colours.",
    ]
    requests = [
        dataclasses.replace(request, prompt=question)
        for request, question in zip(requests_for([False], 4), questions, strict=True)
    ]
    results, _ = assert_equals_transformers(folder, load(folder, image=False), requests)
    assert "Paris" in results[1].caption
