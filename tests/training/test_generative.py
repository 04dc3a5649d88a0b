"""EM, resuming and DDP under Lightning."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import gendisc_torch as gd
from tests.emissions.families import FAMILIES, draw
from tests.training import distributed_fit

pytestmark = pytest.mark.filterwarnings("ignore:::lightning", "ignore:.*did not converge")


@pytest.fixture
def series():
    return draw("diag", (torch.rand(22, 15) < 0.2).cumsum(1) % 3, 0.1)


def new_module():
    return gd.training.GenerativeModule(gd.HMM(FAMILIES["diag"]()), seed=1)


@pytest.mark.parametrize("form", ["bare", "tuple", "dict", "packed"])
def test_an_epoch_is_a_step_of_em(trainer, series, form):
    expected, module, run = (
        new_module().model.fit(series, n_init=1, max_iter=4, seed=1),
        new_module(),
        trainer(max_epochs=4),
    )
    loader = {
        "bare": DataLoader(series, 5, shuffle=True),
        "tuple": DataLoader(TensorDataset(series, torch.ones(22, 15, dtype=torch.bool)), 5),
        "dict": DataLoader([{"x": row, "lengths": 15} for row in series], 5),
        "packed": DataLoader(series, 5, collate_fn=gd.Packed.from_sequences),
    }[form]
    run.fit(module, loader, loader)
    torch.testing.assert_close(module.model.cpu().state_dict(), expected.state_dict())
    assert run.callback_metrics["train_loss"].item() == pytest.approx(-expected.fit_report.history[-2] / 330)
    assert run.callback_metrics["val_loss"].item() == pytest.approx(-expected.fit_report.objective / 22)


def test_partly_labelled_rows_and_missing_values(trainer):
    y = torch.arange(90) % 3
    x, allowed = draw("full", y, 0.1), torch.eye(3, dtype=torch.bool)[y] | (torch.arange(90) >= 45)[:, None]
    for labels in (y, allowed):
        module = gd.training.GenerativeModule(gd.NaiveBayes(FAMILIES["full"]()))
        trainer(max_epochs=60, enable_checkpointing=False).fit(module, DataLoader(TensorDataset(x, labels), 45))
        expected = gd.NaiveBayes(FAMILIES["full"]()).fit(x, labels)
        torch.testing.assert_close(module.model.cpu().emission.means, expected.emission.means, atol=1e-3, rtol=0)


def test_a_stream_and_early_stopping(trainer, series):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter(series)

    module, run = new_module(), trainer(max_epochs=200, callbacks=[EarlyStopping("train_loss", 1e-7, patience=1)])
    run.fit(module, DataLoader(Stream(), 8))
    assert run.current_epoch < 200
    assert module.model.cpu().log_prob(series).sum().item() == pytest.approx(
        new_module().model.fit(series).fit_report.objective, abs=0.01
    )


@pytest.mark.parametrize("validate", [False, True])
@pytest.mark.parametrize("step", [2, 5, 8, 10])
def test_resuming_from_any_step_gives_the_same_model(trainer, series, tmp_path, step, validate):
    loaders, straight, resumed = (
        [DataLoader(series, 5, shuffle=True)] + [DataLoader(series, 11)] * validate,
        new_module(),
        new_module(),
    )
    every_step = ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=1, save_top_k=-1)
    trainer(max_epochs=3, callbacks=[every_step]).fit(straight, *loaders)
    trainer(max_epochs=3).fit(resumed, *loaders, ckpt_path=tmp_path / f"step={step}.ckpt", weights_only=True)
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict())


def test_resuming_from_the_last_checkpoint(trainer, series):
    loader, straight, resumed, first = DataLoader(series, 5), new_module(), new_module(), trainer(max_epochs=2)
    first.fit(new_module(), loader, loader)
    trainer(max_epochs=4).fit(resumed, loader, loader, ckpt_path=first.checkpoint_callback.best_model_path)
    trainer(max_epochs=4, val_check_interval=2).fit(straight, loader, loader)
    torch.testing.assert_close(resumed.model.state_dict(), straight.model.state_dict())


def test_bad_data_leave_the_model_unfitted(trainer, series):
    class Stream(IterableDataset):
        def __iter__(self):
            return iter([series, series / 0])

    module = new_module()
    with pytest.raises(ValueError, match="values are finite"):
        trainer(max_epochs=1).fit(module, DataLoader(Stream(), None))
    assert not module.model.fitted


@pytest.mark.parametrize("precision", ["32-true", "bf16-true", "bf16-mixed"])
def test_two_processes_equal_one(tmp_path, precision):
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[2]), *sys.path])}
    command = [sys.executable, distributed_fit.__file__, tmp_path, precision]
    done = subprocess.run(command, capture_output=True, text=True, env=environment, timeout=300)
    assert done.returncode == 0, done.stderr
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    for name, (make, (x, *rest)) in distributed_fit.jobs().items():
        options = {"mask": rest.pop()} if rest[-1].dtype == torch.bool else {}
        expected = make().fit(x, *rest, **options, n_init=1, max_iter=distributed_fit.EPOCHS, seed=0)
        torch.testing.assert_close(first[name], second[name], rtol=0, atol=0)
        torch.testing.assert_close(first[name][0], expected.state_dict())
        loss = expected.loss(x, *rest, **options) if rest else -expected.log_prob(x, **options).mean()
        assert first[name][1]["val_loss"].item() == pytest.approx(loss.item(), rel=1e-5)
