"""What programs do after training: each last part is put behind a sound training, and run."""

import json
import re
import socketserver
import sys
import threading
from textwrap import dedent

import kit
import pytest
from harness import alarms, contents, each, finding, findings

from pytest_hftrain.engine.catalog import STAGES

ENDS, LATER, EXPORTS, INFERENCE = STAGES["export"]
IMPORTS = "import glob, os, sys, kit, peft, torch, transformers as tf\n"
CLASSIFIER = """
tokenizer = kit.tokenizer(wraps=True)
def load(): return kit.model("bert", "SequenceClassification", id2label=dict(enumerate(kit.CLASSES)))
def build(net, **options): return kit.classifier(net=net, tokenizer=tokenizer, **options)
inputs = tokenizer(["the lamp is fine today again", "awful"], padding=True, return_tensors="pt")
Auto = tf.AutoModelForSequenceClassification
"""
WHOLE = CLASSIFIER + "model = load(); trainer = build(model, {}); trainer.train()\n"
TRAINED = WHOLE.format("save_strategy='no'")
SAVED = TRAINED + "trainer.save_model('final')\n"
LANGUAGE = """
tokenizer = kit.tokenizer()
def load(): return kit.model("llama", "CausalLM")
def turns(row): return [dict(role="user", content=row["text"]), dict(role="assistant", content=row["mood"])]
def chat(turns, **options): return tokenizer.apply_chat_template(turns, tokenize=False, **options)
def encoded(text): return dict(ids := tokenizer(text), labels=ids["input_ids"])
def build(net, form=lambda row: chat(turns(row))):
    return kit.language_model([encoded(form(row)) for row in kit.reviews(24)], net=net, tokenizer=tokenizer, save_strategy="no")
question = [dict(role="user", content="the lamp is fine")]
prompt = chat(question, add_generation_prompt=True)
def ask(net, text=prompt, **options): return net.eval().generate(**tokenizer(text, return_tensors="pt", padding=True), max_new_tokens=40, **options)
lora = lambda **options: peft.LoraConfig(target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", **options)
"""
CHAT = (
    LANGUAGE
    + "model = load(); trainer = build(model); trainer.train(); trainer.save_model('final')\n"
)
ADAPTED = (
    LANGUAGE
    + "model = peft.get_peft_model(load(), lora()); trainer = build(model); trainer.train()\n"
)
ADAPTER = ADAPTED + "trainer.save_model('adapter')\n"
MARKED = (
    LANGUAGE
    + """
tokenizer.add_tokens(["Question:", "Answer:", "Reply:"]); model = load(); model.resize_token_embeddings(len(tokenizer))
trainer = build(model, lambda row: f"<s> Question: {row['text']} Answer: {row['mood']} </s>")
trainer.train(); trainer.save_model("final")
"""
)
PICTURES = """
processor = tf.ViTImageProcessor(size=dict(height=48, width=48))
def picture(n): return (torch.rand(48, 48, 3) * 128 + 60 * (n % 3)).byte().numpy()
rows = [dict(pixel_values=processor(picture(n), return_tensors="pt").pixel_values[0], labels=n % 3) for n in range(24)]
model = kit.model("vit", "ImageClassification", num_labels=3)
trainer = kit.trainer(model, rows, tf.default_data_collator, tokenizer=processor, save_strategy="no")
trainer.train(); trainer.save_model("final"); model.eval()
"""
FOLDS = (
    CLASSIFIER
    + """
rows, model = list(kit.encoded_reviews(24)), load()
for k in range(2):
    trainer = kit.classifier(rows[k::2], net={}, evaluation=rows[1 - k :: 2], tokenizer=tokenizer)
    trainer.train(); trainer.evaluate()
"""
)


def examine(project, program, **settings):
    project.write("train.py", IMPORTS + program)
    return findings(None, STAGES["export"], target="train.py", cwd=str(project.path), **settings)


