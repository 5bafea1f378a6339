from __future__ import annotations

from pytest_hftrain.checks import FED, RANGES, check
from pytest_hftrain.checks.evidence import worst
from pytest_hftrain.core.finding import Finding, failed, passed, skipped, warned
from pytest_hftrain.core.words import among, counted, percent
from pytest_hftrain.data import examples, splits
from pytest_hftrain.probes.data import encoding
from pytest_hftrain.sampling import quoting, tokenizing
from pytest_hftrain.setup.under_test import Setup
from pytest_hftrain.step import trace

_DOUBLED = {
    "start": (
        "Rows begin with the start token {} twice, unlike what the model was pretrained on.",
        "tokenize with add_special_tokens=False what a chat template or you have marked up already",
    ),
    "end": (
        "Rows end with the token {} twice.",
        "the tokenizer appends it by itself: do not append it to the text as well",
    ),
    "answer": (
        "Answers begin with a second start token, {}, which the model learns to write.",
        "tokenize the answer with add_special_tokens=False",
    ),
    "decoder": (
        (
            "The labels begin with the decoder start token {}, and the model puts it in front"
            " again: the decoder trains on it twice, and generates from it once."
        ),
        "drop the first label where it equals model.config.decoder_start_token_id",
    ),
}
# Shares of rows. Any limit cuts a few long answers, and cutting the end of an input is often meant.
_CUT_WARNS, _CUT_FAILS, _MOST_INPUTS = 0.02, 0.25, 0.5
# Shares of tokens. A fitting tokenizer leaves only rare characters unknown.
_UNKNOWN_WARNS, _UNKNOWN_FAILS = 0.05, 0.2


@check(needs=FED, explained_by=[*RANGES, "tokenizer_matches_model"])
def text_survives_encoding(setup: Setup) -> Finding:
    """Truncation and unknown tokens do not eat the target, and no special token is doubled.

    Fails where a quarter or more of the answers are cut short or dropped by a length limit, where a
    fifth of the tokens are unknown, or a fifth of the answers hold an unknown one. Fewer of these,
    inputs of which most are cut, and a doubled start token are warnings.

    - SFTConfig(max_length=128)  # the prompts alone take 120 tokens
    + SFTConfig(max_length=1024)
    """
    task = trace.task(setup)
    if not task.tokens and not task.predicts_tokens:
        return skipped("The model is given no text.")
    split = splits.train_split(setup)
    findings = [_truncated(setup, split), _unknown(setup, split), _doubled(setup, split)]
    cut = encoding.truncation(setup, split)
    cuts = (
        f"{percent(cut.share)} of the rows are cut at {cut.limit:,} tokens"
        if cut
        else "No row was seen to be cut"
    )
    examined = len(examples.sampled(setup, split))
    return worst(findings) or passed(
        f"{cuts}.", {"train": split.coverage(examined)}, truncated=cut.share if cut else 0
    )


def _truncated(setup: Setup, split: splits.Split) -> Finding | None:
    cut = encoding.truncation(setup, split)
    gone = [
        before - after
        for before, after in setup.sandbox.dropped_data.dropped
        if after == len(split)
    ]
    dropped = gone[0] if gone else 0
    evidence = {"dropped": f"{counted(dropped, 'row')}, by the trainer itself"} if dropped else {}
    cut_answers = cut.share * len(split) if cut and cut.loses_targets else 0
    share = (cut_answers + dropped) / (len(split) + dropped)
    if cut:
        evidence |= {"train": among(cut.rows, cut.examined)} | quoting.quote(
            setup, split, cut.rows[0]
        )
    limit = cut.limit if cut else getattr(setup.training.arguments, "max_length", None)
    if share > _CUT_WARNS:
        return failed(
            f"Truncation to {limit} tokens cuts off or drops the answer in {percent(share)} of the"
            " rows.",
            evidence,
            fix=(
                "raise max_length, counting what the chat template adds; or drop or shorten the"
                " long prompts"
            ),
            mild=share < _CUT_FAILS,
            truncated=share,
        )
    if cut and cut.share > _MOST_INPUTS:
        return warned(
            f"{percent(cut.share)} of the rows are truncated to {cut.limit} tokens, and the model"
            " never sees the rest.",
            evidence,
            fix="raise max_length, unless the start of each text is enough",
            truncated=cut.share,
        )
    return None


def _unknown(setup: Setup, split: splits.Split) -> Finding | None:
    found = encoding.unknown_tokens(setup, split)
    if not found or (
        found.token_share < _UNKNOWN_WARNS
        and not (found.in_targets and len(found.rows) > _UNKNOWN_WARNS * found.examined)
    ):
        return None
    token = tokenizing.token_name(setup, tokenizing.tokenizer(setup).unk_token_id)
    in_many_targets = found.in_targets and len(found.rows) > _UNKNOWN_FAILS * found.examined
    return failed(
        f"{percent(found.token_share)} of the {'target' if found.in_targets else 'input'} tokens"
        f" are the unknown token {token}: the tokenizer cannot spell this text.",
        {"train": among(found.rows, found.examined)} | quoting.quote(setup, split, found.rows[0]),
        fix=(
            "use a tokenizer made for this language and casing, or add the missing tokens and"
            " resize the embeddings"
        ),
        mild=found.token_share < _UNKNOWN_FAILS and not in_many_targets,
    )


def _doubled(setup: Setup, split: splits.Split) -> Finding | None:
    if not (found := encoding.doubled_token(setup, split)):
        return None
    headline, fix = _DOUBLED[found.where]
    name = tokenizing.token_name(setup, found.token)
    return warned(headline.format(name), quoting.quote(setup, split, found.rows[0]), fix=fix)
