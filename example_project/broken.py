"""The example's setups with one mistake each. Try `pytest --hftrain=broken:head_too_small`."""

import chat
import classifier
from transformers import default_data_collator


def head_too_small():
    return classifier.make_trainer(num_labels=2)


def collator_without_padding():
    trainer = classifier.make_trainer()
    trainer.data_collator = default_data_collator
    return trainer


def misspelt_lora_target():
    return chat.make_trainer(targets=["q_proj", "v_porj"])


def stop_token_masked():
    trainer = chat.make_trainer()
    trainer.train_dataset = trainer.train_dataset.map(
        lambda row: {"labels": [*row["labels"][:-1], -100]}
    )
    return trainer
