from __future__ import annotations

from collections import Counter
from pathlib import PurePath

from pytest_hftrain import probes
from pytest_hftrain.checks import check
from pytest_hftrain.core.finding import (
    Finding,
    failed,
    passed,
    skipped,
    unexamined,
)
from pytest_hftrain.core.words import counted, listed
from pytest_hftrain.setup.bench import Bench

_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")


@check(needs=["ranks_finish_steps", "checkpoint_saves"], asked_by="ranks")
def ranks_save_once(bench: Bench) -> Finding:
    """Under several processes, each file of a checkpoint is written by one rank.

    A `_save` or a callback of your own runs on every rank. Their writes to one file interleave, and
    now and then leave it corrupt.
    """
    first = probes.ranks.cause(probes.ranks.flight(bench))
    if first and first.raised and probes.ranks.phase(first) == "checkpoint":
        return failed(
            f"Under several processes, saving raises {first.raised.kind} on rank {first.rank}.",
            fix="write, move and delete files only if args.should_save",
            raised=first.raised,
        )
    ranks = probes.ranks.facts(bench, "a save")
    if not ranks[0].saved:
        return skipped("The run saves no checkpoint.")
    writers = Counter(
        file
        for rank in ranks
        for file in rank.written
        if file.startswith("checkpoint") or file.endswith(_WEIGHTS)
    )
    if repeated := sorted(PurePath(file).name for file, count in writers.items() if count > 1):
        return failed(
            f"Every rank writes the same {counted(len(repeated), 'checkpoint file')} at once, which"
            " can corrupt it.",
            {"written more than once": listed(repeated)},
            fix="save only if args.should_save, or state.is_world_process_zero",
        )
    if not writers:
        return unexamined("No rank was seen to write into the checkpoint's folder.")
    return passed(f"Each of {counted(len(writers), 'file')} is written by one rank.")
