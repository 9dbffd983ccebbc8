"""The keys of `captions.toml`, with their defaults and limits."""

import graphlib
import json
import re
import warnings
import zoneinfo
from collections import Counter
from typing import Annotated, Any, Literal, Self
from urllib.parse import urlsplit

from pydantic import (
    BaseModel,
    ConfigDict,
    Field,
    JsonValue,
    ValidationError,
    field_validator,
    model_validator,
)

from caption_assets.prompts import placeholders, prompt_over_limit, quoted_answers
from caption_assets.replies import first_sentence
from caption_assets.words import folded, whole_words

# The defaults of what a fingerprint hashes are frozen, this one too: stored results rely on them.
DEFAULT_PROMPT = "Caption this image in one short sentence."

Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9_]+$", max_length=100)]
Text = Annotated[str, Field(pattern=r"\S")]
Dtype = Literal["auto", "float32", "bfloat16", "float16"]
Engine = Literal["auto", "native", "transformers"]
Format = Literal["auto", "folder", "containers", "manifest"]
Mode = Literal["auto", "short", "normal", "long", "prompt"]
Sbatch = dict[Annotated[str, Field(pattern=r"^[a-z][a-z_-]*$")], str | int | bool]
Device = Literal["auto", "cuda", "mps", "cpu"]
Verify = Literal["off", "flag", "prune"]
SOURCE_TEXT = "source_text"  # in place of a captioner's name
MAIN = "main"  # the variant of `final_captions`

# The key `schema` hides a deprecated method of pydantic's models.
warnings.filterwarnings(
    "ignore", 'Field name "schema" in "(Captioner|Scorer|Verifier)Settings"', UserWarning
)


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class SourceSettings(Section):
    name: Name  # part of every image_id
    path: Text
    labels: Text | None = None
    format: Format = "auto"
    image_column: Text | None = None
    label_column: Text | None = None  # "none" for no label
    text_column: Text | None = None
    image_root: Text | None = None
    annotations: Text | None = None
    layout: Literal["auto", "plain"] | None = None  # None: as at the source's first scan
    encoding: Text | None = None  # None: detected for each file
    subset: Text | None = None
    split: Text | None = None
    revision: Text = "main"
    max_record_bytes: int = Field(default=8 << 20, ge=1)

    @field_validator("encoding")
    @classmethod
    def _is_a_text_encoding(cls, value: str | None) -> str | None:
        try:
            b"text".decode(value or "utf-8", errors="replace")
        except (LookupError, ValueError):
            raise ValueError("give an encoding's name, such as utf-8, cp1252 or gbk") from None
        return value


class Select(Section):
    limit: int = Field(default=0, ge=0)  # 0: all
    stratify: bool = False
    by_container: bool = False  # true in new projects
    seed: int = 0


class Resize(Section):
    size: int = Field(default=512, ge=16, le=8192)
    crop: bool = False
    quality: int = Field(default=95, ge=1, le=100)
    min_side: int = Field(default=0, ge=0)
    max_aspect: float = Field(default=0, ge=0)  # 0: any
    max_pixels: int = Field(default=300_000_000, ge=1)
    max_bytes: int = Field(default=1 << 30, ge=1)

    @field_validator("max_aspect")
    @classmethod
    def _is_long_over_short(cls, value: float) -> float:
        if 0 < value < 1:
            raise ValueError("it is the longer side over the shorter: give 1 or more, or 0 for any")
        return value


class Filter(Section):
    where: Text | None = None  # SQL over the columns of `images`
    duplicate_distance: int = Field(default=4, ge=0, le=10)  # bits, of a hash of 64


