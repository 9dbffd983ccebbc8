"""Says how two configurations differ."""

import json
from collections.abc import Collection

from caption_assets.config.overrides import PLAIN_SECTIONS, SECTIONS
from caption_assets.config.schema import CaptionerSettings, Config, Section, Variant


def differences(old: Config, new: Config) -> list[str]:
    """One line for each setting that differs."""
    lines = _changed("", old, new, skip=[*SECTIONS, "similarity", "variants"])
    for section in PLAIN_SECTIONS:
        lines += _changed(f"{section}.", getattr(old, section), getattr(new, section))
    for name in old.similarity | new.similarity:
        if (was := old.similarity.get(name)) != (phrase := new.similarity.get(name)):
            lines.append(f"similarity.{name}: {was!r} -> {phrase!r}")
    for name in old.variants | new.variants:
        rules = [config.variants.get(name, Variant()) for config in (old, new)]
        lines += _changed(f"variants.{name}.", rules[0], rules[1])
    for section, noun in (("sources", "source"), ("captioners", "captioner")):
        before = {item.name: item for item in getattr(old, section)}
        after = {item.name: item for item in getattr(new, section)}
        lines += [f"removed {noun} {n} (its results stay)" for n in before if n not in after]
        for name, item in after.items():
            if name in before:
                lines += _changed(f"{name}.", before[name], item)
            elif isinstance(item, CaptionerSettings):
                lines.append(f"added {noun} {name} with the prompt {item.prompt!r}")
            else:
                lines.append(f"added {noun} {name} at {item.path}")
    return lines


def _changed(prefix: str, old: Section, new: Section, skip: Collection[str] = ()) -> list[str]:
    """As JSON, since the order of a schema's properties matters."""
    before, after = (each.model_dump(mode="json", exclude=set(skip)) for each in (old, new))
    return [
        f"{prefix}{key}: {before[key]!r} -> {value!r}"
        for key, value in after.items()
        if json.dumps(value) != json.dumps(before[key])
    ]
