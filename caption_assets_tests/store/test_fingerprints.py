import pytest

from caption_assets.config.schema import CaptionerSettings, Resize
from caption_assets.store.fingerprints import _OPTIONS, caption_spec, fingerprint


def of(version="m@1", resize=None, labels=None, **settings):
    captioner = CaptionerSettings(**{"name": "a", "model": "m", "prompt": "a {label}", **settings})
    return fingerprint(caption_spec(captioner, version, resize or Resize(), labels or {}))


@pytest.mark.parametrize(
    "change",
    [
        {"version": "m@2"},
        {"resize": Resize(crop=True)},
        {"labels": {"n1": "tench"}},
        {"prompt": "the {label}"},
        {"fallback_prompt": "other"},
        {"max_new_tokens": 5},
        {"temperature": 0.5},
        {"first_sentence": True},
        {"tiling": True},
        {"system_prompt": "Be brief."},
        {"extra_body": {"chat_template_kwargs": {"enable_thinking": False}}},
        {"dtype": "float32"},
        {"schema": {"type": "object"}},
        {"banned_words": ["image"]},
    ],
    ids=lambda change: next(iter(change)),
)
def test_what_changes_the_result_changes_the_fingerprint(change):
    assert of(**change) != of()


def test_provenance_and_unused_settings_do_not():
    assert of(name="b", model="/moved", engine="transformers", batch_size=3) == of()
    assert of(seed=7, top_p=0.5, extra_body={}) == of()
    assert of(seed=7, temperature=1) != of(temperature=1)
    assert of(prompt="plain", labels={"a": "b"}, fallback_prompt="x") == of(prompt="plain")


def test_each_captioner_key_is_hashed_or_known_not_to_be():
    """A new key must be one or the other, or captions made without it would be reused."""
    hashed = {"model", "revision", "prompt", "fallback_prompt", "max_new_tokens", *_OPTIONS}
    hashed |= {"temperature", "top_p", "seed", "schema", "banned_words"}
    assert CaptionerSettings.model_fields.keys() - hashed == {
        *("name", "max_prompt_chars", "engine", "batch_size", "loader_workers", "attention"),
        *("decode_on_device", "check", "endpoint", "api_key_env", "concurrency", "timeout"),
        *("max_retries", "variant", "output", "verify", "verify_with"),
    }
