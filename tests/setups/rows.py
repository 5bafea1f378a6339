"""Rows that do not load, or that load and teach the wrong thing."""

import functools
import math

import kit
import numpy as np
import torch
import transformers as tf
from datasets import ClassLabel
from harness import fault, sound

from setups import tasks


def encoded_lazily(rows):
    tokenizer = kit.tokenizer(wraps=True)
    data = kit.table(rows).with_transform(
        lambda rows: dict(tokenizer(rows["text"]), labels=rows["label"])
    )
    return kit.classifier(data, remove_unused_columns=False)


@fault("rows_load", r"Row 2345 .*column 'text' is None", scan_rows=50)
def missing_text_beyond_the_budget():
    return encoded_lazily(kit.changed(kit.reviews(3000), 2345, text=None))


@fault(
    "rows_load", r"Row 5 .*mode RGBA, where other rows have an image of mode RGB.*convert\('RGB'\)"
)
def picture_with_an_alpha_channel():
    def strict(rows):
        assert all(image.mode == "RGB" for image in rows["image"])
        return tasks.to_pixels(rows)

    columns = tasks.pictures()
    columns["image"][5].putalpha(255)
    return tasks.images(columns, strict)


@fault("rows_load", r"Row 31 .*IndexError")
def length_is_one_too_many():
    class Rows(torch.utils.data.Dataset):
        rows = kit.encoded_reviews(31)

        def __len__(self):
            return 32

        def __getitem__(self, index):
            return self.rows[index]

    return kit.classifier(Rows())


@fault("values_sane", r"A target in labels is NaN.*1 of 3,000 rows; row 2121")
def one_target_is_nan():
    return tasks.regression(kit.changed(tasks.scored_rows(3000), 2121, label=math.nan))


@sound("values_sane")
def loss_masks_missing_targets():
    def loss(trainer, model, inputs):
        labels = inputs.pop("labels")
        outputs, known = model(**inputs), labels.isfinite()
        return torch.nn.functional.mse_loss(outputs.logits[known, 0], labels[known]), outputs

    return tasks.regression(
        kit.changed(tasks.scored_rows(), 20, label=math.nan), kind=kit.with_loss(loss)
    )


@fault("values_sane", r"Row 9 of the train data has no labels")
def label_is_none():
    rows = kit.changed(kit.encoded_reviews(padding="max_length", max_length=20), 9, label=None)
    return kit.classifier(rows, collator=tf.default_data_collator)


@fault("values_sane", r"rescaled twice")
def pixels_divided_twice():
    return tasks.images(transform=lambda rows: tasks.to_pixels(rows, scale=255 * 255 * 2))


@fault("values_sane", r"never rescaled", "warned")
def pixels_never_divided():
    return tasks.images(transform=lambda rows: tasks.to_pixels(rows, scale=1))


@fault("values_sane", r"16-bit integers")
def audio_as_integers():
    rows = tasks.spoken_rows("input_values", 600)
    return tasks.speech_with_ctc(
        [row | dict(input_values=row["input_values"] * 9000) for row in rows]
    )


def word_tags(pad_to=None):
    """The tokenizer makes three tokens of the first word."""
    rows = tasks.tagged_rows()
    for row in rows:
        tags = row["labels"][3:-1]
        row["labels"] = tags + [-100] * (len(row["input_ids"]) - len(tags)) * bool(pad_to)
    return tasks.token_classification(rows)


@fault("columns_aligned", r"A row has \d+ labels for \d+ input tokens.*word_ids")
def one_tag_for_each_word():
    return word_tags()


@fault("columns_aligned", r"one for each word")
def word_tags_padded_to_length():
    return word_tags(pad_to=True)


@fault("columns_aligned", r"attention_mask for.*row 1500")
def mask_not_extended_in_one_row():
    rows = kit.answers(2000)
    return kit.language_model(
        kit.changed(rows, 1500, attention_mask=rows[1500]["attention_mask"][:-1])
    )


@fault("columns_aligned", r"prompt and answer as one sequence")
def causal_model_given_seq2seq_rows():
    return kit.language_model(tasks.summary_rows())


@sound("columns_aligned", "targets_aligned")
def collator_joins_prompt_and_answer():
    pad = tf.DataCollatorForSeq2Seq(kit.tokenizer())

    def collate(rows):
        return pad(
            [
                dict(
                    input_ids=r["input_ids"] + r["labels"],
                    labels=[-100] * len(r["input_ids"]) + r["labels"],
                )
                for r in rows
            ]
        )

    return kit.language_model(tasks.summary_rows(), collator=collate)


def named(rows, names):
    renumbered = [row | dict(label=names.index(kit.CLASSES[row["label"]])) for row in rows]
    return kit.table(renumbered).cast_column("label", ClassLabel(names=names))


