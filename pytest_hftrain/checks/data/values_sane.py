from __future__ import annotations

import math
from typing import Any

from pytest_hftrain.checks import FED, check
from pytest_hftrain.checks.evidence import counts, covered, offenders, worst
from pytest_hftrain.core.finding import Finding, failed, passed
from pytest_hftrain.core.words import among
from pytest_hftrain.data import examples, splits
from pytest_hftrain.probes.data import values
from pytest_hftrain.setup.under_test import Setup
from pytest_hftrain.step import trace

# Dividing by 255 twice leaves a contrast of 0.004, which normalizing can stretch about fourfold.
_BLANK, _BLANK_IF_NORMALIZED = 0.005, 0.02
# How many times beyond the processor's range pixels lie if never rescaled, or normalized twice.
_UNSCALED, _NORMALIZED_TWICE = 20, 2.5
# Normalized pixels reach below the first; a picture with more contrast than the second shows that.
_CLEARLY_NEGATIVE, _FULL_CONTRAST = -0.5, 0.7
# Augmentation changes a range by less than the first factor, or the second if its sign changes too.
_OTHER_SCALE, _OTHER_NORMALIZING = 5, 1.8
# A wave runs from -1 to 1, its log-mel spectrogram stays below 2, and normalized it deviates by 1.
_LOUDEST_WAVE, _LOUDEST_SPECTROGRAM, _LEAST_DEVIATION = 200, 2.5, 0.25


@check(needs=FED)
def values_sane(setup: Setup) -> Finding:
    """No value is None, NaN or infinite; pixels and audio are on the scale that the model expects.

    One NaN target turns every weight into NaN when its row comes up, and nothing raises. Pixels
    that are divided by 255 twice reach the model as a blank picture. A NaN that the loss masks is
    sound.

    - processor(to_tensor(image))
    + processor(to_tensor(image), do_rescale=False)
    """
    usable = splits.usable_splits(setup)
    for split in usable:
        if lacking := values.rows_lacking_a_column(setup, split):
            column, rows = lacking
            return failed(
                f"Row {rows[0]} of the {split.name} data has no {column}: its value is None or"
                " missing.",
                {split.name: among(rows, examples.sample(setup, split).examined)},
                fix="drop such rows, or fill in the value",
            )
    scans = [values.not_finite(setup, name) for name in values.float_columns(setup)]
    for scan in scans:
        if scan and values.spreads(setup, scan):
            kind = "NaN" if any(map(math.isnan, scan.values)) else "infinite"
            is_target = scan.column in trace.task(setup).target_columns
            effect = (
                "every weight becomes NaN, and nothing raises"
                if scan.broken[0].split.is_training
                else "the evaluation's loss is spoiled"
            )
            return failed(
                f"{'A target in' if is_target else 'A value of'} {scan.column} is {kind}. When its"
                f" row comes up, {effect}.",
                offenders(setup, scan),
                fix=(
                    "drop those rows or fill in their values; look for a missing value, or a"
                    " division by zero in the preparation"
                ),
                rows=counts(scan),
            )
    scales = [(split, scale) for split in usable for scale in values.scales(setup, split)]
    expected = values.processor_settings(setup) if scales else {}
    judge = (_pixels if scale.is_image else _audio for _, scale in scales)
    findings = [
        rule(split.name, scale, expected)
        for rule, (split, scale) in zip(judge, scales, strict=True)
    ]
    evidence = covered(hits for scan in scans for hits in scan.hits)
    headline = (
        "Every value is finite"
        if scans
        else "The rows hold whole numbers alone, and none is missing"
    )
    return worst([*findings, _unlike(scales)]) or passed(
        headline + (", and on a sane scale." if scales else "."), evidence
    )


def _seen(split: str, scale: values.Scale) -> dict[str, str]:
    return {
        split: (
            f"{scale.column} from {scale.low:.4g} to {scale.high:.4g}, the median of {scale.rows}"
            " rows"
        )
    }


