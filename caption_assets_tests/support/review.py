"""A project with one of everything that `review` shows, and its server as a real process."""

import contextlib

from PIL import Image

from caption_assets_tests.support import fakes, inline
from caption_assets_tests.support.pictures import encode, picture
from caption_assets_tests.support.projects import scripted
from caption_assets_tests.support.sources import write_files

MARKUP = '<img src=x onerror="alert(1)"> & co.jpg'
# What `a`, which is verified, and `b` say. The judge prefers the longer one.
ROWS = {
    "pets/cat.jpg": ("The image shows a cat on a mat.", "A cat.", "Our cat."),
    "pets/dog.jpg": ("A dog.", "A man walks a dog in the park."),
    "pets/dog_copy.jpg": ("A dog again.", "A woman walks a dog."),
    "pets/none.jpg": ("", "A wrong one."),
    "wild/bus.jpg": ("A red bus.", "A bus and a man."),
    "wild/myth.jpg": ("There is a dog. There is a unicorn.", "Hm."),
    "wild/tiny.jpg": ("A speck.", "A dot."),
    "wild/torn.jpg": ("", ""),
    f"wild/{MARKUP}": ("<script>alert(1)</script> is here.", "<b>Bold</b>."),
}
SETTINGS = """
[filter]
where = "width > 20"
[variants.main]
prefix = "ohwx, "
max_tokens = 24
replace = {park = "big park"}
"""
ANSWERS = f"""
[[captioners]]
name = "long"
model = "{fakes.MODEL}"
variant = "long"
prompt = "Long"
[[captioners]]
name = "facts"
model = "python:{fakes.__name__}:Instant0"
[captioners.schema]
type = "object"
properties.subject.type = "string"
properties.style.type = "string"
"""


def write_project(folder, patch):
    """Returns the project's folder."""
    red = Image.blend(picture(7), Image.new("RGB", (48, 32), "red"), 0.8)
    special = {
        "pets/dog.jpg": encode(picture(1)),
        "pets/dog_copy.jpg": encode(picture(1)),
        "wild/bus.jpg": encode(red),
        "wild/tiny.jpg": encode(picture(2, (16, 16))),
        "wild/torn.jpg": b"no picture",
    }
    project = scripted(folder / "project", write_files(folder / "in", special), ROWS, SETTINGS)
    verify = f'name = "a"\nverify = "prune"\nverify_with = "{fakes.DOUBTER}"\n'
    config = project / "captions.toml"
    text = config.read_text().replace("shard_size = 3", "shard_size = 9")
    config.write_text(text.replace('name = "a"\n', verify) + ANSWERS)
    (folder / "control").mkdir()
    patch.setenv(fakes.VARIABLE, str(folder / "control"))
    problems = inline.run(project, patch)
    assert problems == [], problems
    return project


@contextlib.contextmanager
def serving(cli, port):
    """Yields the process, once it listens."""
    process = cli.start("review", "--port", port)
    try:
        said = ""
        while "Open http" not in said:
            said += (line := process.stdout.readline())
            assert line, said
        yield process
    finally:
        process.kill()
        process.communicate()