SOUND = {
    "saves, reloads and predicts": (SAVED + "Auto.from_pretrained('final')(**inputs)", ENDS, EXPORTS, INFERENCE),
    "compares with the base": (CHAT + "ask(load(), 'the lamp'); ask(model)", INFERENCE),
    "turns its adapter off to compare": (ADAPTER + "ask(model)\nwith model.disable_adapter(): ask(model)", EXPORTS, INFERENCE),
    "merges into a fresh base, in half": (
        ADAPTER + "merged = peft.PeftModel.from_pretrained(load(), 'adapter').merge_and_unload()\n"
        "merged.bfloat16().save_pretrained('merged'); tokenizer.save_pretrained('merged'); ask(merged)",
        EXPORTS, INFERENCE,
    ),
    "reloads an adapter that has a copy of a new head": (
        CLASSIFIER + "model = peft.get_peft_model(load(), peft.LoraConfig(task_type='SEQ_CLS')); trainer = build(model, save_strategy='no'); trainer.train()\n"
        "trainer.save_model('adapter'); peft.PeftModel.from_pretrained(load(), 'adapter')(**inputs)",
        EXPORTS, INFERENCE,
    ),
    "keeps the base beside the model": (SAVED + "load().save_pretrained('base')", EXPORTS),
    "renames its classes": (TRAINED + "model.config.id2label = dict(enumerate('abc')); trainer.save_model('final')", EXPORTS),
    "prunes": (TRAINED + "from torch.nn.utils import prune\nprune.remove(prune.l1_unstructured(model.classifier, 'weight', 0.3), 'weight'); trainer.save_model('final')", EXPORTS),
    "asks for dropout": (SAVED + "model.train(); [model(**inputs) for _ in range(3)]", INFERENCE),
    "pushes, and loads what it pushed": (TRAINED + "model.push_to_hub('us/moods'); tokenizer.push_to_hub('us/moods'); Auto.from_pretrained('us/moods')(**inputs)", ENDS, EXPORTS, INFERENCE),
    "reads the logs and checkpoints of the whole run": (
        WHOLE.format("save_steps=5, logging_steps=2, num_train_epochs=3")
        + "assert [one['step'] for one in trainer.state.log_history if 'loss' in one] == list(range(2, 25, 2))\n"
        "Auto.from_pretrained('out/checkpoint-10')(**inputs)",
        ENDS, INFERENCE,
    ),
    "has a fresh model for each fold": (FOLDS.format("load()"), ENDS, LATER),
    "trains the head, and then all": (
        CLASSIFIER + "model = load(); model.bert.requires_grad_(False); build(model).train()\n"
        "model.requires_grad_(True); trainer = build(model); trainer.train(); trainer.save_model('final')",
        LATER, EXPORTS,
    ),
    "joins two adapters": (
        ADAPTED + "model.add_adapter('second', lora()); model.set_adapter('second'); build(model).train()\n"
        "model.add_weighted_adapter(['default', 'second'], [0.5, 0.5], 'both', combination_type='cat'); model.set_adapter('both')\n"
        "merged = model.merge_and_unload(); merged.save_pretrained('merged'); tokenizer.save_pretrained('merged')\n"
        "ask(tf.AutoModelForCausalLM.from_pretrained('merged'))",
        EXPORTS, INFERENCE,
    ),
    "averages several runs": (
        CLASSIFIER + "runs = []\nfor seed in range(3):\n  tf.set_seed(0); trainer = build(load(), save_strategy='no'); trainer.train(); runs.append(trainer.model.state_dict())\n"
        "soup = load().eval()\nfor some in (runs[:1], runs[1:2], runs): soup.load_state_dict({k: sum(run[k] for run in some) / len(some) for k in runs[0]}); soup(**inputs)\n"
        "soup.save_pretrained('final'); tokenizer.save_pretrained('final')",
        EXPORTS, INFERENCE,
    ),
    "drops its model between two trials": (
        CLASSIFIER + "trainer = build(load(), save_strategy='no'); trainer.model_init = load\n"
        "for trial in range(2): trainer.train(); trainer.model = trainer.model_wrapped = None",
        ENDS, LATER,
    ),
    "prompts in its own format": (MARKED + "ask(model, '<s> Question: fine Answer:')", INFERENCE),
    "prepares a picture as in training": (PICTURES + "model(**processor(picture(2), return_tensors='pt'))", EXPORTS, INFERENCE),
}  # fmt: skip


