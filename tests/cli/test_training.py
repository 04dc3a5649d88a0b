"""``gendisc fit``, ``validate``, ``test`` and ``predict``, and the checkpoints between them."""

import csv
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import gendisc_torch as gd
from gendisc import main
from gendisc_torch.data import samples

ROOT = Path(__file__).parents[2]
QUIET = "--trainer.enable_progress_bar=false"
pytestmark = pytest.mark.filterwarnings("ignore:::lightning")


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        main([*map(str, arguments), QUIET, "--trainer.devices=1"])
        return capsys.readouterr().out

    return command


def fit(run, config, *arguments):
    return re.search("The checkpoint is (.*)", run("fit", "--config", config, *arguments))[1]


def metric(shown, name):
    return float(re.search(rf"{name}\W+([\d.]+)", shown)[1])


def write_sentences(path, rows):
    found = samples.load("tagged_requests").take(rows)
    blocks = [
        "".join(f"{word} {tag}\n" for word, tag in zip(*own, strict=True))
        for own in zip(found.inputs, found.labels, strict=True)
    ]
    Path(path).write_text("\n".join(blocks))


@pytest.mark.parametrize("config", sorted(path.stem for path in (ROOT / "configs").iterdir()))
def test_each_config_runs_as_shipped(run, config):
    checkpoint = fit(run, config)
    predicted = [json.loads(line) for line in run("predict", "--ckpt_path", checkpoint).splitlines()]
    for own in predicted:
        shares = torch.tensor(own["probability" if "label" in own else "probabilities"])
        assert ((shares > 0) & (shares <= 1)).all()
    if config == "unsupervised_hmm":
        assert sorted(gd.load(checkpoint).model.emission.means[:, 0].tolist()) == pytest.approx([0, 3], abs=0.2)
        assert len(predicted) == 1000
        return
    shown = run("test", "--config", ROOT / "configs" / f"{config}.yaml", "--ckpt_path", checkpoint)
    assert metric(shown, "test_span_f1" if "words" in predicted[0] else "test_accuracy") > 0.9
    assert metric(run("validate", "--ckpt_path", checkpoint), "val_accuracy") == metric(shown, "test_accuracy")


def test_images_are_labelled_at_any_size_and_better_than_pixel_by_pixel(run):
    pixels, ink = gd.data.noisy_digits(count=60, side=16, noise=0.6)
    colours = torch.stack([100 + 50 * pixels, torch.ones_like(pixels)], 3)
    np.savez("train.npz", images=colours[:50], labels=7 * ink[:50])
    np.savez("new.npz", images=colours[50:, :, :12])
    checkpoint = fit(run, "grid_crf", "--data.train", "train.npz", "--data.batch_size=3")
    found = gd.load(checkpoint).predict(colours[50:, :, :12])
    regression = gd.LogisticRegression(1, 2).fit(pixels[:50].view(-1, 1), ink[:50].flatten())
    alone = regression.predict(pixels[50:].view(-1, 1)).view_as(ink[50:]) == ink[50:]
    assert ((np.array(found) == "7") == ink[50:, :, :12].numpy()).mean() > alone[:, :, :12].float().mean() + 0.04

    predict = ["predict", "--ckpt_path", checkpoint, "--data.predict", "new.npz"]
    assert [json.loads(line)["labels"] for line in run(*predict).splitlines()] == found
    run(*predict, "--output", "out.csv")
    assert Path("out.csv").read_text().splitlines()[-1].startswith(f"10,16,12,{found[9][15][11]},")
    with pytest.raises(ValueError, match="2 channels as in training, got 1"):
        gd.load(checkpoint).predict(pixels)


