"""Models that only transformers runs, against its documented use of each, one image at a time."""

import dataclasses
import functools
import io
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from PIL import Image

from caption_assets.backends.base import Request
from caption_assets.config.schema import DEFAULT_PROMPT, CaptionerSettings
from caption_assets.errors import UsageError
from caption_assets_tests.support import fallback_models
from caption_assets_tests.support.captioning import by_id, load, mixed_requests
from caption_assets_tests.support.checkpoints import edit_json, edit_weights

JPEGS = [request.image for request in mixed_requests(4, sides=(40, 120))]
TOKENS = 8


@pytest.fixture
def saved(tmp_path_factory):
    return functools.partial(fallback_models.saved, factory=tmp_path_factory)


@pytest.fixture
def copied(saved, tmp_path):
    return lambda name: Path(shutil.copytree(saved(name), tmp_path / name))


def request(id, prompt, **settings):
    own = CaptionerSettings(name="a", model="m", max_new_tokens=TOKENS, **settings)
    return Request(id, JPEGS[id % len(JPEGS)], prompt, settings=own)


def plain(folder):
    """A function from a JPEG and the whole prompt, spelled out, to the new tokens."""
    processor = transformers.AutoProcessor.from_pretrained(folder)
    model = transformers.AutoModelForImageTextToText.from_pretrained(folder, use_kernels=False)

    def generate(jpeg, text, ends=None):
        pictures = jpeg and Image.open(io.BytesIO(jpeg))
        inputs = processor(images=pictures, text=text, return_tensors="pt")
        options = {"num_beams": 1, "forced_eos_token_id": None, "max_new_tokens": TOKENS}
        if ends:
            options["eos_token_id"] = processor.tokenizer.convert_tokens_to_ids(ends)
        start = 1  # the decoder's first token
        if text and not model.config.is_encoder_decoder:
            start = inputs["input_ids"].shape[1] - (model.config.model_type == "blip")
        return tuple(model.generate(**inputs, **options)[0, start:].tolist())

    return generate


CHATS = {
    "qwen3_5": (
        "{}<|im_start|>user\n{}{}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
        "<|im_start|>system\nBe brief.<|im_end|>\n",
        "<|vision_start|><|image_pad|><|vision_end|>",
        ["<|im_end|>", "<|endoftext|>"],
    ),
    "gemma4": (
        "<bos>{}<|turn>user\n{}{}<turn|>\n<|turn>model\n<|channel>thought\n<channel|>",
        "<|turn>system\nBe brief.<turn|>\n",
        "\n\n<|image|>\n\n",
        ["<turn|>", "<eos>"],
    ),
    "llava": (
        "{}<|im_start|>user\n{}{}<|im_end|>\n<|im_start|>assistant\n",
        "<|im_start|>system\nBe brief.<|im_end|>\n",
        "<image>",
        ["<|im_end|>", "<|endoftext|>"],
    ),
}


@pytest.mark.parametrize("name", CHATS)
def test_a_chat_model_answers_without_thinking_and_ends_with_its_turn(copied, name):
    (layout, system, image, ends), folder = CHATS[name], copied(name)
    if name == "llava":  # whose template then leaves the image's place to us
        (folder / "chat_template.jinja").write_text(
            fallback_models.STRING_TEMPLATE.replace("IMAGE", "")
        )
        image += "\n"
    requests = [
        request(0, "What?"),
        request(1, "Describe this at some length.", system_prompt="Be brief."),
        request(2, "Say something.", image=False),
        request(3, "Hi", image=False, system_prompt="Be brief."),
        request(5, "And this one?"),
    ]
    captioner, reference = load(str(folder)), plain(folder)
    results = by_id(captioner, requests)
    for each in requests:
        sees, has_system = each.settings.image, bool(each.settings.system_prompt)
        text = layout.format(system * has_system, image * sees, each.prompt)
        expected = reference(each.image if sees else None, text, ends)
        assert results[each.id].token_ids == expected
        assert not results[each.id].caption.startswith(("<think>", "<|channel>"))
    assert len({result.token_ids for result in results.values()}) > 3

    model = captioner.wrapper.model
    for end in captioner.preprocessor.tokenizer.convert_tokens_to_ids(ends):
        bonus = 1e3 * (torch.arange(model.lm_head.out_features) == end)
        with model.lm_head.register_forward_hook(lambda _, __, out, bonus=bonus: out + bonus):
            [result] = captioner.caption(requests[:1])
        assert (result.token_ids, result.finish_reason, result.caption) == ((end,), "stop", "")


