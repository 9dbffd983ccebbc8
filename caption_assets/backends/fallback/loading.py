"""Loads a folder with transformers, which is to fetch nothing and to make up no weights."""

import contextlib
from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import torch
import transformers

from caption_assets.engine.kernels.config import KernelConfig
from caption_assets.errors import UsageError, describe
from caption_assets.models import catalog
from caption_assets.models.lora import open_lora
from caption_assets.models.quantized import EXPANDED, quant_method, require_method

LOCAL_ONLY = {"trust_remote_code": False, "local_files_only": True}
# What is kept of a checkpoint's generation_config.json. Other keys choose searches that
# transformers downloads as code, or that act by a batch's length and not by each row's.
_GENERATION_KEYS = (
    *("bos_token_id", "decoder_start_token_id", "forced_bos_token_id", "repetition_penalty"),
    *("no_repeat_ngram_size", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids"),
)


@contextlib.contextmanager
def explaining_failure(folder: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        raise UsageError(
            f"The model in {folder} needs a package: {describe(error)[:400]}"
        ) from None
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        reason, fix = describe(error)[:400], "Choose a model that it supports, or upgrade it."
        if "auto_map" in (Path(folder) / "config.json").read_text(errors="replace"):
            reason = reason if "trust_remote_code" not in str(error) else "it has code of its own"
            fix = "A model's own code is never run: choose a version converted for transformers."
        raise UsageError(
            f"transformers {transformers.__version__} cannot load {folder}: {reason}. {fix}"
        ) from None


def read_config(folder: str) -> Any:
    with explaining_failure(folder):
        config = transformers.AutoConfig.from_pretrained(folder, **LOCAL_ONLY)
        _auto_class(config)
    if config.model_type == "blip" and config.architectures != ["BlipForConditionalGeneration"]:
        raise UsageError(
            f"The BLIP model in {folder} is not one for captioning. "
            "Choose one such as Salesforce/blip-image-captioning-large."
        )
    config._attn_implementation = config._experts_implementation = None  # may name Hub kernels
    return config


def _auto_class(config: Any) -> Any:
    if type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return transformers.AutoModelForImageTextToText
    if type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
        return transformers.AutoModelForCausalLM
    raise ValueError(f"a {config.model_type} model writes no text about a picture or a prompt")


def require_quantizer(folder: str, *, packages: bool = True) -> str | None:
    """The method, if the weights are quantised. transformers would skip an unknown one."""
    if not (method := quant_method(catalog.read_config(Path(folder)))):
        return None
    from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING, get_hf_quantizer

    if method not in ("bitsandbytes", *AUTO_QUANTIZER_MAPPING):
        raise UsageError(
            f"The model in {folder} is quantised with {method}, which transformers cannot read. "
            "Choose another checkpoint, or serve this one and use --endpoint."
        )
    require_method(f"The model in {folder}", method, packages=packages)
    if packages and method not in EXPANDED:
        with explaining_failure(folder):
            try:
                get_hf_quantizer(read_config(folder), None, None, True, {})  # checks its needs
            except RuntimeError as error:  # such as a GPU
                raise ValueError(error) from None
    return method


def load_pretrained(folder: str, kernels: KernelConfig, warn: Callable[[str], None]) -> Any:
    """On the device, with the folder's LoRA adapter merged if it has one."""
    config, method = read_config(folder), require_quantizer(folder)
    options: dict[str, Any] = {"dtype": kernels.dtype, "use_kernels": False, **LOCAL_ONLY}
    if method:  # quantised layers are built where they run, and some cannot be moved
        options["device_map"] = {"": kernels.device}
    if method in EXPANDED:
        holder = config if getattr(config, "quantization_config", None) else config.text_config
        holder.quantization_config["dequantize"] = True
        warn(f"Its {method} weights are expanded at load, so they save no memory.")

    def load(attention: str | None) -> tuple[Any, dict[str, Any]]:
        return _auto_class(config).from_pretrained(
            folder,
            config=config,
            attn_implementation=attention,
            output_loading_info=True,
            ignore_mismatched_sizes=True,  # so that they are reported, and refused below
            **options,
        )

    with explaining_failure(folder):
        try:
            model, report = load("flash_attention_2" if _has_flash_attention(kernels) else None)
        except ValueError:
            if not _has_flash_attention(kernels):
                raise
            model, report = load(None)  # not every architecture has flash attention
    _require_all_loaded(folder, report, warn)
    _merge_lora(Path(folder), model)
    kept = {key: getattr(model.generation_config, key, None) for key in _GENERATION_KEYS}
    model.generation_config = transformers.GenerationConfig(**kept)
    return (model if method else model.to(kernels.device)).eval()


def _has_flash_attention(kernels: KernelConfig) -> bool:
    """The installed package. Asked for it without that, transformers looks on the Hub."""
    return (
        kernels.device.type == "cuda"
        and kernels.dtype != torch.float32
        and torch.cuda.get_device_capability(kernels.device) >= (8, 0)
        and transformers.utils.is_flash_attn_2_available()
    )


def _require_all_loaded(folder: str, report: dict[str, Any], warn: Callable[[str], None]) -> None:
    """transformers fills a weight that it does not find with random numbers."""
    if lacking := sorted({*report["missing_keys"], *(k[0] for k in report["mismatched_keys"])}):
        more = f" and {len(lacking) - 1:,} more" if lacking[1:] else ""
        raise UsageError(
            f"The model in {folder} lacks the tensor {lacking[0]}{more} in the shape that "
            "transformers expects. Download it again, or choose a version converted for it."
        )
    if unused := sorted(report["unexpected_keys"]):
        warn(f"transformers leaves {len(unused):,} of its tensors unused, such as {unused[0]}.")


@torch.no_grad()
def _merge_lora(folder: Path, model: Any) -> None:
    weights = dict(model.named_parameters(remove_duplicate=False))
    uses = Counter(map(id, weights.values()))
    tied = [name for name, weight in weights.items() if uses[id(weight)] > 1]
    if lora := open_lora(folder, weights, tied):
        for name in lora.targets:
            weights[name].copy_(lora.merge(name, weights[name]))
