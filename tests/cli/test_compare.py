import itertools
import json
import math
import random
import statistics

import pytest

import gendisc_torch as gd
from gendisc import main
from gendisc_torch.cli import scoring
from gendisc_torch.data import samples
from gendisc_torch.recipes import Predictor, Recipe


@pytest.fixture
def compare(tmp_path):
    def run(*arguments):
        main(["compare", "--json", str(tmp_path / "out.json"), *map(str, arguments)])
        report = json.loads((tmp_path / "out.json").read_text())
        assert report["backend"] in ("numba", "triton")
        assert all(result["fit_seconds"] > 0 for result in report["models"].values())
        return {name: result["accuracy"] for name, result in report["models"].items()}

    return run


def treebank(path, *sentences):
    lines = []
    for sentence in sentences:
        tokens = (token.split("/") for token in sentence.split())
        lines += [
            *("\t".join([str(number), word, "_", tag, *"______"]) for number, (word, tag) in enumerate(tokens, 1)),
            "",
        ]
    path.write_text("\n".join(lines))
    return path


def test_dates(compare, capsys):
    accuracy, shown = compare(), capsys.readouterr()
    assert 0.7 < accuracy["naive_bayes"] < accuracy["hmm"] < accuracy["logistic_regression"] < accuracy["crf"]
    assert "YYYYMMDD" in shown.out
    assert f"{accuracy['crf']:.4f}" in shown.out
    assert "fitting CRF" in shown.err


def test_english_web_treebank(compare, shared_data):
    train, test = (shared_data(f"ud_english_ewt/en_ewt-ud-{part}.conllu.gz") for part in ("train", "test"))
    accuracy = compare(train, "--test", test)
    assert accuracy["hmm"] >= 0.92
    assert accuracy["crf"] >= 0.945


def test_a_tag_unseen_in_training_is_an_error_and_is_reported(compare, tmp_path, capsys):
    train = treebank(tmp_path / "train", *["the/DET cat/NOUN"] * 5)
    assert set(compare(train, "--test", treebank(tmp_path / "test", "the/DET cat/PROPN")).values()) == {0.5}
    assert "never occurs in training count as errors: there are 1" in capsys.readouterr().out


def test_a_fifth_is_held_out(compare, tmp_path, capsys):
    assert set(compare(treebank(tmp_path / "all", *["the/DET cat/NOUN"] * 10)).values()) == {1}
    assert "Training on 8 sentences (16 words), testing on 2 sentences (4 words)" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["absent"], "No such file"),
        (["--test", "one"], "--test needs a TRAIN file"),
        (["one"], "one sentence cannot be split"),
        (["words"], "no training sentence has two words"),
        (["wide", "--test", "one"], "501 different tags"),
        (["one", "--json", "./one"], "would overwrite an input"),
        (["--json", "absent/out.json"], "a folder that exists"),
    ],
)
def test_faults_end_with_one_line(tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    treebank(tmp_path / "one", "the/DET cat/NOUN")
    treebank(tmp_path / "words", "the/DET", "cat/NOUN")
    treebank(tmp_path / "wide", " ".join(f"a/{number}" for number in range(501)))
    with pytest.raises(SystemExit, match=rf"\Agendisc: error: .*{message}.*\Z"):
        main(["compare", *arguments])


def test_a_mixed_table_is_compared_plotted_and_saved(compare, tmp_path, capsys):
    draw = random.Random(0)
    rows = [(kind, draw.gauss(4 * (kind == "$x$"), 1), draw.choice(["red", "blue", ""])) for kind in ["$x$", "NA"] * 40]
    lines = [
        f"{'' if n % 9 == 0 else size},{colour},a note on {kind} no{n},{kind}\n"
        for n, (kind, size, colour) in enumerate(rows)
    ]
    (tmp_path / "$a$.csv").write_text("size,colour,note,kind\n" + "".join(lines))
    accuracy = compare(
        tmp_path / "$a$.csv", "--plot", tmp_path / "plot.svg", "--draws", 2, "--save", tmp_path / "saved"
    )
    assert list(accuracy) == ["naive_bayes", "logistic_regression"] and min(accuracy.values()) > 0.9
    assert "1 of numbers, 1 of categories, 1 of text" in capsys.readouterr().out
    assert "<!-- $a$.csv -->" in (tmp_path / "plot.svg").read_text()
    curves = json.loads((tmp_path / "out.json").read_text())["curves"]
    assert (curves["sizes"][0], curves["sizes"][-1], len(curves["errors"]["naive_bayes"][0])) == (8, 64, 2)
    for name in accuracy:
        model = gd.load(tmp_path / "saved" / f"{name}.ckpt")
        assert model.predict(
            [{"note": "", "size": 5, "colour": "green"}, {"size": None, "colour": None, "note": "on NA"}]
        ) == ["$x$", "NA"]
        assert sum(model.predict_proba([[0.5, "red", "on NA"]])[0].values()) == pytest.approx(1)
        assert len(model.encoder.learned[2]) == 64 + 3  # the held-out rows' words are unknown


def test_metrics_agree_with_the_peers(tmp_path):
    seqeval, (train, test) = (
        pytest.importorskip("seqeval.metrics"),
        samples.load("tagged_requests").take(range(60)).split(0.9, 0),
    )
    predictor = Predictor.prepare(Recipe("logistic_regression"), train, "BIO")
    scoring.fit(predictor, train)
    found, predicted = scoring.score(predictor, test, spans=True), predictor.predict(test.inputs)
    assert 0 < found["span_f1"] == pytest.approx(seqeval.f1_score(test.labels, predicted)) and found["span_f1"] < 1
    shares = [
        own[tag]
        for own, tag in zip(itertools.chain(*predictor.predict_proba(test.inputs)), test.flat_labels(), strict=True)
        if tag in own
    ]
    assert found["log_loss"] == pytest.approx(-statistics.mean(map(math.log, shares)))
