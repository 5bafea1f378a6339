"""Programs without a Trainer: each is a sound loop with some of its parts replaced."""

import json
import re
from textwrap import dedent, indent

import pytest
from harness import alarms, each, findings

from pytest_hftrain.engine.catalog import CHECKS, STAGES
from pytest_hftrain.probes.loop import replay, watch
from pytest_hftrain.target.loop import search

ONCE, CLIPS, BEST = STAGES["loop"]
SCHEDULE, MODES, MEMORY = "schedule_fits_run", "evaluation_repeatable", "memory_stable"
PROGRAM = """
import copy, itertools, os, kit, peft, torch, torch.nn.functional as F, transformers as tf
from torch.nn.utils import clip_grad_norm_ as clip
from torch.optim.lr_scheduler import *
from torch.utils.data import *
tokenizer = kit.tokenizer(wraps=True)
model = kit.model("bert", "SequenceClassification", num_labels=3)
def collate(rows): return dict(tokenizer([r["text"] for r in rows], padding=True, return_tensors="pt"), labels=torch.tensor([r["label"] for r in rows]))
rows = kit.reviews(48)
loader, held_out = DataLoader(rows, 4, shuffle=True, collate_fn=collate), DataLoader(kit.reviews(16, 1), 4, collate_fn=collate)
{data}
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
{setup}
def evaluate(loader):
{evaluate}
best, count = float("inf"), 0
for epoch in {epochs}:
{begin}
    for {batches}:
{forward}
{update}
{end}
{last}
"""
PARTS = dict(
    data="",
    setup="",
    evaluate="model.eval()\nwith torch.no_grad(): return sum(model(**batch).loss.item() for batch in loader)",
    epochs="range(3)",
    begin="model.train()",
    batches="step, batch in enumerate(loader)",
    forward="loss = model(**batch).loss",
    update="loss.backward(); optimizer.step(); optimizer.zero_grad()",
    end="score = evaluate(held_out)",
    last="model.save_pretrained('final'); tokenizer.save_pretrained('final')",
)
DEPTHS = dict(evaluate=1, begin=1, forward=2, update=2, end=1)
STEP = PARTS["update"]
SCORE = "score = evaluate(held_out)\n"
LINEAR = "scheduler = tf.get_linear_schedule_with_warmup(optimizer, {}, {})"
EVERY = "(loss / 3).backward()\nif step % 3 == 2: optimizer.step(); optimizer.zero_grad()"
SCALER = "scaler = torch.amp.GradScaler()"
TUPLES = (
    "whole = collate(rows); loader = DataLoader(TensorDataset(*whole.values()), 4, shuffle=True)"
)
TEXTS = dict(
    data="tokenizer = kit.tokenizer(); model = kit.model('llama', 'CausalLM')\nloader = DataLoader([r['text'] + ' </s>' for r in rows], 4, shuffle=True)",
    forward="given = tokenizer(list(batch), padding=True, return_tensors='pt'); labels = given.input_ids.masked_fill(given.attention_mask == 0, -100)\nloss = model(**given, labels=labels).loss",
    end="pass",
)  # fmt: skip
OWN_LOSS = TEXTS["forward"].replace(
    "model(**given, labels=labels).loss",
    "F.cross_entropy(model(**given).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())",
)
SLICES = dict(
    data="whole = collate(rows); other = collate(kit.reviews(16, 1))",
    batches="picked in torch.randperm(48).split(4)",
    forward="loss = model(**{k: v[picked] for k, v in whole.items()}).loss",
    end="evaluate([other])",
)
MASKED = TEXTS["forward"].partition("; labels")[0] + (
    "\nterms = F.cross_entropy(model(**given).logits[:, :-1].flatten(0, 1), given.input_ids[:, 1:].flatten(), reduction='none')"
    "\nloss = (terms * {}.flatten()).mean()"
)
STUDENT = (
    dedent("""
    teacher, model = model.eval(), kit.model('llama', 'CausalLM').train(); optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    for batch in loader:
        given = tokenizer(list(batch), padding=True, return_tensors='pt')
        with torch.no_grad(): wanted = teacher(**given).logits[:, :-1].softmax(-1)
        F.kl_div(model(**given).logits[:, {}].{}(-1), wanted, reduction='batchmean').backward(); optimizer.step(); optimizer.zero_grad()
""")
    + PARTS["last"]
)
RATIO = dict(
    data=TEXTS["data"].replace("'CausalLM'", "'CausalLM', attention_dropout={}"),
    forward="with torch.no_grad(): ids = model.generate(tokenizer(batch[0], return_tensors='pt').input_ids[:, :4], do_sample=True, max_new_tokens=6); old = model(ids, labels=ids).loss\nloss = (old - model(ids, labels=ids).loss).exp() * (ids[0, -1] % 2 - 0.5)",
    end="pass",
)  # fmt: skip
PREFERS = TEXTS | dict(
    forward="given = tokenizer([*batch, *('still ' + text for text in batch)], padding=True, return_tensors='pt')\nterms = model(**given).logits[:, :-1].log_softmax(-1).gather(-1, given.input_ids[:, 1:, None])[..., 0]\nbetter, worse = (terms * {}).sum(1).chunk(2); loss = -F.logsigmoid(0.1 * (better - worse)).mean()",
)  # fmt: skip
FOLDS = dict(
    data="start = copy.deepcopy(model.state_dict())",
    batches="batch in DataLoader([r for n, r in enumerate(rows) if n % 3 != epoch], 4, True, collate_fn=collate)",
    end="evaluate(DataLoader(rows[epoch::3], 4, collate_fn=collate))",
    last="",
)
DRAWS = dedent("""
    class Draws(Dataset):
        def __init__(self): self.epoch = 0
        def __len__(self): return 24
        def __getitem__(self, number): return rows[(number + 24 * self.epoch) % 48]
    loader = DataLoader(Draws(), 4, True, num_workers=1, persistent_workers={}, collate_fn=collate)
""")
RESUMED = dedent("""
    if epoch == 0:
        torch.save(dict(optimizer=optimizer.state_dict(), scheduler=scheduler.state_dict()), "state.pt")
        optimizer, state = torch.optim.AdamW(model.parameters(), 1e-3), torch.load("state.pt")
        scheduler = tf.get_linear_schedule_with_warmup(optimizer, 4, 36)
        optimizer.load_state_dict(state["optimizer"]); {}
""")


