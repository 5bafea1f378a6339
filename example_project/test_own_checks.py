"""A check of this project's own, written with the plugin's fixtures."""

import pytest


@pytest.mark.hftrain("chat")
def test_the_loss_is_on_the_answers_alone(hftrain_trainer, hftrain_batch):
    tokenizer = hftrain_trainer.data_collator.tokenizer
    for labels in hftrain_batch["labels"]:
        assert tokenizer.decode(labels[labels != -100]).startswith(("We are", "Thank you"))
