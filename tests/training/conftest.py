import lightning
import pytest


@pytest.fixture
def trainer(tmp_path):
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    return lambda **options: lightning.Trainer(default_root_dir=tmp_path, devices=1, **quiet, **options)