def program(**parts):
    parts = {n: indent(text, "    " * DEPTHS.get(n, 0)) for n, text in (PARTS | parts).items()}
    return PROGRAM.format(**parts)


def examine(project, text, names=CHECKS, **settings):
    project.write("train.py", text)
    return findings(None, names, target="train.py", cwd=str(project.path), **settings)


SOUND = {
    "accumulates, clips, scales and keeps its best": (dict(
        setup=f"{LINEAR.format(1, 12)}; {SCALER}",
        update="scaler.scale(loss / 3).backward()\nif step % 3 == 2: scaler.unscale_(optimizer); clip(model.parameters(), 1); scaler.step(optimizer); scaler.update(); scheduler.step(); model.zero_grad()",
        end=SCORE + "if score < best: best, kept = score, copy.deepcopy(model.state_dict())", last="model.load_state_dict(kept); " + PARTS["last"],
    ), ONCE, CLIPS, BEST, SCHEDULE, MODES, MEMORY, "accumulation_equivalent", "splits_disjoint", "evaluation_runs", "exports_match_training", "overfits_one_batch"),
    "tokenizes in its body, and has a loss of its own": (TEXTS | dict(forward=OWN_LOSS), "stop_token_trained", "padding_masked", "targets_aligned", "loss_rewards_targets", "overfits_one_batch"),
    "has no loader": (SLICES, ONCE, "labels_in_range", "loss_rewards_targets", "evaluation_runs"),
    "resumes": (dict(setup=LINEAR.format(4, 36), update=STEP + "; scheduler.step()", end=RESUMED.format("scheduler.load_state_dict(state['scheduler'])")), "resume_matches", "checkpoint_saves"),
    "gives tuples to forward itself": (dict(data=TUPLES, forward="loss = F.cross_entropy(model.forward(batch[0], batch[1]).logits, batch[2])"), "rows_independent", "loss_rewards_targets"),
    "has a sparse buffer": (dict(setup="model.register_buffer('heads', torch.eye(2).bool().to_sparse(), persistent=False)"), ONCE),
    "reads its rows through a command": (dict(data="import subprocess; plain = collate\nloader = DataLoader(rows, 4, True, collate_fn=lambda some: plain(some[: int(subprocess.check_output(['expr', '2', '+', '2']))]))"), ONCE),
    "counts its steps": (dict(setup=LINEAR.format(2, 30) + "; batches = itertools.cycle(loader)", epochs="[0]", batches="step in range(30)", forward="loss = model(**next(batches)).loss", update=STEP + "; scheduler.step()"), ONCE, SCHEDULE),
    "has two optimizers": (dict(setup="optimizer = torch.optim.AdamW(model.bert.parameters(), 1e-3); head = torch.optim.SGD(model.classifier.parameters(), 0.1)", update=STEP + "; head.step(); head.zero_grad(set_to_none=False)"), ONCE, "optimizer_covers_params"),
    "throws a first backward pass away": (dict(update="loss.backward(); optimizer.zero_grad(); model(**batch).loss.backward(); optimizer.step(); optimizer.zero_grad()"), ONCE),
    "sums losses before one backward pass": (dict(begin="model.train(); total = 0", update="total = total + loss / 3\nif step % 3 == 2: total.backward(); optimizer.step(); optimizer.zero_grad(); total = 0"), ONCE, MEMORY),
    "averages its weights": (dict(setup="mean = torch.optim.swa_utils.AveragedModel(model)", update=STEP + "; mean.update_parameters(model)", last="mean.module.save_pretrained('final'); tokenizer.save_pretrained('final')"), "exports_match_training"),
    "decays once an epoch, and stops early": (dict(setup="scheduler = CosineAnnealingLR(optimizer, 50)", epochs="range(50)", end=SCORE + "scheduler.step()\nif score > best: break\nbest = score"), SCHEDULE),
    "follows a plateau": (dict(setup="scheduler = ReduceLROnPlateau(optimizer)", end="scheduler.step(evaluate(held_out))"), "metrics_reward_targets"),
    "shows its accuracy on the training rows too": (dict(end="evaluate(loader), evaluate(held_out)"), "splits_disjoint"),
    "saves every epoch, and the best apart": (dict(end=SCORE + "torch.save(dict(model=model.state_dict(), best=best), 'last.pt')\nif score < best: best = score; torch.save(model.state_dict(), 'best.pt')", last="model.load_state_dict(torch.load('best.pt'))"), BEST, "exports_match_training"),
    "moves its best to the CPU": (dict(setup="device = torch.device('cuda' if torch.cuda.is_available() else 'cpu')", end=SCORE + "if score < best: best, kept = score, {k: v.cpu() for k, v in model.state_dict().items()}", last="model.load_state_dict(kept); " + PARTS["last"]), BEST),
    "merges an adapter": (TEXTS | dict(data=TEXTS["data"] + "; model = peft.get_peft_model(model, peft.LoraConfig(task_type='CAUSAL_LM'))", last="model = model.merge_and_unload(); " + PARTS["last"]), "adapter_wired", "exports_match_training"),
    "compares two answers with a reference": (TEXTS | dict(setup="reference = copy.deepcopy(model).requires_grad_(False)\ndef merit(net, texts): given = tokenizer(texts, padding=True, return_tensors='pt'); return -net(**given, labels=given.input_ids.masked_fill(given.attention_mask == 0, -100)).loss",
        forward="worse = ['still ' + text for text in batch]\nwith torch.no_grad(): start = merit(reference, list(batch)) - merit(reference, worse)\nloss = -F.logsigmoid(merit(model, list(batch)) - merit(model, worse) - start)"), ONCE, "gradients_reach_params"),
    "learns from rollouts": (RATIO | dict(data=RATIO["data"].format(0.0)), ONCE),
    "masks the loss of each token": (TEXTS | dict(forward=MASKED.format("given.attention_mask[:, 1:]")), "padding_masked", "overfits_one_batch"),
    "goes on to distil": (TEXTS | dict(last=STUDENT.format(":-1", "log_softmax")), "loss_rewards_targets", "exports_match_training"),
    "steps in its backward pass": (dict(setup="each = {p: torch.optim.AdamW([p], 1e-3) for p in model.parameters()}; del optimizer\nfor p in each: p.register_post_accumulate_grad_hook(lambda p: each[p].step() or each[p].zero_grad())", update="loss.backward()"), "weights_update"),
    "caches gradients, from a new loader each epoch": (dict(batches="batch in DataLoader(rows, 4, True, collate_fn=collate)", forward="labels = batch.pop('labels')\nwith torch.no_grad(): scores = model(**batch).logits\nF.cross_entropy(scores.requires_grad_(), labels).backward(); loss = (model(**batch).logits * scores.grad).sum()"), ONCE, MODES),
    "looks at its training rows": (SLICES | dict(end="model.eval()\nwith torch.no_grad(): print(model(**whole).loss)"), "splits_disjoint"),
    "draws other rows each epoch": (dict(data=DRAWS.format(False), begin="model.train(); loader.dataset.epoch = epoch"), "loader_mixes_rows"),
    "is written for torchrun": (dict(data="model = torch.nn.parallel.DistributedDataParallel(model.cuda(), device_ids=[0]); sampler = DistributedSampler(rows); loader = DataLoader(rows, 4, sampler=sampler, collate_fn=collate)", begin="model.train(); sampler.set_epoch(epoch)", last="model.module.save_pretrained('final'); tokenizer.save_pretrained('final')"), "loader_mixes_rows", "rows_independent", "exports_match_training"),
    "reads a stream": (dict(data="import datasets; loader = DataLoader(datasets.Dataset.from_list(rows).to_iterable_dataset(), 4, collate_fn=collate)"), ONCE, "labels_in_range"),
    "resets its model for each fold": (FOLDS | dict(begin="model.train().load_state_dict(start)"), "collator_pads", "rows_independent"),
    "masks the log-probabilities of its pairs": (PREFERS | dict(forward=PREFERS["forward"].format("given.attention_mask[:, 1:]")), "padding_masked"),
    "detects boxes": (dict(data="from setups import media; job = media.boxes_flipped_with_their_picture(); model = job.model; loader = DataLoader(job.train_dataset, 4, True, collate_fn=job.data_collator)", epochs="range(9)", end="pass", last="model.save_pretrained('final')"), "inputs_reach_model", "gradients_reach_params"),
    "drops the axis of masks that were encoded one by one": (dict(data="from setups import media; job = media.unlabelled_pixels_ignored_and_both_flipped(); model = job.model; loader = DataLoader([{k: v[None] for k, v in row.items()} for row in job.train_dataset], 4, True)",
        forward="scores = F.interpolate(model(batch['pixel_values'].squeeze(1)).logits, (32, 32))\nloss = F.cross_entropy(scores, batch['labels'].squeeze(1), ignore_index=255)", epochs="range(9)", end="pass", last="model.save_pretrained('final')"), "labels_in_range", "loss_rewards_targets"),
    "has several labels and no loader": (SLICES | dict(data=SLICES["data"] + "\nfor part in (whole, other): part['labels'] = F.one_hot(part['labels'], 3).float()"), "labels_in_range"),
    "goes on to a Trainer": (dict(last="trainer = kit.classifier(net=model, tokenizer=tokenizer); trainer.train(); trainer.save_model('final')"), "later_trainings_pass", "exports_match_training"),
}  # fmt: skip