@pytest.mark.parametrize(
    ("config", "arrays", "message"),
    [
        ("grid_crf", {"images": np.zeros((2, 3, 3))}, "arrays named images and labels"),
        ("grid_crf", {"images": np.zeros((2, 3)), "labels": 0}, r"got float64 \(2, 3\)"),
        ("grid_crf", {"images": np.zeros((2, 3, 3)), "labels": np.zeros((2, 3), int)}, r"of shape \(2, 3, 3\)"),
        ("grid_crf", {"images": np.full((2, 3, 3), np.nan), "labels": 0}, "image 1 has a pixel that is not"),
        ("grid_crf", {"images": np.zeros((2, 1, 1)), "labels": np.full((2, 1, 1), -100)}, "has the label -100"),
        ("crf", {"images": np.zeros((2, 3, 3)), "labels": np.zeros((2, 3, 3), int)}, "are for grid_crf"),
    ],
)
def test_a_fault_in_a_file_of_images_is_named(run, config, arrays, message):
    np.savez("bad.npz", **arrays)
    with pytest.raises(SystemExit, match=f"bad.npz: .*{message}"):
        fit(run, config, "--data.train", "bad.npz")


def test_a_checkpoint_is_enough_to_tag_plain_text(run):
    write_sentences("train.txt", range(100))
    checkpoint = fit(run, "hmm", "--data.train", "train.txt")
    Path("train.txt").unlink()
    Path("new.txt").write_text("Will it rain in Cape Town?\n\nwake me early tomorrow\n")
    first, second = map(json.loads, run("predict", "--ckpt_path", checkpoint, "--data.predict", "new.txt").splitlines())
    assert (first["words"][4:], first["tags"][4:6], second["line"]) == (["Cape", "Town", "?"], ["B-CITY", "I-CITY"], 3)
    assert gd.load(checkpoint).predict([second["words"], "", "wake me early tomorrow"]) == [
        second["tags"],
        [],
        second["tags"],
    ]
    with pytest.raises(SystemExit, match="there is no file to read"):
        run("test", "--ckpt_path", checkpoint)


def test_predictions_keep_their_order_and_stay_text(run):
    Path("train.csv").write_text("text,label\n" + "good fine,=1+1\nbad awful,NA\n" * 10)
    checkpoint = fit(run, "multinomial_nb", "--data.train", "train.csv")
    Path("new.txt").write_text("bad, very bad\ngood\n" * 1500)
    run("predict", "--ckpt_path", checkpoint, "--data.predict", "new.txt", "--output", "out.csv")
    header, *rows = csv.reader(Path("out.csv").read_text().splitlines())
    assert header == ["line", "label", "probability", "p(=1+1)", "p(NA)"]
    assert [row[:2] for row in rows] == [[str(line), "NA" if line % 2 else "'=1+1"] for line in range(1, 3001)]
    with pytest.raises(SystemExit, match="would overwrite an input"):
        run("predict", "--ckpt_path", checkpoint, "--data.predict", "new.txt", "--output", "new.txt")


def test_an_unseen_label_is_an_error_and_is_reported(run, capsys):
    Path("train.csv").write_text("x,label\n" + "1,low\n2,low\n8,high\n9,high\n" * 5)
    Path("test.csv").write_text("x,label\n1,low\n9,HIGH\n5,middle\n8,high\n")
    main(
        ["test", "--ckpt_path", fit(run, "gaussian_nb", "--data.train", "train.csv"), "--data.test", "test.csv", QUIET]
    )
    shown = capsys.readouterr()
    assert metric(shown.out, "test_accuracy") == 0.75
    assert "there are 1 ('middle')" in shown.err


def test_the_held_out_part_is_the_one_of_training(run):
    Path("train.csv").write_text("label,x\n" + "".join(f"{'ab'[n % 2]},{n * n % 11}\n" for n in range(60)))
    options = "--data.holdout=0.3", "--data.seed=5", "--data.layout.label=1"
    checkpoint = fit(run, "gaussian_nb", "--data.train", "train.csv", *options)
    held_out = gd.data.read("train.csv").split(0.3, 5)[1]
    Path("val.csv").write_text(
        "".join(f"{label},{x}\n" for label, (x,) in zip(held_out.labels, held_out.inputs, strict=True))
    )
    losses = [
        metric(run("test", "--ckpt_path", checkpoint, f"--data.{part}={part}.csv"), "test_loss")
        for part in ("train", "val")
    ]
    assert losses[0] == losses[1]


