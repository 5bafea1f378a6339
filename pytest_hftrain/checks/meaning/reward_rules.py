"""What must hold for the scores that each reward function gives."""

from __future__ import annotations

import math
import operator
import re
from collections.abc import Callable, Iterator

from pytest_hftrain.core.finding import Finding, Quote, Raised, failed, warned
from pytest_hftrain.core.words import counted, shortened
from pytest_hftrain.data import splits
from pytest_hftrain.probes.meaning import completions, decoded, rewards
from pytest_hftrain.setup.under_test import Setup

# A column of one of these names holds the right answer itself, and no setting of the task.
_SURELY_THE_ANSWER = re.compile("answer|solution|gold|truth")
_OF_BREVITY = re.compile("penal|brev|brief|concise|short")
_SAME_FOR_ALL = "so it gives no signal"


def findings(setup: Setup, study: rewards.Study) -> Iterator[Finding | None]:
    score, trials = study.scorer, [trial for trial in study.trials if trial.values]
    name, first = f"The reward {score.reward.name}", (trials or study.trials)[0]
    if score.failure:
        yield _raises(setup, study, *score.failure)
        return
    yield _unreachable_form(setup, study)
    if study.reference and trials:
        yield _reference_scores_least(study, trials)
    if study.reference and trials and not any(trial.better() for trial in trials):
        yield _cannot_score(study, trials)
    elif all(len(trial.values) <= 1 for trial in trials) and trials:
        yield _constant(study, first)
    elif study.reference:
        yield from _compares_badly(study, [trial for trial in trials if trial.better()])
    if not study.reference:
        yield _turned_round(study, first)
    if isinstance(empty := score.together([(first.row, "")]), Raised):
        yield failed(
            f"{name} raises {empty.kind} on an empty completion, which ends the run when the policy"
            " first stops at once.",
            fix="give such a completion the lowest reward",
            raised=empty,
            mild=True,
        )


def _example(study: rewards.Study, trial: rewards.Trial, *texts: str) -> dict[str, str]:
    evidence = {}
    if study.reference:
        reference = study.scorer.row(trial.row)[study.reference]
        evidence[f"row {trial.row} {study.reference}"] = Quote(shortened(repr(reference), 150))
    scores = study.scorer(trial.row, texts)
    tried = (
        f"{shortened(text, 100)!r} gets {score:g}"
        for text, score in zip(texts, scores, strict=True)
    )
    return evidence | {f"completion {n}": Quote(text) for n, text in enumerate(tried, 1)}


def _raises(setup: Setup, study: rewards.Study, row: int, text: str, raised: Raised) -> Finding:
    score = study.scorer
    others = [trial.row for trial in study.trials if trial.row != row]
    is_the_rows = any(not isinstance(score.together([(other, text)]), Raised) for other in others)
    values = {
        name: Quote(shortened(repr(score.row(row)[name]), 150)) for name in sorted(score.read)
    }
    return failed(
        f"The reward {score.reward.name} raises {raised.kind} on "
        + (
            f"row {row}, when the shuffle reaches it."
            if is_the_rows
            else "a completion that the policy may write."
        ),
        values if is_the_rows else {"completion": Quote(shortened(repr(text), 150))},
        fix="correct or drop that row, or return None for it"
        if is_the_rows
        else "give a completion that cannot be parsed the lowest reward",
        raised=raised,
    )


def _constant(study: rewards.Study, trial: rewards.Trial) -> Finding:
    score, texts = study.scorer, list(trial.scores)
    headline = (
        f"The reward {score.reward.name} gives the same {min(trial.values):g} to every completion"
    )
    is_chat = isinstance(score.row(trial.row)["prompt"], list)
    causes = {
        "other": (
            f"it gets each as {'a list of messages' if is_chat else 'a text'}, and reads it as the"
            " other",
            "read completion[0]['content']" if is_chat else "read the completion itself",
        ),
        "raw": (
            "what it looks for are special tokens, which the trainer strips as it decodes",
            "add those tokens with special_tokens=False, or decode completion_ids yourself",
        ),
    }
    for form, (cause, fix) in causes.items():
        if len({value for value in score(trial.row, texts, form) if not math.isnan(value)}) > 1:
            return failed(f"{headline}, {_SAME_FOR_ALL}: {cause}.", fix=fix)
    if len({min(one.values) for one in study.trials if one.values}) > 1:
        return failed(
            f"{headline} of one prompt, {_SAME_FOR_ALL}: it depends on the row, and not on what the"
            " policy writes.",
            fix="score `completions`, and not `prompts` or a column",
        )
    return warned(
        f"{headline} that was tried, {_SAME_FOR_ALL} unless the policy writes something else.",
        _example(study, trial, next(iter(trial.twins)))
        | {"tried": counted(len(texts), "completion")},
        fix="call it on a perfect completion, and see that it scores",
    )