@each(SOUND, slice(4))
def test_a_sound_loop_raises_no_alarm(project, case):
    parts, *passing = case
    found = examine(project, program(**parts))
    assert not alarms(found)
    passing += ["trainer_builds", "loss_has_grad_fn", "program_finishes"]
    assert {n: found[n].message for n in passing if found[n].outcome != "passed"} == {}


FAULTS = {
    "never cleared": (dict(update="loss.backward(); optimizer.step()"), ONCE, r"not cleared.*holds 36 backward.*train\.py:\d+"),
    "clips after the step": (dict(update="loss.backward(); optimizer.step(); clip(model.parameters(), 1); model.zero_grad()"), CLIPS, "no effect.*after the optimizer step"),
    "the best is no copy": (dict(end=SCORE + "if score < best: best, kept = score, model.state_dict()", last="model.load_state_dict(kept); " + PARTS["last"]), BEST, "not a copy"),
    "a schedule stepped by epochs": (dict(setup=LINEAR.format(6, 36), end="scheduler.step()"), SCHEDULE, "only 3 times"),
    "evaluation mode sticks": (dict(setup="model.train()", begin="pass"), MODES, "from update 13"),
    "graphs are kept": (dict(begin="model.train(); total = 0", update=STEP + "\ntotal += loss"), MEMORY, r"autograd graph.*kept in\s+total"),
    "validates on the training rows": (dict(data="held_out = DataLoader(rows, 4, collate_fn=collate)"), "splits_disjoint", "100%"),
    "cleared on every micro-batch": (dict(update="optimizer.zero_grad(); " + EVERY), ONCE, "24 of 36 batches are thrown away"),
    "cleared before the step": (dict(update="loss.backward(); optimizer.zero_grad(); optimizer.step()"), ONCE, "no gradient to apply"),
    "never stepped": (dict(update="loss.backward(); optimizer.zero_grad()"), ONCE, "never an optimizer step"),
    "backward only with the step": (dict(update="if step % 3 == 2: " + STEP), ONCE, "reach no backward pass"),
    "a head that is never cleared": (dict(update="loss.backward(); optimizer.step(); model.bert.zero_grad()"), ONCE, "not cleared.*classifier"),
    "a second optimizer is not stepped": (dict(setup="optimizer = torch.optim.AdamW(model.bert.parameters(), 1e-3); head = torch.optim.SGD(model.classifier.parameters(), 0.1)"), ONCE, "SGD, is never stepped"),
    "clips before backward": (dict(update="clip(model.parameters(), 1); " + STEP), CLIPS, "there are none"),
    "clips a generator": (dict(setup="weights = model.parameters(); optimizer = torch.optim.AdamW(weights, 1e-3)", update="loss.backward(); clip(weights, 1); optimizer.step(); model.zero_grad()"), CLIPS, "exhausted"),
    "clips scaled gradients": (dict(setup=SCALER, update="scaler.scale(loss).backward(); clip(model.parameters(), 1); scaler.step(optimizer); scaler.update(); model.zero_grad()"), CLIPS, "unscale_"),
    "steps past the scaler": (dict(setup=SCALER, update="scaler.scale(loss).backward(); optimizer.step(); model.zero_grad()"), CLIPS, "never unscaled"),
    "the comparison is the wrong way round": (dict(end=SCORE + "if -score < best: best = -score; torch.save(model.state_dict(), 'kept.pt')"), BEST, "overwritten by a worse"),
    "the best score is not updated": (dict(end=SCORE + "if score < best: torch.save(model.state_dict(), 'kept.pt')"), BEST, "overwritten by a worse"),
    "the best score starts at zero": (dict(begin="model.train(); best = 0", end=SCORE + "if score < best: best = score; torch.save(model.state_dict(), 'kept.pt')"), BEST, "never saved"),
    "a schedule for one epoch": (dict(setup=LINEAR.format(1, 12), update=STEP + "; scheduler.step()"), SCHEDULE, "zero at step 12 of 36"),
    "a schedule stepped by micro-batches": (dict(setup=LINEAR.format(1, 12), update=EVERY + "\nscheduler.step()"), SCHEDULE, "3 times for each optimizer step"),
    "a schedule in epochs, stepped by batches": (dict(setup="scheduler = StepLR(optimizer, 1, 0.5)", update=STEP + "; scheduler.step()"), SCHEDULE, "counted in epochs"),
    "a schedule that is never stepped": (dict(setup=LINEAR.format(4, 36)), SCHEDULE, "never stepped.*stays at 0"),
    "a schedule of another optimizer": (dict(setup=LINEAR.format(4, 36) + "; optimizer = torch.optim.AdamW(model.parameters(), 1e-3)", update=STEP + "; scheduler.step()"), SCHEDULE, "another optimizer"),
    "the schedule is lost on resuming": (dict(setup=LINEAR.format(4, 36), update=STEP + "; scheduler.step()", end=RESUMED.format("pass")), "resume_matches", "starts again"),
    "a plateau in the wrong direction": (dict(setup="scheduler = ReduceLROnPlateau(optimizer, 'max')", end="scheduler.step(evaluate(held_out))"), "metrics_reward_targets", "mode='min'"),
    "never in training mode": (dict(begin="pass", end="pass"), MODES, "from_pretrained returns it"),
    "evaluates in training mode": (dict(evaluate="with torch.no_grad(): return sum(model(**batch).loss.item() for batch in loader)"), MODES, "evaluates in training mode"),
    "evaluates with its graphs": (dict(evaluate="model.eval(); return sum(model(**batch).loss for batch in loader)"), MEMORY, "no_grad"),
    "a late evaluation raises": (dict(end="if epoch: evaluate(held_out).item"), "evaluation_runs", "AttributeError, after 24"),
    "an evaluation raises": (dict(evaluate="model.eval(); return [model(**batch).logit for batch in loader]"), "evaluation_runs", "after 12 updates"),
    "a save raises": (dict(update=STEP + "; count += 1\nif count == 30: torch.save(model.state_dict(), 'no/folder.pt')"), "checkpoint_saves", "makedirs"),
    "an evaluation leaves the padding on the left": (dict(end=SCORE + "tokenizer.padding_side = 'left'"), "callbacks_keep_state", "padding_side"),
    "layers are unfrozen too late": (dict(setup="model.bert.requires_grad_(False); optimizer = torch.optim.AdamW(model.classifier.parameters(), 1e-3)", end="model.requires_grad_(True)"), "optimizer_covers_params", "unfreezes"),
    "the sampler is not told the epoch": (dict(data="loader = DataLoader(rows, 4, sampler=DistributedSampler(rows), collate_fn=collate)"), "loader_mixes_rows", "set_epoch"),
    "a label beyond the head": (dict(data="model = kit.model('bert', 'SequenceClassification', num_labels=2); rows.sort(key=lambda r: -r['label']); del rows[24:]"), "labels_in_range", "2 outputs"),
    "rows that are not padded": (dict(data="loader = DataLoader([dict(input_ids=torch.tensor(r['input_ids']), labels=r['label']) for r in kit.encoded_reviews()], 4)"), "collator_pads", "DataLoader.collate_fn="),
    "padding is a target": (TEXTS | dict(forward=TEXTS["forward"].replace("-100", "0")), "padding_masked", "counts padding"),
    "its own loss does not shift": (TEXTS | dict(forward=OWN_LOSS.replace("[:, :-1]", "").replace("[:, 1:]", "")), "targets_aligned", ""),
    "a softmax before the loss": (dict(data=TUPLES, forward="loss = F.cross_entropy(model(batch[0], batch[1]).logits.softmax(-1), batch[2])"), "loss_rewards_targets", "softmax"),
    "a detached loss": (dict(update="torch.tensor(loss.item(), requires_grad=True).backward(); optimizer.step(); optimizer.zero_grad()"), "loss_has_grad_fn", r"detached from the graph by \.item"),
    "scores its slices again": (SLICES | dict(end="evaluate([whole])"), "splits_disjoint", "also in the training data"),
    "steps where there is a remainder": (dict(update=EVERY.replace("== 2", "")), ONCE, "divided by 3, and no update"),
    "its mask of the loss keeps the padding": (TEXTS | dict(forward=MASKED.format("given.attention_mask[:, 1:].clamp(1)")), "padding_masked", "counts padding"),
    "a student is given probabilities": (TEXTS | dict(last=STUDENT.format(":-1", "softmax")), "loss_rewards_targets", "not log-probabilities"),
    "a student is one position ahead": (TEXTS | dict(last=STUDENT.format("1:", "log_softmax")), "loss_rewards_targets", "misaligned"),
    "a ratio of two dropouts": (RATIO | dict(data=RATIO["data"].format(0.1)), MODES, "ratio is noise"),
    "persistent workers miss the epoch": (dict(data=DRAWS.format(True), begin="model.train(); loader.dataset.epoch = epoch"), "loader_mixes_rows", r"Draws\.epoch"),
    "its folds share one model": (FOLDS, "later_trainings_pass", "folds share one model"),
    "its pairs are scored with their padding": (PREFERS | dict(forward=PREFERS["forward"].format("1")), "padding_masked", "counts padding"),
    "pads on the left without a mask": (TEXTS | dict(forward="given = tokenizer(list(batch), padding='max_length', max_length=40, padding_side='left', return_tensors='pt'); labels = given.input_ids.masked_fill(given.attention_mask == 0, -100); labels[:, :-4] = labels[:, -1] = -100\nloss = model(given.input_ids, labels=labels).loss", data=TEXTS["data"].replace(" + ' </s>'", " + ' </s> .'")), "padding_masked", r"attends to padding.*<pad> x\d+"),
    "saves another model": (dict(last="kit.model('bert', 'SequenceClassification', num_labels=3).save_pretrained('final')"), "exports_match_training", "untrained base"),
}  # fmt: skip


