"""Scripts, notebooks, launch lines and recipes as targets."""

import json
from pathlib import Path

import kit
import pytest
from harness import alarms, finding, findings

import pytest_hftrain
from pytest_hftrain.core.launch.command import CommandError, is_command, parse

SCRIPT = """
import argparse, kit
parser = argparse.ArgumentParser()
parser.add_argument("--labels", type=int, default=3)
parser.add_argument("--warmup", type=int, default=0)
parser.add_argument("--title")
options, _ = parser.parse_known_args()
net = kit.model("bert", "SequenceClassification", num_labels=options.labels)
rows = kit.encoded_reviews(50, 1)
trainer = kit.classifier(net=net, warmup_steps=options.warmup, evaluation=rows)
"""


def examine(project, target, *names, **settings):
    names = ["trainer_builds", *names]
    return findings(None, names, target=target, cwd=str(project.path), **settings)


@pytest.mark.parametrize(
    ("line", "place", "arguments", "launch"),
    [
        ("train.py --name 'a b'", "train.py", ["--name", "a b"], (1, "")),
        ('python3 -u "my dir/train.py" x=1 > log 2>&1', "my dir/train.py", ["x=1"], (1, "")),
        (
            r"py C:\work\train.py --data D:\a\n.csv",
            r"C:\work\train.py",
            ["--data", r"D:\a\n.csv"],
            (1, ""),
        ),
        ("A=1 python -m pkg.train \\\n --lr 1", "pkg.train", ["--lr", "1"], (1, "")),
        ("export A=1; uv run --no-sync t.py '|' ${UNSET:-2} | tee x", "t.py", ["|", "2"], (1, "")),
        ("cd . && srun --gres=gpu:1 python t.py '${HOME}'", "t.py", ["${HOME}"], (1, "")),
        ("torchrun --nnodes=2 --nproc-per-node 4 t.py -m", "t.py", ["-m"], (8, "")),
        ("python -m torch.distributed.run --nproc_per_node=auto -m a.b", "a.b", [], (1, "")),
        ("accelerate launch --config_file z.yaml t.py", "t.py", [], (4, "DeepSpeed")),
        ("accelerate launch --num_processes 2 --use_fsdp t.py --x", "t.py", ["--x"], (2, "FSDP")),
        ("deepspeed --include localhost:0,1,5 t.py", "t.py", [], (3, "")),
        ("trl sft --num_processes 2 --packing", "trl.scripts.sft", ["--packing"], (2, "")),
        ("trl sft --rdzv_backend c10d --dynamo_backend no", "trl.scripts.sft", [], (1, "")),
        ("conda run --no-capture-output -n trl python t.py", "t.py", [], (1, "")),
        (
            "uv run --with trl --extra deepspeed t.py --lr 1 # a 'comment",
            "t.py",
            ["--lr", "1"],
            (1, ""),
        ),
        (
            ". v/bin/activate && python activate.py\n --x # a\n -y",
            "activate.py",
            ["--x", "-y"],
            (1, ""),
        ),
        ("set A=1 && uv run -m a.b", "a.b", [], (1, "")),
        ("mpirun -np 4 -x A=1 python t.py", "t.py", [], (4, "")),
        ("srun -N2 --ntasks-per-node=8 timeout 1h python t.py", "t.py", [], (16, "")),
        ("CUDA_VISIBLE_DEVICES=0,1 torchrun t.py", "t.py", [], (1, "")),
        ("torchrun --nproc 2 --no-python pytest -x", "pytest", ["-x"], (2, "")),
    ],
)
def test_launch_lines_are_unwrapped(line, place, arguments, launch, tmp_path):
    (tmp_path / "z.yaml").write_text("distributed_type: DEEPSPEED\nnum_processes: 4")
    (found,) = parse(line, tmp_path)
    assert is_command(line)
    assert (found.place, found.arguments, (found.launch.processes or 1, found.launch.sharding)) == (
        place,
        arguments,
        launch,
    )


