"""No trace: on disk, on the Hub, or at a tracker."""

import os
import shutil
from pathlib import Path

import kit
import pytest
import torch
from harness import running

from pytest_hftrain.setup import mirror


def contents(folder):
    return {
        path.relative_to(folder): path.is_file() and path.read_bytes()
        for path in folder.rglob("*")
        if path.name != "report.json"
    }


@pytest.mark.smoke
def test_a_run_that_writes_and_pushes_everywhere_leaves_no_trace(
    project, tmp_path, hub, monkeypatch
):
    output = tmp_path / "runs"
    kit.model("bert", "MaskedLM").save_pretrained(output / "checkpoint-500")
    kit.model("bert", "MaskedLM").save_pretrained(project.path / "final")
    kit.table(kit.reviews(16)).save_to_disk(tmp_path / "data")
    project.write("logs/history.txt", "earlier\n")
    (project.path / "big.pt").write_bytes(bytes(5_000_000))
    project.write(
        "job.py",
        f"""
        import pathlib, shutil, datasets, huggingface_hub, kit, torch, transformers
        from huggingface_hub import create_repo
        from transformers.integrations import TensorBoardCallback
        OUT = {str(output)!r}

        class Keeps(transformers.TrainerCallback):
            def on_train_end(self, args, state, control, model, **kwargs):
                model.save_pretrained("final")
                model.save_pretrained(OUT + "/checkpoint-500")
                torch.save(model.state_dict(), "big.pt")
                pathlib.Path(OUT, "done.txt").write_text("done")
                model.push_to_hub("me/model")

        def make():
            with open("logs/history.txt", "a+") as log:
                log.write("later")
                log.seek(0)
                assert log.read().startswith("earlier")
            pathlib.Path(__file__).with_name("beside.txt").touch()
            pathlib.Path("../above.txt").touch()
            shutil.rmtree("logs")
            create_repo("me/model")
            huggingface_hub.HfApi().upload_file(path_or_fileobj=b"x", path_in_repo="x", repo_id="m")
            tokenizer = kit.tokenizer(wraps=True)
            data = datasets.load_from_disk({str(tmp_path / "data")!r})
            data = data.map(lambda row: tokenizer(row["text"]))
            return kit.classifier(
                data, callbacks=[Keeps(), TensorBoardCallback], output_dir=OUT, save_steps=1,
                save_total_limit=1, push_to_hub=True, hub_model_id="me/model", report_to=["wandb"],
            )
        """,
    )
    endpoint, requests = hub
    monkeypatch.setenv("HF_ENDPOINT", endpoint)
    monkeypatch.setenv("HF_HOME", str(project.cache))  # the libraries' own caches are not contained
    before = contents(tmp_path), contents(project.pytester.path)
    result, setups = project.check("--hftrain=job:make")
    assert result.ret == 0, result.stdout.str()
    assert setups["job:make"]["overfits_one_batch"]["outcome"] == "passed"
    for was, now in zip(before, (contents(tmp_path), contents(project.pytester.path)), strict=True):
        assert {path for path in was | now if was.get(path) != now.get(path)} == set()
    assert requests == []
    assert set(project.report["setups"][0]["substitutions"]) == {
        "nothing is pushed to the Hub",
        "WandbCallback is left out",
        "TensorBoardCallback is left out",
    }


def replace_through_a_temporary_file():
    Path("a/b/new").write_text("new")
    os.replace("a/b/new", "a/b/file.txt")


def move_and_then_write():
    os.rename("a", "z")
    Path("z/b/file.txt").write_text("new")


@pytest.mark.parametrize(
    "write",
    [
        lambda: Path("a/b/file.txt").write_text("new"),
        lambda: Path("a/b/file.txt").open("a").close(),
        lambda: Path("a/b/file.txt").unlink(),
        lambda: os.truncate("a/b/file.txt", 0),
        lambda: os.makedirs("a/b/c/d"),
        lambda: shutil.rmtree("a/b"),
        lambda: shutil.rmtree("a"),
        lambda: shutil.copytree("a", "a2"),
        lambda: torch.save({}, "a/b/file.txt"),
        replace_through_a_temporary_file,
        move_and_then_write,
    ],
)
def test_writes_do_not_pass_through_links(tmp_path, monkeypatch, write):
    monkeypatch.setattr(mirror, "_ENTRIES_UP_FRONT", 1)
    monkeypatch.setattr(mirror, "_LARGEST_COPY", 0)
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "a/b/file.txt").write_text("old")
    before = contents(tmp_path)
    with running(None, cwd=str(tmp_path)) as (_, runner), runner.bench.sandbox.entered():
        assert Path("a").is_symlink()
        assert Path("a/b/file.txt").read_text() == "old"
        write()
    assert contents(tmp_path) == before


def test_a_walk_finds_the_files_behind_links(tmp_path, monkeypatch):
    monkeypatch.setattr(mirror, "_ENTRIES_UP_FRONT", 1)
    (tmp_path / "images/cat/young").mkdir(parents=True)
    (tmp_path / "images/cat/young/1.png").touch()
    with running(None, cwd=str(tmp_path)) as (_, runner), runner.bench.sandbox.entered():
        assert [name for _, _, names in os.walk("images") for name in names] == ["1.png"]


def test_local_data_files_keep_their_place_in_the_datasets_cache(tmp_path):
    import datasets

    (tmp_path / "work").mkdir()
    (tmp_path / "work/rows.csv").write_text("text,label\nfine,1\n")
    for _ in range(2):
        with (
            running(None, cwd=str(tmp_path / "work")) as (_, runner),
            runner.bench.sandbox.entered(),
        ):
            datasets.load_dataset("csv", data_files="rows.csv", cache_dir=str(tmp_path / "cache"))
    assert len(list((tmp_path / "cache").rglob("*.arrow"))) == 1


def test_the_sandbox_takes_its_patches_with_it():
    def state():
        save = vars(kit.tf.PreTrainedModel)["from_pretrained"], kit.tf.Trainer.__init__, torch.save
        return open, os.getcwd(), dict(os.environ), save

    before = state()
    with running(None, env={"EXTRA": "1"}) as (_, runner), runner.bench.sandbox.entered():
        assert os.environ["EXTRA"] == "1"
    assert state() == before