@each(FAULTS, slice(7))
def test_a_faulty_loop_fails_one_check_that_names_it(project, case):
    parts, name, pattern = case
    found = examine(project, program(**parts))
    assert [n for n, one in found.items() if one.outcome in ("failed", "errored")] == [name], (
        alarms(found)
    )
    assert re.search(pattern, found[name].message, re.S), found[name].message


@pytest.mark.parametrize(("steps", "outcome"), [(30_000, "passed"), (10_000, "failed")])
def test_a_long_loop_is_cut_and_its_schedule_carried_on(project, monkeypatch, steps, outcome):
    monkeypatch.setattr(watch, "_SECONDS_FOR_ALL_STEPS", 0.2)
    monkeypatch.setattr(replay, "_SECONDS_FOR_A_MODEL", 0)
    text = program(
        data="loader = DataLoader(rows, 4, sampler=RandomSampler(rows, True, 40_000), collate_fn=collate)",
        setup=LINEAR.format(100, steps),
        update=STEP + "; scheduler.step()",
    )
    found = examine(project, text, [SCHEDULE, ONCE, "program_finishes"])
    assert [one.outcome for one in found.values()] == [outcome, "passed", "passed"]
    assert re.search("of (29,9..|30,000)", found[SCHEDULE].message), found[SCHEDULE].message


