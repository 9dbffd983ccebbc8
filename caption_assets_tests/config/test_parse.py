import pytest

from caption_assets.errors import UsageError
from caption_assets.project import Project

CAPTIONER = '[[captioners]]\nname = "a"\nmodel = "m"\n'


def open_project(tmp_path, data):
    (tmp_path / "captions.toml").write_bytes(data.encode() if isinstance(data, str) else data)
    return Project.open(tmp_path)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("shard_sise = 3", "shard_sise: unknown key. Did you mean 'shard_size'?"),
        (CAPTIONER + 'promt = "x"', "captioners[0].promt: unknown key. Did you mean 'prompt'?"),
        (CAPTIONER + "max-new-tokens = 3", "Did you mean 'max_new_tokens'?"),
        ("[resise]\nsize = 64", "Did you mean 'resize'?"),
        ("[compute]\ncrop = true", "It belongs under [resize]"),
        ("[resize]\nzzz = 1", "The keys here are size, crop"),
        (CAPTIONER.replace('"a"', '"edit"'), "chosen_from gives it another meaning"),
        ("[resize]\nsize = 0", "resize.size = 0"),
        ('[captioners]\nname = "a"', "start each entry with [[captioners]]"),
        ('[[captioners]]\nname = "a"', "captioners[0].model: this key is required"),
        (CAPTIONER * 2, "2 captioners are named 'a'"),
        (CAPTIONER.replace('"a"', '"../a"'), "only letters, digits and _"),
        (CAPTIONER + 'prompt = " "', "must not be empty"),
        (CAPTIONER + 'fallback_prompt = "a {label}"', "remove {label}"),
        (CAPTIONER + "temperature = nan", "finite"),
        (CAPTIONER + 'variant = "a b"', "only letters, digits and _"),
        (CAPTIONER + 'banned_words = "image"', "give a list"),
        (CAPTIONER + "schema = 5", "captioners[0].schema: give a JSON Schema's file"),
        (CAPTIONER + "max_tokens = 77", "under [variants.NAME]. Or did you mean 'max_new_tokens'?"),
        ('filter = "width > 1"', "write it as [filter]"),
        ('[variants]\nprefix = "a"', "as in [variants.main]"),
        (
            '[variants.main]\nprefx = "a"',
            "variants.main.prefx: unknown key. Did you mean 'prefix'?",
        ),
        ('[variants.main]\nreplace = ["a", "b"]', "give a table"),
        ('[similarity]\n"a dog" = "a dog"', "similarity.a dog = 'a dog': use only letters"),
        ('store = "C:\\Users\\me"', "single quotes"),
        ("store = \u201cstore\u201d", "straight quotes"),
    ],
)
def test_a_mistake_is_named_with_its_fix(tmp_path, text, message):
    with pytest.raises(UsageError) as error:
        open_project(tmp_path, text)
    assert message in str(error.value)
    assert "captions.toml" in str(error.value)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "cp1252"])
def test_a_file_saved_on_windows_reads_the_same(tmp_path, encoding):
    text = (CAPTIONER + 'prompt = """Caf\u00e9\nnoir"""').replace("\n", "\r\n")
    config = open_project(tmp_path, text.encode(encoding)).config
    assert config.captioners[0].prompt == "Caf\u00e9\nnoir"