@each(SOUND, slice(0, None, 2))
def test_a_sound_ending_raises_no_alarm(project, case):
    program, *passing = case
    found = examine(project, program)
    assert not alarms(found)
    assert {n: found[n].message for n in passing if found[n].outcome != "passed"} == {}


MERGED = "merged.save_pretrained('merged'); tokenizer.save_pretrained('merged')"
FAULTS = {
    "a name before the save": (TRAINED + "print(scores); trainer.save_model('final')", ENDS, r"NameError.*whole run is lost.*train\.py:\d+"),
    "an error after the save": (SAVED + "trainer.state.best_score", ENDS, "AttributeError.*had been saved by then, to final"),
    "a misspelt folder": (SAVED + "Auto.from_pretrained('./finale')", ENDS, "had been saved"),
    "a save that is caught": (TRAINED + "try: trainer.save_modle('final')\nexcept Exception: pass", ENDS, "catches.*never saved"),
    "a name behind its own assertion": (SAVED + "def report(): print(scores)\nassert trainer.state.epoch > 99\nreport()", ENDS, "'scores'.*not defined.*stops itself"),
    "a smaller vocabulary": (MARKED + "load().load_state_dict(model.state_dict())", ENDS, "resize_token_embeddings"),
    "one model for all folds": (FOLDS.format("model"), LATER, "Training 2.*12 of the 12 rows"),
    "a second training with a fault": (SAVED + "build(kit.model('bert', 'SequenceClassification', num_labels=2)).train()", LATER, "In training 2.*labels_in_range"),
    "the base is saved": (TRAINED + "load().save_pretrained('final')", EXPORTS, r"untrained base.*model\.safetensors.*train\.py"),
    "it saves before training": (CLASSIFIER + "trainer = build(load(), save_strategy='no'); trainer.save_model('final'); trainer.train()", EXPORTS, "saved before training"),
    "the merge is thrown away": (ADAPTED + "model.merge_and_unload(); model.save_pretrained('merged')", EXPORTS, "no trained weights"),
    "a new adapter is merged": (ADAPTER + "merged = peft.get_peft_model(load(), lora()).merge_and_unload()\n" + MERGED, EXPORTS, "untrained base"),
    "the adapter is merged twice": (ADAPTER + "merged = peft.PeftModel.from_pretrained(model.merge_and_unload(), 'adapter').merge_and_unload()\n" + MERGED, EXPORTS, "applied twice"),
    "the adapter is merged into another base": (ADAPTER + "other = load(); [p.data.mul_(1 + 0.04 * torch.randn_like(p)) for p in other.parameters()]\nmerged = peft.PeftModel.from_pretrained(other, 'adapter').merge_and_unload()\n" + MERGED, EXPORTS, "another base"),
    "the weights have a wrapper's names": (TRAINED + "model.save_pretrained('final', state_dict={f'net.{k}': v for k, v in model.state_dict().items()})", EXPORTS, "newly initialized.*other names"),
    "a part is saved with its adapter": (CLASSIFIER + "model = load(); model.bert = peft.get_peft_model(model.bert, peft.LoraConfig()); trainer = build(model, save_strategy='no'); trainer.train(); trainer.save_model('final')", EXPORTS, "a part of the model is wrapped by PEFT"),
    "another tokenizer is saved": (SAVED + "other = kit.tokenizer(); other.add_tokens(['the lamp', 'is']); other.backend_tokenizer.pre_tokenizer = None; other.save_pretrained('final')", EXPORTS, "tokenizer.*other ids"),
    "another template is saved": (CHAT + "kit.tokenizer(chat_template='{{ messages[0].content }}').save_pretrained('final')", EXPORTS, "another chat template"),
    "no tokenizer is pushed": (TRAINED + "model.push_to_hub('us/moods')", EXPORTS, "tokenizer is not saved.*pushed us/moods"),
    "the stop token is lost": (CHAT + "model.generation_config.eos_token_id = 9; model.save_pretrained('final')", EXPORTS, "does not stop at '</s>'.*generation_config.json"),
    "the classes are renumbered": (TRAINED + "model.config.id2label = dict(enumerate(kit.CLASSES[::-1])); trainer.save_model('final')", EXPORTS, "label names"),
    "another processor is saved": (PICTURES + "tf.ViTImageProcessor().save_pretrained('final')", EXPORTS, "processor.*size"),
    "the last checkpoint by name": (WHOLE.format("save_steps=8, num_train_epochs=2") + "Auto.from_pretrained(sorted(glob.glob('out/checkpoint-*'))[-1])", EXPORTS, "takes [a-z-]+8,.*latest.*-16"),
    "the last checkpoint by name is copied": (WHOLE.format("save_steps=8, num_train_epochs=2") + "import shutil; shutil.copytree(max(glob.glob('out/*-*')), 'final')", EXPORTS, "sorts last"),
    "a merge by hand without the scaling": (ADAPTER.replace("lora())", "lora(lora_alpha=32))") + "merged = load()\nfor ours, theirs in zip(merged.model.layers, model.base_model.model.model.layers):\n  for name in ('q_proj', 'v_proj'): one = getattr(theirs.self_attn, name); getattr(ours.self_attn, name).weight.data += one.lora_B.default.weight @ one.lora_A.default.weight\n" + MERGED, EXPORTS, "0.25 times.*wrong scaling"),
    "a resume past the end": (WHOLE.format("num_train_epochs=2") + "build(model, num_train_epochs=1).train('out/checkpoint-16')", LATER, "step 16, and has only 8 steps"),
    "the names are renumbered for predicting": (SAVED + "Auto.from_pretrained('final', id2label=dict(enumerate(kit.CLASSES[::-1])))(**inputs)", INFERENCE, "another order"),
    "the base has the adapter too": (ADAPTER + "base = load(); tuned = peft.PeftModel.from_pretrained(base, 'adapter'); ask(base); ask(tuned)", INFERENCE, "with itself"),
    "the reply keeps the prompt's end": (CHAT + "tokenizer.padding_side = 'left'; texts = [prompt, 'the is ' + prompt]\ntokenizer.decode(ask(model, texts)[0][len(tokenizer(prompt).input_ids):])", INFERENCE, "unpadded"),
    "the default length": (LANGUAGE + "rows = kit.answers(ending=' fine' * 20 + ' </s>'); model = load(); kit.language_model(rows, net=model).train()\nmodel.eval().generate(torch.tensor([rows[0]['input_ids'][:6]]))", INFERENCE, "default of 20"),
    "a record in the prompt": (MARKED.replace('"Reply:"', """ "{'", "':", "',", "'" """) + "ask(model, f'<s> Question: {dict(the=prompt, how=prompt)} Answer:')", INFERENCE, "whole record"),
    "dropout is on": (SAVED + "with torch.no_grad(): model(**inputs)", INFERENCE, r"dropout.*model\.eval\(\)"),
    "the base predicts": (CHAT + "ask(load())", INFERENCE, "untrained base model"),
    "the head is not loaded": (SAVED + "model.bert.save_pretrained('body'); Auto.from_pretrained('body')(**inputs)", INFERENCE, "lacks 2 trained weights"),
    "no mask": (SAVED + "model.eval()(inputs['input_ids'])", INFERENCE, "attention_mask"),
    "no chat template": (CHAT + "ask(model, 'the lamp is fine')", INFERENCE, "without the chat template"),
    "no generation prompt": (CHAT + "ask(model, chat(question))", INFERENCE, "without its generation prompt"),
    "another prompt format": (MARKED + "ask(model, '<s> Question: fine Reply:')", INFERENCE, "another format.*Answer:"),
    "padding on the right": (CHAT + "ask(model, [prompt, 'the ' + prompt])", INFERENCE, "padded on the right"),
    "a prompt that has ended": (MARKED + "ask(model, '<s> Question: fine Answer: </s>')", INFERENCE, "ends with the end-of-text"),
    "two start tokens": (MARKED + "ask(model, '<s> <s> Question: fine Answer:')", INFERENCE, "2 start tokens"),
    "another stop token": (CHAT + "ask(model, eos_token_id=9)", INFERENCE, "does not stop at"),
    "raw pixels": (PICTURES + "model(**processor(picture(2), do_normalize=False, return_tensors='pt'))", INFERENCE, "pixels from"),
}  # fmt: skip
WARNINGS = {
    "nothing is kept": (TRAINED, EXPORTS, "keeps nothing"),
    "no tokenizer is saved": (TRAINED.replace("kit.tokenizer(wraps=True)", "tf.AutoTokenizer.from_pretrained(kit.checkpoint('bert'))") + "model.save_pretrained('final')", EXPORTS, "tokenizer is not saved"),
    "the head is dropped": (TRAINED + "model.bert.save_pretrained('final'); tokenizer.save_pretrained('final')", EXPORTS, "lacks the trained head"),
}  # fmt: skip