def test_an_endless_loop_is_ended_and_says_so(project, monkeypatch):
    monkeypatch.setattr(watch, "_MOST_SECONDS", 0.5)
    text = program(**SLICES | dict(epochs="itertools.count()"))
    found = examine(project, text, [ONCE, SCHEDULE, "program_finishes"])
    assert found[ONCE].outcome == "passed"
    assert found[SCHEDULE].is_gap
    assert (
        found["program_finishes"].is_gap,
        "more steps" in found["program_finishes"].message,
    ) == (True, True)


@pytest.mark.slow
def test_a_loop_that_may_end_in_skipped_batches_gets_no_plan(project):
    many = "loader = DataLoader(rows, 4, sampler=RandomSampler(rows, True, 4_000_000), collate_fn=collate)"
    ends = STEP + "; count += 1\nif count == 500_000: break"
    project.write("train.py", program(data=many, epochs="[0]", update=ends))
    project.check("--hftrain=train.py", "-k", ONCE)
    assert project.report["setups"][0]["plan"] is None


def test_folds_that_are_cut_short_may_score_their_training_rows(project, monkeypatch):
    def halt_in_the_third_fold(self):
        if self.record.updates > 17:
            raise watch.Halted("takes too many steps")

    monkeypatch.setattr(watch.LoopWatch, "_keep_to_the_budget", halt_in_the_third_fold)
    begin = "model = kit.model('bert', 'SequenceClassification', num_labels=3).train(); optimizer = torch.optim.AdamW(model.parameters(), 1e-3)\nloader, held_out = (DataLoader([r for n, r in enumerate(rows) if (n % 3 == epoch) == side], 4, collate_fn=collate) for side in (False, True))"
    text = program(begin=begin, end="evaluate(loader); evaluate(held_out)", last="")
    found = examine(project, text, ["splits_disjoint"])["splits_disjoint"]
    assert (found.outcome, found.measured) == ("passed", {"compared": 1}), found.message