def test_a_wrappers_folder_and_variables_are_taken(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/vars").write_text("# note\nexport A='b c'\n")
    (found,) = parse("uv run --directory sub --env-file vars t.py", tmp_path)
    assert (Path(found.folder), found.env) == (Path("sub"), {"A": "b c"})


def test_factories_are_no_commands_and_bad_lines_say_why(tmp_path):
    assert not any(map(is_command, ["a.b:make", "my dir/a.py:make", r"C:\a b\c.py:make", "sft"]))
    assert is_command("train.py --device cuda:0")
    with pytest.raises(CommandError, match="no closing quotation"):
        parse("train.py 'a", tmp_path)
    with pytest.raises(CommandError, match="names no script"):
        parse("absent run", tmp_path)


@pytest.mark.smoke
def test_a_script_that_catches_everything_is_stopped_at_train(project, tmp_path):
    project.write(
        "my scripts/train.py",
        SCRIPT
        + """
import tempfile, transformers
class Own(transformers.TrainerCallback): pass
trainer.add_callback(Own)
with tempfile.TemporaryDirectory() as folder:
    trainer.args.own = Own  # pickled with the checkpoint, as __main__.Own
    assert trainer.evaluate()["eval_loss"] > 0
    while True:
        try:
            trainer.train()
        except BaseException:
            open({!r}, "w")
""".format(str(mark := tmp_path / "went on")),
    )
    project.write("pyproject.toml", f"[tool.hftrain]\nwritable = ['{tmp_path}']")
    target = r"""python "my scripts\train.py" --title 'a b' --labels 3"""
    result, setups = project.check(f"--hftrain={target}", "-k", "settings_ or checkpoint_")
    result.assert_outcomes(passed=3, deselected=result.parseoutcomes()["deselected"])
    assert setups[target]["settings_consumed"]["message"] == "Each of 2 keys is read."
    result.stdout.fnmatch_lines(["*own evaluations are capped at 32 rows"])
    assert not mark.exists()


@pytest.mark.parametrize(
    ("ending", "line", "outcome", "words"),
    [
        ("", "train.py", "failed", "builds a Trainer, and ends without calling train()"),
        (
            "try: {}['k']; trainer.train()\nexcept Exception: pass",
            "train.py",
            "failed",
            "catches a KeyError, and ends",
        ),
        (
            "try: 1 / 0\nexcept: pass\ntrainer.train()",
            "-m train",
            "warned",
            "train.py:11 in <module>",
        ),
        ("try: import absent\nexcept Exception: pass\ntrainer.train()", "train.py", "passed", ""),
        (
            "for line in ['1', '']:\n  try: int(line)\n  except: last = line\ntrainer.train()",
            "train.py",
            "passed",
            "",
        ),
        (
            "try: x = 1 / 0\nexcept: pass\ntry: x + 1; trainer.train()\nexcept: pass",
            "train.py",
            "failed",
            "catches a ZeroDivisionError",
        ),
        ("parser.parse_args()", "train.py --warmupp 1", "failed", "did you mean warmup?"),
        ("raise SystemExit('no data')", "train.py", "failed", "exits with 'no data'"),
        (
            "import sys\ntry: [][1]\nexcept IndexError: sys.exit(1)",
            "train.py",
            "failed",
            "IndexError",
        ),
        ("", "trian.py", "failed", "Did you mean 'train.py'"),
    ],
)
def test_how_a_program_ends(project, ending, line, outcome, words):
    project.write("train.py", SCRIPT + ending)
    found = examine(project, line)["trainer_builds"]
    assert found.outcome == outcome, found.message + found.output
    assert words in found.message


def test_the_launchers_processes_shorten_the_run(project):
    project.write("train.py", SCRIPT + "trainer.train()")
    project.write(
        "ranked.py",
        "import os, torch\nassert int(os.environ['RANK']) == torch.distributed.get_rank()\nimport"
        " train",
    )
    assert alarms(examine(project, "torchrun ranked.py")) == {}
    alone, shared = (
        examine(project, f"{launcher} train.py --warmup 12", "schedule_fits_run")
        for launcher in ("python", "torchrun --nproc_per_node 4")
    )
    assert alarms(alone) == {}
    assert "6 steps, on 4 processes" in alarms(shared)["schedule_fits_run"]


def test_a_notebook(project):
    secret = "hf_" + "b" * 30
    cells = [
        (
            f"!pip install a \\\n  b\n!hf auth login --token {secret}\nif True:\n    %load_ext"
            " c\nfiles = !ls"
        ),
        "%%bash\nexit 1",
        "%magic\n" * 2000,
        "%%writefile written.py\nvalue = 'x'",
        "  %env NOTED=x\n  import os, written\n  assert os.environ.pop('NOTED') == written.value",
        (
            "from huggingface_hub import notebook_login\nnotebook_login()\nrest = (7\n% 4)\nassert"
            " rest == 3"
        ),
        "%%time\n" + SCRIPT.replace("default=3", "default=2"),
        "%time trainer.train()",
        "raise SystemExit('too far')",
    ]
    content = [dict(cell_type="code", source=cell.splitlines(keepends=True)) for cell in cells]
    project.write(
        "a b.IPYNB", json.dumps(dict(cells=[dict(cell_type="markdown", source="!"), *content]))
    )
    project.write("pyproject.toml", "[tool.hftrain]\nin_process = true")
    _, setups = project.check("--hftrain=a b.IPYNB", "-k", "labels_in_range")
    assert "the data has label 2" in setups["a b.IPYNB"]["labels_in_range"]["message"]
    notes = project.report["setups"][0]["substitutions"]
    assert {
        "cell 1: skipped !hf auth login --token ***",
        "cell 1: skipped %load_ext c",
        "cell 2: skipped %%bash",
        "a login is skipped",
    } <= set(notes)


def test_each_recipe_is_a_setup_and_a_dropped_key_fails(project):
    project.write(
        "train.py",
        """
        import sys, yaml, kit, transformers as tf
        recipe = yaml.safe_load(open(sys.argv[2]))
        (arguments,) = tf.HfArgumentParser(tf.TrainingArguments).parse_dict(recipe, True)
        kit.classifier(kit.encoded_reviews(recipe["rows"]), args=arguments).train()
        """,
    )
    usual = "output_dir: out\nreport_to: none\nrows: 16\n"
    project.write("recipes/good one.yaml", usual + "learning_rate: 0.001")
    project.write("recipes/more/BAD.YAML", usual + "learning_rte: 0.001")
    table = '[tool.hftrain.setups.sft]\nin_process = true\ntarget = "train.py --config {}"\n'
    project.write("pyproject.toml", table + 'each = "recipes/**/*.*"')
    result, setups = project.check("-k", "settings_consumed")
    assert {name: checks["settings_consumed"]["outcome"] for name, checks in setups.items()} == {
        "sft[recipes/good one.yaml]": "passed",
        "sft[recipes/more/BAD.YAML]": "failed",
    }
    result.stdout.fnmatch_lines(["*BAD.YAML:4 *", "Fix*did you mean learning_rate?"])
    assert list(project.check("--hftrain=sft[recipes/more/BAD.YAML]", "-k", "builds")[1]) == [
        "sft[recipes/more/BAD.YAML]"
    ]

    project.write("pyproject.toml", table + 'each = "*.yml"')
    project.run().stderr.fnmatch_lines(["*matches no file*"])


def test_a_trl_recipe_with_a_removed_key(project):
    pytest.importorskip("trl", "1.0")
    rows = [json.dumps(dict(text=review["text"])) for review in kit.reviews(16)]
    sample = project.write("sample.jsonl", "\n".join(rows))
    project.write(
        "sft.yaml",
        "model_name_or_path: org/model\ndataset_name: org/data\nmax_seq_length:"
        " 8\nnum_processes: 2",
    )
    replace = {"org/model": kit.checkpoint("llama"), "org/data": str(sample)}
    found = examine(
        project, "trl sft --config sft.yaml", "settings_consumed", "weights_update", replace=replace
    )
    assert list(alarms(found)) == ["settings_consumed"], alarms(found)
    assert found["settings_consumed"].fix == "max_seq_length is now called max_length"
    assert found["weights_update"].outcome == "passed"


LOADING = """
import datasets, kit, transformers as tf
data = datasets.load_dataset("org/private", "config", revision="v2")
tokenizer = tf.AutoTokenizer.from_pretrained("org/gated")
net = tf.AutoModelForSequenceClassification.from_pretrained("org/gated", num_labels=3)
data = data.map(lambda row: tokenizer(row["text"]))
kit.classifier(data["train"].select(range(5000)), net=net, evaluation=data["test"]).train()
"""


@pytest.mark.slow
def test_replaced_data_and_models_need_no_hub(project, hub):
    for split, seed in (("train", 0), ("test", 1)):
        lines = ["text,label", *(f'"{r["text"]}",{r["label"]}' for r in kit.reviews(40, seed))]
        project.write(f"sample/{split}.csv", "").write_text(
            "\r\n".join(lines), "utf-8-sig", newline=""
        )
    project.write("train.py", LOADING)
    project.write(
        "pyproject.toml",
        f"""
        [tool.hftrain]
        target = "train.py"
        max_rows = 24
        env = {{ HF_ENDPOINT = "{hub[0]}" }}
        replace = {{ "org/private" = "sample", "org/gated" = {json.dumps(kit.checkpoint("bert"))} }}
        """,
    )
    result, setups = project.check()
    assert result.ret == 0
    assert project.report["setups"][0]["data"]["train"]["rows"] == 24
    assert "full size" in setups["train.py"]["schedule_fits_run"]["message"]
    assert setups["train.py"]["weights_update"]["outcome"] == "passed"
    result.stdout.fnmatch_lines(["*org/private is replaced by project/sample", "*at most 24 rows*"])
    assert [request for request in hub[1] if "org/" in request] == []


def test_a_saved_data_set_is_sliced_and_keeps_its_class_names(project):
    saved = project.path / "saved"
    kit.table(kit.encoded_reviews(40)).class_encode_column("label").save_to_disk(saved)
    project.write(
        "train.py",
        """
        import datasets, kit
        rows, rest = datasets.load_dataset("org/data", split=["train[:75%]", "train[75%:]"])
        assert (len(rest), rest.features["label"].names) == (10, ["0", "1", "2"])
        kit.classifier(rows, evaluation=rest).train()
        """,
    )
    found = examine(
        project,
        "train.py --no-features",
        "splits_disjoint",
        "settings_consumed",
        replace={"org/data": str(saved)},
    )
    assert {one.outcome for one in found.values()} == {"passed"}, alarms(found)


def test_a_sample_that_lacks_a_split_is_no_fault_of_the_program(project):
    sample = project.write("sample.tsv", "text\tlabel\nthe lamp\t1\n")
    project.write("train.py", LOADING)
    replace = {"org/private": str(sample), "org/gated": kit.checkpoint("bert")}
    found = examine(project, "train.py", replace=replace)["trainer_builds"]
    assert (found.outcome, "a file for each split" in found.fix) == ("errored", True)


@pytest.mark.slow
def test_check_from_python(project, capsys, monkeypatch):
    monkeypatch.chdir(project.path)
    net = kit.model("bert", "SequenceClassification", num_labels=2)
    report = pytest_hftrain.check(lambda: kit.classifier(net=net))
    checks = report.to_dict()["setups"][0]["checks"]
    assert [check["name"] for check in checks if check["outcome"] == "failed"] == [
        "labels_in_range"
    ]
    assert (report.passed, bool(report)) == (False, False)
    assert "num_labels=3" in repr(report)
    assert "<mark>" in report._repr_html_()
    assert list(Path().iterdir()) == []
    assert pytest_hftrain.check(
        lambda: kit.classifier(net=net), accept={"labels_in_range": "known"}
    )
    with pytest.raises(TypeError, match="Did you mean 'shrink'"):
        pytest_hftrain.check(kit.classifier, shrnk=True)
    with pytest.raises(ValueError, match="a function that they can import"):
        pytest_hftrain.check(lambda: None, ranks=2)
    with pytest.raises(ValueError, match="timeout must be a number"):
        pytest_hftrain.check(kit.classifier, timeout=-1)


def as_notebook(*cells):
    return json.dumps(dict(cells=[dict(cell_type="code", source=cell) for cell in cells]))


def test_a_hosted_notebook_gets_its_helpers_its_folders_and_its_shell_lines(project, tmp_path):
    project.write("samples/part/rows.csv", "a\n1")
    project.write("beside.txt", "1")
    project.write(
        "train.py",
        "import kit, sys\nassert open(sys.argv[1]).read() == '1'\nkit.classifier().train()",
    )
    cells = [
        "try: import google.colab; raise SystemExit('as on Colab')\nexcept ImportError: pass",
        "from google.colab import drive, files, output, userdata\nimport os, pandas\n"
        "from kaggle_secrets import UserSecretsClient",
        "output.clear(); drive.mount('/content/drive')",
        "import huggingface_hub as hub\n"
        "assert 'Bearer ' not in hub.utils.build_hf_headers(token=userdata.get('NONE')).values()",
        "%env KEY = k\nassert userdata.get('KEY') == UserSecretsClient().get_secret('KEY') == 'k'",
        "assert os.listdir('/kaggle/input') == ['reviews']\n"
        "assert len(pandas.read_csv('/kaggle/input/reviews/part/rows.csv')) == 1\n"
        "assert os.listdir('drive/MyDrive/a') == os.listdir('/content/drive/MyDrive/a') != []\n"
        "open('/kaggle/input/reviews/part/rows.csv', 'w').close()",
        "name = 'copy'\n!mkdir -p /content/made && cp /content/beside.txt made/{name}",
        "!python train.py \\\n  /content/made/$name",
    ]  # fmt: skip
    project.write("a.ipynb", as_notebook(*cells))
    samples = str(project.path / "samples")
    replace = {"/kaggle/input/reviews": samples, "/content/drive/MyDrive/a": samples}
    found = examine(project, "a.ipynb", replace=replace)["trainer_builds"]
    assert found.outcome == "passed", found.message
    assert (project.path / "samples/part/rows.csv").read_text() == "a\n1"
    assert not (project.path / "made").exists()


def test_all_that_is_missing_gets_a_line_to_paste(project, hub):
    cells = [
        "import pandas, transformers as tf\nrows = pandas.read_csv('/kaggle/input/a b/train.csv')",
        "!pip install a\nNAME = 'acme/private'\nnet = tf.AutoModel.from_pretrained(NAME)",
        "net.save_pretrained('final'); tf.AutoModel.from_pretrained('final')",
    ]
    project.write("a.ipynb", as_notebook(*cells))
    project.write("pyproject.toml", f"[tool.hftrain.env]\nHF_ENDPOINT = '{hub[0]}'")
    result, _ = project.check("--hftrain=a.ipynb", "-k", "trainer_builds")
    result.stdout.fnmatch_lines(
        [
            "*[[]tool.hftrain.replace]",
            '*"/kaggle/input/a b/train.csv" = "samples/train.csv"',
            '*"acme/private" = "models/private"',
            "Rerun*",
        ],
        consecutive=True,
    )


@pytest.mark.parametrize(
    ("package", "fix"), [("triton", "pip install triton"), ("flash_attn", "CUDA runner")]
)
def test_a_missing_package_needs_a_gpu_only_if_it_does(project, package, fix):
    project.write("train.py", f"raise ModuleNotFoundError(\"No module named '{package}'\")")
    found = examine(project, "train.py")["trainer_builds"]
    assert (found.outcome, fix in found.fix) == ("errored", True)


def test_a_long_evaluation_before_training_is_cut_and_other_calls_are_not(project, monkeypatch):
    monkeypatch.setattr("pytest_hftrain.target.loop.search._SECONDS_FOR_EARLY_SCORES", 0)
    project.write(
        "train.py",
        """
        import kit, torch
        trainer = kit.classifier()
        def distinct():
            with torch.no_grad():
                answers = [trainer.model.eval()(torch.tensor([[n, 9]])) for n in range(5, 9)]
            return len({float(answer.logits[0, 0]) for answer in answers})
        def evaluate(): return distinct()
        assert (evaluate(), distinct()) == (1, 4)
        trainer.train()
        """,
    )
    found = finding(None, "trainer_builds", target="train.py", cwd=str(project.path))
    assert found.outcome == "passed", found.message