def test_a_template_that_takes_strings_may_place_the_image_itself(saved):
    layout, _, image, ends = CHATS["llava"]
    [result] = load(saved("llava")).caption([request(0, " What?")])
    assert result.token_ids == plain(saved("llava"))(
        JPEGS[0], layout.format("", image, "What?"), ends
    )


TASKS = {
    "florence2": ["<CAPTION>", "<MORE_DETAILED_CAPTION>", "<REGION_TO_CATEGORY><loc_1><loc_5>"],
    "blip": [None, "A photo of", "a"],
    "paligemma": ["caption en", "answer en what is in the picture?", "ocr"],
}


@pytest.mark.parametrize("name", TASKS)
def test_a_model_with_no_template_takes_its_own_tasks(saved, name):
    tasks = [*TASKS[name], TASKS[name][0]]
    prompts = [DEFAULT_PROMPT, *tasks[1:3], DEFAULT_PROMPT]
    captioner, reference = load(saved(name)), plain(saved(name))
    results = by_id(captioner, [request(*each) for each in enumerate(prompts)])
    assert [results[id].token_ids for id in range(4)] == list(map(reference, JPEGS, tasks))
    assert results[0].token_ids != results[3].token_ids  # by the picture alone
    assert results[1].caption.startswith("A photo of") == (name == "blip")
    assert "length" in {result.finish_reason for result in results.values()}

    for settings, message in ({"system_prompt": "Hi"}, "no system"), ({"image": False}, "picture"):
        with pytest.raises(UsageError, match=message):
            captioner.require_settings(request(0, "", **settings).settings)
    with pytest.raises(UsageError, match="was shown a red circle and said"):
        load(saved(name), check=True)


@pytest.mark.parametrize(
    ("name", "instruction", "doubtful"),
    [("florence2", "Describe this", "<CAPTON>"), ("blip", "Describe this.", "Describe this")],
)
def test_an_instruction_is_refused_where_it_would_give_nonsense(saved, name, instruction, doubtful):
    with pytest.raises(UsageError, match="cannot follow the prompt"):
        load(saved(name), prompt=instruction)
    captioner = load(saved(name), warn=(said := []).append, prompt=doubtful)
    assert len(said) == 1
    results = by_id(captioner, [request(0, instruction), request(1, DEFAULT_PROMPT)])
    assert "cannot follow" in results[0].error and results[1].error is None


def test_florence_keeps_the_boxes_of_its_answer(saved):
    preprocessor = load(saved("florence2")).preprocessor
    assert preprocessor.text(preprocessor.tokenizer.encode("cat<loc_1>")) == "cat<loc_1>"


def test_a_text_only_model_needs_image_false_and_no_row_takes_anothers_room(saved):
    with pytest.raises(UsageError, match="Set image = false"):
        load(saved("gpt2"))
    with pytest.raises(UsageError, match="capital of France and said"):
        load(saved("gpt2"), image=False, check=True)
    prompts = ["Hi", "x" * 74, "Hello there", "x" * 100]
    requests = [
        dataclasses.replace(request(*each, image=False), image=b"") for each in enumerate(prompts)
    ]
    results = by_id(load(saved("gpt2"), image=False), requests)
    assert "shorten" in results[3].error
    model = transformers.AutoModelForCausalLM.from_pretrained(saved("gpt2"), use_kernels=False)
    tokenizer = transformers.AutoTokenizer.from_pretrained(saved("gpt2"))
    for id, count in enumerate([TOKENS, 3, TOKENS]):
        turn = [{"role": "user", "content": prompts[id]}]
        inputs = tokenizer.apply_chat_template(
            turn, add_generation_prompt=True, return_tensors="pt"
        )
        output = model.generate(**inputs, max_new_tokens=count)
        assert results[id].token_ids == tuple(output[0, -count:].tolist())


def test_what_transformers_would_make_up_or_misread_is_refused(copied):
    edit_weights(folder := copied("llava"), lambda t: t.pop("multi_modal_projector.linear_1.bias"))
    with pytest.raises(UsageError, match=r"lacks the tensor .*linear_1\.bias"):
        load(str(folder))
    (folder / "chat_template.jinja").unlink()
    with pytest.raises(UsageError, match="no chat template"):
        load(str(folder))
    answerer = {"architectures": ["BlipForQuestionAnswering"]}
    edit_json((folder := copied("blip")) / "config.json", lambda config: config.update(answerer))
    with pytest.raises(UsageError, match="not one for captioning"):
        load(str(folder))
