"""The store keeps a model's reply, and the tables have the caption in it."""

from caption_assets.store import captions, scores
from caption_assets_tests.support.projects import table

THOUGHT = "<think>It is wrong to guess. " + "Let me see. " * 30 + "</think>\n"
ROWS = {
    "0.jpg": (THOUGHT + "A dog. It sits.", "```\nA pug.\n```"),
    "1.jpg": ("A cat.", "<think>Hm"),
}
CAPTIONS = "select caption, reply, flags from captions order by key, captioner"


def test_captions_are_cleaned_before_they_are_cut_scored_and_flagged(cli, judged, control):
    judged(ROWS)
    assert table(cli.project, CAPTIONS) == [
        ("A dog. It sits.", ROWS["0.jpg"][0], []),
        ("A pug.", ROWS["0.jpg"][1], []),
        ("A cat.", None, []),
        ("", "<think>Hm", ["empty"]),
    ]
    scored = sorted(text for call in control.read("scored") for text in call["texts"])
    assert scored == ["A cat.", "A dog. It sits.", "A pug."]

    cli.edit('name = "a"', 'name = "a"\nfirst_sentence = true')
    cli("run")
    assert table(cli.project, "select caption, round(score, 4) from final_captions")[0][1] == 0.1006
    assert table(cli.project, CAPTIONS)[0] == ("A dog.", ROWS["0.jpg"][0], [])


def test_stored_replies_are_cleaned_with_no_model_call(cli, judged, control, monkeypatch):
    with monkeypatch.context() as patch:
        for module in (captions, scores):
            patch.setattr(module, "clean_reply", lambda reply, **_: reply)
        patch.setattr("inspect.getsource", lambda _: "another cleaner")
        judged({"0.jpg": ("Here is a caption: A dog.<eos>", "<answer>A pug.</answer>")})
    control.take("loads"), control.take("scored")
    cli("run")
    assert not control.read("loads") and not control.read("scored")
    found = table(cli.project, "select caption, score is not null from captions order by captioner")
    assert found == [("A dog.", True), ("A pug.", True)]
