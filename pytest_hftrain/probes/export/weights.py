"""Tells from a model's weights whether it is the one that was trained, however it is wrapped.

A fast-forwarded training moves each weight in a random direction. A weight that lies along that
direction came from the training, also after a merge, a cast, pruning or averaging.
"""

import contextlib
import math
import re
import statistics
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch

from pytest_hftrain.compat import huggingface
from pytest_hftrain.step.updates import excerpt

_WRAPPERS = re.compile(r"(?<![^.])(base_layer|modules_to_save|_orig_mod|default)\.")
# Shares of a weight's size: the rounding of 16 bits stays below the first, and of 4 below the last.
_ROUNDED, _QUANTIZED = 0.01, 0.25
_UNRELATED = 0.3
"""The cosine below which two weights have nothing in common."""
_FAINTEST = 2e-5
"""The least share of the move that counts. A moving average takes a ten-thousandth in a step."""
_FEW, _WHOLE = 16, 0.9
_CLEAR = 0.08
"""The greatest error of that share at which its absence is certain."""


@dataclass(frozen=True)
class Weight:
    """Entries from all over one weight, with its adapter added."""

    values: torch.Tensor
    shape: tuple[int, ...]
    tolerance: float = _ROUNDED
    is_adapted: bool = False


Weights = Mapping[str, Weight]


@dataclass
class Match:
    """How the weights of some model stand to those of a training, by the training's names."""

    trained: list[str] = field(default_factory=list)
    untrained: list[str] = field(default_factory=list)
    """They were trained, and here have the values from before."""
    random: list[str] = field(default_factory=list)
    """They were trained, and here have nothing in common with either state."""
    absent: list[str] = field(default_factory=list)
    """They were trained, and the model has no place for them. Adapters and embeddings aside."""
    foreign: list[str] = field(default_factory=list)
    """They were frozen, and here have other values."""
    rebased: list[str] = field(default_factory=list)
    """They hold what an adapter learned, on top of other values."""
    strength: float = 0.0
    """How much of the move they hold: 1 for all of it, 2 for an adapter that is applied twice."""
    distance: float = 0.0
    """The greatest difference of any from the trained one, as a share of its size."""
    is_untrained: bool = False

    @property
    def lost(self) -> list[str]:
        return self.random + self.untrained


def of_model(model: Any) -> Weights:
    parameters = dict(model.named_parameters(remove_duplicate=False))
    found = {name: _weight(p) for name, p in parameters.items() if _is_plain(p)}
    adapters: set[str] = set()
    for name, module in model.named_modules(remove_duplicate=False):
        adapters.update(huggingface.adapter_configs(module))
        if _is_quantized(module) and (weight := _dequantized(module)) is not None:
            found[f"{name}.weight"] = _weight(weight, _QUANTIZED)
    for name, module in model.named_modules(remove_duplicate=False):
        if hasattr(type(module), "disable_adapters") and hasattr(module, "active_adapters"):
            _apply_adapters(f"{name}.", module, found, adapters)
    if getattr(getattr(model, "active_peft_config", None), "is_prompt_learning", False):
        # Its encoder is not saved, only the prompt that it gives.
        found = {name: weight for name, weight in found.items() if "prompt_encoder" not in name}
        table = model.prompt_encoder[model.active_adapter].embedding.weight
        if not model.active_peft_config.inference_mode:
            table = model.get_prompt_embedding_to_save(model.active_adapter)
        found["prompt_table"] = _weight(table)
    own = re.compile("|".join(rf"\.{re.escape(name)}(?=\.|$)" for name in adapters) or "$^")
    used = {name: weight for name, weight in found.items() if ".original_module." not in name}
    return {own.sub("", _WRAPPERS.sub("", name)): weight for name, weight in used.items()}


def of_saved(saved: Any) -> Weights:
    """Return the weights of a model or of a state dict, which may lie inside a dict of its own."""
    if isinstance(saved, torch.nn.Module):
        return of_model(saved)
    found: dict[str, Weight] = {}
    for name, value in saved.items() if isinstance(saved, Mapping) else ():
        if not isinstance(value, torch.Tensor):
            found |= of_saved(value)
        elif _is_plain(value) and not re.search(r"base_layer|original_module", str(name)):
            found[_WRAPPERS.sub("", str(name))] = _weight(value)
    return found