@fault("label_names_agree", r"differ between train and eval: 'good' is 2 in one and 0")
def splits_numbered_each_by_itself():
    return kit.classifier(
        named(kit.encoded_reviews(), kit.CLASSES),
        evaluation=named(kit.encoded_reviews(12, 1), kit.CLASSES[::-1]),
    )


@fault("label_names_agree", r"differ between train and eval")
def ids_differ_and_only_a_text_column_tells():
    train = [row | dict(mood=kit.CLASSES[row["label"]]) for row in kit.encoded_reviews()]
    held = [
        r | dict(mood=kit.CLASSES[r["label"]], label=2 - r["label"])
        for r in kit.encoded_reviews(16, 1)
    ]
    return kit.classifier(train, evaluation=held)


@fault("label_names_agree", r"differ between train and id2label")
def id2label_in_another_order():
    net = kit.model(
        "bert", "SequenceClassification", id2label=dict(enumerate(["GOOD", "FAIR", "BAD"]))
    )
    return kit.classifier(named(kit.encoded_reviews(), kit.CLASSES), net=net)


@sound("label_names_agree", "splits_disjoint", "loader_mixes_rows", "tokenizer_matches_model")
def other_words_for_the_same_classes():
    net = kit.model(
        "bert", "SequenceClassification", id2label=dict(enumerate(["no", "maybe", "yes"]))
    )
    return kit.classifier(
        named(kit.encoded_reviews(), kit.CLASSES), net=net, evaluation=kit.encoded_reviews(12, 1)
    )


@fault("label_names_agree", r"same class")
def head_of_a_sorted_corpus():
    return kit.classifier(sorted(kit.encoded_reviews(90), key=lambda row: row["label"])[:20])


@fault("splits_disjoint", r"100% of the eval rows are also in the training data.*train row 2900")
def evaluation_is_a_slice_of_training_padded_otherwise():
    held = kit.encoded_reviews(3000, padding="max_length", max_length=30)[2900:]
    return kit.classifier(kit.encoded_reviews(3000), evaluation=held)


@fault("splits_disjoint", r"2% of the eval rows", "warned")
def one_row_in_both_splits():
    return kit.classifier(evaluation=kit.encoded_reviews(49, 1) + kit.encoded_reviews(1))


@fault("splits_disjoint", r"also in the training data")
def leak_behind_an_augmentation():
    def noisy(rows):
        found = tasks.to_pixels(rows)
        return found | dict(
            pixel_values=[x + torch.randn_like(x) / 99 for x in found["pixel_values"]]
        )

    trainer = tasks.images(transform=noisy)
    trainer.eval_dataset = trainer.train_dataset.select(range(8)).with_transform(tasks.to_pixels)
    return trainer


@fault("splits_disjoint", r"identical input")
def the_columns_name_is_encoded():
    return kit.classifier([dict(kit.tokenizer(wraps=True)("item"), label=n % 3) for n in range(24)])


def masked_out(count):
    rows = kit.answers(40)
    return kit.language_model(
        [r | dict(labels=[-100] * len(r["labels"])) if n < count else r for n, r in enumerate(rows)]
    )


@fault("rows_have_targets", r"100% of the train rows every label is masked")
def every_label_masked():
    return masked_out(40)


@fault("rows_have_targets", r"2 of 40 rows; first: 0, 1", "warned")
def two_rows_masked():
    return masked_out(2)


@fault("rows_have_targets", r"answer span is token 0")
def no_answer_is_ever_found():
    return tasks.extractive_qa(
        [row | dict(start_positions=0, end_positions=0) for row in tasks.span_rows()]
    )


def cut(rows, length):
    return [{name: values[:length] for name, values in row.items()} for row in rows]


@fault("text_survives_encoding", r"Truncation to 20 tokens cuts off or drops the answer in \d\d%")
def answers_cut_off():
    return kit.language_model(cut(kit.answers(40), 20))


@fault("text_survives_encoding", r"Truncation to 2 tokens")
def summaries_cut_off():
    tokenizer = kit.tokenizer()
    rows = [
        dict(
            tokenizer(r["text"]),
            labels=tokenizer(r["text"], truncation=True, max_length=2)["input_ids"],
        )
        for r in kit.reviews(24)
    ]
    return tasks.seq2seq(rows)


@sound("text_survives_encoding")
def whole_summaries_padded_to_the_length_that_cuts_some_texts():
    encode = functools.partial(
        kit.tokenizer(), truncation=True, padding="max_length", max_length=12
    )
    rows = []
    for row in kit.reviews(24):
        ids = encode(f"{row['thing']} {row['mood']} </s>")["input_ids"]
        rows.append(dict(encode(row["text"]), labels=[i if i != kit.PAD else -100 for i in ids]))
    return tasks.seq2seq(rows)