def test_a_loop_may_end_between_its_forward_and_backward_pass(project):
    forward = PARTS["forward"] + "\nif step: break"
    found = examine(project, program(epochs="[0]", forward=forward), [ONCE])
    assert not alarms(found)


def test_a_best_model_whose_save_is_caught_is_not_called_never_saved(project):
    keeps = "try:\n  if score.item() < best: torch.save(model.state_dict(), 'best.pt')\nexcept Exception: pass"
    assert examine(project, program(end=SCORE + keeps), [BEST])[BEST].is_gap


@pytest.mark.parametrize("epochs", ["range(2)", "itertools.count()"])
def test_updates_by_hand_get_one_error(project, monkeypatch, epochs):
    monkeypatch.setattr(search, "_SECONDS_UNFOLLOWED", 0.3)
    update = "for p, g in zip(model.parameters(), torch.autograd.grad(loss, model.parameters())): p.data -= g"
    found = examine(project, program(update=update, epochs=epochs))
    assert list(alarms(found)) == ["trainer_builds"]
    assert (
        found["trainer_builds"].outcome,
        "cannot be followed" in found["trainer_builds"].message,
    ) == ("errored", True)


def test_keras_gets_one_error(project):
    project.write("keras.py", "class Model:\n    def fit(self):\n        while True: pass")
    built = project.ending("import keras; keras.Model().fit()")
    assert (built["outcome"], "Keras" in built["message"]) == ("errored", True)