def test_resuming(run):
    first = fit(run, "logistic_regression", "--trainer.max_epochs=2")
    second = fit(run, "logistic_regression", "--trainer.max_epochs=4", "--ckpt_path", first)
    assert torch.load(second, weights_only=True)["global_step"] == 8


def test_a_failed_save_leaves_the_old_checkpoint(run, monkeypatch):
    checkpoint = Path(fit(run, "gaussian_nb"))
    before, model = checkpoint.read_bytes(), gd.load(checkpoint)

    def fail(_, path):
        Path(path).write_bytes(b"half")
        raise OSError("the disk is full")

    monkeypatch.setattr(torch, "save", fail)
    with pytest.raises(OSError):
        model.save(checkpoint)
    with pytest.raises(SystemExit, match="the disk is full"):
        fit(run, "gaussian_nb")
    assert list(Path().rglob("*.ckpt")) == [checkpoint.relative_to(Path.cwd())] and checkpoint.read_bytes() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["fit", "--config", "cfr"], "the bundled ones are bilstm_crf, crf"),
        (["fit", "--config", "crf", "--data.train", "a.csv"], "crf takes tagged sentences, not a table"),
        (
            ["fit", "--config", "gaussian_nb", "--data.train", "a.csv", "--data.layout.label", "z"],
            "line 1: there is no column 'z'",
        ),
        (
            ["fit", "--config", "multinomial_nb", "--data.train", "a.csv", "--data.holdout=0"],
            "line 3: -2 is not a count",
        ),
        (["fit", "--config", "hmm", "--trainer.limit_train_batches=1.5"], "limit_train_batches"),
        (["predict", "--data.predict", "a.csv"], "give --ckpt_path"),
        (["predict", "--ckpt_path", "a.csv"], "not a whole checkpoint"),
        (["predict", "--ckpt_path", "later.ckpt"], "version 99"),
    ],
)
def test_faults_end_with_one_line(run, arguments, message):
    Path("a.csv").write_text("x,label\n1,a\n-2,b\n")
    torch.save({"gendisc": {"format": 99}}, "later.ckpt")
    with pytest.raises(SystemExit, match=rf"\Agendisc: error: .*{message}.*\Z"):
        run(*arguments)


def test_metrics_under_ddp_equal_those_of_one_process(run):
    write_sentences("train.txt", range(9))
    write_sentences("test.txt", range(100, 141))
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(ROOT), *sys.path])}

    def spread(*arguments):
        flags = [
            "--trainer.accelerator=cpu",
            "--trainer.devices=2",
            "--trainer.strategy=ddp",
            QUIET,
            "--data.batch_size=4",
        ]
        command = [sys.executable, ROOT / "scripts/train.py", *arguments, *flags]
        done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
        assert done.returncode == 0, done.stderr
        return done.stdout

    checkpoint = fit(spread, "bilstm_crf", "--data.train=train.txt", "--trainer.max_epochs=12")
    two, one = (each("test", "--ckpt_path", checkpoint, "--data.test=test.txt") for each in (spread, run))
    assert 0 < metric(one, "test_span_f1") == metric(two, "test_span_f1") < 1
    assert metric(one, "test_accuracy") == pytest.approx(metric(two, "test_accuracy"))


def test_help_loads_no_torch():
    code = "import sys, gendisc\ntry:\n    gendisc.main(['--help'])\nfinally:\n    print('torch' in sys.modules)"
    shown = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, cwd=ROOT).stdout
    assert "predict" in shown and shown.endswith("False\n")


@pytest.mark.parametrize("path", sorted((ROOT / "tests/cli/checkpoints").glob("*.ckpt")), ids=lambda path: path.stem)
def test_saved_checkpoints_still_open_and_agree(path):
    """These files are never made again: a later release must read them as they are."""
    kept, model = json.loads(path.with_suffix(".json").read_text(encoding="utf-8")), gd.load(path)
    assert model.predict(kept["raw"]) == kept["labels"]
    torch.testing.assert_close(model.predict_proba(kept["raw"]), kept["probabilities"], atol=1e-4, rtol=0)
