import re
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCKS = {
    page.name: re.findall(r"```python\n(.*?)```", page.read_text(encoding="utf-8"), re.DOTALL)
    for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
}


def stand_in_for_the_hub(name):
    """Save a tiny random encoder in a folder called as the pretrained one is, so that nothing is downloaded."""
    transformers = pytest.importorskip("transformers")
    pytest.importorskip("onnxruntime"), pytest.importorskip("onnxscript")
    tokenizer = transformers.BertTokenizer()
    config = transformers.BertConfig(vocab_size=len(tokenizer), hidden_size=12, num_hidden_layers=1)
    tokenizer.save_pretrained(name), transformers.BertModel(config).save_pretrained(name)


@pytest.mark.filterwarnings("ignore:::lightning")
@pytest.mark.parametrize("page", [page for page, blocks in BLOCKS.items() if blocks])
def test_examples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if page == "layers.md":
        stand_in_for_the_hub("google-bert/bert-base-cased")
    exec(compile("\n".join(BLOCKS[page]), page, "exec"), {})
