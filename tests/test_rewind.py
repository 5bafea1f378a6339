import kit
import pytest
import torch
import transformers as tf
from harness import running
from setups import tasks

TICKS = 0


def with_state_all_over():
    calls = []

    class Average(tf.TrainerCallback):
        count = 0

        def __init__(self):
            self.mean, self.noise = torch.zeros(3), torch.Generator().manual_seed(0)

        def on_step_end(self, args, state, control, model, **kwargs):
            global TICKS  # noqa: PLW0603
            TICKS += 1
            Average.count += TICKS
            calls.append(state.global_step)
            self.mean.lerp_(torch.rand(3, generator=self.noise), 0.5)
            model.classifier.bias.data.add_(self.mean * len(calls) * self.count)

    return kit.classifier(callbacks=[Average()], gradient_checkpointing=True, neftune_noise_alpha=5)


def with_an_optimizer_of_its_own():
    net = kit.model("bert", "SequenceClassification", num_labels=3)
    optimizer = torch.optim.AdamW(net.parameters(), lr=1e-2)
    return kit.classifier(
        net=net, optimizers=(optimizer, tf.get_linear_schedule_with_warmup(optimizer, 1, 9))
    )


@pytest.mark.smoke
@pytest.mark.parametrize(
    "factory", [with_state_all_over, with_an_optimizer_of_its_own, tasks.lora_on_a_language_model]
)
def test_three_steps_replay_bit_for_bit_on_the_same_objects(factory):
    runs = []
    with running(factory) as (_, runner), runner.setup.sandbox.entered():
        for _ in range(2):
            with runner.setup.borrowed() as training:
                trainer = training.source
                trainer.args.max_steps = 3
                trainer.train()
                runs.append((trainer, [p.detach().clone() for p in trainer.model.parameters()]))
    assert runs[0][0] is runs[1][0]
    assert all(map(torch.equal, runs[0][1], runs[1][1]))
    assert not all(map(torch.equal, runs[0][1], runs[0][0].model.parameters()))


def test_a_change_to_a_large_frozen_weight_brings_a_new_build():
    def factory():
        net = tasks.BagOfWords(words=20_000)
        net.words.requires_grad_(False)
        return kit.classifier(net=net)

    with running(factory) as (_, runner), runner.setup.sandbox.entered():
        with runner.setup.borrowed() as training:
            first = training.source
            first.model.words.weight.data[123, 4] += 1
        assert runner.setup.training.source is not first
