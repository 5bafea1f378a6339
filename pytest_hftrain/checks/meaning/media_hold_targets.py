from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from pytest_hftrain.checks import FED, RANGES, check
from pytest_hftrain.checks.evidence import worst
from pytest_hftrain.checks.meaning import picture_rules
from pytest_hftrain.checks.meaning.reporting import FEWEST_ROWS, MOST
from pytest_hftrain.compat import huggingface
from pytest_hftrain.core.finding import Finding, failed, passed, skipped, unexamined
from pytest_hftrain.core.words import among, counted, percent
from pytest_hftrain.data import examples, inputs, splits
from pytest_hftrain.probes.meaning import clips, pairing, pictures, sources
from pytest_hftrain.sampling import quoting
from pytest_hftrain.setup.under_test import Setup
from pytest_hftrain.step import trace

# Shares of the clips: any limit cuts a few, and more teach the model to make words up.
_CUT_FAILS = 0.1
# A clip that loses a smaller share of itself loses only the silence at its end.
_HARMLESS_CUT = 0.05


@check(needs=FED, explained_by=[*RANGES, "values_sane"])
def media_hold_targets(setup: Setup) -> Finding:
    """Each picture or recording holds what its target describes.

    A mask or a box must explain the colours of its picture as well as it does when flipped, in
    another box format, or in the source. Pictures must keep their source's channels and layout. A
    recording must be at the extractor's sampling rate, must not be cut while its transcript stays
    whole, and must have frames enough for CTC to spell it.

    - annotation = {"bbox": [left, top, right, bottom]}
    + annotation = {"bbox": [left, top, right - left, bottom - top]}
    """
    trace.task(setup)  # it says why, where no row gets through the collator
    split = splits.train_split(setup)
    columns = examples.sampled(setup, split)[0].shapes
    if "input_values" in columns or "input_features" in columns:
        if finding := worst(_sounds(setup, split)):
            return finding
        if heard := len(sources.noted(setup, split).clips) or len(clips.recordings(setup, split)):
            return passed(
                f"{counted(heard, 'recording')} reach the model whole, at their own rate."
            )
        return unexamined("The recordings were not seen on their way to the model.")
    shown = pictures.shown(setup, split)
    if finding := _without_pixels(setup, split, shown):
        return finding
    has_pictures = any("pixel" in name or len(shape) > 3 for name, shape in columns.items())
    if not has_pictures and not any(one.scene or one.source for one in shown):
        return skipped("The model is given no pictures and no recordings.")
    if finding := worst(picture_rules.findings(setup, split, shown)):
        return finding
    if compared := sum(bool(one.scene and (one.source or pictures.fits(one))) for one in shown):
        return passed(f"{counted(compared, 'picture')} agree with their source or their targets.")
    return unexamined("The pictures have no source, mask or box that they could be compared with.")


def _sounds(setup: Setup, split: splits.Split) -> Iterator[Finding]:
    task, heard = trace.task(setup), sources.noted(setup, split).clips
    recordings, rates = clips.recordings(setup, split), Counter(clip.rate for clip in heard)
    given = {clip.given for clip in heard}
    unchanged = [
        one
        for one in recordings
        if one.samples in given
        and not any(
            abs(one.samples * r / one.rate - length) <= 2 for r in rates for length in given
        )
    ]
    if len(unchanged) > MOST * len(recordings) / 2:
        first = unchanged[0]
        yield failed(
            f"Recordings of {first.rate:,} Hz are given to the feature extractor as {min(rates):,}"
            " Hz without being resampled, so the model hears them at the wrong speed and pitch.",
            {split.name: among([one.match.row.number for one in unchanged], len(recordings))}
            | {"from": first.match.table.step},
            fix=f"resample them: dataset.cast_column('audio', Audio(sampling_rate={min(rates)}))",
            at=setup.sandbox.frames(heard[0].stack),
        )
    cut = [clip for clip in heard if clip.kept < (1 - _HARMLESS_CUT) * clip.given]
    limit = max((clip.kept / clip.rate for clip in heard), default=0)
    # A recording may be split together with its transcript, or lose the silence at its ends.
    is_a_limit = sum(clip.kept / clip.rate == limit for clip in heard) > 1
    long = [
        one
        for one in (recordings if is_a_limit else ())
        if limit < (1 - _HARMLESS_CUT) * one.samples / one.rate
        and max(one.match.parts, key=lambda part: len(part.key), default=None) in one.match.places
        and len(one.match.answers) <= 2
    ]
    share = max(len(cut) / max(len(heard), 1), len(long) / max(len(recordings), 1))
    if limit and share and task.predicts_tokens and not unchanged:
        longest = max([c.given / c.rate for c in cut] + [one.samples / one.rate for one in long])
        evidence = {"the longest": f"{longest:.3g} s"}
        for match in (one.match for one in long[:1]):
            evidence |= pairing.side_by_side(setup, split, match, "", match.table)
        yield failed(
            f"{percent(share)} of the audio clips are cut at {limit:.3g} s, and their transcripts"
            " stay whole: the model is taught to write words that it cannot hear.",
            evidence,
            fix=f"drop the clips above {limit:.3g} s, or split each together with its transcript",
            at=setup.sandbox.frames((cut or heard)[0].stack),
            mild=share < _CUT_FAILS,
        )
    if (
        task.predicts_tokens
        and not task.writes_text
        and (rows := clips.too_short_to_spell(setup, split))
    ):
        count = len(examples.sampled(setup, split))
        yield failed(
            "Some transcripts have more tokens than their audio has frames. CTC cannot align them:"
            " their loss is infinite or, with ctc_zero_infinity, silently zero.",
            {split.name: among(rows, count)},
            fix="drop those rows, and look at the sampling rate and at what cuts the audio",
            mild=len(rows) < _CUT_FAILS * count,
        )


def _without_pixels(
    setup: Setup, split: splits.Split, shown: list[pictures.Shown]
) -> Finding | None:
    found, tokens = examples.sampled(setup, split), trace.task(setup).tokens
    if "pixel_values" not in inputs.signature(setup).named:
        return None
    marks = {
        huggingface.configured(setup.training.model, f"image_token_{end}")
        for end in ("id", "index")
    }
    pictured = {one.row for one in shown if one.source}
    rows = [
        example.row
        for example in found
        if not any("pixel" in name or "image" in name for name in example.columns)
        and (
            example.row in pictured
            or any(mark in example.columns.get(tokens, ()) for mark in marks - {None})
        )
    ]
    if len(rows) < FEWEST_ROWS:
        return None
    return failed(
        "The rows have pictures or their placeholders, and the batch has no pixel_values: the model"
        " is taught its answers without seeing the images.",
        {split.name: among(sorted(rows), len(found))} | quoting.quote(setup, split, min(rows)),
        fix="pass images= to the processor, and have the collator return all that it gives",
    )
