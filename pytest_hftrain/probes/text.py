"""The setup's tokenizer, and the token ids that mean something to generation."""

from __future__ import annotations

from typing import Any

from transformers import PreTrainedTokenizerBase

from pytest_hftrain.setup import internals
from pytest_hftrain.setup.bench import Bench, probe
from pytest_hftrain.setup.reach import reachable


@probe("looking for the tokenizer")
def tokenizer(bench: Bench) -> Any:
    """Return the trainer's own, else one that its collator or data holds, else the one loaded."""
    trainer = bench.trainer
    holders = (internals.processor_of(trainer), trainer.data_collator, trainer.train_dataset)
    for holder in holders:
        for _, value in reachable(holder, ""):
            if isinstance(value, PreTrainedTokenizerBase):
                return value
    loaded = bench.sandbox.loads.tokenizers
    return loaded[-1] if len({found.name_or_path for found in loaded}) == 1 else None


def token_name(bench: Bench, token: int) -> str:
    """Return an id with its spelling where it is a special or an added token, as in 2 '</s>'."""
    found = tokenizer(bench)
    if found is not None and token in {*found.all_special_ids, *found.get_added_vocab().values()}:
        return f"{token} {found.convert_ids_to_tokens(int(token))!r}"
    return str(token)


def stop_ids(bench: Bench) -> list[int]:
    """Return the ids at which generation stops, the tokenizer's first."""
    model = bench.trainer.model
    owners = (tokenizer(bench), *(getattr(model, n, None) for n in ("generation_config", "config")))
    found: list[int] = []
    for owner in owners:
        ids = getattr(owner, "eos_token_id", None)
        found += ids if isinstance(ids, list) else [] if ids is None else [ids]
    return list(dict.fromkeys(found))
