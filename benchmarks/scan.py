"""Times the data stage on tokenized rows with one bad label, against a plain loop over the rows.

    python benchmarks/scan.py [--rows 1000000] [--times 10]

Each measurement is a real pytest run on a data set on disk, read once beforehand. The larger set
takes 6.5 GB at the defaults. The exit status is 1 if a target is missed.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa

from pytest_hftrain.checks import RANGES
from pytest_hftrain.engine.catalog import STAGES

VOCABULARY, POSITIONS, CLASSES = 30_000, 512, 3
BATCH = 1000  # as `Dataset.map` writes them
# What duplicate detection keeps for each row: a number, a hash and a label, and a sorted copy.
BYTES_FOR_DUPLICATES = 4 + 8 + 4 + 8


def write_rows(path, count):
    rng, bad = np.random.default_rng(0), count * 9 // 10 + 7
    kinds = dict(
        input_ids=pa.list_(pa.int32()), attention_mask=pa.list_(pa.int8()), label=pa.int64()
    )
    with pa.ipc.new_stream(str(path), pa.schema(kinds)) as writer:
        for start in range(0, count, BATCH):
            offsets = np.cumsum([0, *rng.integers(96, 161, BATCH)], dtype=np.int32)
            ids = rng.integers(1, VOCABULARY, offsets[-1], dtype=np.int32)
            labels = np.where(
                np.arange(start, start + BATCH) == bad, 9, rng.integers(CLASSES, size=BATCH)
            )
            lists = [
                pa.ListArray.from_arrays(offsets, v) for v in (ids, np.ones(len(ids), np.int8))
            ]
            writer.write_batch(pa.record_batch([*lists, labels], names=list(kinds)))
    return bad


def make_trainer():
    import torch
    import transformers as tf
    from datasets import Dataset

    def collate(rows):
        def pad(name):
            columns = [torch.tensor(row[name]) for row in rows]
            return torch.nn.utils.rnn.pad_sequence(columns, batch_first=True)

        labels = torch.tensor([row["label"] for row in rows])
        return dict(input_ids=pad("input_ids"), attention_mask=pad("attention_mask"), labels=labels)

    config = tf.BertConfig(
        vocab_size=VOCABULARY, max_position_embeddings=POSITIONS, num_labels=CLASSES,
        hidden_size=64, intermediate_size=128, num_hidden_layers=2, num_attention_heads=2,
    )  # fmt: skip
    model, data = tf.BertForSequenceClassification(config), Dataset.from_file(os.environ["ROWS"])
    return tf.Trainer(model, tf.TrainingArguments("out", report_to=[]), collate, data)


def plain_loop(path):
    from datasets import Dataset

    data = Dataset.from_file(str(path))
    began = time.perf_counter()
    found = [
        number
        for number, row in enumerate(data)
        if not 0 <= min(row["input_ids"]) <= max(row["input_ids"]) < VOCABULARY
        or len(row["input_ids"]) > POSITIONS
        or not 0 <= row["label"] < CLASSES
    ]
    return time.perf_counter() - began, found


def private_bytes(process):
    """Resident memory without the mapped data file, which the system can drop at any time."""
    try:
        used = [child.memory_info() for child in process.children()]
    except psutil.Error:
        return 0
    return max((getattr(u, "private", u.rss - getattr(u, "shared", 0)) for u in used), default=0)


def data_stage(path):
    report = path.with_suffix(".json")
    command = [sys.executable, "-m", "pytest", "-q", "-p", "no:cacheprovider", "-m", "data"]
    command += [f"--hftrain={Path(__file__).resolve()}:make_trainer", f"--hftrain-json={report}"]
    run = psutil.Popen(
        command, cwd=path.parent, env=os.environ | {"ROWS": str(path)}, stdout=subprocess.DEVNULL
    )
    peak = 0
    while run.poll() is None:
        peak = max(peak, private_bytes(run))
        time.sleep(0.01)
    checks = {
        check["name"]: check for check in json.loads(report.read_text())["setups"][0]["checks"]
    }
    assert [
        name
        for name, check in checks.items()
        if check["outcome"] in ("failed", "errored", "blocked")
    ] == ["labels_in_range"], checks
    seconds = {name: checks[name]["seconds"] for name in STAGES["data"]}
    return dict(
        named=checks["labels_in_range"]["measured"]["rows"]["train"]["first"],
        ranges=sum(seconds[name] for name in RANGES),
        stage=sum(seconds.values()),
        peak=peak,
        seconds=seconds,
    )


def measure(folder, count, with_loop):
    path = Path(folder, "rows.arrow")
    bad = write_rows(path, count)
    data_stage(path)  # warms the disk cache
    runs = [data_stage(path) for _ in range(3)]
    assert all(run["named"] == [bad] for run in runs)
    result = {
        key: statistics.median(run[key] for run in runs) for key in ("ranges", "stage", "peak")
    }
    print(
        f"{count:,} rows: row {bad} named; range checks {result['ranges']:.2f} s, data stage"
        f" {result['stage']:.2f} s, {result['peak'] / 1e6:.0f} MB"
    )
    print(
        "  " + ", ".join(f"{name} {seconds:.2f}" for name, seconds in runs[-1]["seconds"].items())
    )
    if with_loop:
        result["loop"], found = plain_loop(path)
        assert found == [bad]
        print(f"  plain loop {result['loop']:.1f} s")
    return result


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000, help=f"a multiple of {BATCH}")
    parser.add_argument("--times", type=int, default=10, help="how much larger the second set is")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        small = measure(folder, options.rows, with_loop=True)
        large = measure(folder, options.rows * options.times, with_loop=False)
    set_aside = BYTES_FOR_DUPLICATES * options.rows * (options.times - 1)
    results = [
        ("range checks, times faster than the loop", small["loop"] / small["ranges"], ">=", 100),
        ("data stage, times faster than the loop", small["loop"] / small["stage"], ">=", 10),
        (
            "growth in time, range checks",
            large["ranges"] / small["ranges"],
            "<=",
            1.2 * options.times,
        ),
        ("growth in time, data stage", large["stage"] / small["stage"], "<=", 1.2 * options.times),
        ("growth in memory, hashes aside", (large["peak"] - set_aside) / small["peak"], "<=", 1.5),
    ]
    for title, ratio, sign, target in results:
        print(f"{title}: {ratio:.2f} (target {sign} {target:g})")
    print(f"growth in memory, in all: {large['peak'] / small['peak']:.2f}")
    return not all(r >= t if sign == ">=" else r <= t for _, r, sign, t in results)


if __name__ == "__main__":
    sys.exit(main())
