"""Sorts product reviews into negative, neutral and positive."""

import tiny
from datasets import load_dataset
from transformers import (
    AutoModelForSequenceClassification,
    AutoTokenizer,
    BertConfig,
    DataCollatorWithPadding,
    Trainer,
    TrainingArguments,
)


def accuracy(prediction):
    logits, labels = prediction
    return {"accuracy": float((logits.argmax(-1) == labels).mean())}


def make_trainer(checkpoint=None, num_labels=3):
    """Without a checkpoint, a small model is trained from scratch."""
    reviews = load_dataset("csv", data_files="data/reviews.csv", split="train")
    reviews = reviews.class_encode_column("label")
    if checkpoint:
        tokenizer = AutoTokenizer.from_pretrained(checkpoint)
        model = AutoModelForSequenceClassification.from_pretrained(
            checkpoint, num_labels=num_labels
        )
    else:
        tokenizer = tiny.learn_tokenizer(list(reviews["text"]))
        config = BertConfig(vocab_size=len(tokenizer), num_labels=num_labels, **tiny.LAYERS)
        model = AutoModelForSequenceClassification.from_config(config)
    reviews = reviews.map(
        lambda rows: tokenizer(rows["text"], truncation=True, max_length=128), batched=True
    )
    splits = reviews.train_test_split(test_size=0.2, seed=0)
    arguments = TrainingArguments(
        "runs/classifier",
        learning_rate=5e-5 if checkpoint else 1e-3,
        eval_strategy="epoch",
        save_strategy="epoch",
    )
    return Trainer(
        model,
        arguments,
        data_collator=DataCollatorWithPadding(tokenizer),
        train_dataset=splits["train"],
        eval_dataset=splits["test"],
        compute_metrics=accuracy,
    )


def on_distilbert():
    return make_trainer("distilbert/distilbert-base-uncased")


if __name__ == "__main__":
    on_distilbert().train()