def _pixels(split: str, scale: values.Scale, expected: dict[str, Any]) -> Finding | None:
    evidence = _seen(split, scale)
    means, deviations = expected.get("image_mean"), expected.get("image_std")
    normalizes = (
        expected.get("do_normalize")
        and isinstance(means, list | tuple)
        and isinstance(deviations, list | tuple)
    )
    low, high = 0.0, 1.0
    if normalizes:
        assert means and deviations
        low = min(-mean / deviation for mean, deviation in zip(means, deviations, strict=False))
        high = max(
            (1 - mean) / deviation for mean, deviation in zip(means, deviations, strict=False)
        )
        evidence["processor"] = f"gives {low:.3g} to {high:.3g}"
    if scale.contrast < _BLANK_IF_NORMALIZED and (expected or scale.contrast < _BLANK):
        return failed(
            f"The pixels of an image span only {scale.contrast:.2g}, so each is almost uniform:"
            " they were rescaled twice.",
            evidence,
            fix="give the processor values from 0 to 255, or pass do_rescale=False",
        )
    if (
        max(-scale.low, scale.high) > _UNSCALED * high
        and expected.get("do_rescale", True)
        and max(means or [0]) <= 1
    ):
        return failed(
            "The pixel values are far out of range: they were never rescaled from 0-255.",
            evidence,
            fix=(
                "pass the images through the image processor with do_rescale=True, or divide by 255"
                " before normalizing"
            ),
            mild=not expected,
        )
    if normalizes and (
        scale.low < _NORMALIZED_TWICE * low
        or (
            scale.low >= 0
            and scale.high <= 1
            and low < _CLEARLY_NEGATIVE
            and scale.contrast > _FULL_CONTRAST
        )
    ):
        twice = scale.low < 0
        return failed(
            "The pixels are outside the range that the model was trained on: they were"
            f" {'normalized twice' if twice else 'not normalized'}.",
            evidence,
            fix="normalize once, with the processor's image_mean and image_std",
            mild=True,
        )
    return None


def _audio(split: str, scale: values.Scale, expected: dict[str, Any]) -> Finding | None:
    is_wave = scale.column == "input_values"
    too_loud = (
        max(-scale.low, scale.high) > _LOUDEST_WAVE
        if is_wave
        else "Whisper" in expected.get("kind", "") and scale.high > _LOUDEST_SPECTROGRAM
    )
    if too_loud:
        return failed(
            "The audio is far too loud for the model: it is on the scale of 16-bit integers.",
            _seen(split, scale),
            fix=(
                "divide the samples by 32768, so that they run from -1 to 1, before the feature"
                " extractor"
            ),
        )
    if (
        is_wave
        and expected.get("do_normalize")
        and "Wav2Vec2" in expected.get("kind", "")
        and scale.deviation < _LEAST_DEVIATION
    ):
        return failed(
            f"The audio has a deviation of {scale.deviation:.2g}, and the model was trained on"
            " audio normalized to 1.",
            _seen(split, scale),
            fix="pass the audio through the model's feature extractor",
            mild=True,
        )
    return None


def _unlike(scales: list[tuple[Any, values.Scale]]) -> Finding | None:
    """Return a finding if a split's images are on another scale than the training images."""
    trained = {scale.column: scale for split, scale in scales if split.is_training}
    for split, scale in scales:
        if (usual := trained.get(scale.column)) and scale.is_image:
            spans = sorted(found.high - found.low for found in (usual, scale))
            signs_differ = (
                min(usual.low, scale.low) < _CLEARLY_NEGATIVE and max(usual.low, scale.low) >= 0
            )
            if spans[1] > _OTHER_SCALE * spans[0] or (
                signs_differ and spans[1] > _OTHER_NORMALIZING * spans[0]
            ):
                return failed(
                    f"The {split.name} images are on another scale than the training images.",
                    _seen("train", usual) | _seen(split.name, scale),
                    fix="rescale and normalize both in the same way",
                )
    return None