class CaptionerSettings(Section):
    name: Name
    model: Text
    revision: Text = "main"
    prompt: Text = DEFAULT_PROMPT
    fallback_prompt: Text = DEFAULT_PROMPT
    system_prompt: Text | None = None
    image: bool = True  # false: the model gets only the prompt
    where: Text | None = None  # SQL over the columns of `images`, and other captioners by name
    schema: Text | dict[str, JsonValue] | None = None  # type: ignore[assignment]  # a file, or inline
    start_with: Text | None = None
    banned_words: tuple[Text, ...] = ()
    variant: Name | None = None  # None: main, or with a schema none
    output: bool = True  # false: only other captioners read it
    verify: Verify = "off"
    verify_with: Text | dict[str, JsonValue] | None = None  # a model, or its keys. None: its own
    max_prompt_chars: int = Field(default=100_000, ge=1)
    max_new_tokens: int = Field(default=128, ge=1, le=8192)
    first_sentence: bool = False
    stop_loops: bool = False
    temperature: float = Field(default=0.0, ge=0)
    top_p: float = Field(default=1.0, gt=0, le=1)
    seed: int = 0
    repetition_penalty: float | None = Field(default=None, gt=0)  # None: the checkpoint's
    tiling: bool = False
    pixel_budget: int | None = Field(default=None, ge=784)  # None: the checkpoint's
    mode: Mode = "auto"
    max_crops: int = Field(default=12, ge=1, le=64)
    quantize: Literal["none", "int8", "fp8"] = "none"
    dtype: Dtype = "auto"
    engine: Engine = "auto"
    batch_size: int | None = Field(default=None, ge=1)
    loader_workers: int | None = Field(default=None, ge=1, le=256)
    attention: Literal["auto", "sdpa"] = "auto"
    decode_on_device: bool = False
    check: bool = True
    endpoint: str | None = None
    extra_body: dict[str, JsonValue] | None = None  # merged into each request; null drops a field
    api_key_env: str = "OPENAI_API_KEY"
    concurrency: int = Field(default=16, ge=1, le=4096)
    timeout: float = Field(default=120, gt=0)  # seconds
    max_retries: int = Field(default=6, ge=0)
    only: Annotated[str, Field(pattern=r"^[0-9a-f]{16}$")] | None = None  # the subset of a `redo`

    def __hash__(self) -> int:
        return hash((self.name, self.model, self.prompt))  # pydantic's fails on a table

    @property
    def quoted(self) -> list[str]:
        """The captioners whose answers its prompts hold."""
        answers = [*quoted_answers(self.prompt), *quoted_answers(self.fallback_prompt)]
        return list(dict.fromkeys(name for name, _ in answers))

    @property
    def competes_in(self) -> str | None:
        """The variant whose final caption it may give."""
        if not self.output:
            return None
        return self.variant or (MAIN if self.schema is None else None)

    @property
    def verifies_itself(self) -> bool:
        return self.verify != "off" and self.verify_with is None

    @field_validator("name")
    @classmethod
    def _is_no_other_origin(cls, value: str) -> str:
        if value in ("edit", "source_text"):
            raise ValueError("final_captions.chosen_from gives it another meaning; choose another")
        return value

    @field_validator("endpoint")
    @classmethod
    def _is_a_base_url(cls, value: str | None) -> str | None:
        if value is None:
            return None
        url = urlsplit(value.strip())
        if "@" in value or url.query:
            raise ValueError("it is saved, so it must hold no key. Put that in $OPENAI_API_KEY")
        if url.scheme not in ("http", "https") or not url.hostname or url.port == 0:
            raise ValueError("give the server's base URL, such as http://localhost:8000/v1")
        path = url.path.rstrip("/").removesuffix("/chat/completions") or "/v1"
        return f"{url.scheme}://{url.netloc}{path}"

    @field_validator("extra_body", mode="before")
    @classmethod
    def _is_a_json_object(cls, value: object) -> object:
        if value is None:
            return None
        try:
            body = json.loads(value) if isinstance(value, str) else value
            json.dumps(body, allow_nan=False, ensure_ascii=False).encode()  # as it is sent
        except (ValueError, TypeError):
            body = None
        if not isinstance(body, dict):
            raise ValueError("""give a table or a JSON object, such as '{"top_k": 20}'""")
        if ours := sorted(body.keys() & {"messages", "model", "stream"}):
            raise ValueError(f"remove {ours[0]}, which is set for each request")
        return body or None

    @field_validator("api_key_env")
    @classmethod
    def _is_a_variables_name(cls, value: str) -> str:
        if not re.fullmatch(r"[A-Z_][A-Z0-9_]*", value):
            raise ValueError("give the name of an environment variable, in capitals, not the key")
        return value

    @field_validator("dtype", mode="before")
    @classmethod
    def _short_dtype_names(cls, value: object) -> object:
        return {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}.get(str(value), value)

    @field_validator("fallback_prompt")
    @classmethod
    def _needs_no_value(cls, value: str) -> str:
        if names := [name for name in placeholders(value) if not name.startswith("captions.")]:
            raise ValueError(f"it is used when a value is missing, so remove {{{min(names)}}}")
        return value

    @model_validator(mode="after")
    def _prompts_are_within_the_limit(self) -> Self:
        if (length := max(len(self.prompt), len(self.fallback_prompt))) > self.max_prompt_chars:
            raise ValueError(prompt_over_limit(length, self.max_prompt_chars))
        return self

    @model_validator(mode="after")
    def _the_reply_can_be_written(self) -> Self:
        opening = self.start_with or ""
        if self.schema is not None and (opening or self.banned_words):
            raise ValueError(
                f"a schema alone says what an answer holds, so remove start_with and banned_words "
                f"from {self.name}; a property's enum or pattern can do their work"
            )
        if self.banned_words and (word := whole_words(self.banned_words).search(folded(opening))):
            raise ValueError(f"start_with holds {word[0]!r}, which is in banned_words; remove one")
        if self.first_sentence and first_sentence(f"{opening} "):
            raise ValueError("start_with is a whole sentence, so remove it or first_sentence")
        return self

    @model_validator(mode="after")
    def _can_be_verified(self) -> Self:
        if self.verify != "off" and self.schema is not None:
            raise ValueError(f"only prose is verified, and {self.name} has a schema; remove verify")
        if self.verifies_itself and not self.image:
            raise ValueError(
                f"{self.name} does not see the picture, so name a model that does in verify_with"
            )
        if self.verify != "off" or self.verify_with is not None:
            verifier_of(self.name, self.verify_with, self)
        return self


