import pytest

from caption_assets.backends.decoding import Decoding
from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.sampling import Completion
from caption_assets.replies import clean_reply


def written(text, first_sentence):
    """By a model whose tokens are characters."""
    decoding = Decoding(lambda tokens: "".join(map(chr, tokens)), end_ids=[])
    settings = CaptionerSettings(name="a", model="m", first_sentence=first_sentence)
    completion = Completion([], decoding.params(settings, room=len(text)))
    while not completion.finished:
        completion.append(ord(text[completion.length]))
    return decoding.result(0, completion)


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
    result = written(f"{before} {sentence} It goes on. And on.", first_sentence=True)
    assert (result.finish_reason, result.output_tokens) == ("stop", len(before + sentence) + 2)
    assert clean_reply(result.caption, one_sentence=True).strip() == sentence


def test_by_default_the_whole_reply_is_kept():
    result = written(" One. Two. ", first_sentence=False)
    assert (result.finish_reason, result.caption) == ("length", "One. Two.")
