import pytest
import torch
from harness import findings, having
from setups import ranges, tasks

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA"),
]


def test_a_label_out_of_range_does_not_poison_the_card():
    assert list(having(findings(ranges.head_too_small), "failed", "errored")) == ["labels_in_range"]
    found = findings(tasks.sequence_classification)
    assert found["trainer_builds"].measured["device"].startswith("cuda")
    assert having(found, "failed", "errored") == {}
