"""The flags that several commands share, and their groups in `--help`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

# The headings in the help of `run`, `prepare` and `ui`, each with its parameters in order. The
# first fits on one screen, and also gets the flags that are not named here.
HELP_GROUPS = {
    "Common options": "recipe models prompt max_new_tokens limit labels size endpoint "
    "project as_json",
    "Reading sources": "format image_column label_column text_column image_root annotations "
    "layout encoding subset split revision allow_removals",
    "Choosing and resizing images": "stratify by_container sample_seed crop min_side max_aspect "
    "filter similarity score",
    "Generating captions": "captioner trigger system_prompt image first_sentence stop_loops "
    "start_with banned_words schema where variant temperature top_p seed repetition_penalty",
    "Verifying captions": "verify verify_with",
    "Model families": "tiling pixel_budget mode max_crops",
    "Local models": "dtype quantize engine batch_size loader_workers decode_on_device check",
    "Served models": "extra_body api_key_env concurrency timeout",
    "Machines": "device workers launcher nodes shard_size",
}


def keywords(arguments: dict[str, Any]) -> dict[str, Any]:
    """A command's arguments, without the two that its method of `CaptionProject` does not take."""
    return {key: value for key, value in arguments.items() if key not in ("project", "as_json")}


ProjectFolder = Annotated[
    Path | None,
    Option(
        "--project",
        metavar="DIR",
        help="Default: $CAPTION_ASSETS_PROJECT, else ./captions.",
    ),
]
_SOURCE = (
    "A folder; tar, zip, Parquet or TFRecord files; a CSV, JSON Lines or COCO file; or a Hugging "
    "Face dataset. May be an fsspec URL, a glob or a range such as '{000..099}.tar'."
)
Source = Annotated[str | None, Argument(metavar="[SOURCE]", help=_SOURCE, show_default=False)]
Sources = Annotated[list[str] | None, Argument(metavar="SOURCE", help=_SOURCE, show_default=False)]
Format = Annotated[
    Literal["auto", "folder", "containers", "manifest"] | None,
    Option(help="What to read in the source, if it holds several kinds of file."),
]
ImageColumn = Annotated[str | None, Option(metavar="NAME", help="Holds the images or their paths.")]
LabelColumn = Annotated[str | None, Option(metavar="NAME", help="Holds the label; or none.")]
TextColumn = Annotated[str | None, Option(metavar="NAME", help="Holds the source text; or none.")]
ImageRoot = Annotated[str | None, Option(metavar="DIR", help="Where a manifest's paths start.")]
Annotations = Annotated[
    str | None,
    Option(metavar="PATH", help='A list of captions or labels, or a folder of .txt; "" drops it.'),
]
Layout = Annotated[
    Literal["auto", "plain"] | None,
    Option(help="auto knows splits, masks, boxes and caption lists; plain knows none."),
]
Encoding = Annotated[
    str | None, Option(metavar="NAME", help='Of the text files, such as gbk; "" detects it.')
]
Subset = Annotated[
    str | None, Option("--subset", "--config", metavar="NAME", help="A Hub dataset's config.")
]
Split = Annotated[str | None, Option(metavar="NAME", help="A Hugging Face dataset's split.")]
Revision = Annotated[str | None, Option(metavar="REV", help="A Hub dataset's branch or commit.")]
Limit = Annotated[int | None, Option(metavar="N", help="Take a seeded sample of N; 0 takes all.")]
Stratify = Annotated[
    bool | None, Option("--stratify/--no-stratify", help="Sample the labels evenly.")
]
ByContainer = Annotated[
    bool | None,
    Option("--by-container/--no-by-container", help="Sample from a few remote containers, or all."),
]
SampleSeed = Annotated[int | None, Option(metavar="N", help="Seeds the sample.")]
MinSide = Annotated[int | None, Option(metavar="N", help="Reject images with a shorter side.")]
MaxAspect = Annotated[
    float | None, Option(metavar="X", help="Reject images this many times longer than wide.")
]
Labels = Annotated[
    str | None, Option(metavar="FILE", help='Names for the labels; "" drops the file.')
]
Size = Annotated[
    int | None, Option(metavar="N", help="The longest side at most; with --crop, the square's.")
]
Crop = Annotated[bool | None, Option("--crop/--no-crop", help="Keep only the centre square.")]
ShardSize = Annotated[int | None, Option(metavar="N", help="Images in each new shard.")]
AllowRemovals = Annotated[
    bool,
    Option(
        "--allow-removals/--no-allow-removals",
        help="Go on although more than half of a source's images are gone.",
        show_default=False,
    ),
]
Models = Annotated[
    list[str] | None,
    Option(
        "--model",
        metavar="MODEL",
        help="A preset, such as smolvlm2-256m, qwen3-vl-2b or joycaption; a Hub id, folder or "
        "served name. Repeatable; replaces the project's list, or a recipe's model.",
    ),
]
Prompt = Annotated[
    str | None, Option(metavar="TEXT", help="May use {label}, {source_text}, {captions.NAME}.")
]
Recipe = Annotated[
    str | None, Option(metavar="NAME", help="text-to-image, lora or alt-text: blocks to edit.")
]
Trigger = Annotated[
    str | None, Option(metavar="WORD", help="Starts each final caption, as lora needs.")
]
Captioners = Annotated[
    list[str] | None,
    Option(metavar="NAME", help="The one that --model, --prompt and the like are for. Repeatable."),
]
Filter = Annotated[
    str | None,
    Option(metavar="SQL", help='Caption only where it holds, as "sharpness > 20"; "" drops it.'),
]
Similarity = Annotated[
    list[str] | None,
    Option(metavar="NAME=PHRASE", help="Adds the column similarity_NAME. Repeatable."),
]
Where = Annotated[
    str | None,
    Option(metavar="SQL", help='One captioner\'s images, by earlier answers too; "" drops it.'),
]
Variant = Annotated[
    str | None, Option(metavar="NAME", help="The final caption that it gives. Default: main.")
]
Schema = Annotated[
    str | None,
    Option(metavar="FILE", help='The reply is JSON of this schema, or of its text; "" drops it.'),
]
StartWith = Annotated[
    str | None, Option(metavar="TEXT", help='The reply\'s forced opening; "" drops it.')
]
BannedWords = Annotated[
    str | None, Option(metavar="A,B", help='Words that the reply cannot hold; "" drops them.')
]
Verify = Annotated[
    Literal["off", "flag", "prune"] | None,
    Option(help="Ask about each thing that a caption names; prune drops doubted sentences."),
]
VerifyWith = Annotated[
    str | None,
    Option(metavar="MODEL", help='The model to ask, or its keys as JSON; "" is the captioner.'),
]
SystemPrompt = Annotated[
    str | None, Option(metavar="TEXT", help='The system turn, sent as it is; "" drops it.')
]
MaxNewTokens = Annotated[int | None, Option(metavar="N", help="The longest caption, in tokens.")]
FirstSentence = Annotated[
    bool | None,
    Option("--first-sentence/--no-first-sentence", help="Stop at the first sentence's end."),
]
StopLoops = Annotated[
    bool | None,
    Option("--stop-loops/--no-stop-loops", help="Cut off a reply that has begun to repeat itself."),
]
ShowImage = Annotated[
    bool | None, Option("--image/--no-image", help="Send the image, or only the prompt.")
]
Tiling = Annotated[
    bool | None,
    Option("--tiling/--no-tiling", help="SmolVLM2: enlarged tiles too; up to 17x the work."),
]
PixelBudget = Annotated[int | None, Option(metavar="N", help="Qwen: the most pixels of an image.")]
Mode = Annotated[
    Literal["auto", "short", "normal", "long", "prompt"] | None,
    Option(help="Moondream2: a caption length, which ignores the prompt, or the prompt."),
]
MaxCrops = Annotated[
    int | None, Option(metavar="N", help="Moondream2: the most crops of a large image.")
]
Temperature = Annotated[float | None, Option(metavar="X", help="Above 0, sample; 0 is greedy.")]
TopP = Annotated[float | None, Option(metavar="X", help="Sample from this top probability mass.")]
Seed = Annotated[int | None, Option(metavar="N", help="Seeds each image's sampling.")]
RepetitionPenalty = Annotated[
    float | None, Option(metavar="X", help="1 is none. Default: the checkpoint's.")
]
Quantize = Annotated[
    Literal["none", "int8", "fp8"] | None, Option(help="int8 is for CPUs, and fp8 for newer GPUs.")
]
Dtype = Annotated[str | None, Option(metavar="TYPE", help="auto, float32, bfloat16 or float16.")]
Engine = Annotated[
    Literal["auto", "native", "transformers"] | None,
    Option(help="auto is native for the models that it runs."),
]
BatchSize = Annotated[int | None, Option(metavar="N", help="Images in flight in each worker.")]
LoaderWorkers = Annotated[
    int | None, Option(metavar="N", help="Threads in each worker that prepare images.")
]
DecodeOnDevice = Annotated[
    bool | None,
    Option("--decode-on-device/--no-decode-on-device", help="Decode and resize JPEGs on the GPU."),
]
Check = Annotated[
    bool | None,
    Option("--check/--no-check", help="A local model must first describe a test picture."),
]
Endpoint = Annotated[
    str | None,
    Option(metavar="URL", help='An OpenAI-compatible URL ending in /v1; "" drops it.'),
]
ExtraBody = Annotated[
    str | None, Option(metavar="JSON", help='An object to merge into each request; "" drops it.')
]
ApiKeyEnv = Annotated[
    str | None, Option(metavar="NAME", help="The variable with its key. Default: OPENAI_API_KEY.")
]
Concurrency = Annotated[int | None, Option(metavar="N", help="Requests to it in flight.")]
Timeout = Annotated[float | None, Option(metavar="SECONDS", help="For each request.")]
Workers = Annotated[
    int | None, Option(metavar="N", help="torchrun ranks; 0 is one per GPU, or one on the CPU.")
]
Device = Annotated[Literal["auto", "cuda", "mps", "cpu"] | None, Option(help="Where models run.")]
Json = Annotated[
    bool, Option("--json/--no-json", help="Print the result as one JSON value.", show_default=False)
]
Launcher = Annotated[
    Literal["local", "slurm", "ray"] | None, Option(help="Where resizing and captioning run.")
]
Nodes = Annotated[
    int | None, Option(metavar="N", help="Of the cluster. 0 is all of Ray's, or one of Slurm's.")
]
Score = Annotated[
    bool | None,
    Option("--score/--no-score", help="Score with SigLIP. Default: with local models."),
]
