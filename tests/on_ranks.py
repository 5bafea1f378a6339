"""Setups that are sound in one process. The ranks import them by name."""

import ctypes
import os
import pydoc

import kit
import torch
import transformers as tf
from torch.utils.data import DataLoader

from pytest_hftrain.compat import pytorch


def _evaluated(**keywords):
    rows = kit.encoded_reviews(11, seed=1)
    return kit.classifier(evaluation=rows, compute_metrics=kit.accuracy, **keywords)


def sound():
    trainer = _evaluated(gradient_accumulation_steps=2)
    with trainer.args.main_process_first(local=False):  # the ranks share one disk
        if trainer.args.process_index == 0:
            with open("prepared.txt", "w") as file:
                file.write("ready")
        assert os.path.exists("prepared.txt")
    return trainer


def with_a_spare_layer(finds_it=False):
    trainer = kit.classifier(ddp_find_unused_parameters=finds_it)
    trainer.model.spare = torch.nn.Linear(2, 2)
    return trainer


def finding_the_spare_layer():
    return with_a_spare_layer(finds_it=True)


def dying():
    class Dies(tf.TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            if args.process_index == 1:
                ctypes.CDLL(None)._exit(3)  # the sandbox turns os._exit into an exception

    return kit.classifier(callbacks=[Dies()])


def bypassing():
    def loss(trainer, model, inputs):
        outputs = trainer.model(**inputs)
        return outputs.loss, outputs

    return kit.classifier(kind=kit.with_loss(loss))


class ForOneProcess(tf.Trainer):
    def _loader(self, rows):
        return DataLoader(rows, 4, collate_fn=self.data_collator)

    def get_train_dataloader(self):
        return self._loader(self.train_dataset)

    def get_eval_dataloader(self, eval_dataset=None):
        return self._loader(self.eval_dataset)


class SavesEverywhere(tf.TrainerCallback):
    def on_save(self, args, state, control, model, **kwargs):
        torch.save(model.classifier.state_dict(), os.path.join(args.output_dir, "head.pt"))


def written_for_one_process():
    return _evaluated(kind=ForOneProcess, callbacks=[SavesEverywhere()])


def sharded_and_scaled_by_hand():
    def loss(trainer, model, inputs):
        outputs = model(**inputs)
        return outputs.loss / trainer.args.world_size, outputs

    trainer = kit.classifier(kit.encoded_reviews(64), kind=kit.with_loss(loss), optim="sgd")
    arguments = trainer.args
    trainer.train_dataset = trainer.train_dataset.shard(
        arguments.world_size, arguments.process_index
    )
    return trainer


class TwoTowers(torch.nn.Module):
    def __init__(self, gather):
        super().__init__()
        self.queries, self.passages = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8)
        self.gather = gather

    def forward(self, query, passage, return_loss=True):
        queries, passages, rank = self.queries(query), self.passages(passage), 0
        if torch.distributed.is_initialized():
            passages, rank = self.gather(passages), torch.distributed.get_rank()
        own = torch.arange(len(queries), device=queries.device) + rank * len(queries)
        return dict(loss=torch.nn.functional.cross_entropy(queries @ passages.T, own))


def _two_towers(gather):
    torch.manual_seed(0)
    rows = [dict(query=torch.randn(8), passage=torch.randn(8)) for _ in range(64)]
    return kit.trainer(TwoTowers(gather), rows)


def _gather(passages, keeps_own=False):
    parts, rank = [torch.empty_like(passages) for _ in range(2)], torch.distributed.get_rank()
    torch.distributed.all_gather(parts, passages)
    parts[rank] = passages if keeps_own else parts[rank] + 0 * passages
    return torch.cat(parts)


def gathering_all_without_gradients():
    return _two_towers(_gather)


def gathering_the_others_without_gradients():
    return _two_towers(lambda passages: _gather(passages, keeps_own=True))


def gathering_as_the_fix_says():
    name = pytorch.gather_with_gradients()
    gather = pydoc.locate(name)
    if name.endswith("single"):
        return _two_towers(lambda passages: gather(passages, 0, torch.distributed.group.WORLD))
    return _two_towers(lambda passages: torch.cat(gather(passages)))


class WaitsAlone(tf.TrainerCallback):
    def on_step_end(self, args, state, control, **kwargs):
        if args.world_size > 1:
            torch.distributed.recv(torch.zeros(1), 1 - args.process_index)


def deadlocked():
    return kit.classifier(callbacks=[WaitsAlone()])
