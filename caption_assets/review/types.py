"""What the calls of a `Review` take and return."""

from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

from caption_assets.system.readable import Readable

Show = Literal[
    "all", "final", "lacking", "edited", "skipped", "excluded", "filtered", "rejected",
    "duplicates", "copies",
]  # fmt: skip
Sort = Literal["name", "worst", "best", "disagreement"]
State = Literal["ok", "excluded", "filter", "rejected", "pending"]


@dataclass(frozen=True, kw_only=True)
class ReviewFilter(Readable):
    """Which images, and in which order. An image must meet all that is given."""

    __pydantic_config__: ClassVar = {"extra": "forbid"}

    variant: str = "main"  # whose final captions are shown and edited
    captioner: str | None = None  # whose captions are shown and filtered instead
    show: Show = "all"
    flag: str | None = None  # a flag, `failed`, or `any`
    label: str | None = None
    source: str | None = None
    words: str = ""  # each is in the caption or the key; "quotes" keep a phrase together
    where: str = ""  # an SQL condition
    meaning: str = ""  # a text that the images look like
    like: str | None = None  # the id of an image that they look like
    nearest: int = 200  # how many images `meaning` or `like` keeps, the nearest first
    sort: Sort = "name"


@dataclass(frozen=True, kw_only=True)
class ReviewCard(Readable):
    """An image with one text: its final caption, a captioner's, or else one that was left out."""

    image_id: str
    key: str
    label: str | None
    state: State
    error: str | None  # why the image is rejected, or its caption has failed
    caption: str | None
    writer: str | None  # of `caption`: a captioner, `edit` or `source_text`
    is_final: bool
    score: float | None
    flags: list[str]
    edited: bool
    version: str  # for `based_on`
    picture: str | None  # differs when the picture does; None if it has none
    group: str | None = None  # of its duplicates, the id of the one that is kept
    similarity: float | None = None  # its cosine with `meaning` or `like`


@dataclass(frozen=True, kw_only=True)
class ReviewPage(Readable):
    """A part of the images that a filter found."""

    total: int
    offset: int
    listing: str  # asks for more of the same list, which edits then neither shift nor shorten
    cards: list[ReviewCard]


@dataclass(frozen=True, kw_only=True)
class ReviewText(Readable):
    """What one captioner, or the source, says of an image."""

    writer: str
    variant: str | None  # that it competes in
    status: str
    caption: str | None
    error: str | None
    prompt: str | None
    score: float | None
    flags: list[str]
    answer: Any  # the reply's fields, with a schema
    offer: str | None  # what to save to make it the final caption
    pieces: list[dict[str, Any]] = field(repr=False)  # `caption`, cut where its marks change


@dataclass(frozen=True, kw_only=True)
class ReviewImage(Readable):
    """All that is known of one image."""

    card: ReviewCard
    text: str  # to start an edit from: the final caption, without prefix or suffix
    texts: list[ReviewText]
    facts: dict[str, Any]  # its other columns in `images` that have a value
    copies: list[ReviewCard]  # the first of its group of duplicates, with itself


@dataclass(frozen=True, kw_only=True)
class ReviewDraft(Readable):
    """What a text would be as an edit."""

    tokens: int  # with prefix, suffix, and start and end tokens, before any trimming
    limit: int  # 0 if there is none
    final: str | None  # under the variant's rules; None if they leave nothing
    reworded: bool  # whether they do more to it than add the prefix and suffix


@dataclass(frozen=True, kw_only=True)
class ReviewPreview(Readable):
    """What a change of many images would do. `Review.apply` takes its `plan`."""

    plan: str
    images: int
    examples: list[tuple[ReviewCard, str | None]]  # each with its final caption after a replace
    notes: list[str]


@dataclass(frozen=True, kw_only=True)
class ReviewChange(Readable):
    """What was stored."""

    images: int
    number: int | None = None  # for `Review.undo`; None if no edit was stored
    left: int = 0  # the images that an undo left alone, as they have changed since
    cards: list[ReviewCard] = field(default_factory=list)  # of a single image, as it is now
    captioner: str | None = None  # that a redo has added


@dataclass(frozen=True, kw_only=True)
class ReviewStatus(Readable):
    """The choices for a filter, and what tells a page that it is out of date."""

    project: str  # tells it from others, without giving its path away
    title: str
    tables: str  # differs when the tables have been built again; "" if there are none
    edits: int  # the number of the last stored change
    running: bool  # whether a run is at work
    problem: str | None  # why the tables are missing or old
    redo: dict[str, Any] | None  # of the last one: `captioner`, `state` and `message`
    counts: dict[str, int]  # the images in each state
    variants: dict[str, dict[str, str]]  # each one's `prefix` and `suffix`
    captioners: list[dict[str, Any]]  # each one's `name`, `variant`, `prompt` and `is_redo`
    sources: list[str]
    flags: list[str]
    has_embeddings: bool
