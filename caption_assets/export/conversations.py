"""A question and its answer for each image: nanoVLM's Parquet, or LLaVA's JSON."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from caption_assets.errors import UsageError, describe
from caption_assets.export import base
from caption_assets.export.packing import pack
from caption_assets.export.samples import Sample
from caption_assets.system.prefetch import batches

_TURN = pa.struct([("user", pa.string()), ("assistant", pa.string())])
_SCHEMA = pa.schema(
    [
        ("images", pa.list_(base.IMAGE)),
        ("texts", pa.list_(_TURN)),
        ("image_ids", pa.list_(pa.string())),
    ]
)
_FEATURES = {"images": {"feature": {"_type": "Image"}, "_type": "List"}}
_TEMPLATE_TOKENS = 10  # of a chat template, for each turn
_WINDOW, _WINDOW_BYTES = 512, 256 << 20  # samples that are packed together


@dataclass(frozen=True)
class _Item:
    sample: Sample
    length: int
    images: int = 1


def write_conversations(
    samples: Iterator[Sample], folder: Path, options: base.Options
) -> list[str]:
    count, budget = _counter(options.tokenizer), options.pack_tokens
    fixed = options.image_tokens + _TEMPLATE_TOKENS + count(options.instruction)
    items = (_Item(sample, fixed + count(sample.caption)) for sample in samples)
    lengths: list[int] = []
    packs = 0

    def rows() -> Iterator[base.Row]:
        nonlocal packs
        for window in batches(items, lambda i: base.weight(i.sample), _WINDOW, _WINDOW_BYTES):
            lengths.extend(item.length for item in window)
            for group in (
                pack(window, budget, options.pack_images) if budget else ([i] for i in window)
            ):
                packs += 1
                chosen = [item.sample for item in group]
                row = {
                    "images": list(map(base.image_struct, chosen)),
                    "texts": [
                        {"user": _plain(options.instruction), "assistant": _plain(s.caption)}
                        for s in chosen
                    ],
                    "image_ids": [sample.id for sample in chosen],
                }
                yield base.Row(row, sum(map(base.weight, chosen)), len(chosen))

    base.write_parquet(base.by_file(rows(), options, spread=True), _SCHEMA, _FEATURES, folder)
    if not budget or not packs:
        return []
    used, over = sum(min(n, budget) for n in lengths), sum(n > budget for n in lengths)
    alone, packed = (1 - used / (count * budget) for count in (len(lengths), packs))
    how = "counted with the tokenizer" if options.tokenizer else "estimated from words and marks"
    notes = [
        f"{len(lengths):,} samples are packed into {packs:,} rows of at most {budget:,} tokens and "
        f"{options.pack_images} images, which cuts padding from {alone:.1%} to {packed:.1%}. "
        f"Tokens are {how}. A row's nth turn is about its nth image.",
        "nanoVLM packs by itself, so export for it without --pack-tokens. By default it skips a "
        "row of over 4 images or 4,096 tokens, and spends up to 1,105 tokens on an image.",
    ]
    if over:
        notes.append(f"{over:,} samples are over the budget, and have a row each.")
    return notes


def write_llava(samples: Iterator[Sample], folder: Path, options: base.Options) -> None:
    with (folder / "llava.json").open("x", encoding="utf-8") as stream:
        stream.write("[")
        for number, sample in enumerate(samples):
            turns = [
                {"from": "human", "value": f"<image>\n{_plain(options.instruction)}"},
                {"from": "gpt", "value": _plain(sample.caption)},
            ]
            entry = {
                "id": sample.id,
                "image": base.save_picture(sample, folder),
                "conversations": turns,
            }
            stream.write((",\n" if number else "\n") + json.dumps(entry))
        stream.write("\n]\n")


def _plain(text: str) -> str:
    """A trainer would put a picture wherever the text spells an image token."""
    return re.sub(r"<\|?image\|?>", "(image)", text)


def _counter(file: Path | None) -> Callable[[str], int]:
    if file is None:
        return lambda text: len(re.findall(r"[A-Za-z]{1,8}|\S", text))
    from tokenizers import Tokenizer

    try:
        tokenizer = Tokenizer.from_file(str(file / "tokenizer.json" if file.is_dir() else file))
    except Exception as error:  # tokenizers raises nothing narrower
        raise UsageError(f"Cannot read {file}: {describe(error)}. Give a tokenizer.json.") from None
    tokenizer.no_padding()
    tokenizer.no_truncation()
    return lambda text: len(tokenizer.encode(text, add_special_tokens=False))
