"""TRL's trainers."""

import kit
import peft
import torch
import transformers as tf
from harness import fault, sound

from setups import weights

TRL = ("trl>=1.0",)
TRAINS = weights.RUNS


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


@sound(*TRAINS, "rows_have_targets", "ids_below_vocab", "padding_masked", needs=TRL)
def direct_preferences(rows=None, **settings):
    return build("DPO", rows or pairs(), **settings)


@fault("rows_have_targets", r"50% of the train pairs, chosen and rejected are identical", needs=TRL)
def half_of_the_pairs_alike():
    return direct_preferences(
        [r | dict(rejected=r["chosen"]) if n % 2 else r for n, r in enumerate(pairs())]
    )


@sound(*TRAINS, "rows_have_targets", "loss_rewards_targets", needs=TRL)
def pairs_with_columns_for_each_side(rows=None):
    from trl.experimental import orpo

    return orpo.ORPOTrainer(
        kit.model("llama", "CausalLM"),
        kit.arguments(orpo.ORPOConfig, remove_unused_columns=False, max_length=60),
        train_dataset=kit.table(rows or pairs()),
        processing_class=kit.tokenizer(chat_template=None),
    )


@fault("rows_have_targets", r"chosen and rejected are identical", needs=TRL)
def identical_sides_in_columns_of_their_own():
    return pairs_with_columns_for_each_side(
        [r | dict(rejected=r["chosen"]) if n % 2 else r for n, r in enumerate(pairs())]
    )


@sound("rows_have_targets", "loss_rewards_targets", "ids_below_vocab")
def loss_joins_each_prompt_with_its_answers(sign=1):
    """As TRL's DPO did: prompts are padded on the left, and the loss moves them back."""
    texts = ("prompt", "chosen", "rejected")

    def collate(rows):
        batch = {}
        for text in texts:
            encode = kit.tokenizer(padding_side="left" if text == "prompt" else "right")
            given = encode([row[text] for row in rows], padding=True, return_tensors="pt")
            batch |= {f"{text}_{name}": values for name, values in given.items()}
        return batch

    class Joins(tf.Trainer):
        if not hasattr(tf.Trainer, "get_batch_samples"):

            def get_batch_samples(self, model, batch):
                return model.generate(batch["prompt_input_ids"])

        def compute_loss(self, model, inputs, *_, **__):
            def real(text):
                masks = inputs[f"{text}_attention_mask"].bool()
                return list(map(torch.masked_select, inputs[f"{text}_input_ids"], masks))

            prompts, answers = real("prompt") * 2, real("chosen") + real("rejected")
            joined = list(map(torch.cat, zip(prompts, answers, strict=True)))
            logits = model(torch.nn.utils.rnn.pad_sequence(joined, True)).logits.log_softmax(-1)
            merits = [
                own[len(prompt) - 1 :].gather(1, answer[:, None]).sum()
                for own, prompt, answer in zip(logits, prompts, answers, strict=True)
            ]
            chosen, rejected = torch.stack(merits).chunk(2)
            return -torch.nn.functional.logsigmoid(0.1 * sign * (chosen - rejected)).mean()

    net, tokenizer = kit.model("llama", "CausalLM"), kit.tokenizer(chat_template=None)
    return kit.trainer(
        net, pairs(), collate, kind=Joins, tokenizer=tokenizer, remove_unused_columns=False
    )


@fault("loss_rewards_targets", r"points away from the targets")
def joined_pairs_are_rewarded_the_wrong_way_round():
    return loss_joins_each_prompt_with_its_answers(sign=-1)


