"""What is taken out of a reply, and what never is."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from caption_assets.replies import clean_reply, is_complete
from caption_assets_tests.support.data import shared

DOG = "A dog runs on grass. It is brown."
THOUGHT = "The picture has an animal. Is it a dog? Yes."
WRAPPINGS = [
    f"<think>{THOUGHT}</think>@",
    f"\n<think>\n{THOUGHT}\n</think>\n\n@\n",
    "<think></think>" * 40 + "@",
    f"<think>I end with </think> and then answer. {THOUGHT}</think>@",
    '<think>A 5" disk? ``` No </think> @',
    f"@\n<think>{THOUGHT}</think>",
    f"<THINKING>{THOUGHT}</THINKING> @",
    f"◁think▷{THOUGHT}◁/think▷@",
    f"[THINK]{THOUGHT}[/THINK]@",
    f"<seed:think>{THOUGHT}</seed:think>@",
    f"<|channel>thought\n{THOUGHT}<channel|>@<turn|>",
    f"<unused94>thought\n{THOUGHT}<unused95>@",
    f"<think>{THOUGHT}</think><answer><|begin_of_box|>@<|end_of_box|></answer>",
    f"Okay, let me look. {THOUGHT}\n</think>\n\n@",
    "<answer>\n@\n</answer>",
    "<answer>@",
    "```\n@\n```",
    "```text\r\n@\r\n```",
    "```@```",
    "```markdown\n@",
    "Here is a caption: @",
    "Here's a short, one-sentence caption for the image:\n\n@",
    "Here\u2019s a detailed description of the image you sent:\n\n@\n\nLet me know if that helps!",
    "Here is a description of the picture.\n@",
    "**Here is the caption:** @",
    "**Caption:** @",
    'Sure! Here is a caption: "@"',
    "Sure, here's what I see: \u201c@\u201d",
    "Sure, I can help with that. Here is your caption:\n**@**",
    "Certainly! @",
    "Sure! The caption is: @",
    "Of course, I'd describe it like this:\n@",
    "Sure! Here you go: @",
    "```\n@\n```\n\nLet me know if you want more.",
    "<ANSWER>@</ANSWER>",
    "@</answer>",
    "Okay. Here is a caption:\n```\n@\n```",
    "Sure, here is a caption for the image. @",
    "Based on the image provided, here's a detailed description:\n\n@",
    "Here's a caption you could use: @",
    "Here is a caption that describes the scene: @",
    "Here is a caption (under 20 words): @",
    "Here is alt text for the image: @",
    'A suitable caption for this image would be: "@"',
    "Final answer: <answer>@</answer>",
    "Image caption: @",
    "The caption is:\n```\n@\n```\nThis describes the scene.",
    "Here is the caption:\n\n> @",
    "Here is a caption:\n\n*@*\n\nHope this helps!",
    'Here is a caption: **"@"**\n\nThis caption keeps to the subject.',
    "Here is a caption:\n\n---\n\n@\n\n---\n\nLet me know if you'd like changes!",
    "Here is a caption: @ Let me know if you need anything else.",
    "@\n\nWould you like me to make it shorter?",
    "``` text\n@\n```",
    "<|im_start|>assistant\n@<|im_end|>",
    "<bos>@<|end_of_turn|>",
    "<think>A draft.<eos> No, again.</think>@",
    "@<eos>",
    "@ <eos><eos> and so on",
    "@<|im_end|>\n<|im_start|>user\nMore<think>a</think>A cat.",
    "@</s>",
    f"<think>{THOUGHT}</think>Sure! Here is a caption:\n```\n@\n```<end_of_turn>",
]
# Until these end, nothing tells them from a caption.
LATE_WRAPPINGS = [
    f"<|channel|>analysis<|message|>{THOUGHT}<|end|><|start|>assistant<|channel|>final<|message|>@",
    f"{THOUGHT}</think>@",
    f"{THOUGHT}\n<answer>@</answer>",
    f"<think>{THOUGHT}\n<answer>@</answer>",
    f"<think>{THOUGHT}</think><output>@</output>",
    "I'd be happy to help! Here is a caption: @",
    "<s> @</s>",
    "<caption>@</caption>",
    "\\boxed{@}",
    'Caption: "@"',
]
CAPTIONS = [
    f"  {DOG}\n",
    "",
    "Caption: A dog.",
    '"Stop" is written above "Go"',
    '"A quotation, alone on a wall."',
    "Here is the entrance: a red door under a sign.",
    'A sign reads "Here is a caption: write your own".',
    "Here is a description plate on a machine: its text is worn.",
    "Here is the entrance to the caption museum: a red door.",
    "Sure deodorant on a shelf: three cans.",
    "A meme with the caption: Sure! Here is a caption:",
    "Sure! is painted on a wall.",
    "OK! Magazine lies on a table.",
    "A slide explains the <think> and </think> tags.",
    "A slide shows <think>Hello</think> in a large font.",
    "<think> is written on a whiteboard.",
    'A terminal prints "done.</think> Next" and `<eos>`.',
    "A diagram in which <eos> follows the last word, and <|im_end|>, too.",
    "A row of boxes whose last token is <eos>",
    "An editor shows <answer>42</answer>",
    "A price, <s>$5</s> $3, on a label.",
    "<caption>Sales</caption><tr><td>1</td></tr>",
    "A screenshot of code:\n```xml\n<think>\nplan\n</think>\n<eos>\n```",
    "```a = 1``` stands above ```b = 2```",
    "~~~ Welcome ~~~",
    "[Think] different, says a poster.",
    "A Canon camera labelled <EOS> 5D.",
    "**Caption:** A dog.\n**Tags:** dog, grass",
    "A dialog box.\n\nWould you like to save? is its question.",
    '{"caption": "A dog.", "text": ["</think>", "<eos>"]}',
    "# A dog\n\n**Subject:** a dog\n- brown\n- [running]",
    "A chat window.\nLet me know if you come, says the last message.",
]


@pytest.mark.parametrize("wrapping", WRAPPINGS + LATE_WRAPPINGS)
def test_the_caption_alone_is_left(wrapping):
    reply = wrapping.replace("@", DOG)
    assert clean_reply(reply) == DOG
    assert clean_reply(reply, one_sentence=True) == "A dog runs on grass."


@pytest.mark.parametrize("wrapping", WRAPPINGS)
def test_a_reply_is_complete_only_once_its_caption_has_a_sentence(wrapping):
    reply = wrapping.replace("@", DOG)
    cut = next(n for n in range(len(reply)) if is_complete(reply[:n], one_sentence=True))
    assert reply[:cut].endswith("A dog runs on grass. ")
    assert clean_reply(reply[:cut], one_sentence=True).strip() == "A dog runs on grass."


@pytest.mark.parametrize("reply", [f"<think>{THOUGHT}", f"{THOUGHT}</think>", "Here is a caption:"])
def test_a_reply_that_never_gets_to_its_caption_leaves_nothing(reply):
    assert clean_reply(reply) == clean_reply(reply, one_sentence=True) == ""


@pytest.mark.parametrize("caption", CAPTIONS)
def test_a_true_caption_is_untouched(caption):
    assert clean_reply(caption) == caption
    assert clean_reply(f"<think>{THOUGHT}</think>{caption}") == caption.strip()


def test_json_comes_out_of_its_fence_and_a_quotation_keeps_its_quotes():
    assert clean_reply('```json\n{"a": "<eos>"}\n```') == '{"a": "<eos>"}'
    assert clean_reply('Here is a caption: "Stop" above "Go"') == '"Stop" above "Go"'


def test_cocos_captions_are_untouched():
    files = list(shared("coco").rglob("captions*.json"))
    texts = [row["caption"] for f in files for row in json.loads(f.read_bytes())["annotations"]]
    assert len(texts) > 100
    assert list(map(clean_reply, texts)) == texts


PIECES = [
    *("<think>", "</think>", "<answer>", "</answer>", "<eos>", "<s>", "</s>", "<|end_of_box|>"),
    *("```", "`", '"', "**", "\n", " ", ". ", "Sure! ", "Here is a caption:", "the ", "A dog"),
]


@settings(max_examples=300)
@given(st.lists(st.sampled_from(PIECES), max_size=30).map("".join), st.booleans())
def test_cleaning_twice_is_cleaning_once(reply, one_sentence):
    once = clean_reply(reply, one_sentence=one_sentence)
    assert clean_reply(once, one_sentence=one_sentence) == once
    assert len(once) <= len(reply)