def _is_plain(tensor: torch.Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_meta
    is_stock = type(tensor) in (torch.Tensor, torch.nn.Parameter)
    return is_dense and is_stock and tensor.is_floating_point() and tensor.numel() > 0


def _weight(tensor: torch.Tensor, tolerance: float = _ROUNDED, is_adapted: bool = False) -> Weight:
    return Weight(excerpt(tensor), tuple(tensor.shape), tolerance, is_adapted)


def _is_quantized(module: Any) -> bool:
    return type(module).__module__.startswith("bitsandbytes.") and hasattr(module, "in_features")


def _dequantized(module: Any) -> Any:
    from peft.utils.integrations import dequantize_module_weight

    with contextlib.suppress(Exception):  # some packings have no way back; the rest are compared
        weight = dequantize_module_weight(module)
        return weight if weight.shape == (module.out_features, module.in_features) else None


def _apply_adapters(prefix: str, layer: Any, found: dict[str, Weight], known: set[str]) -> None:
    """Leave in `found` what a layer of PEFT computes with."""
    if not isinstance(layer.disable_adapters, bool):  # a whole model, where it is a method
        return
    active = [] if layer.disable_adapters else layer.active_adapters
    has_copy = any(name in getattr(layer, "modules_to_save", ()) for name in active)
    for name, _ in layer.named_parameters(remove_duplicate=False):
        parts, weight = name.split("."), found.pop(prefix + name, None)
        is_idle = known.difference(active).intersection(parts)
        if weight and not is_idle and not (has_copy and parts[0] == "original_module"):
            found[prefix + name.removeprefix("original_module.")] = weight
    base = found.get(key := f"{prefix}base_layer.weight")
    if base is None or not hasattr(layer, "get_delta_weight"):
        return
    pending = [
        name
        for name in active
        if name not in layer.merged_adapters
        and any(name in getattr(layer, part, ()) for part in layer.adapter_layer_names)
    ]
    values = base.values
    for name in pending:
        with contextlib.suppress(TypeError, NotImplementedError), torch.no_grad():
            delta = layer.get_delta_weight(name)
            values = values + excerpt(delta) if delta.shape == base.shape else values
    # DoRA also scales each row, which the sum leaves out.
    tolerance = _QUANTIZED if any(getattr(layer, "use_dora", {}).values()) else base.tolerance
    found[key] = Weight(values, base.shape, tolerance, is_adapted=True)


def paired(ours: Weights, theirs: Weights) -> dict[str, Weight]:
    """Return their weights under our names. A wrapper changes only how a name begins."""
    endings: dict[tuple[str, tuple[int, ...]], list[str]] = {}
    for name, weight in ours.items():
        for ending in _endings(name):
            endings.setdefault((ending, weight.shape), []).append(name)
    found = {}
    for name, weight in theirs.items():
        for ending in _endings(name):
            names = endings.get((ending, weight.shape), [])
            names = [ending] if ending in names else names
            if len(names) == 1 and (ending in (name, names[0]) or ending.count(".") > 1):
                found[names[0]] = weight
                break
    return found


def _endings(name: str) -> Iterable[str]:
    parts = name.split(".")
    return (".".join(parts[start:]) for start in range(max(len(parts) - 1, 1)))


def _along(move: torch.Tensor, change: torch.Tensor) -> tuple[float, float]:
    """Return how many times `change` holds `move`, and the standard error of that."""
    move, change = move.double(), change.double()
    share = float(move @ change / (move @ move))
    return share, float((change - share * move).norm() / move.norm()) / math.sqrt(len(move))


def _apart(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one - other).norm() / one.norm().clamp(min=1e-12))


def compare(before: Weights, after: Weights, theirs: Weights) -> Match:
    found, given = Match(), paired(after, theirs)
    moves, changes, same = [], [], 0
    shares, highest, faint = list[float](), dict[str, float](), list[str]()
    for name, end in after.items():
        start, weight = before.get(name, end), given.get(name)
        is_moved = start.shape == end.shape and not torch.equal(start.values, end.values)
        if weight is None:
            may_go = re.search("lora_|ia3_|prompt_|token_adapter|embed|wte", name)
            found.absent += [name] if is_moved and not may_go else []
            continue
        distance = _apart(end.values, weight.values)
        found.distance = max(found.distance, distance)
        tolerance = max(end.tolerance, weight.tolerance)
        if not is_moved:
            is_pruned = (weight.values == 0).sum() > (end.values == 0).sum()
            found.foreign += [name] if distance > tolerance and not is_pruned else []
            same += distance <= tolerance and len(end.shape) > 1
            continue
        move, change = end.values - start.values, weight.values - start.values
        share, error = _along(move, change)
        faint += [name] if change.any() and (len(move) <= _FEW or not start.values.any()) else []
        if change.any() and torch.cosine_similarity(end.values, weight.values, 0) < _UNRELATED:
            (found.rebased if end.is_adapted else found.random).append(name)
            continue
        moves.append(move)
        changes.append(change)
        if share > 4 * error + _FAINTEST and (len(move) > _FEW or error < _CLEAR):
            found.trained.append(name)
            shares.append(share)
            is_on_other = _apart(weight.values, start.values + share * move) > tolerance
            found.rebased += [name] if end.is_adapted and is_on_other else []
        elif error < _CLEAR and share < _UNRELATED:
            highest[name] = share + 4 * error
    _allow_for_averaging(found, statistics.median(shares or [math.inf]), highest, faint)
    if found.lost and all(math.prod(after[name].shape) <= _FEW for name in found.trained):
        found.trained = []  # two trainings can move a few values alike by chance
    if moves:  # under quantization no single weight may tell, and all of them together do
        found.strength, error = _along(torch.cat(moves), torch.cat(changes))
        is_absent = error < _CLEAR and found.strength < 4 * error + _FAINTEST
        found.is_untrained = is_absent and not found.trained
        if not (found.trained or is_absent or error > _CLEAR):
            found.trained = [name for name in given if after[name].is_adapted]
    else:  # no more than the base of a prompt, or the body below a head
        found.is_untrained = (
            same > 0 and not found.foreign and bool(found.random or not found.absent)
        )
    return found


def _allow_for_averaging(
    found: Match, usual: float, highest: Mapping[str, float], faint: list[str]
) -> None:
    """Settle the weights that show no move: in an average of runs, one may hold its share unseen.

    `usual` is the share that the others hold, and `highest` the most that each of these can hold.
    The `faint` ones have changed, and are too small or began at zero, so they cannot tell.
    """
    found.untrained = [name for name, share in highest.items() if share < usual]
    if usual < _WHOLE:
        found.random = [name for name in found.random if name not in faint]
        found.untrained = [name for name in found.untrained if name not in faint]
        found.trained += [name for name in faint if name not in found.trained]