def _turned_round(study: rewards.Study, trial: rewards.Trial) -> Finding | None:
    """Return a finding if a penalty for length or repetition is paid out as a reward."""
    score, prose = study.scorer, completions.PROSE
    texts = [prose[: int(1.5**power)] for power in range(2, 16)]
    by_length = [score.reward.weight * value for value in score(trial.row, texts)]
    lowest = by_length.index(min(by_length))
    falls, rises = by_length[: lowest + 1], by_length[lowest:]
    is_rising = len(rises) > 2 and all(map(operator.lt, rises, rises[1:]))
    is_valley = is_rising and len(falls) > 2 and all(map(operator.gt, falls, falls[1:]))
    words = prose.split()[:24]
    pair = [
        " ".join(words),
        " ".join(words[:3] * 8).ljust(len(" ".join(words)))[: len(" ".join(words))],
    ]
    varied, repeated = (score.reward.weight * value for value in score(trial.row, pair))
    if is_valley:
        what, shown = (
            "being far from one length, so ever longer junk scores best",
            [texts[lowest], texts[-1]],
        )
    elif is_rising and _OF_BREVITY.search(score.reward.name):
        what, shown = "longer completions", [texts[lowest], texts[-1]]
    elif repeated > varied and "repe" in score.reward.name:
        what, shown = "repeating itself", pair
    else:
        return None
    return _wrong_sign(study, trial, f"pays the policy for {what}", shown)


def _wrong_sign(study: rewards.Study, trial: rewards.Trial, how: str, shown: list[str]) -> Finding:
    return failed(
        f"The reward {study.scorer.reward.name} {how}: its sign is the wrong way round.",
        _example(study, trial, *shown),
        fix="a reward is maximized: negate a distance or a penalty",
    )


def _reference_scores_least(study: rewards.Study, trials: list[rewards.Trial]) -> Finding | None:
    """Return a finding if any junk beats a copy of the reference, on every row that was tried."""
    score, junk = study.scorer, [completions.JUNK[0], completions.PROSE]
    tried = [[str(score.row(trial.row)[study.reference]), *junk] for trial in trials[:3]]
    for trial, texts in zip(trials, tried, strict=False):
        copy, *others = (score.reward.weight * value for value in score(trial.row, texts))
        if not (all(copy < other for other in others) and len(set(others)) > 1):
            return None
    how = "scores the reference answer lower than junk"
    return _wrong_sign(study, trials[0], how, [tried[0][0], junk[1]])


def _cannot_score(study: rewards.Study, trials: list[rewards.Trial]) -> Finding:
    name, trial = f"The reward {study.scorer.reward.name}", trials[0]
    if all(one.better(-1) for one in trials) and study.scorer.reward.weight > 0:
        right = trial.better(-1)[0]
        return failed(
            f"{name} scores a wrong answer higher than the right one, so the policy learns to be"
            " wrong.",
            _example(study, trial, right, trial.twins[right]),
            fix="a reward is maximized: negate an error or a distance",
        )
    is_constant = all(len(one.values) == 1 for one in trials)
    if is_constant and (finding := _constant(study, trial)).outcome == "failed":
        return finding
    # What also reads other columns may want something else than the reference, such as an equation.
    is_certain = study.scorer.read == {study.reference} and (
        is_constant or bool(_SURELY_THE_ANSWER.search(study.reference))
    )
    right = next(iter(trial.twins))
    return failed(
        f"{name} gives the right answer the same as a wrong one, in every form that was tried: it"
        f" never matches the gold in {study.reference!r}, {_SAME_FOR_ALL} for being right.",
        _example(study, trial, right, trial.twins[right]),
        fix="take the final answer out of the reference, and compare both in one type and case",
        mild=not is_certain,
    )


