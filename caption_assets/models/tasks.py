"""What a prompt means to the models that have no chat template. Imports no torch."""

import re
from dataclasses import dataclass

from caption_assets.config.schema import DEFAULT_PROMPT, CaptionerSettings
from caption_assets.errors import UsageError


@dataclass(frozen=True)
class TaskModel:
    name: str
    caption_task: str  # stands in for the default prompt
    accepts: str  # a pattern for its prompts
    advice: str
    takes_an_opening: bool = False  # whether `start_with` can begin its reply

    def task(self, prompt: str) -> str:
        """These models answer an instruction with nonsense, so one raises `ValueError`."""
        if prompt == DEFAULT_PROMPT:
            return self.caption_task
        if not re.fullmatch(self.accepts, prompt := prompt.strip(), re.DOTALL):
            raise ValueError(f"{self.name} cannot follow the prompt {prompt[:80]!r}. {self.advice}")
        return prompt

    def require_settings(self, settings: CaptionerSettings) -> None:
        if settings.system_prompt:
            raise UsageError(f'{self.name} takes no system prompt. Give --system-prompt "".')
        if not settings.image:
            raise UsageError(f"{self.name} needs a picture. Remove image = false.")
        if settings.schema is not None:
            raise UsageError(f"{self.name} cannot answer in JSON. Give the schema to a chat model.")
        if settings.start_with and not self.takes_an_opening:
            raise UsageError(f"{self.name} takes no start_with. Remove it. {self.advice}.")
        try:
            if not settings.prompt.startswith("{"):  # else each image's own text decides
                self.task(settings.prompt)
        except ValueError as error:
            raise UsageError(f"{error}.") from None


# By the `model_type` in config.json.
TASK_MODELS = {
    "florence2": TaskModel(
        "Florence-2",
        "<CAPTION>",
        r"<\w+>.*",
        "Give a task token: <CAPTION>, <DETAILED_CAPTION> or <MORE_DETAILED_CAPTION>",
    ),
    "blip": TaskModel(
        "BLIP",
        "",
        r".*[^.?!]",
        "It only continues a caption's opening words, such as 'a photo of'. Give those, or no "
        "prompt",
    ),
    "paligemma": TaskModel("PaliGemma", "caption en", r".*", "", takes_an_opening=True),
}
