"""Follows transformers' rules for making a model's weights out of a checkpoint's tensors.

A rule renames a key, or joins or splits tensors, as when separate experts become one stack.
"""

import copy
import functools
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from torch import Tensor
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)


class Conversion(NamedTuple):
    """Some of the checkpoint's tensors, and the model's weights that are made from them."""

    patterns: dict[str, str | None]  # by key, the converter's pattern that it matches
    converter: Any  # None for one tensor that is used as it is
    names: list[str]


class _WideModel:
    """The model as it was constructed. Converters ask it for parameters that dsops replaces."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self.get_parameter = dict(model.named_parameters(remove_duplicate=False)).__getitem__

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class Rules:
    """Make it while the model is still wide."""

    def __init__(self, model: Any, rules: Iterable[Any]) -> None:
        self.all = list(rules)
        self._renamings = [rule for rule in self.all if isinstance(rule, WeightRenaming)]
        self._converters = [rule for rule in self.all if isinstance(rule, WeightConverter)]
        self._model = _WideModel(model)
        self._model_keys = dict.fromkeys(model.state_dict(), True)

    def _translate(
        self, key: str, converters: list[Any], known: dict[str, bool]
    ) -> tuple[str, str | None]:
        prefix = self._model.base_model_prefix
        name, pattern = rename_source_key(key, self._renamings, converters, prefix, known)
        if name not in known and key in known:
            return key, None
        return name, pattern

    def rename(self, key: str, known: dict[str, bool]) -> str | None:
        """Which of the known names a key stands for, if its tensor is not joined or split."""
        name, _ = self._translate(key, [], known)
        return name if name in known else None

    def conversions(self, keys: Iterable[str]) -> dict[str, Conversion]:
        """By the name of each of the model's tensors that these keys provide."""
        converters = {
            pattern: converter
            for converter in self._converters
            for pattern in converter.source_patterns
        }
        conversions: dict[str, Conversion] = {}
        for key in sorted(keys, key=dot_natural_key):
            name, pattern = self._translate(key, self._converters, self._model_keys)
            if name not in self._model_keys:
                continue
            if name not in conversions:
                converter = None if pattern is None else converters[pattern]
                targets = [name] if converter is None else converter.target_patterns
                names = [name.replace(targets[0], target) for target in targets]
                conversions.update(dict.fromkeys(names, Conversion({}, converter, names)))
            conversions[name].patterns[key] = pattern
        return conversions

    def convert(self, conversion: Conversion, name: str, read: Callable[[str], Tensor]) -> Tensor:
        """One of the conversion's weights, from the tensors that `read` gives for its keys."""
        if conversion.converter is None:
            return read(next(iter(conversion.patterns)))
        converter, first_name = copy.deepcopy(conversion.converter), conversion.names[0]
        for key, pattern in conversion.patterns.items():
            converter.add_tensor(first_name, key, pattern, functools.partial(read, key))
        results = converter.convert(first_name, model=self._model, config=self._model.config)
        result = (results[0] if isinstance(results, tuple) else results)[name]  # a tuple in 5.0
        return result[0] if isinstance(result, list) else result  # type: ignore[no-any-return]
