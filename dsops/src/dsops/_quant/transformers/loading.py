"""`load_quantized`, which decides how a checkpoint is loaded."""

import copy
import functools
import os
from collections.abc import Collection
from typing import Any

from dsops._quant.scheme import Scheme
from dsops._quant.state_dict import LAYOUT_SUFFIX
from dsops._quant.transformers.registration import import_transformers
from dsops._quant.transformers.saving import METHOD

# Reading the config uses up these options, which the weights need as well.
_FILE_OPTIONS = (
    *("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder"),
    *("token", "trust_remote_code", "code_revision"),
)
_DTYPE_OPTIONS = ("dtype", "torch_dtype")
_UNSUPPORTED_OPTIONS = ("quantization_config", "state_dict", "gguf_file", "calibration")


class _Default(str):
    """Tells the default format from the same one that was asked for."""


def _read_config(
    name: Any, model_class: Any, options: dict[str, Any]
) -> tuple[Any, dict[str, Any]]:
    """Gives a config that may be changed, and the options that remain for from_pretrained."""
    transformers = import_transformers("load_quantized")
    options = dict(options)
    config = options.pop("config", None) or name
    if isinstance(config, transformers.PreTrainedConfig):
        return copy.deepcopy(config), options
    dtypes = {key: options.pop(key) for key in _DTYPE_OPTIONS if key in options}
    config_class = getattr(model_class, "config_class", None) or transformers.AutoConfig
    config, unused = config_class.from_pretrained(config, return_unused_kwargs=True, **options)
    unused.pop("name_or_path", None)
    return config, unused | dtypes | {key: options[key] for key in _FILE_OPTIONS if key in options}


def _pop_quantization_config(config: Any) -> dict[str, Any] | None:
    outer = vars(config).pop("quantization_config", None)
    inner = vars(config.get_text_config(decoder=True)).pop("quantization_config", None)
    stored = outer or inner
    if not stored or isinstance(stored, dict):
        return stored or None
    return stored.to_dict()  # type: ignore[no-any-return]


def _refuse_options(given: list[str], quantizer: str) -> None:
    if given:
        raise ValueError(
            f"the checkpoint is already quantized, by {quantizer}, so leave out {', '.join(given)}"
        )


def _loader_by_keys(options: Any, given: list[str], model: Any, checkpoint: Any, rules: Any) -> Any:
    """For a checkpoint whose config names no quantizer."""
    from dsops._quant.transformers.own_loader import OwnLoader
    from dsops._quant.transformers.wide_loader import WideLoader

    for key in checkpoint:
        if key.endswith(LAYOUT_SUFFIX):
            _refuse_options(given, METHOD)
            return OwnLoader(model, checkpoint, rules)
        if key.endswith((".qweight", ".weight_packed")):
            raise ValueError(
                f"the checkpoint has the quantized weight {key!r}, and the config of "
                f"{type(model).__name__} has no quantization_config that says how to read it"
            )
    return WideLoader(options, model, checkpoint, rules)


def load_quantized(
    name_or_folder: str | os.PathLike[str],
    format: str = _Default("int4"),
    group_size: int | None = None,
    symmetric: bool = True,
    *,
    search: bool | None = None,
    skip: Collection[str] | None = None,
    model_class: Any = None,
    progress: bool = True,
    **from_pretrained_options: Any,
) -> Any:
    """Loads a transformers model with quantized weights, and never holds the wide model in memory.

    A wide checkpoint is quantized as by `quantize_model`, whose options these are. One that dsops,
    compressed-tensors, GPTQ or AWQ quantized keeps its values, and takes none of those options.
    `model_class` is AutoModelForCausalLM by default.
    """
    transformers = import_transformers("load_quantized")
    from dsops._quant.transformers.packed.loader import PackedLoader, format_of
    from dsops._quant.transformers.quantizer import config_with
    from dsops._quant.transformers.wide_loader import Options

    for option in _UNSUPPORTED_OPTIONS:
        if option in from_pretrained_options:
            raise TypeError(
                f"load_quantized takes no {option}. Use from_pretrained and dsops.quantize_model."
            )
    is_given = {
        "format": not isinstance(format, _Default),
        "group_size": group_size is not None,
        "symmetric": not symmetric,
        "search": search is not None,
        "skip": skip is not None,
    }
    given = [option for option in is_given if is_given[option]]
    scheme = Scheme.from_options(str(format), group_size, symmetric, search)
    model_class = model_class or transformers.AutoModelForCausalLM
    config, options = _read_config(name_or_folder, model_class, from_pretrained_options)

    stored = _pop_quantization_config(config)
    if stored is None:
        wide_options = Options(scheme, skip, group_size is None, progress)
        make_loader = functools.partial(_loader_by_keys, wide_options, given)
        options["quantization_config"] = config_with(make_loader)
    elif METHOD in stored:
        _refuse_options(given, METHOD)
        config.quantization_config = stored
    else:
        packed_format = format_of(stored)
        _refuse_options(given, packed_format.title)
        options["quantization_config"] = config_with(functools.partial(PackedLoader, packed_format))
    return model_class.from_pretrained(name_or_folder, config=config, **options)
