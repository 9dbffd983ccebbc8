"""Copies a few freely licensed photos out of scikit-image's wheel, for `make demo`."""

import shutil
import sys
from importlib import resources
from pathlib import Path

PHOTOS = (
    "astronaut.png",  # NASA, public domain
    "camera.png",  # Lav Varshney, CC0
    "chelsea.png",  # Stefan van der Walt, CC0
    "coffee.png",  # Rachel Michetti, CC0
    "rocket.jpg",  # SpaceX, public domain
)


def copy_photos(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    for name in PHOTOS:
        if not (folder / name).exists():
            shutil.copyfile(str(resources.files("skimage") / "data" / name), folder / name)


if __name__ == "__main__":
    copy_photos(Path(sys.argv[1]))
