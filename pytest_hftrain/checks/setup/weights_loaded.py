from __future__ import annotations

from pytest_hftrain.checks import check
from pytest_hftrain.checks.evidence import worst
from pytest_hftrain.core.finding import Finding, failed, passed, skipped, unexamined
from pytest_hftrain.core.words import counted, listed
from pytest_hftrain.probes.setup import weight_origin
from pytest_hftrain.setup.under_test import Setup
from pytest_hftrain.step import trace

_FINE_TUNING_RATE = 1e-4


@check()
def weights_loaded(setup: Setup) -> Finding:
    """A backbone that is meant to be pretrained has its checkpoint's weights.

    Names that do not match load nothing and raise nothing, with `from_pretrained` as with
    `load_state_dict(strict=False)`. Weights can also be initialized again after loading, or never
    be loaded because the model was made from the checkpoint's config. New heads are sound.

    - model = AutoModelForSequenceClassification.from_config(config)
    + model = AutoModelForSequenceClassification.from_pretrained(name, config=config)
    """
    found, states = weight_origin.provenance(setup), weight_origin.state_loads(setup)
    for state in states:
        if state.missing and len(state.unused) > state.given / 2:
            return failed(
                f"load_state_dict(strict=False) loaded only {state.given - len(state.unused)} of"
                f" {counted(state.given, 'weight')}: their names do not match the model's, which"
                " keeps its initial weights.",
                {
                    "the file has": listed(state.unused, 2),
                    "the model has": listed(state.missing, 2),
                },
                fix="rename the keys, or load them into the submodule that they were saved from",
            )
    if found:
        loaded = sum(one.tensors - len(one.missing) for one in found)
        new = [name for one in found for name in one.missing]
        # A state dict that was loaded afterwards is the user's own choice of weights.
        findings = [] if states else [_judge(one) for one in found]
        if setup.sandbox.stand_ins.were_made:
            return worst(findings) or unexamined(
                "It needs the real weights: run without --hftrain-shrink."
            )
        return worst(findings) or passed(
            f"{counted(loaded, 'tensor')} came from {listed(one.source for one in found)}.",
            {"new": listed(new)} if new else {},
        )
    return _from_config(setup) or skipped("The model was not loaded with from_pretrained.")


def _judge(found: weight_origin.Provenance) -> Finding | None:
    # A backbone under the wrong name shows twice: as weights missing, and as weights left over.
    renamed = min(len(found.missing), len(found.load.unused)) > max(found.tensors / 3, 8)
    if renamed or len(found.missing_from_backbone) > found.tensors / 2:
        evidence = {"the model has": listed(found.missing, 2)}
        evidence |= (
            {"the checkpoint has": listed(sorted(found.load.unused), 2)}
            if found.load.unused
            else {}
        )
        fix = (
            f"keep the encoder in the attribute that base_model_prefix names, {found.prefix!r}, or"
            " load it by itself"
        )
        if found.is_stock:
            fix = (
                "load it with the class of the checkpoint's own architecture, such as an Auto class"
            )
        return failed(
            f"{len(found.missing)} of {found.kind}'s {counted(found.tensors, 'weight')} are not in"
            f" the checkpoint {found.source}, so they are randomly initialized, not pretrained.",
            evidence,
            fix=fix,
        )
    if len(found.overwritten) > found.matrices / 2:
        return failed(
            f"{len(found.overwritten)} of"
            f" {counted(found.matrices, 'pretrained matrix', 'pretrained matrices')} were randomly"
            " initialized again after loading.",
            {"overwritten": listed(found.overwritten, 2)},
            fix=(
                "initialize the new layers alone: init_weights(), post_init() and apply() reach the"
                " pretrained ones too"
            ),
        )
    if lost := found.missing_from_backbone:
        is_words = any(
            part in name
            for name in lost
            for part in ("word_embeddings", "embed_tokens", "wte", "shared")
        )
        return failed(
            f"{counted(len(lost), 'weight')} of the backbone are randomly initialized: the"
            f" checkpoint {found.source} has none of that name and size.",
            {"not loaded": listed(lost, 3)},
            fix=(
                "load with the checkpoint's own sizes, and resize afterwards:"
                " ignore_mismatched_sizes discards the whole tensor"
            ),
            mild=not is_words,
        )
    return None


def _from_config(setup: Setup) -> Finding | None:
    """Return a finding if a model that has only a checkpoint's config is treated as pretrained.

    Pre-training starts from a config too, but neither freezes it nor tunes it so gently.
    """
    if not (source := weight_origin.config_without_weights(setup)):
        return None
    is_frozen = weight_origin.frozen_share(setup) > 0.5
    is_tuned = (
        setup.training.arguments.learning_rate <= _FINE_TUNING_RATE
        and bool(trace.task(setup).targets)
        and not trace.task(setup).predicts_tokens
    )
    if not is_frozen and not is_tuned:
        return None
    use = (
        "most of them are frozen"
        if is_frozen
        else f"they are trained at a fine-tuning rate of {setup.training.arguments.learning_rate:g}"
    )
    return failed(
        f"The model was made from the config of {source} without its pretrained weights. They are"
        f" random, and {use}.",
        fix=(
            "from_pretrained(name, config=config), in place of from_config or the class's"
            " constructor"
        ),
    )
