"""`schema`, `start_with` and `banned_words` in both local backends."""

import dataclasses
import json
import random
import re

import jsonschema
import pytest
import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from caption_assets.backends.decoding import Decoding
from caption_assets.backends.vocabulary import Vocabulary
from caption_assets.config.schema import CaptionerSettings
from caption_assets.engine.sampling import Completion, sample
from caption_assets.errors import UsageError
from caption_assets_tests.support.captioning import by_id, limit, load, mixed_requests


def required(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


WORDS = {"type": "array", "items": {"type": "string"}}
FACTS = required(
    style={"enum": ["photo", "line drawing"]},
    subject={"type": "string"},
    objects=WORDS,
    has_text={"type": "boolean"},
)
NESTED = required(
    things={"type": "array", "items": required(name={"type": "string"}, big={"type": "boolean"})},
    extra={"anyOf": [required(code={"type": "string", "pattern": "^[A-C]{2}$"}), {"type": "null"}]},
    stars={"type": "integer", "minimum": 1, "maximum": 500},
    note={"type": "string", "minLength": 2, "maxLength": 9},
)


def captioner(**settings):
    return CaptionerSettings(name="a", model="m", dtype="float32", **settings)


def load_fallback(folder, **settings):
    fallback = load(folder, engine="transformers", **settings)
    # A random checkpoint's other end tokens are text, which a real one's never are.
    fallback.wrapper.end_ids = [fallback.preprocessor.tokenizer.eos_token_id]
    return fallback


@pytest.fixture(scope="module")
def tokenizer():
    made = Tokenizer(models.BPE())
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        special_tokens=["<end>", "<pad>"], initial_alphabet=alphabet, show_progress=False
    )
    texts = ["A cat on a mat. The water fish in the dog", "animal", "vehicle", "plane", "melon"]
    made.train_from_iterator([*texts, '{"style": ["photo", "a"], "b": true, "c": false}'], trainer)
    return made


def write(tokenizer, logits_for, *, may_rewind=True, seed=0, **settings):
    """By a model whose vocabulary is padded, and whose logits are a function of the reply."""
    vocabulary = Vocabulary(lambda: tokenizer, [0])
    decoding = Decoding(tokenizer.decode, [0], vocabulary=vocabulary, may_rewind=may_rewind)
    decoding.require_settings(used := captioner(**settings))
    completion = Completion([1], decoding.params(used, room=1000), seed)
    while not completion.finished:
        logits = torch.zeros(1, tokenizer.get_vocab_size() + 40)
        logits_for(logits[0], completion.output)
        sample(logits, [completion])  # as after a lack of memory, the step is repeated
        completion.append(*sample(logits, [completion]))
    return decoding.result(0, completion)


def preferring(tokenizer, *texts):
    """A model that wants to say the first text, or else the next."""
    spellings = [[*tokenizer.encode(text).ids, 0] for text in texts]

    def logits_for(logits, output):
        logits[0] = 1
        for rank, ids in reversed(list(enumerate(spellings))):
            if ids[: len(output)] == output:
                logits[ids[len(output)]] = 100 - rank

    return logits_for


def babbling(tokenizer, seed, favourites):
    rng, ids = random.Random(seed), [*tokenizer.encode(favourites).ids, 1]

    def logits_for(logits, output):
        logits.normal_(generator=torch.Generator().manual_seed(rng.randrange(10**9)))
        logits[rng.sample(ids, 3)] += 40

    return logits_for


@pytest.mark.parametrize("schema", [FACTS, NESTED])
def test_an_answer_is_whole_whatever_the_model_wants_and_however_few_its_tokens(tokenizer, schema):
    with pytest.raises(UsageError, match="no room for an answer") as refusal:
        write(tokenizer, None, schema=schema, max_new_tokens=5)
    least, reasons = int(re.search(r"over (\d+)", str(refusal.value))[1]), set()
    for seed in range(10):
        model = babbling(tokenizer, seed, 'A cat, "[{\\é\n  9' + '"]}' * (seed % 2))
        most = least + seed**2 // 2
        result = write(
            tokenizer, model, seed=seed, schema=schema, max_new_tokens=most, temperature=seed % 3
        )
        jsonschema.validate(answer := json.loads(result.caption), schema)
        assert list(answer) == schema["required"]
        assert result.output_tokens <= most
        reasons.add(result.finish_reason)
    assert "length" in reasons


