"""The command that measures captioners against references, and compares them."""

import textwrap
from typing import TYPE_CHECKING, Annotated

from typer import Option

import caption_assets
from caption_assets.cli import options
from caption_assets.cli.output import Reply, say, table

if TYPE_CHECKING:
    from caption_assets.evaluation.results import Evaluation

_WIDTH = 100

References = Annotated[
    str | None,
    Option(
        metavar="PATH",
        help="Reference captions: a COCO, Karpathy, CSV or JSON Lines file, or a folder of .txt. "
        "Default: the source's text.",
    ),
]
Boxes = Annotated[
    str | None,
    Option(metavar="FILE", help="A COCO instances file, by which invented objects are counted."),
]
Synonyms = Annotated[
    str | None,
    Option(metavar="FILE", help='A line for each class of --boxes, such as "dog, puppy, beagle".'),
]


def evaluate(
    project: options.ProjectFolder = None,
    references: References = None,
    boxes: Boxes = None,
    synonyms: Synonyms = None,
    captioner: Annotated[
        list[str] | None, Option(metavar="NAME", help="Compare just these. Repeatable.")
    ] = None,
    variant: Annotated[
        list[str] | None, Option(metavar="NAME", help="Just this variant's captions. Repeatable.")
    ] = None,
    baseline: Annotated[
        str | None,
        Option(metavar="NAME", help="Compare all with it. Default: each variant's best captioner."),
    ] = None,
    where: Annotated[
        str | None,
        Option(metavar="SQL", help="Just these images, by the columns of captions and images."),
    ] = None,
    images: Annotated[
        int, Option(metavar="N", min=1, help="The most images to evaluate on.")
    ] = 2000,
    sample_seed: Annotated[int, Option(metavar="N", help="Draws other images.")] = 0,
    image_column: Annotated[
        str | None, Option(metavar="NAME", help="Of --references: holds the images' names.")
    ] = None,
    text_column: Annotated[
        str | None, Option(metavar="NAME", help="Of --references: holds the captions.")
    ] = None,
    encoding: Annotated[
        str | None, Option(metavar="NAME", help="Of these files, such as gbk. Default: detected.")
    ] = None,
    as_json: options.Json = False,
) -> Reply:
    """Compare captioners by reference captions and object boxes: CIDEr, BLEU and CHAIR."""
    arguments = options.keywords(locals())
    result = caption_assets.CaptionProject(project).evaluate(**arguments)
    return Reply(result, lambda: print_evaluation(result))


def print_evaluation(evaluation: "Evaluation") -> None:
    from caption_assets.evaluation.display import display

    shown = display(evaluation)
    for text in shown.summary:
        _paragraph(text)
    for titles, *rows in shown.tables:
        say()
        table(titles, rows, right=titles[1:])
    say()
    for text in shown.legend:
        _paragraph(text)
    if shown.comparisons:
        say("Each difference has its 95% interval, from a paired bootstrap.")
    for verdict, subtracted, intervals in shown.comparisons:
        say()
        _paragraph(verdict)
        if intervals:  # none is broken across lines
            whole = ", ".join(each.replace(" ", "\0") for each in intervals)
            say(_wrapped(f"{subtracted}: {whole}", "  ", "    ").replace("\0", " "), style="dim")
    if shown.notes:
        say()
    for text in shown.notes:
        say(_wrapped(text, "- ", "  "))


def _paragraph(text: str) -> None:
    say(_wrapped(text, "", ""))


def _wrapped(text: str, first: str, later: str) -> str:
    return textwrap.fill(
        text, _WIDTH, initial_indent=first, subsequent_indent=later, break_on_hyphens=False
    )