NAMESAKES = """
import datasets, evaluate, torch, transformers as tf
sizes = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
model = tf.BertForSequenceClassification(tf.BertConfig(vocab_size=99, **sizes))
rows = [(torch.tensor([1 + n % 2, 3 + n, 4 + n]), n % 2) for n in range(datasets.ROWS)]
optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
for ids, labels in torch.utils.data.DataLoader(rows, 4, True):
    model(ids, labels=labels).loss.backward(); optimizer.step(); optimizer.zero_grad()
model.save_pretrained("final"); evaluate.score()
"""
LIGHTNING = """
import kit, lightning, torch, transformers as tf
from torch.utils.data import DataLoader
class Module(lightning.LightningModule):
    def __init__(self): super().__init__(); self.net = kit.model("bert", "SequenceClassification", num_labels=3).train()
    def forward(self, **batch): return self.net(**batch)
    def training_step(self, batch, _): return self(**batch).loss
    def validation_step(self, batch, _): self.log("loss", self(**batch).loss, batch_size=4)
    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), 1e-3)
        return [optimizer], [dict(scheduler=tf.get_linear_schedule_with_warmup(optimizer, 2, 12), interval={interval!r})]
loaders = (DataLoader(kit.encoded_reviews(32, n), 4, not n, collate_fn=tf.DataCollatorWithPadding(kit.tokenizer())) for n in (0, 1))
best = lightning.pytorch.callbacks.ModelCheckpoint(monitor="loss", mode={mode!r})
lightning.Trainer(accelerator="gpu", devices=1, precision="16-mixed", max_epochs=3, accumulate_grad_batches=2, gradient_clip_val=1, callbacks=[best]).fit(Module(), *loaders)
"""


