"""Which captioners a flag is meant for, in a project whose captioners have different jobs."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator, Sequence

from caption_assets.config.edit import RUNNING_KEYS, VERIFY_KEYS
from caption_assets.config.overrides import REMOVE, Overrides, Values
from caption_assets.config.schema import MAIN, CaptionerSettings, Config
from caption_assets.errors import UsageError, WhichCaptioner

# One value of these cannot suit captioners with different jobs, even if they agree in it today.
_ROLE_KEYS = ("prompt", "schema", "start_with", "where", "variant", "output")


def which(question: str, captioners: Iterable[CaptionerSettings]) -> WhichCaptioner:
    """The error that lists them, each with the start of its prompt."""
    prompts = {c.name: " ".join(c.prompt.split()) for c in captioners}
    starts = {name: text if len(text) <= 60 else f"{text[:59]}…" for name, text in prompts.items()}
    return WhichCaptioner(question, starts)


def without_redos(config: Config) -> list[CaptionerSettings]:
    return [captioner for captioner in config.captioners if not captioner.only]


def jobs_differ(captioners: Sequence[CaptionerSettings]) -> bool:
    jobs = [(c.prompt, c.competes_in, c.schema, c.where) for c in captioners]
    return any(job != jobs[0] for job in jobs)


def has_roles(config: Config) -> bool:
    """Whether its captioners do more than compete, each by itself, for one final caption."""
    captioners = without_redos(config)
    return jobs_differ(captioners) and (
        config.recipe is not None
        or any(c.competes_in != MAIN or c.schema or c.where or c.quoted for c in captioners)
    )


def named(config: Config, names: Iterable[str]) -> list[CaptionerSettings]:
    known = {captioner.name: captioner for captioner in config.captioners}
    for name in names:
        if name not in known:
            raise UsageError(
                f"There is no captioner {name!r}. The project has {', '.join(known) or 'none'}."
            )
    return [known[name] for name in dict.fromkeys(names)]


def swaps_model(config: Config, flags: Overrides) -> bool:
    """Whether `--model` gives the captioners another model, in place of replacing them."""
    if not (captioners := without_redos(config)):
        return False
    if flags.captioner or config.recipe or has_roles(config):
        return True
    one_for_one = len({c.model for c in captioners}) == 1 and len(flags.models) <= 1
    says_what_stays = flags.named_captioners or "prompt" in flags.section("captioners")
    return jobs_differ(captioners) and one_for_one and not says_what_stays


def model_users(config: Config, flags: Overrides) -> list[CaptionerSettings]:
    """Those that `--model` is for: the named ones, or all that use a vision captioner's model."""
    if flags.captioner:
        return named(config, flags.captioner)
    captioners = without_redos(config)
    vision = {captioner.model for captioner in captioners if captioner.image}
    return [c for c in captioners if c.model in vision] or captioners


def assign(config: Config, flags: Overrides, identify: Callable[[str], str]) -> Overrides:
    """Turns flags for all captioners into settings of those that they are meant for.

    Raises `WhichCaptioner` if one would overwrite what tells the captioners apart.
    """
    for_all, own = dict(flags.section("captioners")), dict[str, Values]()
    if swaps := swaps_model(config, flags):
        own = _swapped(config, flags, for_all.pop("endpoint", None), identify)
    if flags.captioner:
        own = {c.name: {**for_all, **own.get(c.name, {})} for c in named(config, flags.captioner)}
        for_all = {}
    for key in for_all.keys() - {*RUNNING_KEYS, *VERIFY_KEYS}:
        _require_shared(key, _reached(config, flags, key, None if swaps else identify))
    explicit = flags.named_captioners
    merged = {n: {**own.get(n, {}), **v} if v is not None else None for n, v in explicit.items()}
    return dataclasses.replace(
        flags,
        models=[] if swaps else flags.models,
        sections={**flags.sections, "captioners": for_all},
        named_captioners={**own, **merged},
    )


def _reached(
    config: Config, flags: Overrides, key: str, identify: Callable[[str], str] | None
) -> list[CaptionerSettings]:
    """The captioners that stay, and get no value of their own for the key from the call."""
    staying = set(map(identify, flags.models)) if identify else set()
    return [
        c
        for c in without_redos(config)
        if (values := flags.named_captioners.get(c.name, {})) is not None
        and key not in values
        and not (identify and staying and not values and identify(c.model) not in staying)
    ]


def _require_shared(key: str, captioners: list[CaptionerSettings]) -> None:
    if not jobs_differ(captioners):
        return
    if key in _ROLE_KEYS or any(getattr(c, key) != getattr(captioners[0], key) for c in captioners):
        raise which(f"Which captioner is --{key.replace('_', '-')} for?", captioners)


def _swapped(
    config: Config, flags: Overrides, endpoint: object, identify: Callable[[str], str]
) -> dict[str, Values]:
    """The new `model` and `endpoint` of each captioner that gets one."""
    if len(flags.models) > 1:
        raise UsageError(
            "Here --model chooses the model of captioners that stay, so give it once. For a second "
            "model, copy a [[captioners]] block in captions.toml."
        )
    if not flags.models and endpoint is None:
        return {}
    users = model_users(config, flags)
    if not flags.models:
        redos = [] if flags.captioner else [c for c in config.captioners if c.only]
        return {c.name: {"endpoint": endpoint} for c in [*users, *redos] if c.endpoint}
    [model], used = flags.models, {identify(c.model) for c in users}
    if len(used) > 1 and not flags.captioner:
        if flags.recipe and identify(model) in used:  # the first command again, after an edit
            return {}
        raise which("They have different models. Which captioner is --model for?", users)
    swapped: dict[str, Values] = {}
    for captioner in users:
        if identify(captioner.model) != identify(model):
            swapped[captioner.name] = {"model": model, "endpoint": endpoint or REMOVE}
        elif endpoint is not None:
            swapped[captioner.name] = {"endpoint": endpoint}
    return swapped


def redone(config: Config, name: str | None, variant: str | None) -> CaptionerSettings:
    """The captioner whose job a redo takes over for some images."""
    competing = [captioner for captioner in without_redos(config) if captioner.competes_in]
    if name is not None:
        [base] = named(config, [name])
        if competing and not base.competes_in:
            raise UsageError(
                f"{name} gives no final caption, and what reads its answers would not read a "
                f"redo's. Change {name} itself, or redo {' or '.join(c.name for c in competing)}."
            )
        if variant not in (None, base.competes_in):
            raise UsageError(f"{name} is not of the variant {variant}. Leave one of the two out.")
        return base
    if variant is not None:
        variants = ", ".join(dict.fromkeys(str(c.competes_in) for c in competing)) or "none"
        if not (competing := [c for c in competing if c.competes_in == variant]):
            raise UsageError(f"No captioner is of the variant {variant!r}. There are {variants}.")
    if has_roles(config) and jobs_differ(competing):
        raise which("Which captioner's images are to be redone?", competing)
    return (competing or config.captioners)[0]


def verify_gaps(config: Config) -> Iterator[str]:
    """A sentence for each captioner on which `--verify` does less than its user may expect."""
    for each in config.captioners:
        rules = config.variants.get(each.competes_in or "")
        if each.verify == "off" and not each.image and each.schema is None:
            yield f"{each.name} sees no picture, so it is verified only with --verify-with."
        elif each.verify == "flag" and rules and "invented" not in rules.disqualifying:
            yield (
                f"The invented captions of {each.name} are flagged and still used. To leave them "
                f"out, add invented to `flags` under [variants.{each.competes_in}]."
            )
