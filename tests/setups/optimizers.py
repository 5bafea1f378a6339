"""Optimizers, schedules and updates."""

import kit
import torch
import transformers as tf
from harness import fault, sound

from setups import tasks

STEPS = 8 * 5


def bert():
    return kit.model("bert", "SequenceClassification", num_labels=3)


@fault("optimizer_covers_params", r"holds none of the model's parameters")
def optimizer_made_before_the_adapter():
    net = kit.model("llama", "CausalLM")
    optimizer = torch.optim.AdamW(kit.model("llama", "CausalLM").parameters())
    return kit.language_model(net=tasks.lora(net), optimizers=(optimizer, None))


@fault("optimizer_covers_params", r"left out +classifier\.weight.*stale")
def head_replaced_after_the_optimizer_was_made():
    net = bert()
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4)
    net.classifier = torch.nn.Linear(32, 3)
    return kit.classifier(net=net, optimizers=(optimizer, None))


@sound("optimizer_covers_params", "schedule_fits_run", "weights_update")
def a_rate_for_each_part():
    net = bert()
    groups = [
        dict(params=net.bert.parameters(), lr=1e-5),
        dict(params=net.classifier.parameters(), lr=1e-3),
    ]
    return kit.classifier(net=net, optimizers=(torch.optim.AdamW(groups), None))


def thawing(adds_group):
    class Thaw(tf.TrainerCallback):
        def on_epoch_begin(self, args, state, control, model, optimizer, **kwargs):
            if state.epoch >= 2 and not model.bert.pooler.dense.weight.requires_grad:
                model.bert.requires_grad_(True)
                if adds_group:
                    optimizer.add_param_group(dict(params=model.bert.parameters()))

    net = bert()
    net.bert.requires_grad_(False)
    return kit.classifier(net=net, callbacks=[Thaw()])


@fault("optimizer_covers_params", r"At step 16 a callback unfreezes.*Thaw")
def unfrozen_in_the_third_epoch():
    return thawing(adds_group=False)


@sound("optimizer_covers_params")
def unfrozen_and_given_to_the_optimizer():
    return thawing(adds_group=True)


def scheduled(make):
    net = bert()
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-4)
    return kit.classifier(net=net, optimizers=(optimizer, make(optimizer)), num_train_epochs=5)


@fault("schedule_fits_run", r"almost zero at step \d of 40")
def decay_meant_for_each_epoch():
    return scheduled(lambda optimizer: torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.1))


@fault("schedule_fits_run", r"ends at step 5 of 40.*climbs again")
def cosine_counted_in_epochs():
    return scheduled(lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 5))


@fault("schedule_fits_run", r"scheduler raises after step \d+ of 40")
def one_cycle_for_one_epoch():
    return scheduled(
        lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 1e-4, total_steps=8)
    )


@fault("schedule_fits_run", r"drives another optimizer")
def scheduler_of_an_earlier_optimizer():
    return scheduled(
        lambda _: tf.get_linear_schedule_with_warmup(
            torch.optim.AdamW(bert().parameters()), 4, STEPS
        )
    )


@sound("schedule_fits_run")
def warm_restarts():
    return scheduled(
        lambda optimizer: torch.optim.lr_scheduler.CosineAnnealingWarmRestarts(optimizer, 8)
    )


@fault("schedule_fits_run", r"warm-up lasts the whole run.*% of the configured")
def warm_up_counted_in_rows():
    return scheduled(lambda optimizer: tf.get_cosine_schedule_with_warmup(optimizer, 160, 1600))


@fault("schedule_fits_run", r"warm-up lasts the whole run")
def accumulation_shortens_the_run_below_its_warm_up():
    return kit.classifier(net=tasks.BagOfWords(), warmup_steps=20, gradient_accumulation_steps=4)


@sound("schedule_fits_run")
def inverse_square_root_from_a_base_of_one():
    def noam(optimizer):
        optimizer.param_groups[0]["lr"] = 1.0
        return torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda n: 1e-3 * min((n + 1) ** -0.5, (n + 1) / 15**1.5)
        )

    return scheduled(noam)


@fault("weights_update", r"bfloat16.*lost to rounding")
def small_rate_on_bfloat16_weights():
    return kit.language_model(net=kit.model("llama", "CausalLM").bfloat16(), learning_rate=2e-6)


@sound("weights_update", "checkpoint_reloads", "resume_matches")
def float32_adapter_on_bfloat16_weights():
    return kit.language_model(
        net=tasks.lora(kit.model("llama", "CausalLM").bfloat16()), learning_rate=2e-6
    )


@fault("weights_update", r"NaN or infinite: they are float16")
def adam_on_float16_weights():
    return kit.classifier(net=bert().half(), optim="adamw_torch")


@fault("weights_update", r"diverges at the peak learning rate of 5", "warned")
def exponent_left_off_the_rate():
    return kit.classifier(learning_rate=5.0, warmup_steps=6)


@fault("weights_update", r"In on_log, the run raises KeyError")
def callback_reads_a_key_that_training_logs_lack():
    class Prints(tf.TrainerCallback):
        def on_log(self, args, state, control, logs, **kwargs):
            print(logs["eval_loss"])

    return kit.classifier(callbacks=[Prints()], logging_steps=20)


@fault("schedule_fits_run", r"never gets above 1e-08.*returns a factor")
def function_returns_the_rate():
    return scheduled(
        lambda optimizer: torch.optim.lr_scheduler.LambdaLR(
            optimizer, lambda n: 1e-4 * (1 - n / STEPS)
        )
    )


@fault("weights_update", r"ZeroDivisionError")
def callback_raises_after_the_first_step():
    class Averages(tf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            return 1 / len(state.log_history)

    return kit.classifier(callbacks=[Averages()])
