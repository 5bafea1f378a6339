"""Finds the models that a program has left, and loads each as its user would."""

import contextlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers

from pytest_hftrain.compat import huggingface
from pytest_hftrain.core.finding import Frame, Raised
from pytest_hftrain.probes.checkpoint import reloading
from pytest_hftrain.probes.export import trained, weights
from pytest_hftrain.probes.export.trained import Encoding, Trained
from pytest_hftrain.probes.export.weights import Match, Weights
from pytest_hftrain.rehearsal import watch_calls
from pytest_hftrain.sandbox.isolation.files import unrouted
from pytest_hftrain.sandbox.recorders.saves import Save
from pytest_hftrain.setup.under_test import Setup
from pytest_hftrain.step.comparing import difference
from pytest_hftrain.util.seeds import seeded

MOST_LOADED = 8
_WEIGHT_FILES = re.compile(r"(adapter_|pytorch_)?model.*\.(safetensors|bin)")
_TOKENIZER_FILES = re.compile(r"tokenizer\.json|.*vocab.*\.(json|txt)|.*\.(model|spm|tiktoken)")
_SAME_WEIGHTS = 1e-4
# A config has them for the record, or for generation alone.
_IDLE_KEYS = re.compile(r"^_|_token_id$|dtype|version|architectures|use_cache|label|quantization")


@dataclass(frozen=True)
class Seen:
    """A model as it was when it was saved."""

    weights: Weights
    trainings: int
    """How many had ended by then."""
    is_reloaded: bool
    """Whether it came from another load than the model that was trained."""


@dataclass
class Export:
    """A folder or a file of weights, and what came of loading it."""

    path: Path
    name: str
    save: Save | None
    """The call that wrote it; None for a copy."""
    is_pushed: bool = False
    files: list[str] = field(default_factory=list)
    trained: Trained | None = None
    """The training that it belongs to; None for some other model."""
    saved: Match | None = None
    """How the object that was saved stood to that training."""
    loaded: Match | None = None
    way: str = ""
    raised: Raised | None = None
    base: str = ""
    """The model that an adapter names as its base."""
    unloaded: list[str] = field(default_factory=list)
    unused: list[str] = field(default_factory=list)
    outputs_differ: float | None = None
    config: Mapping[str, Any] = field(default_factory=dict)
    changed_keys: list[str] = field(default_factory=list)
    stop_ids: set[int] | None = None
    encoding: Encoding | Raised | None = None
    processing: Mapping[str, Any] | None = None

    @property
    def at(self) -> tuple[Frame, ...]:
        return self.save.at if self.save else ()

    @property
    def is_adapter(self) -> bool:
        is_whole = "config.json" in self.files and not all(
            file.startswith("adapter_") for file in filter(_WEIGHT_FILES.fullmatch, self.files)
        )
        return "adapter_config.json" in self.files and not is_whole

    @property
    def weight_file(self) -> str:
        return next(filter(_WEIGHT_FILES.fullmatch, self.files), self.path.name)

    @property
    def match(self) -> Match:
        return self.loaded or self.saved or Match()

    @property
    def holds_training(self) -> bool:
        return bool(self.match.trained) and not self.match.lost and not self.raised


def original(setup: Setup, path: str | Path) -> Path:
    """Return a path as it would be without the sandbox."""
    return Path(setup.sandbox.containment.files.mirror.original(os.path.abspath(path)))


def files_since(setup: Setup, began: float) -> list[Path]:
    """Return the files that the program has written since then, or would have pushed."""
    roots = (setup.sandbox.containment.files.mirror.root, setup.sandbox.saves.hub)
    with unrouted():
        files = [
            Path(top, name) for root in roots for top, _, names in os.walk(root) for name in names
        ]
        return [file for file in files if not file.is_symlink() and file.stat().st_mtime >= began]


def is_checkpoint(folder: Path) -> bool:
    return bool(re.search(r"(^|/)checkpoint-\d+(/|$)", folder.as_posix()))


def find(setup: Setup, written: list[Path]) -> list[Export]:
    """Return what is left of the program's saves, oldest first. Checkpoints are left out."""
    sandbox, found = setup.sandbox, {}
    folders = [file.parent for file in written if _WEIGHT_FILES.fullmatch(file.name)]
    calls = [save for save in sandbox.saves.calls if not sandbox.stand_ins.owns(save.path)]
    for path in dict.fromkeys([*(save.path for save in calls), *folders]):
        place = original(setup, path)
        is_pushed = path.is_relative_to(sandbox.saves.hub)
        is_automatic = not is_pushed and not setup.is_loop
        if place in found or not path.exists() or (is_checkpoint(path) and is_automatic):
            continue
        own = (save for save in reversed(calls) if original(setup, save.path) == place)
        name = sandbox.as_users(str(path))
        if is_pushed:
            name = "the pushed " + path.relative_to(sandbox.saves.hub).as_posix().replace("--", "/")
        files = sorted(os.listdir(path)) if path.is_dir() else []
        found[place] = Export(path, name, next(own, None), is_pushed, files)
    return [one for one in found.values() if one.path.is_file() or _is_model(one)]


def _is_model(export: Export) -> bool:
    has_config = not {"config.json", "adapter_config.json"}.isdisjoint(export.files)
    return has_config or (export.is_pushed and any(map(_WEIGHT_FILES.fullmatch, export.files)))