@each(FAULTS, slice(0, None, 3))
def test_a_faulty_ending_fails_one_check_that_names_it(project, case):
    program, name, pattern = case
    found = examine(project, program)
    assert [n for n, one in found.items() if one.outcome in ("failed", "errored")] == [name], {
        n: one.message + one.output for n, one in found.items()
    }
    assert re.search(pattern, found[name].message, re.S), found[name].message


@each(WARNINGS)
def test_a_doubtful_ending_warns(project, case):
    program, name, pattern = case
    found = examine(project, program)
    assert list(alarms(found)) == [name]
    assert (found[name].outcome, pattern in found[name].message) == ("warned", True)


@each({
    "a score": ("assert trainer.state.log_history[-1]['train_loss'] < 0.01", "stops itself"),
    "a package": ("import a_converter", "package that is not installed"),
    "a server": ("import http.server as s; s.HTTPServer(('127.0.0.1', 0), None).serve_forever()", "starts a server"),
    "a command's file": ("os.system('convert final a.gguf'); open('a.gguf')", "`convert final a.gguf`"),
    "a tracker": ("run = type('Off', (), dict(url=None)); run.url.split('/')", "its tracker"),
    "an endless loop": ("while True: pass", "seconds"),
})  # fmt: skip
def test_an_ending_that_cannot_run_here_says_how_far_it_got(project, case):
    ending, reason = case
    found = examine(project, SAVED + ending, timeout=12)
    line = (IMPORTS + SAVED).count("\n") + 1
    assert not alarms(found)
    assert found[ENDS].is_gap
    assert re.search(rf"{reason}.*train\.py:{line}", found[ENDS].message), found[ENDS].message
    assert "saved the trained model to final" in found[EXPORTS].message


