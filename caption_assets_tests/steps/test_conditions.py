import pyarrow as pa
import pytest

from caption_assets.errors import UsageError
from caption_assets.steps.conditions import Condition

ROWS = pa.table(
    {
        "width": [1, None],
        "label": ["é and x", None],
        "metadata": ['{"city": "Oslo"}', None],
        "facts": [{"has_text": False, "objects": ["dog"]}, None],
    }
)


def test_a_condition_splits_only_at_its_own_ands():
    parts = [
        "label = 'é and x'",
        "width between 1 and 2",
        "(width > 0 and true or false) -- and so on",
        "case when width > 0 and width < 2 then true end",
    ]
    condition = Condition.parse("\nAND ".join(parts), "it")
    assert [part.text for part in condition.parts] == parts
    assert condition.holds(ROWS).to_pylist() == [True, None]
    assert len(Condition.parse("width > 0 and true or false", "it").parts) == 1


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("not Facts.has_text", {"facts"}),
        ("(metadata->>'city') = 'Oslo' and label != 'width'", {"metadata", "label"}),
        ("label.upper() = 'É AND X'", {"label"}),
        ("len(list_filter(facts.objects, lambda width: width = 'dog')) > 0", {"facts"}),
    ],
)
def test_it_knows_the_columns_that_it_reads(text, names):
    condition = Condition.parse(text, "it")
    assert condition.names == names
    assert condition.holds(ROWS.select(list(names))).to_pylist() == [True, None]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("true; select 1", "not one SQL condition"),
        ("true order by 1", "not one SQL condition"),
        ("width > avg(width)", r"remove avg\(\)"),
        ("row_number() over () < 9", "remove a window function"),
        ("label in (from 'labels.csv')", "remove a subquery"),
        ("current_date > '2020-01-01'", "remove current_date"),
        ('label = "dog"', "'single quotes'"),
        ("label::int > 0", "try_cast"),
    ],
)
def test_what_would_differ_between_shards_or_runs_is_refused(text, message):
    with pytest.raises(UsageError, match=message):
        Condition.parse(text, "it").holds(ROWS)
