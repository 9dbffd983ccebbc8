import pytest

from caption_assets.errors import UsageError
from caption_assets.sources.labels import read_labels

NAMES = {"n01440764": "tench", "n01484850": "great white shark"}


def read(tmp_path, data):
    (tmp_path / "labels").write_bytes(data.encode() if isinstance(data, str) else data)
    return read_labels(str(tmp_path / "labels"))


@pytest.mark.parametrize(
    "data",
    [
        "n01440764 tench\nn01484850 great white shark",
        "n01440764 tench, Tinca tinca\nn01484850 great white shark, white shark\n",
        "# classes\n\n n01440764\ttench \r\nn01484850\tgreat white shark\r\n\r\n",
        "n01440764 tench\r\nn01484850 great white shark".encode("utf-16"),
        '\ufeffn01440764,"tench, Tinca tinca"\nn01484850,great white shark\n,\n',
        "sep=;\nn01440764;tench\nn01484850;great white shark",
        "n01440764: tench\nn01484850: great white shark",
        '{"n01440764": "tench", "n01484850": "great white shark"}',
        '{"0": ["n01440764", "tench"], "2": ["n01484850", "great_white_shark"]}',
    ],
)
def test_every_form_gives_the_same_names(tmp_path, data):
    assert read(tmp_path, data) == NAMES


def test_folder_names_may_be_words(tmp_path):
    assert read(tmp_path, "cats tabby cat\ndogs dog")["cats"] == "tabby cat"
    assert read(tmp_path, "big cats,lion\ndogs,dog") == {"big cats": "lion", "dogs": "dog"}


def test_a_list_of_names_counts_from_zero(tmp_path):
    assert read(tmp_path, "tench\ngreat white shark\ngoldfish")["1"] == "great white shark"


@pytest.mark.parametrize(
    ("data", "reason"),
    [("\n", "no class"), ("n1 cat\nn1 dog", "both 'cat' and 'dog'"), ('{"a": 1}', "not a name")],
)
def test_an_unusable_file_is_explained(tmp_path, data, reason):
    with pytest.raises(UsageError, match=reason):
        read(tmp_path, data)


@pytest.mark.parametrize(
    ("text", "label", "name"),
    [
        ("Class name\ntench\ngoldfish\n", "0", "tench"),
        ("My fish\n\ntench\ngoldfish\n", "1", "goldfish"),
        ("n02119789 1 kit_fox\nn02100735 2 English_setter\n", "n02119789", "kit fox"),
        ("0,n01440764,tench\n1,n01443537,goldfish\n", "n01440764", "tench"),
        ("0,n01440764,tench\n1,n01443537,goldfish\n", "1", "goldfish"),
    ],
)
def test_titles_and_second_ids_are_not_names(tmp_path, text, label, name):
    (tmp_path / "names.txt").write_text(text)
    assert read_labels(str(tmp_path / "names.txt"))[label] == name