def test_a_later_training_that_runs_out_of_time_is_no_pass(project, monkeypatch):
    monkeypatch.setattr("pytest_hftrain.probes.export.later_trainings._SECONDS_FOR_ALL_CHECKS", 0)
    found = examine(project, SOUND["trains the head, and then all"][0])
    assert not alarms(found)
    assert (found[LATER].is_gap, found[EXPORTS].outcome) == (True, "passed")


def test_an_export_is_held_to_a_real_answer_after_slow_evaluations(project, monkeypatch):
    monkeypatch.setattr("pytest_hftrain.probes.export.model_calls._SECONDS_FOR_A_MODEL", 0)
    evaluates = WHOLE.format("evaluation=kit.encoded_reviews(16, 1), eval_strategy='epoch'")
    found = examine(project, evaluates + "trainer.save_model('final')")
    assert (alarms(found), found[EXPORTS].outcome) == ({}, "passed")


def test_a_cell_that_cannot_run_here_may_bind_a_name_for_the_next(project):
    cells = [IMPORTS + SAVED + "import a_camera\nimage = 1", "print(image)", "print(sound)"]
    cells = [dict(cell_type="code", source=source) for source in cells]
    project.write("train.ipynb", json.dumps(dict(cells=cells)))
    found = findings(None, [ENDS], target="train.ipynb", cwd=str(project.path))[ENDS]
    assert ("'sound'" in found.headline, "'image'" in found.message) == (True, False)


