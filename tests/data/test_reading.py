import gzip
import json
from math import nan

import numpy as np
import pytest

from gendisc_torch.data import Layout, labels, read, reading
from gendisc_torch.data.words import split_words, terms

TABLE = "size,colour,label\n1.5,red,NA\n,Blue,EU\n1200.25,red,NA\n-3,?,EU\n"
ROWS = [(1.5, "red"), (nan, "blue"), (1200.25, "red"), (-3, None)], ["NA", "EU", "NA", "EU"]
GERMAN = TABLE.replace(",", ";").replace(".", ",")
TAGGED = 'Oslo B-LOC\n# O\n\nNew B-LOC\nYork I-LOC\n" O\n'
SENTENCES = [["Oslo", "#"], ["New", "York", '"']], [["B-LOC", "O"], ["B-LOC", "I-LOC", "O"]]


@pytest.fixture
def load(tmp_path):
    def run(name, text, /, **layout):
        data = text if isinstance(text, bytes) else text.encode()
        (tmp_path / name).write_bytes(gzip.compress(data) if name.endswith(".gz") else data)
        found = read(tmp_path / name, Layout(**layout))
        return found.inputs, found.labels

    return run


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.csv", TABLE),
        ("a.csv.gz", TABLE.split("\n", 1)[1]),
        ("a.txt", TABLE.replace(",", "\t")),
        ("a.csv", TABLE.replace(",", ", ").upper()),
        (
            "a.csv",
            "\ufeff"
            + ("Sales 2024;;\n;;\n" + GERMAN.replace("1200", "1.200").replace("EU\n", "EU\n;;\n")).replace(
                "\n", "\r\n"
            ),
        ),
        ("a.csv", TABLE.replace("-3", "(3)").replace("1.5", "\uff11.5")),
        ("a.csv", "Sales, by colour\n\n" + TABLE),
        ("a.csv", "".join(f",{line},\n" for line in TABLE.splitlines())),
        ("a.csv", TABLE.replace("1200.25", '"1,200.25"').replace("\n,", "\nN/A,")),
        (
            "a.csv",
            "".join(f"{number},{line}\n" for number, line in zip(["id", 7, 3, 9, 1], TABLE.splitlines(), strict=True)),
        ),
        (
            "a.jsonl",
            "".join(
                json.dumps({"size": size, "colour": colour, "label": label}) + "\n"
                for (size, colour), label in zip(*ROWS, strict=True)
            ),
        ),
    ],
)
def test_one_table_however_it_is_saved(load, name, text):
    np.testing.assert_equal(load(name, text), ROWS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a", 'ham\t"so, he said\nspam\twin; now"\nham\tsee you\n'),
        ("a.csv", 'words,class,\n"""so, he said",ham,\n"win; now""",spam,\nsee you,ham,\n'),
        ("a.tsv", 'Text\tLabel\n"""so, he said"\tham\n"win; now"""\tspam\nsee you\tham\n'),
        ("a.csv", 'text,category\n"""so, he said",ham\n"win; now""",spam\nsee you,Ham\n'),
    ],
)
def test_texts(load, name, text):
    assert load(name, text) == ([('"so, he said',), ('win; now"',), ("see you",)], ["ham", "spam", "ham"])


@pytest.mark.parametrize("delimiter", ",\t")
def test_a_quoted_text_may_hold_a_line_break(load, delimiter):
    assert load("a.txt", 'text,label\n"one\ntwo",a\nthree,b\n'.replace(",", delimiter))[0] == [
        ("one\ntwo",),
        ("three",),
    ]


def test_columns_can_be_chosen(load):
    text = "kind,zip,title,body\na,10115,hi,one two\nb,20095,ho,three four\n"
    assert load("a.csv", text, label="KIND", text="title") == ([("hi",), ("ho",)], ["a", "b"])
    assert load("a.csv", text, label=1, ignore=["title", -1], categorical=["zip"])[0] == [("10115",), ("20095",)]
    assert load("a.conll", "NN cat x\nVB sat y\n", text=2, label=1) == ([["cat", "sat"]], [["NN", "VB"]])


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.txt", TAGGED),
        ("a.tsv", TAGGED.replace(" ", "\t").replace("\n\n", "\n\t\n")),
        ("a.conll", "-DOCSTART- O\n\n# sent_id = 1\n" + TAGGED.replace(" ", "  ")),
        ("a.iob2", '# text = a\n1\tOslo\tB-LOC\t-\n2\t#\tO\t-\n\n1\tNew\tB-LOC\t-\n2\tYork\tI-LOC\tme\n3\t"\tO\t-\n'),
        (
            "a",
            "".join(
                json.dumps({"id": 1, "tokens": words, "tags": tags}) + "\n"
                for words, tags in zip(*SENTENCES, strict=True)
            ),
        ),
    ],
)
def test_sentences(load, name, text):
    assert load(name, text) == SENTENCES