class VerifierSettings(CaptionerSettings):
    """A model that is asked about claims, described as a captioner is."""


# Those of a captioner's keys that `verify_with` takes: they say how a model is run.
VERIFIER_KEYS = (
    *("model", "revision", "system_prompt", "max_new_tokens", "tiling", "pixel_budget"),
    *("max_crops", "quantize", "dtype", "engine", "batch_size", "loader_workers", "attention"),
    *("decode_on_device", "check", "endpoint", "extra_body", "api_key_env", "concurrency"),
    *("timeout", "max_retries"),
)
_ANSWER_TOKENS = 16  # some servers take no lower limit


def verifier_of(
    name: str, verify_with: str | dict[str, JsonValue] | None, own: CaptionerSettings | None
) -> VerifierSettings:
    """For the texts of `name`. Without `verify_with`, it is `own`'s model, run as that runs it."""
    keys: dict[str, Any]
    if verify_with is not None:
        keys = {"model": verify_with} if isinstance(verify_with, str) else verify_with
    elif own:
        keys = own.model_dump(include=set(VERIFIER_KEYS) - {"max_new_tokens"})
    else:
        raise ValueError(f"no captioner sees the picture, so give [{name}] a verify_with")
    if unknown := [key for key in keys if key not in VERIFIER_KEYS]:
        raise ValueError(f"verify_with takes no {unknown[0]}, only {', '.join(VERIFIER_KEYS)}")
    fixed = {"name": f"verify_{name}", "mode": "prompt", "max_new_tokens": _ANSWER_TOKENS}
    try:
        return VerifierSettings.model_validate(fixed | keys)
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, ("verify_with", *problem["loc"][:1])))
        raise ValueError(f"{where}: {problem['msg'].removeprefix('Value error, ')}") from None


class SourceText(Section):
    verify: Verify = "off"
    verify_with: Text | dict[str, JsonValue] | None = None  # None: the first captioner that sees


class Compute(Section):
    device: Device = "auto"
    workers: int = Field(default=0, ge=0, le=1024)  # 0: one per GPU, or one on the CPU
    max_attempts: int = Field(default=3, ge=1)
    retry_seconds: float = Field(default=2, ge=0)
    stall_seconds: float = Field(default=900, gt=0)
    shards_per_run: int = Field(default=200, ge=1)
    launcher: Literal["local", "slurm", "ray"] = "local"
    nodes: int = Field(default=0, ge=0)  # 0: all of Ray's, or one of Slurm's
    cpus_per_node: int | None = Field(default=None, ge=1)
    gpus_per_node: int | None = Field(default=None, ge=0)
    price_per_hour: float | None = Field(default=None, ge=0)  # of all the machines
    ray_address: Text = "auto"
    slurm: Sbatch = {}
    slurm_resize: Sbatch = {}  # over `slurm`, for the jobs that resize

    @field_validator("slurm", "slurm_resize")
    @classmethod
    def _are_options_of_one_job(cls, value: Sbatch) -> Sbatch:
        if ours := [key for key in value if re.fullmatch("nodes|ntasks.*|array|clusters", key)]:
            raise ValueError(
                f"each job is one task on one node of this cluster, so remove {ours[0]}; "
                "`nodes` under [compute] sets how many jobs there are"
            )
        if "signal" in value:
            raise ValueError("remove signal: ranks get SIGTERM 30 s before the time limit")
        if any(not str(option).isprintable() for option in value.values()):
            raise ValueError("each value is one line of a batch script, so remove its line breaks")
        return value

    @property
    def slurm_asks_for_gpus(self) -> bool:
        keys = [key for key in self.slurm if key.startswith("gpus")]
        return bool(keys) or "gpu" in str(self.slurm.get("gres", ""))

    def backoff(self, failures: int) -> float:
        """Seconds to wait after so many failures in a row."""
        return min(self.retry_seconds * 2 ** min(failures - 1, 20), 300) if failures else 0