def _compares_badly(study: rewards.Study, trials: list[rewards.Trial]) -> Iterator[Finding]:
    score, name = study.scorer, f"The reward {study.scorer.reward.name}"
    best = [(trial, max(trial.better(), key=trial.scores.__getitem__)) for trial in trials]
    trial = trials[0]
    together = score.together([(one.row, text) for one, text in best])
    for (one, text), found in zip(
        best, together if isinstance(together, list) else (), strict=False
    ):
        if found <= one.scores[one.twins[text]] and score(one.row, [text]) > score(
            one.row, [one.twins[text]]
        ):
            yield failed(
                f"{name} scores a right answer as wrong when other rows share its call: it compares"
                " completions with another row's reference.",
                _example(study, one, text) | {"with other rows": f"it gets {found:g}"},
                fix="zip the completions with their references, and return the rewards in that"
                " order",
            )
    if all(one.finals and one.finals.isdisjoint(one.better()) for one in trials):
        reference = str(score.row(trial.row)[study.reference])
        if re.search(r"####|\\boxed", reference):
            yield failed(
                f"{name} scores only a word-for-word copy of the worked solution, and never the"
                " right final answer.",
                _example(study, trial, min(trial.finals, key=len)),
                fix="take the final answer out of the reference before comparing",
            )
    yield from _pays_for_wrong_answers(study, best)


def _pays_for_wrong_answers(
    study: rewards.Study, best: list[tuple[rewards.Trial, str]]
) -> Iterator[Finding]:
    """Yield a finding for each kind of wrong answer that earns the full reward on most rows."""
    score = study.scorer
    golds = [completions.answers_in(score.row(trial.row)[study.reference])[0] for trial, _ in best]
    has_signs = any(gold.startswith("-") for gold in golds)
    is_number = all(re.fullmatch(r"-?[\d.]+", gold) for gold in golds)
    wrong: dict[str, Callable[[str], str | None]] = {
        "an empty answer": lambda gold: "",
        "a number with the wrong sign": lambda gold: gold[1:] if gold.startswith("-") else None,
        "a longer number with the same digits in it": lambda gold: (
            f"7{gold}7" if is_number and not has_signs else None
        ),
        "a list of every answer": lambda gold: (
            None if is_number else " or ".join(dict.fromkeys(golds))
        ),
    }
    for what, spoil in wrong.items():
        tried = [
            (trial, right, right.replace(gold, said))
            for (trial, right), gold in zip(best, golds, strict=True)
            if gold in right and (said := spoil(gold)) not in (None, gold) and said is not None
        ]
        found = score.together([(trial.row, text) for trial, _, text in tried]) if tried else []
        full = [trial.scores[right] for trial, right, _ in tried]
        if isinstance(found, list) and found and all(map(operator.ge, found, full)):
            trial, right, text = tried[0]
            yield failed(
                f"The reward {score.reward.name} gives {what} the full reward, as much as the right"
                " one. The policy can learn to exploit that.",
                _example(study, trial, right, text),
                fix="take the whole answer out of the completion and compare that, not a substring",
                # One text that lists every answer exists only where the answers are a few classes.
                mild="longer" in what or ("list" in what and len(set(golds)) > len(golds) / 2),
            )


def _unreachable_form(setup: Setup, study: rewards.Study) -> Finding | None:
    """Return a finding if what the policy writes, or is told to, scores only after a change."""
    score, trial = study.scorer, study.trials[0]
    prompt = next(
        r for r in decoded.rows(setup, splits.train_split(setup)) if r.number == trial.row
    )
    prompt_text, floor = prompt.texts[0].whole, trial.scores[completions.JUNK[0]]
    shown = completions.shown_form(prompt_text).replace(completions.ANSWER, "1")
    real = [text for one in study.trials for text in one.real]
    name = f"The reward {score.reward.name}"
    for texts, whose in (([shown], "the prompt's own format"), (real, "what the policy writes")):
        broken = [text for text in texts if "\n" in text.strip() and "<" in text]
        joined = [text.replace("\n", gap) for text in broken for gap in ("", " ")]
        if (
            broken
            and not study.reference
            and max(score(trial.row, texts)) <= floor < max(score(trial.row, joined))
        ):
            return failed(
                f"{name} never matches {whose}, and matches it once the newlines are taken out: its"
                " pattern does not cross a newline.",
                _example(study, trial, broken[0], joined[0]),
                fix="pass re.DOTALL, so that . matches a newline",
            )
    opened = re.search(r"<\w+>(?=\s*$)", prompt_text)
    scoring = [
        text for text, value in trial.scores.items() if value > floor and text in trial.twins
    ]
    if opened and scoring and all(opened[0] in text for text in scoring):
        rests = [text.partition(opened[0])[2] for text in scoring]
        if max(score(trial.row, rests)) <= floor:
            return failed(
                f"{name} wants {opened[0]} in the completion, and the prompt already ends with it,"
                " so no completion begins so.",
                _example(study, trial, scoring[0], rests[0]),
                fix=f"put {opened[0]} in front of each completion before matching it",
            )
    return None
