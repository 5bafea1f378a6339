"""Sees each call that a program makes of a model, and keeps those calls short.

Generation stops after a few tokens. A model that has had its time is not run again: its last answer
is given once more, in the new batch's shape. So a test set keeps its length, and costs little.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch

from pytest_hftrain.compat import pytorch
from pytest_hftrain.sandbox.isolation import side_effects
from pytest_hftrain.util.patches import Patches
from pytest_hftrain.util.shortcuts import Repeats, stopping_after

_NEW_TOKENS = 6
_SECONDS_FOR_A_MODEL = 2
_GENERATORS = (
    "transformers.generation.utils:GenerationMixin",
    "peft.peft_model:PeftModelForCausalLM",
    "peft.peft_model:PeftModelForSeq2SeqLM",
)
Inputs = dict[str, Any]
Listener = Callable[[Any, Inputs, bool], None]
"""Is given a model, its inputs by name, and whether it is to generate."""


class ModelCalls:
    def __init__(self, note: Callable[[str], None]) -> None:
        self._note = note
        self.is_off = False
        """Whether calls are left alone: those inside a model, and those that are our own."""
        self._repeats = Repeats(_SECONDS_FOR_A_MODEL, self._note_repeat)
        self.listener: Listener = lambda model, inputs, generates: None
        self.has_generated = self.has_repeated = self.follows_a_loop = False

    def install(self, patches: Patches) -> None:
        patches.callback(self._repeats.forget)
        patches.around(torch.nn.Module, "__call__", functools.partial(self._call, False))
        patches.at(f"{_GENERATORS[0]}.generate", self._shorten)
        for owner in _GENERATORS:
            patches.at(f"{owner}.generate", functools.partial(self._call, True))

    def _note_repeat(self) -> None:
        self._note("after training, a model's answers to later batches are repeats")
        self.has_repeated = True

    def _shorten(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        self._note(f"after training, generation stops at {_NEW_TOKENS} tokens")
        self.has_generated = True
        return original(*args, **stopping_after(_NEW_TOKENS, kwargs))

    def _call(
        self, generates: bool, original: Callable[..., Any], model: Any, /, *args: Any, **kw: Any
    ) -> Any:
        if self.is_off or pytorch.is_tracing():
            return original(model, *args, **kw)
        self.is_off = True
        try:
            inputs = {getattr(model, "main_input_name", "input_ids"): args[0]} if args else {}
            inputs |= kw | ({"attention_mask": args[1]} if len(args) > 1 and not generates else {})
            self.listener(model, inputs, generates)
            run = functools.partial(original, model, *args, **kw)
            may_learn = self.follows_a_loop or not side_effects.are_stopped()
            learns = may_learn and torch.is_grad_enabled() and not generates
            has_state = any(kw.get(name) is not None for name in ("past_key_values", "streamer"))
            if learns or has_state:
                return run()
            key = id(model), generates, model.training, *inputs
            return self._repeats.call(key, run, inputs, generates)
        finally:
            self.is_off = False