class Schedule(Section):
    cron: Text | None = None
    timezone: Text = "UTC"
    watch: bool = False
    watch_seconds: int = Field(default=60, ge=1)
    settle_seconds: float = Field(default=60, ge=0)
    gather_seconds: float = Field(default=900, ge=0)
    refresh_seconds: float = Field(default=300, ge=0)  # 0: only at a run's end

    @field_validator("cron")
    @classmethod
    def _has_five_fields(cls, value: str | None) -> str | None:
        if value and len(value.split()) != 5 and not value.startswith("@"):
            raise ValueError('give the minute, hour, day, month and weekday, as in "0 2 * * *"')
        return value

    @field_validator("timezone")
    @classmethod
    def _is_a_zone(cls, value: str) -> str:
        try:
            zoneinfo.ZoneInfo(value)
        except (KeyError, ValueError, OSError):
            raise ValueError("give a time zone's name, such as Europe/Berlin") from None
        return value


class Checks(Section):
    max_rejected_rate: float = Field(default=0.05, ge=0, le=1)
    max_failed_rate: float = Field(default=0.01, ge=0, le=1)
    max_flagged_rate: float = Field(default=0.25, ge=0, le=1)
    min_mean_score: float = Field(default=0.07, ge=-1, le=1)
    stop_on_garbage: bool = True


class Score(Section):
    enabled: bool | None = None  # None: if a captioner is a local model
    model: Text = "google/siglip-base-patch16-224"
    revision: Text = "main"
    batch_size: int | None = Field(default=None, ge=1)


class Flags(Section):
    mismatch_below: float = Field(default=0.035, ge=-1, le=1)
    token_window: int = Field(default=77, ge=0)  # 0: any length
    duplicate_images: int = Field(default=10, ge=2)
    invented_below: float = Field(default=0.12, ge=0, le=1)  # a claim's support
    prune_below: float = Field(default=0.65, ge=0, le=1)


FLAGS = (
    *("empty", "truncated", "repetition", "refusal", "garbage"),
    *("mismatch", "prompt_echo", "duplicate", "too_long", "invented", "unverified"),
)
CLIPPED = "clipped"  # the flag of a final caption that `max_tokens` has cut within a sentence
PRUNED_AWAY = "pruned_away"  # that of one of which pruning leaves nothing
ROW_FLAGS = {"mismatch_below", "token_window", "invented_below"}  # the settings of flags.sql


class Final(Section):
    use_source_text: bool = False
    strip_openers: bool = True


class Variant(Section):
    prefix: str = ""
    suffix: str = ""
    replace: dict[Text, str] = {}
    max_tokens: int = Field(default=0, ge=0)  # 0: any length
    tokenizer: Text = "clip"
    flags: tuple[str, ...] | None = None  # those that disqualify a caption; None: all of `FLAGS`

    @property
    def disqualifying(self) -> frozenset[str]:
        listed = FLAGS if self.flags is None else self.flags
        return frozenset(("empty", "unverified", PRUNED_AWAY, *listed))

    def heeds_token_window(self, name: str) -> bool:
        """It limits `main`, and a variant that lists its flag, unless that has `max_tokens`."""
        return not self.max_tokens and (name == MAIN or "too_long" in (self.flags or ()))

    @field_validator("flags")
    @classmethod
    def _are_flags(cls, value: tuple[str, ...] | None) -> tuple[str, ...] | None:
        known = (*FLAGS, CLIPPED)
        if unknown := [name for name in value or () if name not in known]:
            raise ValueError(f"there is no flag {unknown[0]!r}; choose from {', '.join(known)}")
        return value


