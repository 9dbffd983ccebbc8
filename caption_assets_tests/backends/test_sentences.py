import pytest

from caption_assets.backends.base import Replies
from caption_assets.replies import clean_reply


@pytest.mark.parametrize(
    "sentence",
    [
        "A cat.",
        "A St. Bernard by a 3.5 m wall.",
        "A U.S. flag at example.com!",
        "John F. Kennedy, e.g. on a coin.",
        'A sign that says "Stop."',
        "1. A dog.",
        "\u4e00\u53ea\u732b\u3002",
    ],
)
@pytest.mark.parametrize("before", ["", "<think>Hm. Yes.</think>", "Sure! Here is a caption:"])
def test_generation_stops_one_token_after_the_first_sentence(before, sentence):
    replies = Replies(lambda tokens: "".join(map(chr, tokens)), one_sentence=True)
    tokens = list(map(ord, f"{before} {sentence} It goes on. And on."))
    count = next(n for n in range(1, len(tokens)) if replies.should_stop(tokens[:n]))
    assert count == len(before + sentence) + 2
    assert clean_reply(replies.text(tokens[:count]), one_sentence=True).strip() == sentence


def test_by_default_the_whole_reply_is_kept():
    replies = Replies(lambda tokens: "".join(map(chr, tokens)), one_sentence=False)
    tokens = list(map(ord, " One. Two. "))
    assert not replies.should_stop(tokens)
    assert replies.text(tokens) == "One. Two."
