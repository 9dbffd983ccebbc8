"""The overlap of captions and references: CIDEr-D by pycocoevalcap, and BLEU by sacreBLEU."""

from collections.abc import Sequence

import numpy as np
import regex
from pycocoevalcap.cider.cider import Cider
from sacrebleu.metrics.bleu import BLEU

from caption_assets.words import LETTER, UNSPACED

_LETTER = LETTER.pattern
_CLITIC = regex.compile(r"(?<=\p{L})(n't|'(?:s|re|ve|ll|d|m))\b|(?<=\bcan)(not)\b")
_TOKEN = regex.compile(
    rf"""
    (?:\p{{L}}\.){{2,}}(?!\p{{L}})                          # u.s.
    | (?<=\s)'(?:s|re|ve|ll|d|m)\b
    | {_LETTER}+ (?: (?:[-/'&_@.] | (?<=\d)[,:](?=\d)) {_LETTER}+ )*    # t-shirt, n't, 10:30
    | {UNSPACED} | [&%$\#@*+=/]                             # each character is a token
    """,
    regex.VERBOSE | regex.VERSION1,
)
_ORDER = 4
# Smoothing is for the scores of single sentences, of which only the counts are used.
_COUNTER = BLEU(tokenize="none", effective_order=True)
BLEU_COUNTS = 2 + 2 * _ORDER


def tokenize(text: str) -> str:
    """Tokens in lower case with spaces between, much as COCO's Penn Treebank tokenizer has them."""
    split = _CLITIC.sub(r" \g<0>", text.lower().replace("\u2019", "'"))
    return " ".join(_TOKEN.findall(split))


def has_words(text: str) -> bool:
    return bool(_TOKEN.search(text))


def cider_scores(captions: Sequence[str], references: Sequence[Sequence[str]]) -> np.ndarray:
    """For each tokenized caption. An n-gram's weight comes from all of `references`."""
    truth = {index: list(texts) for index, texts in enumerate(references)}
    return Cider().compute_score(truth, {index: [text] for index, text in enumerate(captions)})[1]


def bleu_counts(caption: str, references: Sequence[str]) -> list[int]:
    """Its length, the closest reference's, its matched n-grams by n, and all its n-grams by n."""
    found = _COUNTER.sentence_score(caption, references)
    return [found.sys_len, found.ref_len, *found.counts, *found.totals]


def bleu(sums: np.ndarray) -> np.ndarray:
    """Corpus BLEU-4 from 0 to 1, for each row of summed `bleu_counts`."""
    scores = (
        BLEU.compute_bleu(ngrams[:_ORDER], ngrams[_ORDER:], length, closest).score
        for length, closest, *ngrams in sums.round().astype(int).tolist()
    )
    return np.fromiter(scores, float) / 100
