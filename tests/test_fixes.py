"""The argument that a Fix names is read from the finding and applied, and the check then passes."""

import re

import kit
import peft
import pytest
import transformers as tf
from harness import FAULTY, finding
from setups import evaluations, tasks

from pytest_hftrain.checks.setup import successors

ARGUMENTS, TRAINER, MODEL = (kit, "arguments"), (kit, "trainer"), (kit, "model")
ADAPTER, COLLATOR = (peft.LoraConfig, "__init__"), (tf.DataCollatorForLanguageModeling, "__init__")
CHECKPOINTING = (tf.PreTrainedModel, "gradient_checkpointing_enable")
# The faulty setup, the argument that its Fix names, and the function that takes it.
FIXES = [
    ("default_collator_on_unequal_rows", "data_collator", TRAINER),
    ("masked_model_with_nothing_masked", "mlm", COLLATOR),
    ("causal_model_with_the_default_masking", "mlm", COLLATOR),
    ("stream_ignores_its_workers", "dataloader_num_workers", ARGUMENTS),
    ("best_model_by_an_error_of_unknown_name", "greater_is_better", ARGUMENTS),
    ("direction_left_over_from_the_loss", "greater_is_better", ARGUMENTS),
    ("highest_loss_is_best", "greater_is_better", ARGUMENTS),
    ("plateau_scheduler_watches_for_a_fall", "lr_scheduler_kwargs", ARGUMENTS),
    ("watched_metric_misspelt", "metric_for_best_model", ARGUMENTS),
    ("metrics_switched_off", "prediction_loss_only", ARGUMENTS),
    ("forward_does_not_name_its_targets", "label_names", ARGUMENTS),
    ("logits_offloaded_but_still_kept", "preprocess_logits_for_metrics", TRAINER),
    ("seq2seq_logits_are_kept", "preprocess_logits_for_metrics", TRAINER),
    ("generation_shorter_than_the_references", "generation_max_length", ARGUMENTS),
    ("few_new_tokens_in_the_generation_config", "max_new_tokens", (evaluations, "generating")),
    ("evaluation_smaller_than_one_dropped_batch", "dataloader_drop_last", ARGUMENTS),
    ("last_batch_of_one_row", "dataloader_drop_last", ARGUMENTS),
    ("adapter_in_inference_mode", "inference_mode", ADAPTER),
    ("new_head_left_frozen", "modules_to_save", ADAPTER),
    ("new_tokens_stay_frozen", "modules_to_save", ADAPTER),
    ("reserved_tokens_with_rows_of_zeros", "modules_to_save", ADAPTER),
    ("input_embeddings_train_but_not_the_output_layer", "modules_to_save", ADAPTER),
    ("reentrant_checkpointing_under_lora", "use_reentrant", CHECKPOINTING),
    ("reentrant_checkpointing_leaves_only_the_head", "use_reentrant", CHECKPOINTING),
    ("classes_stored_as_floats", "num_labels", MODEL),
    ("head_too_small", "num_labels", MODEL),
    ("encoder_used_as_a_language_model", "is_decoder", (tf.BertLMHeadModel, "from_pretrained")),
    ("transform_loses_its_column", "remove_unused_columns", ARGUMENTS),
    ("optional_column_is_dropped", "remove_unused_columns", ARGUMENTS),
    ("roberta_reserves_positions", "max_length", TRAINER),
    ("every_row_padded_too_far", "max_length", TRAINER),
    ("learned_prompt_takes_positions", "max_length", TRAINER),
    ("decoder_targets_too_long", "max_length", TRAINER),
    ("roberta_reserves_positions", "max_position_embeddings", MODEL),
    ("learned_prompt_takes_positions", "n_positions", MODEL),
    ("transcript_too_long", "max_target_positions", MODEL),
]


def value_in(fix, name):
    """Return the longest expression that follows `name=` in a Fix."""
    rest = re.search(rf"\b{name} ?= ?(.*)", fix)[1]
    for end in range(len(rest), 0, -1):
        try:
            value = eval(
                rest[:end],
                dict(
                    vars(tf),
                    tokenizer=kit.tokenizer(),
                    DataCollatorWithPadding=tf.DataCollatorWithPadding,
                ),
            )
        except (SyntaxError, NameError):
            continue
        if not isinstance(value, tuple):
            return value
    raise AssertionError(fix)


def applied(original, name, value):
    def changed(*args, **kwargs):
        if name == "data_collator":
            return original(*args[:2], value, **kwargs)
        if name == "max_length":
            cut = args[1].map(lambda row: {k: v[:value] for k, v in row.items() if type(v) is list})
            return original(args[0], cut, *args[2:], **kwargs)
        if name == "use_reentrant":
            return original(args[0], {name: value})
        resized = dict(ignore_mismatched_sizes=True) if "position" in name else {}
        return original(*args, **kwargs | {name: value} | resized)

    return changed


def marked(setup, name, taker):
    is_slow = setup == "seq2seq_logits_are_kept"  # it has 1.5 million rows
    return pytest.param(
        setup, name, taker, id=f"{setup}-{name}", marks=[pytest.mark.slow] if is_slow else []
    )


@pytest.mark.parametrize(("setup", "name", "taker"), [marked(*fix) for fix in FIXES])
def test_the_argument_of_a_fix_makes_the_check_pass(setup, name, taker, monkeypatch):
    (case,) = (case for case in FAULTY if case.factory.__name__ == setup)
    fix = finding(case.factory, *case.checks, **case.settings).fix
    monkeypatch.setattr(*taker, applied(getattr(*taker), name, value_in(fix, name)))
    found = finding(case.factory, *case.checks, **case.settings)
    assert found.outcome == "passed", f"{fix}\n{found.message}"


OLD_ARGUMENTS = dict(
    evaluation_strategy="epoch",
    no_cuda=True,
    warmup_ratio=0.1,
    per_gpu_train_batch_size=2,
    group_by_length=True,
    include_inputs_for_metrics=True,
    dispatch_batches=False,
    split_batches=False,
)


@pytest.mark.parametrize(("old", "value"), OLD_ARGUMENTS.items())
def test_the_successor_of_a_removed_argument_takes_its_place(old, value):
    if old in tf.TrainingArguments.__dataclass_fields__:
        pytest.skip("this release still has it")
    fix = finding(lambda: tasks.sequence_classification(**{old: value}), "trainer_builds").fix
    new, written = re.fullmatch(r"write (\w+)=(.*?) in place of .*", fix).groups()
    edit = {new: eval(written or "VALUE", dict(VALUE=value))}
    assert (
        finding(lambda: tasks.sequence_classification(**edit), "evaluation_runs").outcome
        == "passed"
    )
    trainer = tasks.sequence_classification(**edit)
    if old == "group_by_length":
        assert "LengthGrouped" in type(trainer._get_train_sampler()).__name__


def test_a_prompts_limit_is_not_renamed_to_the_rows():
    assert "leave max_length as it is" in successors.advice("max_prompt_length", ["max_length"])