def test_after_a_string_is_ended_early_the_model_still_chooses_the_rest(tokenizer):
    def model(logits, _):
        logits[[tokenizer.token_to_id(token) for token in ("Ġcat", "Ġtrue", "photo")]] = 50

    result = write(tokenizer, model, schema=FACTS, max_new_tokens=100)
    answer = json.loads(result.caption)
    assert (answer["style"], answer["has_text"], result.finish_reason) == ("photo", True, "length")
    assert result.output_tokens > 80
    looping = write(tokenizer, model, schema=FACTS, max_new_tokens=900, stop_loops=True)
    assert json.loads(looping.caption)["has_text"]
    assert looping.output_tokens < 120


def test_an_answer_that_fits_is_left_as_the_model_wrote_it(tokenizer):
    text = '{"style": "photo", "subject": "A cat. A mat", "objects": ["é"], "has_text": false}'
    result = write(tokenizer, preferring(tokenizer, text), schema=FACTS, first_sentence=True)
    assert (result.caption, result.finish_reason) == (text, "stop")


def test_an_option_is_not_chosen_for_its_first_letter(tokenizer):
    model = preferring(tokenizer, '{"b": "a plane"}', '{"b": "vehicle"}')
    enum, free = {"enum": ["animal", "vehicle"]}, {"type": "string", "pattern": "^[a-z ]+$"}
    assert write(tokenizer, model, schema=required(b=enum)).caption == '{"b": "vehicle"}'
    schema = required(b=free) | {"$defs": {"unused": enum}}
    assert write(tokenizer, model, schema=schema).caption == '{"b": "a plane"}'


def test_a_number_is_not_cut_to_fit(tokenizer):
    model = preferring(tokenizer, f'{{"b": {"7" * 40}}}')
    result = write(tokenizer, model, schema=required(b={"type": "integer"}), max_new_tokens=20)
    assert result.caption.endswith("7")  # which the worker fails


@pytest.mark.parametrize(
    ("banned", "wanted", "allowed"),
    [
        ("cat", "A cat on a mat.", False),
        ("cat", "A CaT's mat.", False),
        ("cat", "The cat", False),
        ("cat", "A catfish, a bobcat and a cat5 cable.", True),
        ("water", "A watermelon.", True),
        ("watermelon", "A Watermelon.", False),
        ("on a", "A cat on \n A mat.", False),
        ("on a", "A cat on an apron, a mat.", True),
        ("CAFÉ", "A café.", False),
        ("café", "A cafè, and cafés.", True),
        ("猫", "一只猫咪", False),
        ("it's", "A cat, it\u2019s.", False),
        ("c++", "A c++ cat.", False),
    ],
)
def test_a_banned_word_is_taken_back_and_words_that_hold_it_stay(
    tokenizer, banned, wanted, allowed
):
    model = preferring(tokenizer, wanted, "A dog.")
    assert (write(tokenizer, model, banned_words=[banned]).caption == wanted) == allowed
    sure = preferring(tokenizer, wanted)  # as masks put a penalty on the way to a longer word
    masked = write(tokenizer, sure, banned_words=[banned], may_rewind=False)
    assert (masked.caption == wanted) == allowed


def test_the_model_goes_on_from_where_the_banned_word_began(tokenizer):
    model = preferring(tokenizer, "A watermelon.", "A dog.")
    assert write(tokenizer, model, banned_words=["watermelon"]).caption == "A dog."


