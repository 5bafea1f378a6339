"""The Arrow scan against plain Python, and what the results say was covered."""

import itertools

import hypothesis
import kit
import numpy as np
import pytest
from datasets import Dataset, Features, Sequence, Value, load_from_disk
from harness import finding, findings
from hypothesis import strategies as st
from setups import collators, rows

from pytest_hftrain.data import arrow

TOKENS = st.lists(st.sampled_from([-100, -1, 0, 3, 9, 10, 2**31 - 1]), max_size=4)


@hypothesis.settings(derandomize=True, database=None, max_examples=60, deadline=None)
@hypothesis.given(
    table=st.lists(
        st.tuples(st.none() | TOKENS, st.lists(TOKENS, max_size=3)), min_size=1, max_size=12
    ),
    data=st.data(),
)
def test_the_scan_agrees_with_a_loop_over_the_rows(table, data):
    features = Features(flat=Sequence(Value("int32")), nested=Sequence(Sequence(Value("int64"))))
    dataset = Dataset.from_list(
        [dict(flat=flat, nested=nested) for flat, nested in table], features
    )
    picked = data.draw(
        st.none() | st.lists(st.integers(0, len(table) - 1), min_size=1, max_size=15)
    )
    dataset = dataset.select(picked) if picked else dataset
    scanned = {}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(arrow, "_MOST_CHUNK_ROWS", 3)
        patch.setattr(arrow, "_INDEX_BLOCK", 4)
        for chunk in arrow.Stored(dataset).chunks(["flat", "nested"]):
            flat, nested = chunk.columns["flat"], chunk.columns["nested"]
            facts = flat.outside(10, -100), flat.widths, nested.outside(10), nested.widths
            scanned |= dict(zip(chunk.rows.tolist(), np.transpose(facts).tolist(), strict=True))
    assert scanned == {
        number: [
            any(not 0 <= token < 10 and token != -100 for token in row["flat"] or ()),
            len(row["flat"] or ()),
            any(not 0 <= token < 10 for part in row["nested"] for token in part),
            max(map(len, row["nested"]), default=0),
        ]
        for number, row in enumerate(dataset)
    }


def test_every_row_on_disk_is_scanned_whatever_the_budget(tmp_path):
    kit.table(kit.changed(kit.encoded_reviews(5000), 4321, label=7)).save_to_disk(tmp_path / "rows")
    data = load_from_disk(tmp_path / "rows").shuffle(0, keep_in_memory=True)
    found = findings(
        lambda: kit.classifier(data), ["ids_below_vocab", "labels_in_range"], scan_rows=10
    )
    assert found["ids_below_vocab"].evidence == {"train": "all 5,000 rows"}
    assert found["labels_in_range"].measured["rows"]["train"]["first"] == [
        list(data["label"]).index(7)
    ]


def test_lazy_rows_get_a_stated_budget_and_a_setting_reads_them_all():
    def factory():
        return kit.classifier(tuple(kit.changed(kit.encoded_reviews(4000), 1999, label=7)))

    within = finding(factory, "labels_in_range", scan_rows=1200)
    assert within.evidence == {"train": "1,200 of 4,000 rows, spread over the whole set"}
    assert finding(factory, "labels_in_range", scan_rows="all").measured["rows"]["train"][
        "first"
    ] == [1999]


def test_the_budget_is_spread_over_the_whole_set():
    def factory():
        spoiled = [row | dict(label=7) for row in kit.encoded_reviews(4000)[3900:3950]]
        return kit.classifier((*kit.encoded_reviews(3900), *spoiled, *kit.encoded_reviews(50, 1)))

    assert finding(factory, "labels_in_range", scan_rows=1000).outcome == "failed"


@pytest.mark.parametrize(("budget", "read"), [(300, "300"), ("all", "480")])
def test_an_endless_stream_ends_at_the_budget_or_with_the_run(budget, read):
    def factory():
        return kit.classifier(
            collators.Stream(itertools.cycle(kit.encoded_reviews())), max_steps=120
        )

    assert finding(factory, "rows_load", scan_rows=budget).evidence == {
        "train": f"the first {read} rows of a stream"
    }


def test_a_collator_that_tokenizes_is_judged_by_what_it_returns():
    def factory():
        def collate(found):
            batch = kit.tokenizer(wraps=True)(
                [row["text"] for row in found], padding=True, return_tensors="pt"
            )
            return dict(batch, labels=kit.torch.tensor([row["label"] for row in found]))

        texts = kit.changed(kit.reviews(40), 17, text="item " * 70)
        return kit.classifier(texts, collator=collate, remove_unused_columns=False)

    found = finding(factory, "lengths_below_positions")
    assert (found.outcome, found.measured["rows"]["train"]["first"]) == ("failed", [17])


def test_a_row_that_raises_is_withheld_with_the_rest():
    def factory():
        def fails(found):
            raise ValueError(found["text"])

        return kit.classifier(
            rows.encoded_lazily(kit.reviews(8)).train_dataset.with_transform(fails),
            remove_unused_columns=False,
        )

    assert "item 0" in finding(factory, "rows_load").message
    assert "item 0" not in finding(factory, "rows_load", quote_rows=False).message
