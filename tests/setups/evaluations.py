"""Evaluations and metrics."""

import kit
import numpy as np
from harness import fault, sound

from setups import tasks


@fault("evaluation_runs", r"logits where it expects class ids.*argmax")
def metric_given_logits():
    def accuracy(prediction):
        hits = [int(guess) == label for guess, label in zip(*prediction, strict=True)]
        return dict(accuracy=float(np.mean(hits)))

    return tasks.sequence_classification(compute_metrics=accuracy)


@fault("evaluation_runs", r"a tuple of all the model's outputs.*output_hidden_states")
def hidden_states_reach_the_metric():
    net = kit.model("bert", "SequenceClassification", num_labels=3, output_hidden_states=True)
    return tasks.sequence_classification(net=net)


@fault("evaluation_runs", r"trips over the -100")
def references_decoded_with_their_padding():
    def lengths(prediction):
        return dict(length=len(kit.tokenizer().batch_decode(prediction.label_ids)[0]))

    return tasks.seq2seq(compute_metrics=lengths)


@fault("evaluation_runs", r"config\.pad_token_id")
def decoder_classifier_without_a_pad_id():
    net = kit.model("gpt2", "SequenceClassification", num_labels=3)
    net.config.pad_token_id = None
    collator = kit.tf.DataCollatorWithPadding(kit.tokenizer())
    return tasks.sequence_classification(
        net=net, per_device_train_batch_size=1, tokenizer=None, collator=collator
    )


@fault("evaluation_runs", r"compute_metrics is never called|no loss and no metrics")
def evaluation_rows_without_labels():
    return tasks.sequence_classification(evaluation=tasks.unlabelled_rows(40)[32:])


@fault("evaluation_runs", r"gathers \d+ predictions for \d+ rows")
def outputs_returned_as_a_bare_tensor():
    def loss(trainer, model, inputs):
        outputs = model(**inputs)
        return outputs.loss, outputs.logits

    return tasks.sequence_classification(kind=kit.with_loss(loss))


@sound("evaluation_runs")
def metric_that_counts_on_every_row():
    rows = kit.encoded_reviews(50, seed=1)
    labels = np.array([row["label"] for row in rows])

    def accuracy(prediction):
        return dict(accuracy=float((prediction.predictions.argmax(-1) == labels).mean()))

    return tasks.sequence_classification(evaluation=rows, compute_metrics=accuracy)