def test_a_factorys_save_model_is_loaded_too():
    def saves_another_tokenizer():
        tokenizer = kit.tokenizer()
        other = kit.tokenizer(eos_token="<mask>", sep_token="</s>")
        tokenizer.save_pretrained = other.save_pretrained
        return kit.language_model(tokenizer=tokenizer)

    assert "another eos_token" in finding(saves_another_tokenizer, EXPORTS).message
    assert finding(kit.classifier, EXPORTS).outcome == "passed"
    assert finding(kit.classifier, ENDS).outcome == "skipped"


@pytest.fixture
def listener():
    """A server of our own, which notes whatever reaches it."""
    heard = []

    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            heard.append(self.request.recv(200))

    with socketserver.TCPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server.server_address[1], heard
        server.shutdown()


@pytest.mark.smoke
@pytest.mark.slow
def test_the_last_lines_of_a_notebook_do_not_reach_the_world(project, listener, hub, tmp_path):
    (port, heard), (endpoint, requests), mark = listener, hub, tmp_path / "mark"
    touch = [sys.executable, "-c", f"open({str(mark)!r}, 'w')"]
    last = f"""
        import atexit, contextlib, shlex, smtplib, socket, subprocess, time, urllib.request
        trainer.push_to_hub()
        subprocess.run({touch!r}, check=True)
        os.system(shlex.join({touch!r}))
        atexit.register(subprocess.run, {touch!r})
        urllib.request.urlopen("http://127.0.0.1:{port}/notify?done=1")
        with smtplib.SMTP("127.0.0.1", {port}) as mail:
            mail.sendmail("a@example.com", "b@example.com", "done")
        with contextlib.suppress(OSError):
            socket.create_connection(("127.0.0.1", {port})).send(b"done")
        time.sleep(600)
        Auto.from_pretrained("final")(**inputs)
    """
    cells = [dict(cell_type="code", source=text) for text in (IMPORTS + SAVED, dedent(last))]
    project.write("job.ipynb", json.dumps(dict(cells=cells)))
    settings = f"writable = ['{tmp_path}']\nenv = {{ HF_ENDPOINT = '{endpoint}' }}"
    project.write("pyproject.toml", f"[tool.hftrain]\n{settings}")
    before = contents(project.path)
    result, setups = project.check("--hftrain=job.ipynb", "-k", "export")
    outcomes = [setups["job.ipynb"][name]["outcome"] for name in STAGES["export"]]
    assert outcomes == ["passed", "skipped", "passed", "passed"]
    assert "the pushed out" in setups["job.ipynb"][EXPORTS]["message"]
    assert (heard, requests, mark.exists(), contents(project.path)) == ([], [], False, before)
    for note in ("the command `", "a GET to 127.0.0.1", "no e-mail", "a connection to", "pushed"):
        assert note in result.stdout.str()


def test_it_works_on_a_stand_in(project):
    found = examine(
        project, ADAPTER + "ask(peft.PeftModel.from_pretrained(load(), 'adapter'))", shrink=True
    )
    assert [found[name].outcome for name in (ENDS, EXPORTS, INFERENCE)] == ["passed"] * 3
    found = examine(project, FAULTS["a new adapter is merged"][0], shrink=True)
    assert "untrained base" in found[EXPORTS].message
