import pytest
import torch
from torch.utils.data import DataLoader, TensorDataset

import gendisc_torch as gd

pytestmark = pytest.mark.filterwarnings("ignore:::lightning")

MODELS = {
    "naive_bayes": lambda: gd.MultinomialNB(4, 3),
    "hmm": lambda: gd.HMM(gd.emissions.Multinomial(4, 3)),
    "logistic_regression": lambda: gd.LogisticRegression(4, 3, l2=10),
    "crf": lambda: gd.LinearCRF(4, 3, l2=10),
}


def data_for(name):
    """Return a batch of everything, and the same as arguments of ``fit``."""
    tags = (torch.arange(5) + torch.randint(3, (50, 1))) % 3
    x, mask = torch.poisson(1 + 2 * torch.eye(4)[tags]), torch.rand(50, 5) > 0.2
    if name in ("hmm", "crf"):
        return (x, tags, mask), {"mask": mask}
    return (x.flatten(0, 1), tags.where(mask, -100).flatten()), {}


@pytest.mark.parametrize("name", ["naive_bayes", "hmm"])
@pytest.mark.parametrize("validate", [False, True])
def test_counting_in_batches_equals_fit(trainer, name, validate):
    batch, options = data_for(name)
    expected, loader = MODELS[name]().fit(*batch[:2], **options), DataLoader(TensorDataset(*batch), 7)
    run = trainer(max_epochs=2)
    run.fit(gd.training.GenerativeModule(MODELS[name]()), loader, loader if validate else None)
    loaded = gd.training.GenerativeModule.load_from_checkpoint(
        run.checkpoint_callback.best_model_path, "cpu", weights_only=True, model=MODELS[name]()
    )
    torch.testing.assert_close(loaded.model.state_dict(), expected.state_dict())
    if validate:
        predicted = expected.decode(batch[0], **options) if options else expected.predict(batch[0])
        kept = options.get("mask", batch[1] != -100)
        assert run.callback_metrics["val_accuracy"].item() == pytest.approx(
            (predicted == batch[1])[kept].float().mean().item()
        )
        assert run.callback_metrics["val_loss"].item() == pytest.approx(
            expected.loss(*batch[:2], **options).item(), rel=1e-5
        )


@pytest.mark.parametrize("name", ["logistic_regression", "crf"])
def test_minibatches_minimise_what_fit_does(trainer, name):
    batch, options = data_for(name)
    optimum, model = MODELS[name]().fit(*batch[:2], **options).fit_report.objective, MODELS[name]()
    loader = DataLoader(TensorDataset(*batch), len(batch[0]) // 5, shuffle=True)
    trainer(max_epochs=60, enable_checkpointing=False).fit(gd.training.DiscriminativeModule(model), loader)
    reached = model.loss(*batch[:2], **options, reduction="sum") + model.penalty()
    assert reached.item() == pytest.approx(optimum, rel=5e-3)


def test_packed_sparse_batches(trainer):
    (x, tags, _), _ = data_for("crf")
    batch = gd.Packed(x.flatten(0, 1).to_sparse_csr(), [5] * 50), gd.Packed(tags.flatten(), [5] * 50)
    loader = DataLoader([batch], batch_size=None)
    with pytest.raises(ValueError, match="pass num_examples"):
        trainer(max_epochs=1).fit(gd.training.DiscriminativeModule(MODELS["crf"]()), loader)
    for module in (
        gd.training.DiscriminativeModule(MODELS["crf"](), num_examples=50),
        gd.training.GenerativeModule(MODELS["hmm"]()),
    ):
        run = trainer(max_epochs=30, enable_checkpointing=False)
        run.fit(module, loader)
        assert run.test(module, loader, verbose=False)[0]["test_accuracy"] > 0.9
        assert (run.predict(module, loader)[0].values == tags.flatten()).float().mean() > 0.9


def test_class_weights_in_minibatches(trainer):
    (x, y), _ = data_for("logistic_regression")
    y = y.where((y != 0) | (torch.rand(len(y)) < 0.3), 1)
    expected, model = (gd.LogisticRegression(4, 3, l2=10, class_weight="balanced") for _ in range(2))
    loader = DataLoader(TensorDataset(x, y), 50, shuffle=True)
    trainer(max_epochs=80, enable_checkpointing=False).fit(gd.training.DiscriminativeModule(model), loader)
    torch.testing.assert_close(model.cpu().predict_proba(x), expected.fit(x, y).predict_proba(x), atol=0.02, rtol=0)


@pytest.mark.parametrize("name", ["naive_bayes", "hmm"])
def test_a_counted_model_trains_on_the_hybrid_loss(trainer, name):
    batch, options = data_for(name)
    model = MODELS[name]().fit(*batch[:2], **options)
    before, module = (
        model.hybrid_loss(*batch[:2], 0.05, **options),
        gd.training.DiscriminativeModule(model, joint_weight=0.05),
    )
    trainer(max_epochs=20, enable_checkpointing=False).fit(module, DataLoader(TensorDataset(*batch), 250))
    assert model.cpu().hybrid_loss(*batch[:2], 0.05, **options) < before


def test_a_graph_crf_trains_on_a_fixed_structure_with_a_mask(trainer):
    pixels, ink = gd.data.noisy_digits(count=24, side=16, noise=0.6)
    mask = torch.rand(24, 256) < 0.95
    x, labels = pixels.flatten(1).where(mask, torch.nan)[..., None], ink.flatten(1)
    crf = gd.GraphCRF(2, gd.graph.grid(16, 16), num_features=1, objective="pseudo", method="loopy", max_iter=30, tol=0)
    module, loader = gd.training.DiscriminativeModule(crf, lr=0.2), DataLoader(TensorDataset(x, labels, mask), 6)
    run = trainer(max_epochs=8, enable_checkpointing=False)
    run.fit(module, loader)
    accuracy = (torch.cat(run.predict(module, loader)) == labels)[mask].float().mean()
    assert run.test(module, loader, verbose=False)[0]["test_accuracy"] == pytest.approx(accuracy.item())
    assert accuracy > ((x[..., 0] > 0.5) == labels)[mask].float().mean() + 0.05