@sound("padding_masked")
def loss_applies_the_head_itself(counted=lambda mask: mask, shows=lambda states: {}):
    """As a fused loss does, it takes the last states and never has the model score them."""

    def collate(rows):
        texts = [row["prompt"] + row[side] for side in ("chosen", "rejected") for row in rows]
        return dict(kit.tokenizer()(texts, padding=True, return_tensors="pt"))

    class Fused(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.writer = kit.model("llama", "CausalLM")

        def forward(self, input_ids, attention_mask):
            states = self.writer.model(input_ids, attention_mask).last_hidden_state[:, :-1]
            scores = self.writer.lm_head(states).log_softmax(-1).gather(2, input_ids[:, 1:, None])
            chosen, rejected = (scores[..., 0] * counted(attention_mask)[:, 1:]).sum(1).chunk(2)
            loss = -torch.nn.functional.logsigmoid(0.1 * (chosen - rejected)).mean()
            return dict(loss=loss) | shows(states)

    return kit.trainer(Fused(), pairs(), collate, remove_unused_columns=False)


@fault("padding_masked", r"The loss counts padding")
def fused_loss_scores_the_padding():
    return loss_applies_the_head_itself(torch.ones_like)


@sound(*TRAINS, "rows_have_targets", "overfits_one_batch", needs=TRL)
def reward_model():
    return build("Reward", pairs(), kit.model("llama", "SequenceClassification", num_labels=1))


def tuned_reference():
    net = kit.model("llama", "CausalLM")
    net.lm_head.weight.data *= 3
    return net


@fault("loss_rewards_targets", r"reference model and the policy differ", "warned", needs=TRL)
def reference_from_another_checkpoint():
    return direct_preferences(trainer_options=dict(ref_model=tuned_reference()))


@fault("loss_rewards_targets", r"reference model and the policy differ", "warned", needs=TRL)
def rated_answers_against_the_base_model():
    return rated_answers(
        net=tuned_reference(), trainer_options=dict(ref_model=kit.model("llama", "CausalLM"))
    )


@sound(*TRAINS, needs=TRL)
def reference_is_the_model_without_its_adapter():
    config = peft.LoraConfig(task_type="CAUSAL_LM")
    return direct_preferences(
        trainer_options=dict(peft_config=config, eval_dataset=kit.table(pairs(30)[24:]))
    )


@fault("loss_rewards_targets", r"points away from the targets", needs=TRL)
def negative_beta():
    return direct_preferences(beta=-0.1)


@sound(*TRAINS, "rows_have_targets", needs=TRL)
def rated_answers(**settings):
    rows = [
        dict(prompt=r["prompt"], completion=r["chosen" if n % 2 else "rejected"], label=bool(n % 2))
        for n, r in enumerate(pairs())
    ]
    return build("KTO", rows, **settings)


@fault("gradients_reach_params", r"Every gradient is zero.*beta is 0", needs=TRL)
def rated_answers_with_a_beta_of_zero():
    return rated_answers(beta=0.0)


def rollouts(reward):
    rows = [dict(prompt=row["prompt"]) for row in pairs()]
    return build(
        "GRPO",
        rows,
        trainer_options=dict(reward_funcs=reward),
        num_generations=2,
        max_completion_length=6,
    )


@sound(*TRAINS, needs=TRL)
def rollouts_rewarded_for_length():
    return rollouts(lambda completions, **_: [float(len(text)) for text in completions])


@fault("loss_rewards_targets", r"every completion got the same reward", "warned", needs=TRL)
def reward_that_nothing_earns():
    return rollouts(lambda completions, **_: [float("####" in text) for text in completions])


class PairScorer(torch.nn.Module):
    """Takes each chosen text with its rejected one next to it, padded on the left."""

    def __init__(self, last):
        super().__init__()
        self.body, self.last = kit.model("llama", "CausalLM").model, last
        self.head = torch.nn.Linear(self.body.config.hidden_size, 1, bias=False)

    def forward(self, input_ids, attention_mask):
        states = self.body(input_ids, attention_mask).last_hidden_state
        scores = self.head(states[range(len(states)), self.last(attention_mask)]).view(-1, 2)
        loss = -torch.nn.functional.logsigmoid(scores[:, 0] - scores[:, 1]).mean()
        return dict(loss=loss, logits=scores)


@sound("collator_preserves_rows", "rows_independent")
def model_pairs_its_own_rows(last=lambda mask: -1):
    tokenizer = kit.tokenizer(padding_side="left")

    def collate(rows):
        texts = [row["prompt"] + row[side] for row in rows for side in ("chosen", "rejected")]
        return dict(tokenizer(texts, padding=True, return_tensors="pt"))

    args = dict(remove_unused_columns=False)
    return kit.trainer(PairScorer(last), pairs(), collate, tokenizer=tokenizer, **args)


@fault("rows_independent", r"padding")
def last_token_is_counted_from_the_left():
    return model_pairs_its_own_rows(lambda mask: mask.sum(1) - 1)