@pytest.mark.parametrize(
    ("name", "text", "layout", "message"),
    [
        ("a.csv", TABLE.replace("Blue,", ""), {}, "line 3: expected 3 columns as in the other rows, found 2"),
        ("a.csv", TABLE.replace("Blue", "Blue,x"), {}, "line 3: expected 3 columns .* found 4"),
        ("a.csv", "1,2\n3,4,a\n5,6,b\n7,8,a\n", {}, "line 1: expected 3 columns"),
        ("a.csv", TABLE, {"label": "class"}, "line 1: there is no column 'class': .* 'size', 'colour', 'label'"),
        ("a.csv", TABLE.replace("?,EU", "?,"), {}, "line 5: the label is missing"),
        ("a.csv", TABLE.replace("Blue", "Bl\xfc").encode("latin-1"), {}, "line 3: byte 0xfc is not UTF-8"),
        ("a.csv", TABLE.replace("Blue", '"Blue'), {}, "line 3: a quoted cell is not closed"),
        ("a.csv", TABLE + "7,red,NA\n1O,red,NA\n", {}, "line 7: '1O' in column 'size' is not a finite number"),
        (
            "a.tsv",
            "size\tlabel\n1,234\ta\n5\tb\n",
            {},
            "line 2: the separator in '1,234' may mark decimals or thousands",
        ),
        ("a.csv", "size;label\n1.234;a\n5;b\n", {}, "line 2: the separator in '1.234'"),
        ("a.csv", "label\na\nb\n", {}, "expected a column of inputs and one of labels"),
        ("a.csv", "#DIV/0!,1,a\n" + "1,2,a\n2,5,b\n" * 5, {}, "line 1: '#DIV/0!' in column '1'"),
        ("a.csv", "", {}, "no row"),
        ("a.csv", "".join(f"{n % 7},name{n}\n" for n in range(3000)), {"label": 2}, "3,000 different labels"),
        ("a.conll", TAGGED.replace("York I-LOC", "York"), {}, "line 5: expected 2 columns"),
        ("a.jsonl", '{"a": 1}\n{"a": \n', {}, "line 2: expected one JSON object"),
        ("a.jsonl", '{"tokens": ["a"], "tags": []}\n', {}, "line 1: expected equally long lists"),
    ],
    ids=range(17),
)
def test_faults_name_the_file_the_line_and_the_cause(load, name, text, layout, message):
    with pytest.raises(ValueError, match=f"{name}.*{message}"):
        load(name, text, **layout)


def test_schemes(tmp_path):
    (path := tmp_path / "a.conll").write_text(TAGGED)
    assert labels.choose_scheme(read(path), None) == "BIO"
    with pytest.raises(ValueError, match="line 2: in BIOES, 'O' cannot follow 'B-LOC'"):
        labels.choose_scheme(read(path), "BIOES")
    path.write_text(TAGGED.replace("New B", "New I"))
    assert labels.choose_scheme(read(path), None) is None
    with pytest.raises(ValueError, match="line 4: in BIO, 'I-LOC' cannot start a sentence"):
        labels.choose_scheme(read(path), "BIO")


@pytest.mark.parametrize("text", ["COLOUR;extra;Size\nred;x;2,5\n", "2.5,red\n", "2.5,red,\n", "2.5,red,EU\n"])
def test_a_later_file_is_read_by_the_training_columns(tmp_path, text):
    (tmp_path / "train.csv").write_text(TABLE)
    (tmp_path / "new.csv").write_text(text)
    assert reading.read_like(
        tmp_path / "new.csv", Layout(), read(tmp_path / "train.csv").schema, labelled=False
    ).inputs == [(2.5, "red")]


