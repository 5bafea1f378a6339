"""TRL's trainers."""

import kit
from harness import fault, sound

TRL = ("trl>=1.0",)
TRAINS = ("loss_has_grad_fn", "gradients_reach_params")


def build(name, rows, net=None, trainer_options=(), **settings):
    import trl

    args = kit.arguments(getattr(trl, f"{name}Config"), **settings)
    options = dict(args=args, train_dataset=kit.table(rows), processing_class=kit.tokenizer())
    return getattr(trl, f"{name}Trainer")(
        net or kit.checkpoint("llama"), **options | dict(trainer_options)
    )


def pairs(count=24):
    return [
        dict(
            prompt=f"{row['text']} how ?",
            chosen=f" the {row['thing']} is {row['mood']}",
            rejected=" the item is the item",
        )
        for row in kit.reviews(count)
    ]


def completions(count=24):
    return [dict(prompt=row["prompt"], completion=row["chosen"]) for row in pairs(count)]


@sound(*TRAINS, "stop_token_trained", "targets_aligned", "overfits_one_batch", needs=TRL)
def supervised(**settings):
    return build("SFT", completions(), **settings)


@fault("text_survives_encoding", r"Truncation to 14 tokens.*by the trainer itself", needs=TRL)
def length_limit_drops_rows():
    return supervised(max_length=14)


@sound(*TRAINS, "rows_have_targets", "ids_below_vocab", needs=TRL)
def direct_preferences(rows=None, **settings):
    return build("DPO", rows or pairs(), **settings)


@fault("rows_have_targets", r"50% of the train pairs, chosen and rejected are identical", needs=TRL)
def half_of_the_pairs_alike():
    return direct_preferences(
        [r | dict(rejected=r["chosen"]) if n % 2 else r for n, r in enumerate(pairs())]
    )


@sound(*TRAINS, "rows_have_targets", "overfits_one_batch", needs=TRL)
def reward_model():
    return build("Reward", pairs(), kit.model("llama", "SequenceClassification", num_labels=1))
