"""Judges what is saved beside a model's weights: tokenizer, template, stop tokens and labels."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from pytest_hftrain.compat import huggingface
from pytest_hftrain.core.finding import Finding, Quote, Raised, failed
from pytest_hftrain.core.words import listed
from pytest_hftrain.probes.export import exports, timeline, trained
from pytest_hftrain.sampling import class_labels
from pytest_hftrain.setup.under_test import Setup

_SAVE_IT = "save the tokenizer that training used, with tokenizer.save_pretrained, to that folder"


def faults(setup: Setup, found: timeline.Timeline, export: exports.Export) -> Iterator[Finding]:
    own, name = export.trained, export.name
    if not own or not export.files or not export.holds_training:
        return
    if isinstance(export.encoding, Raised):
        yield failed(
            f"The tokenizer in {name} does not load.", fix=_SAVE_IT, raised=export.encoding
        )
    elif export.encoding:
        for what, evidence in differences(own, export.encoding, own.is_renumbered(export.config)):
            headline = f"The tokenizer saved in {name} is not the one of training: {what}."
            yield failed(headline, evidence, fix=_SAVE_IT, at=export.at)
    elif own.encoding and found.is_program:
        yield from _no_tokenizer(setup, found, export, own)
    stops = None if own.is_renumbered(export.config) else export.stop_ids
    if stops is not None and export.is_adapter:  # it has no generation config of its own
        stop = getattr(export.encoding, "stop", None)
        stops = None if stop is None else stops | {stop}
    if stops is not None and own.stop_ids and not own.stop_ids & stops:
        yield failed(
            f"The saved model, {name}, does not stop at {own.decode(sorted(own.stop_ids))!r}, the"
            " token that it was taught to end with.",
            {"file": "generation_config.json", "eos_token_id": listed(sorted(stops)) or "none"},
            fix="before saving, give this model the trained one's generation_config.eos_token_id",
            at=export.at,
        )
    if not export.is_adapter and (names := other_labels(own, export.config)):
        yield failed(
            f"The saved model, {name}, does not have the label names of training in its id2label.",
            {"file": "config.json", **names},
            fix="give the model that is saved the id2label and label2id of training",
            at=export.at,
        )
    processing = export.processing or {}
    if keys := [
        key for key, value in own.processing.items() if processing.get(key, value) != value
    ]:
        yield failed(
            f"The processor saved in {name} prepares inputs otherwise than the one of training.",
            {
                key: f"{own.processing[key]} in training, {processing[key]} saved"
                for key in keys[:3]
            },
            fix="save the processor that training used",
            at=export.at,
        )


def differences(
    own: trained.Trained, other: trained.Encoding, is_renumbered: bool = False
) -> Iterator[tuple[str, dict[str, str]]]:
    """Yield how another tokenizer differs from the training's, and the evidence."""
    assert own.encoding
    if own.grammar and other.chat != own.encoding.chat:
        what = "it has another chat template" if other.chat else "it has no chat template"
        yield what, {"trained": own.encoding.chat, "here": other.chat or "none"}
    sides = [one.tokens if is_renumbered else one.ids for one in (own.encoding, other)]
    for text, ours, theirs in zip(own.texts, *sides, strict=True):
        if ours != theirs:
            ids = {"trained": Quote(listed(ours, 16)), "here": Quote(listed(theirs, 16))}
            yield "it lacks added tokens, or gives other ids", {"text": Quote(text), **ids}
            break
    if own.encoding.stop in own.stop_ids and other.stop not in own.stop_ids and not is_renumbered:
        yield "it has another eos_token", {"ids": f"{own.encoding.stop} trained, {other.stop} here"}


def _no_tokenizer(
    setup: Setup, found: timeline.Timeline, export: exports.Export, own: trained.Trained
) -> Iterator[Finding]:
    place, base = exports.original(setup, export.path), found.base_encoding
    read = [exports.original(setup, one.name_or_path) for one in setup.sandbox.loads.tokenizers]
    is_changed = not isinstance(base, trained.Encoding) or any(differences(own, base))
    is_needed = place in read or (export.is_pushed and (is_changed or not export.is_adapter))
    is_a_step = own is not found.trainings[-1] or (export.is_adapter and not is_changed)
    if is_needed or not (found.has_saved_tokenizer or is_a_step or not found.is_finished):
        changed = ", and training's is not the base model's" if is_changed else ""
        yield failed(
            f"The tokenizer is not saved with the model in {export.name}{changed}. Loading one from"
            " there fails, or gives one with no vocabulary.",
            {"files": listed(export.files, 8)},
            fix=f"{_SAVE_IT}, or give it to the Trainer as {huggingface.processor_argument()}",
            at=export.at,
            mild=not (is_needed or is_changed),
        )


def other_labels(
    own: trained.Trained, config: Mapping[str, Any], may_drop: bool = False
) -> dict[str, str]:
    """Return the evidence that label names were moved or dropped. Other words are no fault."""
    if not config or not own.task.picks_class or own.task.predicts_tokens:
        return {}
    configured, given = (class_labels.names_in(one.get("id2label")) for one in (own.config, config))
    ours = [name.lower() for name in configured or own.class_names]
    is_moved = any(n.lower() in ours and ours.index(n.lower()) != i for i, n in enumerate(given))
    if given == configured or not (is_moved or (configured and not given and not may_drop)):
        return {}
    here = listed(given, 8) or "LABEL_0, LABEL_1, ..."
    return {"trained": listed(configured or own.class_names, 8), "here": here}