def examine(setup: Setup, export: Export, trainings: list[Trained], loads: bool = True) -> None:
    """Fill in which training an export belongs to, and what loading it gives."""
    seen: Seen | None = export.save.seen if export.save else None
    if seen:
        trainings = trainings[: seen.trainings or None]
        export.trained, export.saved = trained.origin(trainings, seen.weights) or (None, None)
    if not loads or not export.files or (seen and not export.trained):
        return
    load = _load_adapter if export.is_adapter else _load_whole
    with seeded(1):  # what a load leaves random must not come out as it did in the program
        model = setup.attempt(lambda: load(export, export.trained or trainings[-1]))
    if isinstance(model, Raised):
        export.raised = model
    elif model is not None:
        _compare(setup, export, trainings, model)
    if (own := export.trained) is None:
        return
    if own.encoding and any(map(_TOKENIZER_FILES.fullmatch, export.files)):
        export.encoding = setup.attempt(lambda: encoding_in(str(export.path), own))
    if own.processing and any("processor_config" in file for file in export.files):
        with contextlib.suppress(OSError, ValueError):
            processor = type(own.training.processor).from_pretrained(export.path)
            export.processing = trained.processing_of(processor)


def encoding_in(source: str, own: Trained) -> Encoding:
    kind = type(own.tokenizer)
    is_stock = kind.__module__.startswith("transformers.")
    tokenizer = (transformers.AutoTokenizer if is_stock else kind).from_pretrained(source)
    processor = own.training.processor
    has_own = processor is not own.tokenizer and getattr(processor, "chat_template", None)
    with contextlib.suppress(OSError):
        if has_own:
            return Encoding.of(tokenizer, own.texts, type(processor).from_pretrained(source))
    return Encoding.of(tokenizer, own.texts)


def _compare(setup: Setup, export: Export, trainings: list[Trained], model: Any) -> None:
    theirs = weights.of_model(model)
    if not export.trained:
        export.trained, _ = trained.origin(trainings, theirs) or (None, None)
    if (own := export.trained) is None:
        return
    export.loaded = own.match(theirs)
    bare = model.get_base_model() if export.is_adapter else model
    export.config = trained.config_of(bare)
    if type(bare) is not own.kind:
        return
    export.changed_keys = [
        key
        for key, value in own.config.items()
        if export.config.get(key) != value and not _IDLE_KEYS.search(key)
    ]
    export.stop_ids = trained.stop_ids_of(getattr(model, "generation_config", None))
    is_same = export.loaded.distance < _SAME_WEIGHTS and not export.loaded.absent
    if is_same and own.outputs is not None and not getattr(bare, "is_quantized", False):
        model.to(own.training.arguments.device)
        given = setup.attempt(lambda: watch_calls.outputs(own.training, model, own.calls))
        if isinstance(given, torch.Tensor) and given.shape == own.outputs.shape:
            export.outputs_differ = difference(own.outputs, given)


def _load_whole(export: Export, likely: Trained) -> Any:
    export.way = "from_pretrained"
    if "config.json" not in export.files:
        if not export.trained or not hasattr(export.trained.kind, "from_pretrained"):
            return None
        raise FileNotFoundError("It has no config.json.")
    named = json.loads((export.path / "config.json").read_bytes()).get("architectures") or [""]
    kinds = (export.save and export.save.kind, likely.kind, getattr(transformers, named[0], None))
    kind: Any = next((one for one in kinds if getattr(one, "__name__", None) == named[0]), None)
    if not hasattr(kind, "from_pretrained") or reloading.takes_more_than_a_config(kind):
        return None
    export.way = f"{kind.__name__}.from_pretrained"
    model, info = kind.from_pretrained(export.path, output_loading_info=True)
    export.unloaded = sorted(set(info["missing_keys"]) & dict(model.named_parameters()).keys())
    export.unused = sorted(info["unexpected_keys"])
    return model


def _load_adapter(export: Export, likely: Trained) -> Any:
    from peft import PeftModel

    config = json.loads((export.path / "adapter_config.json").read_bytes())
    export.way, export.base = "PeftModel.from_pretrained", config.get("base_model_name_or_path")
    load = next((load for load in likely.loads if load.kind is likely.kind), None)
    if not export.base or not load or reloading.takes_more_than_a_config(load.kind):
        return None
    options = {k: v for k, v in load.options.items() if not re.search("device_map|adapter|^pre", k)}
    base = load.kind.from_pretrained(export.base, **options)
    if (size := likely.config.get("vocab_size")) != load.vocabulary and size:
        plainly = {"mean_resizing": False} if huggingface.release() >= (4, 46) else {}
        base.resize_token_embeddings(size, **plainly)  # as AutoPeftModel does
    return PeftModel.from_pretrained(base, str(export.path))


@contextlib.contextmanager
def unrecorded(setup: Setup) -> Iterator[None]:
    """Keep our own loads from being taken for the program's."""
    loads = setup.sandbox.loads
    counts = len(loads.models), len(loads.tokenizers), len(loads.wrapped)
    try:
        yield
    finally:
        del loads.models[counts[0] :], loads.tokenizers[counts[1] :], loads.wrapped[counts[2] :]
