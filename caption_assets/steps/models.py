"""Tells from a store's pins which model a config means, when that is not on this machine.

Its folder may be deleted or unmounted, or its plug-in uninstalled. Its results stay in use.
"""

import contextlib
import dataclasses
import os
from pathlib import Path

from caption_assets.config.schema import CaptionerSettings
from caption_assets.models.locate import RESERVED_NAMES, ModelName, folder_of_pin
from caption_assets.store.store import Pin, Store


def identify_model(store: Store, captioner: CaptionerSettings, base: Path) -> ModelName:
    """`colours` and `models/tuned` read as Hub ids once their plug-in or folder is gone."""
    model = ModelName.of(captioner, base)
    if (model.kind == "hub" or model.has_hub_base()) and (pin := stored_pin(store, model)):
        return dataclasses.replace(model, pinned=pin.version)
    if model.kind != "hub" or captioner.model.lower() in RESERVED_NAMES:
        return model
    plugin = ModelName("plugin", captioner.model, captioner.revision)
    if store.pinned(plugin.pin_key()):
        return plugin
    folder = ModelName("folder", str((base / captioner.model).resolve()))
    return folder if any(path == folder.name for path, _ in _folder_pins(store)) else model


def stored_pin(store: Store, model: ModelName) -> Pin | None:
    """An adapter keeps its base's version when it is touched or moved, or that base is gone."""
    if (pin := store.pinned(model.pin_key())) or not model.has_hub_base():
        return pin
    pins = (pin for _, pin in reversed(_folder_pins(store)))
    return next((pin for pin in pins if model.is_version(pin.version)), None)


def last_pin(store: Store, captioner: CaptionerSettings, folder: ModelName) -> Pin | None:
    """Of the weights that a missing folder has held, the newest whose captions are merged."""
    everywhere = _folder_pins(store)
    pins = [pin for path, pin in everywhere if path == folder.name]
    if not pins and captioner.model.startswith("."):  # it may have moved with the project
        ending = os.path.normpath(f"/{captioner.model}")
        pins = [pin for path, pin in everywhere if path.endswith(ending)]
    if len(set(pins)) > 1:
        merged = _merged_versions(store, captioner.name)
        pins = [pin for pin in pins if pin.version in merged] or pins
    return pins[-1] if pins else None


def _folder_pins(store: Store) -> list[tuple[str, Pin]]:
    """Each with its folder's path, oldest weights first."""
    found = [(folder, pin) for key, pin in store.pins().items() if (folder := folder_of_pin(key))]
    found.sort(key=lambda entry: entry[0].modified)
    return [(folder.path, pin) for folder, pin in found]


def _merged_versions(store: Store, captioner: str) -> set[str]:
    fingerprints = set()
    for name in store.files.names("merged"):
        with contextlib.suppress(OSError):  # a damaged one is merged again
            footer = store.files.footer(name) or {}
            fingerprints.add(footer.get("fingerprints", {}).get(captioner))
    specs = [store.spec("captions", each) for each in fingerprints if each]
    return {spec["model"] for spec in specs if spec}