def test_the_split_is_seeded_and_stratified(tmp_path):
    (path := tmp_path / "a.csv").write_text(
        "".join(f"{n * n},{'rare' if n < 10 else 'lone' if n == 99 else 'usual'}\n" for n in range(100))
    )
    whole = read(path)
    train, test = whole.split(0.2, 0)
    assert (test.labels.count("rare"), len(test), train.labels.count("lone")) == (2, 20, 1)
    assert sorted(train.lines + test.lines) == whole.lines
    assert test.lines == whole.split(0.2, 0)[1].lines != whole.split(0.2, 1)[1].lines


def test_words_in_other_scripts():
    assert terms("हिंदी भाषा, Cafe\u0301 И Москва") == ["हिंदी", "भाषा", "café", "москва"]
    assert split_words("¿Qué tal, हिंदी?") == ["¿", "Qué", "tal", ",", "हिंदी", "?"]


@pytest.mark.parametrize(
    ("name", "layout", "examples", "size", "classes"),
    [
        ("conll2000/train.txt.gz", {}, 8936, 211_727, 22),
        ("conll2000/test.txt.gz", {}, 2012, 47_377, 19),
        ("wnut17/wnut17train.conll.gz", {}, 3394, 62_730, 13),
        ("wnut17/emerging.dev.conll", {}, 1009, 15_733, 13),
        ("wnut17/emerging.test.annotated", {}, 1287, 23_394, 13),
        ("uner_english_ewt/en_ewt-ud-dev.iob2.gz", {}, 2001, 25_149, 7),
        ("uner_english_ewt/en_ewt-ud-test.iob2.gz", {}, 2077, 25_097, 7),
        ("sms_spam/SMSSpamCollection.gz", {}, 5574, "t", 2),
        ("banking77/train.csv.gz", {}, 10_003, "t", 77),
        ("banking77/test.csv", {}, 3080, "t", 77),
        ("uci/adult-train.csv.gz", {}, 32_561, "ncncncccccnnnc", 2),
        ("uci/adult-test.csv.gz", {}, 16_281, "ncncncccccnnnc", 2),
        ("uci/pima-indians-diabetes.csv", {}, 768, "n" * 8, 2),
        ("uci/ionosphere.csv", {}, 351, "n" * 34, 2),
        ("uci/sonar.csv", {}, 208, "n" * 60, 2),
        ("uci/breast-cancer-wisconsin.data", {"ignore": [1]}, 699, "n" * 9, 2),
        ("uci/house-votes-84.data", {}, 435, "c" * 16, 2),
        ("uci/bupa.data", {}, 345, "n" * 6, 2),
        ("earthquakes/earthquakes.csv", {}, 107, "n", None),
        ("old_faithful/geyser.csv", {}, 299, "nn", None),
        ("old_faithful/faithful.csv", {}, 272, "nn", None),
    ],
)
def test_public_data(shared_data, name, layout, examples, size, classes):
    found = read(shared_data(name), Layout(**layout), labelled=classes is not None)
    assert len(found) == examples
    assert ("".join(kind[0] for kind in found.schema.kinds) if found.schema else len(found.flat_labels())) == size
    assert classes is None or len(set(found.flat_labels())) == classes


@pytest.mark.parametrize(
    ("name", "text", "rows"), [("a.csv", "hello\nhi\nhi\nhi\n", 4), ("a.txt", "{hi}\n12\n", 2), ("a.txt", "", 0)]
)
def test_no_text_to_label_is_lost(tmp_path, name, text, rows):
    (tmp_path / "train.csv").write_text("text,label\nhi there,a\nso long,b\n")
    (tmp_path / name).write_text(text)
    assert (
        len(reading.read_like(tmp_path / name, Layout(), read(tmp_path / "train.csv").schema, labelled=False)) == rows
    )


@pytest.mark.parametrize(
    ("text", "first"),
    [("a b\nc d\n\ne f\ng h\n", ["a", "b"]), ("a O\nb B-X\n\nc O\n", ["a", "b"]), ("a\nb\n\nc\n", ["a", "b"])],
)
def test_sentences_to_tag_may_be_plain_or_in_columns(tmp_path, text, first):
    (tmp_path / "a.txt").write_text(text)
    assert reading.read_like(tmp_path / "a.txt", Layout(), None, labelled=False).inputs[0] == first