@pytest.mark.parametrize(
    ("interval", "mode", "failing"), [("step", "min", []), ("epoch", "max", [SCHEDULE, BEST])]
)
def test_lightning(project, interval, mode, failing):
    pytest.importorskip("lightning")
    found = examine(project, LIGHTNING.format(interval=interval, mode=mode))
    assert list(alarms(found)) == failing, alarms(found)
    passing = {ONCE, CLIPS, BEST, SCHEDULE, "overfits_one_batch", "splits_disjoint"} - {*failing}
    assert {n: found[n].message for n in passing if found[n].outcome != "passed"} == {}


@pytest.mark.smoke
@pytest.mark.slow
def test_a_notebook_with_accelerate_has_fixtures_a_stand_in_and_a_baseline(project):
    text = program(
        setup="import accelerate; runner = accelerate.Accelerator(gradient_accumulation_steps=2)\nmodel, optimizer, loader = runner.prepare(model, optimizer, loader)",
        update="with runner.accumulate(model): runner.backward(loss); optimizer.step(); optimizer.zero_grad()",
    )
    cells = [dict(cell_type="code", source="%pip install torch\n" + text)]
    project.write("job.ipynb", json.dumps(dict(cells=cells)))
    project.write(
        "pyproject.toml", "[tool.hftrain.setups.job]\ntarget = 'job.ipynb'\nbaseline = 'baselines'"
    )
    project.write(
        "test_own.py",
        """
        def test_own(hftrain_trainer, hftrain_model, hftrain_batch):
            assert hftrain_model(**hftrain_batch).logits.shape == (4, 3)
            assert len(hftrain_trainer.train_dataset) == 48
        """,
    )
    result, setups = project.check("--hftrain-record", "--hftrain-shrink", "-rp")
    assert result.ret == 0, result.stdout.str()
    assert "PASSED test_own.py::test_own" in result.stdout.str()
    assert setups["job"][ONCE]["measured"] == dict(updates=18, accumulated=2)
    cells[0]["source"] = cells[0]["source"].replace("1e-3", "2e-3")
    project.write("job.ipynb", json.dumps(dict(cells=cells)))
    _, setups = project.check("--hftrain-shrink", "-m", "baseline")
    assert [n for n, one in setups["job"].items() if one["outcome"] == "failed"] == [
        "baseline_model"
    ]
    assert "learning_rate" in setups["job"]["baseline_model"]["message"]


@pytest.mark.slow
def test_the_memory_of_a_loop_is_forecast(project):
    project.write("train.py", program())
    _, setups = project.check("--hftrain=train.py", "--hftrain-memory=100KiB", "-k", "fits_memory")
    found = setups["train.py"]["fits_memory_budget"]
    assert (found["outcome"], "optimizer state" in found["message"]) == ("failed", True), found


def test_the_gpu_checks_run_on_a_loops_step(project, card):
    forward = "with torch.autocast('cpu'): loss = model(**batch).loss"
    found = examine(project, program(forward=forward), STAGES["gpu"])
    assert {n: one.message for n, one in found.items() if one.outcome != "passed"} == {}


def test_modules_of_its_own_may_have_the_names_of_libraries(project):
    project.write("evaluate.py", "def score(): return 1")
    project.write("datasets/__init__.py", "ROWS = 48")
    project.write("train.py", NAMESAKES)
    result, setups = project.check("--hftrain=train.py")
    assert (result.ret, setups["train.py"]["overfits_one_batch"]["outcome"]) == (0, "passed")