@fault("text_survives_encoding", r"unknown token 1 '<unk>'")
def text_in_another_language():
    tokenizer = kit.tokenizer(wraps=True)
    return kit.classifier(
        [
            dict(tokenizer("ein ganz neuer Satz " + r["text"]), label=r["label"])
            for r in kit.reviews(32)
        ]
    )


@fault("text_survives_encoding", r"start token 2 '<s>' twice", "warned")
def start_token_twice():
    tokenizer = kit.tokenizer(wraps=True)
    return kit.classifier(
        [dict(tokenizer("<s> " + r["text"]), label=r["label"]) for r in kit.reviews(32)]
    )


@fault("label_names_agree", r"order of a set.*enumerate\(set\(", "warned")
def classes_numbered_by_a_set():
    names = [kit.CLASSES[row["label"]] for row in kit.reviews(32)]
    ids = {name: number for number, name in enumerate(set(names))}
    rows = zip(kit.encoded_reviews(), names, strict=True)
    return kit.classifier([dict(row, label=ids[name]) for row, name in rows])


@sound("label_names_agree")
def classes_from_a_set_that_is_sorted_later():
    names = [kit.CLASSES[row["label"]] for row in kit.reviews(32)]
    distinct = list(set(names))
    distinct.sort()
    rows = zip(kit.encoded_reviews(), names, strict=True)
    return kit.classifier([dict(row, label=distinct.index(name)) for row, name in rows])


@fault("text_survives_encoding", r"decoder start token", "warned")
def decoder_start_token_twice():
    rows = tasks.spoken_rows("input_features", (8, 40))
    return tasks.speech_to_text([row | dict(labels=[kit.BOS, *row["labels"]]) for row in rows])


@sound("text_survives_encoding")
def start_token_twice_in_a_decoder_that_forces_nothing():
    rows = [row | dict(labels=[kit.BOS, *row["labels"]]) for row in tasks.summary_rows()]
    return tasks.seq2seq(rows, "bart")


@sound(
    "text_survives_encoding",
    "rows_have_targets",
    "columns_aligned",
    "padding_masked",
    "collator_preserves_rows",
)
def one_long_answer_cut():
    rows = kit.answers(80)
    rows[3] = {name: [*values[:-1], *values[-3:-1] * 8] for name, values in rows[3].items()}
    return kit.language_model(rows)


@fault("tokenizer_matches_model", r"not the checkpoint's.*to the tokenizer.*to the model")
def tokenizer_of_another_model():
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = kit.tokenizer().convert_ids_to_tokens(range(kit.VOCABULARY))
    backend = Tokenizer(
        models.WordLevel({w: n for n, w in enumerate(words[:6] + words[:5:-1])}, "<unk>")
    )
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    other = tf.PreTrainedTokenizerFast(tokenizer_object=backend, pad_token="<pad>")
    return kit.classifier(
        [dict(other(r["text"]), label=r["label"]) for r in kit.reviews(32)], tokenizer=other
    )


@fault("tokenizer_matches_model", r"padded with id 0 '<pad>', but config.pad_token_id is 4")
def decoder_classifier_looks_for_another_pad_id():
    net = kit.model("gpt2", "SequenceClassification", num_labels=3, pad_token_id=kit.MASK)
    return kit.classifier(
        net=net, tokenizer=None, collator=tf.DataCollatorWithPadding(kit.tokenizer())
    )


@sound("values_sane", "labels_in_range", "rows_load")
def formatted_shuffled_and_filtered():
    data = (
        kit.table(kit.encoded_reviews(2400))
        .shuffle(0)
        .filter(lambda row: row["label"] != 1 or np.sum(row["input_ids"]) % 2)
    )
    return kit.classifier(data.with_format("torch"))


@fault("rows_load", r"__len__ says that the train data has 2 rows")
def length_counts_the_keys():
    class Rows(torch.utils.data.Dataset):
        encoded = kit.tokenizer(wraps=True)([row["text"] for row in kit.reviews(24)])

        def __len__(self):
            return len(self.encoded)

        def __getitem__(self, index):
            return {name: values[index] for name, values in self.encoded.items()} | dict(
                label=index % 3
            )

    return kit.classifier(Rows())


@sound("values_sane")
def pictures_of_one_flat_colour():
    from PIL import Image

    colours = [(200 * (n % 3 == 0) + n, 200 * (n % 3 == 1), 200 * (n % 3 == 2)) for n in range(24)]
    return tasks.images(
        dict(
            image=[Image.new("RGB", (48, 48), colour) for colour in colours],
            label=[n % 3 for n in range(24)],
        )
    )
