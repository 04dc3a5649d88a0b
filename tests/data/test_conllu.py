import gzip

import pytest

from gendisc_torch.data import read_conllu


def line(identifier, word, tag):
    return f"{identifier}\t{word}\t_\t{tag}\t_\t_\t_\t_\t_\t_\n"


SAMPLE = (
    "# text = Don't # \"\n"
    + line("1-2", "Don't", "_")
    + line(1, "Do", "AUX")
    + line(2, "n't", "PART")
    + line("2.1", "go", "VERB")
    + line(3, "#", "SYM")
    + line(4, '"', "PUNCT")
    + "\n"
    + line(1, "_", "X")
    + line(2, "10\xa0000\u2028é", "NUM")
    + "\n"
)
SENTENCES = [(["Do", "n't", "#", '"'], ["AUX", "PART", "SYM", "PUNCT"]), (["_", "10\xa0000\u2028é"], ["X", "NUM"])]


@pytest.mark.parametrize(
    "text",
    [
        SAMPLE,
        "\ufeff" + SAMPLE,
        SAMPLE.replace("\n", "\r\n"),
        SAMPLE.replace("\n", "\r"),
        SAMPLE.rstrip(),
        "\n\n" + SAMPLE.replace("\n\n", "\n\t\t \n\n"),
        SAMPLE.replace("_\n", "_\t \n"),
    ],
    ids=["clean", "BOM", "CRLF", "CR", "no final newline", "blank rows", "trailing space"],
)
@pytest.mark.parametrize("name", ["a.conllu", "a.conllu.GZ"])
def test_reads(tmp_path, text, name):
    (tmp_path / name).write_bytes(gzip.compress(text.encode()) if name.endswith("GZ") else text.encode())
    assert read_conllu(tmp_path / name) == SENTENCES


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        (
            "a",
            SAMPLE.replace("\t", " ").encode(),
            "a, line 2: expected the 10 tab-separated columns of CoNLL-U, found 1",
        ),
        ("a", SAMPLE.replace("\n\n", "\n").encode(), "line 8: expected word number 5, found '1': is the blank line"),
        (
            "a",
            SAMPLE.replace("AUX\t_\t_\t_\t_\t_\t_\n", "AUX\t_\t_\t_\t_\t_\t_\n\n").encode(),
            "line 5: expected word number 1, found '2'",
        ),
        ("a", SAMPLE.replace("SYM", "_").encode(), r"line 6: the UPOS tag \(column 4\) is missing"),
        ("a", SAMPLE.encode("latin-1", "ignore"), "line 10: byte 0xa0 is not UTF-8"),
        ("a", b"# only a comment\n", "no sentence"),
        ("a.gz", gzip.compress(SAMPLE.encode())[:-20], "cannot be unzipped"),
        ("a.gz", SAMPLE.encode(), "cannot be unzipped"),
    ],
    ids=["spaces", "joined", "split", "untagged", "latin-1", "empty", "cut short", "not zipped"],
)
def test_names_the_fault(tmp_path, name, data, message):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(ValueError, match=message):
        read_conllu(tmp_path / name)


@pytest.mark.parametrize(
    ("part", "sentences", "words"), [("train", 12_544, 204_577), ("dev", 2_001, 25_147), ("test", 2_077, 25_094)]
)
def test_english_web_treebank(shared_data, part, sentences, words):
    found = read_conllu(shared_data(f"ud_english_ewt/en_ewt-ud-{part}.conllu.gz"))
    assert (len(found), sum(len(sentence.words) for sentence in found)) == (sentences, words)