@pytest.mark.parametrize("may_rewind", [True, False])
def test_no_spelling_of_a_banned_word_gets_through(tokenizer, may_rewind):
    banned = re.compile(r"(?<![^\W_])(at|a\s+a|té)(?![^\W_])", re.I)
    found = {(): 0, ("at", "a a", "té"): 0}
    for seed in range(25):
        for words in found:
            model = babbling(tokenizer, seed, "a t A T é at\na .<end>")
            settings = {"banned_words": words, "max_new_tokens": 2 + seed, "temperature": 1}
            result = write(tokenizer, model, may_rewind=may_rewind, seed=seed, **settings)
            found[words] += bool(banned.search(result.caption))
    unbanned, left = found.values()
    assert (unbanned > 5, left) == (True, 0)


def test_a_space_that_ends_the_opening_ends_its_word(tokenizer):
    model = preferring(tokenizer, "A catfish", "A cat on a mat.")
    assert write(tokenizer, model, start_with="A cat").caption == "A catfish"
    assert write(tokenizer, model, start_with="A cat ").caption == "A cat on a mat."
    with pytest.raises(UsageError, match="no room for its start_with"):
        write(tokenizer, model, start_with="A cat on a mat", max_new_tokens=3)


def test_both_backends_steer_a_mixed_batch_alike(small_smolvlm):
    kinds = [
        captioner(schema=FACTS, max_new_tokens=80, temperature=1, repetition_penalty=1.2),
        captioner(schema=required(b=WORDS), max_new_tokens=20),
        captioner(start_with="ohwx <image> é, ", max_new_tokens=30, temperature=1),
        captioner(max_new_tokens=8),
    ]
    requests = [dataclasses.replace(r, settings=kinds[r.id % 4]) for r in mixed_requests(8)]
    native = limit(load(small_smolvlm, max_new_tokens=80), cache_blocks=8)
    native.engine.scheduler._likely_reply = lambda: 1  # so it admits more than can end
    results = by_id(native, requests)
    assert native.engine.scheduler.preemptions
    assert results == by_id(load_fallback(small_smolvlm), requests)
    for id in (0, 1, 4, 5):
        jsonschema.validate(json.loads(results[id].caption), kinds[id % 4].schema)
    assert all(results[id].caption.startswith("ohwx <image> é, ") for id in (2, 6))


@pytest.mark.parametrize("family", ["smolvlm", pytest.param("qwen", marks=pytest.mark.acceptance)])
def test_the_engine_goes_on_after_a_rewind_as_if_the_word_was_never_written(small, family):
    """Against replies that are prefilled anew at each step, and so meet no stale keys."""
    native, requests = load(small(family), max_new_tokens=40), mixed_requests(4)
    words = [re.findall("[A-Za-z]+", r.caption) for r in by_id(native, requests).values()]
    banned = captioner(banned_words=sorted({w for each in words for w in each}), max_new_tokens=40)
    requests = [dataclasses.replace(request, settings=banned) for request in requests]
    results = by_id(native, requests)
    pattern = rf"(?<![^\W_])({'|'.join(banned.banned_words)})(?![^\W_])"
    assert not any(re.search(pattern, result.caption, re.I) for result in results.values())

    scheduler, postprocess = native.engine.scheduler, native.engine.scheduler.postprocess

    def then_preempt(*arguments, **options):
        finished = postprocess(*arguments, **options)
        scheduler.preempt(len(scheduler.running))
        return finished

    scheduler.postprocess = then_preempt
    assert by_id(native, requests) == results


@pytest.mark.acceptance
@pytest.mark.parametrize("family", ["qwen3_vl", "joycaption", "llama_2"])
@pytest.mark.parametrize("loader", [load, load_fallback])
def test_other_families_tokenizers_are_steered_too(small, family, loader):
    shared = {"image": family != "llama_2", "max_new_tokens": 90}
    kinds = [captioner(schema=FACTS, **shared), captioner(start_with="An owl, ", **shared)]
    requests = [dataclasses.replace(r, settings=kinds[r.id]) for r in mixed_requests(2)]
    results = by_id(loader(small(family), **shared), requests)
    jsonschema.validate(json.loads(results[0].caption), FACTS)
    assert results[1].caption.startswith("An owl,")