class Config(Section):
    recipe: Text | None = None  # whose blocks were written here, so that they are not written again
    store: Text = "store"
    shard_size: int = Field(default=2000, ge=1)
    sources: list[SourceSettings] = []
    select: Select = Select()
    resize: Resize = Resize()
    similarity: dict[Name, Text] = {}  # a phrase for each column `images.similarity_<name>`
    filter: Filter = Filter()
    captioners: list[CaptionerSettings] = []
    source_text: SourceText = SourceText()
    variants: dict[Name, Variant] = {}
    compute: Compute = Compute()
    schedule: Schedule = Schedule()
    checks: Checks = Checks()
    score: Score = Score()
    flags: Flags = Flags()
    final: Final = Final()

    @property
    def variant_names(self) -> list[str]:
        """`main`, and then those of the captioners."""
        return list(dict.fromkeys([MAIN, *filter(None, (c.competes_in for c in self.captioners))]))

    @property
    def verified(self) -> dict[str, CaptionerSettings | SourceText]:
        """Those whose texts are verified, by name: captioners, and then `source_text`."""
        named: dict[str, CaptionerSettings | SourceText] = {c.name: c for c in self.captioners}
        named[SOURCE_TEXT] = self.source_text
        return {name: each for name, each in named.items() if each.verify != "off"}

    @property
    def verifiers(self) -> dict[str, VerifierSettings]:
        """The model that is asked about each of `verified`."""
        seeing = next((each for each in self.captioners if each.image), None)
        return {
            name: verifier_of(
                name, each.verify_with, each if isinstance(each, CaptionerSettings) else seeing
            )
            for name, each in self.verified.items()
        }

    def rules_of(self, variant: str) -> Variant | None:
        """None for `main` without a table of its own, which takes captions as they are.

        Not if it prunes them: a reply that was cut off then loses its unfinished sentence too.
        """
        prunes = any(c.verify == "prune" and c.competes_in == MAIN for c in self.captioners)
        return self.variants.get(variant, None if variant == MAIN and not prunes else Variant())

    def counted_flags(self, captioner: CaptionerSettings) -> list[str]:
        """Those of its `flagged_rate`: all but those that are allowed, trimmed or pruned.

        Nor does `unverified` count, which says nothing of a caption's worth. A caption of which
        pruning leaves nothing counts whatever its flags.
        """
        spared = ("unverified", "invented") if captioner.verify == "prune" else ("unverified",)
        flags = [flag for flag in FLAGS if flag not in spared]
        if not (name := captioner.competes_in) or not (rules := self.rules_of(name)):
            return flags
        trimmed = ("truncated",) if rules.heeds_token_window(name) else ("truncated", "too_long")
        return [flag for flag in flags if flag in rules.disqualifying and flag not in trimmed]

    @model_validator(mode="after")
    def _names_are_unique(self) -> Self:
        for section in ("sources", "captioners"):
            for name, count in Counter(item.name for item in getattr(self, section)).items():
                if count > 1:
                    raise ValueError(f"{count} {section} are named {name!r}; rename all but one")
        if len({name.lower() for name in self.similarity}) < len(self.similarity):
            raise ValueError("two names under [similarity] differ only in case, which SQL ignores")
        return self

    @model_validator(mode="after")
    def _source_text_has_a_verifier(self) -> Self:
        _ = self.verifiers
        return self

    @model_validator(mode="after")
    def _variants_are_fed(self) -> Self:
        names = self.variant_names
        if any(name.lower() == "all" for name in (*names, *self.variants)):
            raise ValueError("rename the variant `all`, as `export --variant all` means every one")
        for name in self.variants:
            if name not in names:
                raise ValueError(
                    f'no captioner writes for [variants.{name}]. Give one `variant = "{name}"`, '
                    f"or remove the table; the captioners' variants are {', '.join(names)}"
                )
        for captioner in self.captioners:
            rules = self.variants.get(captioner.competes_in or "")
            if captioner.schema is not None and rules and rules.max_tokens:
                raise ValueError(
                    f"{captioner.name} writes JSON, which cannot be trimmed; remove max_tokens "
                    f"from [variants.{captioner.competes_in}], or give it another variant"
                )
        return self

    @model_validator(mode="after")
    def _sql_tells_names_apart(self) -> Self:
        """Variants name an export's columns, and captioners with a schema name tables."""
        with_schema = [each.name for each in self.captioners if each.schema is not None]
        for kind, names in (("variants", self.variant_names), ("captioners", with_schema)):
            first: dict[str, str] = {}
            for name in names:
                if (other := first.setdefault(name.lower(), name)) != name:
                    raise ValueError(
                        f"the {kind} {other} and {name} differ only in case; rename one"
                    )
        return self

    @model_validator(mode="after")
    def _prompts_quote_earlier_answers(self) -> Self:
        quoted = {captioner.name: captioner.quoted for captioner in self.captioners}
        for name, others in quoted.items():
            if unknown := [other for other in others if other not in quoted]:
                raise ValueError(
                    f"the prompt of {name} reads {{captions.{unknown[0]}}}, and there is no such "
                    f"captioner; name one of {', '.join(quoted)}"
                )
        try:
            graphlib.TopologicalSorter(quoted).prepare()
        except graphlib.CycleError as error:
            cycle = " -> ".join(error.args[1])
            raise ValueError(f"the prompts form a cycle, {cycle}; remove one link") from None
        return self
