"""Small inputs with known answers, of the kinds that other libraries get wrong."""

from math import inf, nan

import pytest
import torch

import gendisc_torch as gd

EMISSIONS, TRANSITIONS, TAGS = [[1, 0], [0, 3], [2, 0]], [[1, -1], [0, 2]], [0, 1, 0]


class Case:
    """One row, and by default the chain above."""

    def __init__(
        self, engine, emissions=EMISSIONS, transitions=TRANSITIONS, start=(0, 0), mask=None, dtype=torch.float32
    ):
        self.device = engine.device
        self.scores = [
            torch.tensor(score, dtype=dtype, device=self.device, requires_grad=True)
            for score in ([emissions], transitions, start, (0, 0))
        ]
        mask = None if mask is None else torch.as_tensor(mask, device=self.device)[None]
        self.chain = gd.LinearChain(
            *self.scores[:2], start=self.scores[2], end=self.scores[3], mask=mask, backend=engine.backend
        )

    def log_prob(self, tags=TAGS):
        self.output = self.chain.log_prob(torch.tensor([tags], device=self.device))
        return self.output.item()

    def gradients(self):
        return torch.autograd.grad(self.output, self.scores)

    def path(self):
        return self.chain.viterbi()[0][0].tolist()


def about(value, within=1e-5):
    return pytest.approx(value, abs=within)


def test_plain(engine):
    case = Case(engine)
    assert case.chain.log_partition().item() == about(7.88671)
    assert case.log_prob() == about(-2.88671)


def test_first_step_masked(engine):
    assert Case(engine, mask=[0, 1, 1]).log_prob() == about(-0.75978)


def test_hole_in_the_mask(engine):
    case = Case(engine, [[5, 0], [0, 0], [0, 5]], mask=[1, 0, 1])
    assert case.log_prob([0, 1, 1]) == about(-0.16995)
    assert case.path() == [0, -100, 1]


@pytest.mark.parametrize("mask", [[1, 1, 0], None])
def test_ignored_label(engine, mask):
    assert Case(engine, mask=mask).log_prob([0, 1, -100]) == about(-2.17552)


@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.int64, torch.float32])
def test_mask_dtype(engine, dtype):
    assert Case(engine, mask=torch.tensor([1, 1, 0], dtype=dtype)).log_prob() == about(-2.17552)


@pytest.mark.parametrize("rubbish", [nan, -inf, inf])
def test_rubbish_in_the_padding(engine, rubbish):
    case = Case(engine, [*EMISSIONS[:2], [rubbish, rubbish]], mask=[1, 1, 0])
    assert case.log_prob() == about(-2.17552)
    gradients = case.gradients()
    assert all(gradient.isfinite().all() for gradient in gradients)
    assert gradients[0][0, 2].tolist() == [0, 0]


@pytest.mark.parametrize("tag", [-1, 2, 2**32])
def test_tag_out_of_range(engine, tag):
    if engine.device == "cuda":
        assert Case(engine).log_prob([0, tag, 0]) == pytest.approx(nan, nan_ok=True)
    else:
        with pytest.raises(ValueError, match=rf"tags\[0, 1\] is {tag}, but labels run from 0 to 1"):
            Case(engine).log_prob([0, tag, 0])


@pytest.mark.parametrize(("batch", "length"), [(1, 3), (2, 0), (0, 3), (0, 0)])
def test_empty(engine, batch, length):
    crf = gd.CRF(2, backend=engine.backend).to(engine.device)
    emissions = torch.randn(batch, length, 2, device=engine.device, requires_grad=True)
    tags = mask = torch.zeros(batch, length, dtype=torch.long, device=engine.device)
    chain = crf(emissions, mask=mask)
    for value in (chain.log_prob(tags), chain.log_partition(), chain.viterbi()[1], chain.entropy(), chain.kl(chain)):
        assert value.tolist() == [0] * batch
    for paths in (chain.decode(), chain.sample(2)[1], chain.topk(2)[0][0]):
        assert paths.tolist() == [[-100] * length] * batch
    assert torch.equal(chain.marginals(), torch.zeros_like(emissions))
    assert torch.equal(chain.filtered(), torch.zeros_like(emissions))
    assert chain.pair_marginals().shape == (batch, max(length - 1, 0), 2, 2)
    for reduction in ("sum", "mean", "token_mean"):
        loss = crf.loss(emissions, tags, mask=mask, reduction=reduction)
        assert loss == 0
        assert not any(gradient.any() for gradient in torch.autograd.grad(loss, [emissions, *crf.parameters()]))


def test_marginals(engine):
    assert Case(engine).chain.marginals()[0, :, 1].tolist() == about([0.83170, 0.93554, 0.46893])


def test_best_paths(engine):
    paths, scores = Case(engine).chain.topk(10)
    assert scores[:, 0].tolist() == [7, 7, 5, 5, 5, 3, 1, -1, -inf, -inf]
    assert paths[0, 0].tolist() == [1, 1, 0]


def test_partial_labels(engine):
    assert Case(engine).log_prob([[True, False], [True, True], [True, False]]) == about(-2.19356)
    assert Case(engine, mask=[1, 0, 1]).log_prob() == about(-0.25386)


def test_forbidden_move(engine):
    case = Case(engine, transitions=[[1, -1], [-inf, 2]])
    assert case.path() == [1, 1, 1]
    assert case.log_prob([1, 1, 1]) == about(-0.24149)
    assert case.log_prob() == -inf
    assert not any(gradient.any() for gradient in case.gradients())


def test_forbidden_move_in_the_padding(engine):
    assert Case(engine, transitions=[[1, -inf], [0, 2]], mask=[1, 1, 0]).log_prob([0, 0, 1]) == about(-3.05499)


def test_unreachable_tag(engine):
    case = Case(engine, transitions=[[1, -inf], [0, 2]], start=[0, -inf])
    assert case.log_prob([0, 0, 0]) == 0
    assert all(gradient.abs().max() < 1e-6 for gradient in case.gradients())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision(engine, dtype):
    case = Case(engine, [[0, 0]] * 512, [[0, 0], [0, 0]], dtype=dtype)
    with torch.set_grad_enabled(not engine.interpreted):
        assert case.log_prob([0] * 512) == about(-354.891, 1e-3)
    assert case.output.dtype == torch.float32


def test_small_loss_large_scores(engine):
    with torch.no_grad():
        assert Case(engine, [[8, 0]] * 512, [[0, 0], [0, 0]]).log_prob([0] * 512) == about(-0.17173, 5e-5)


def test_memory_kept_for_backward(fast):
    batch, length = (1, 16) if fast.interpreted else (8, 128)
    crf = gd.CRF(256, backend=fast.backend).to(fast.device)
    emissions, kept = torch.randn(batch, length, 256, device=fast.device, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: kept.append(tensor.nbytes), lambda _: None):
        crf.loss(emissions, torch.zeros(batch, length, dtype=torch.long, device=fast.device))
    assert emissions.nbytes < sum(kept) - crf.transitions.nbytes < 3.2 * emissions.nbytes


@pytest.mark.parametrize("strict", [False, True])
def test_export(fast, strict, tmp_path):
    class Decoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.crf = gd.CRF(3, constraints=gd.TagConstraints.from_labels(["O", "B", "I"]), backend=fast.backend)

        def forward(self, emissions, mask):
            return self.crf.decode(emissions, mask=mask)

    def inputs(batch, length):
        return torch.randn(batch, length, 3, device=fast.device), (
            torch.rand(batch, length, device=fast.device) > 0.3
        ).long()

    decoder, axes = Decoder().to(fast.device), {0: torch.export.Dim("batch"), 1: torch.export.Dim("time")}
    torch.export.save(
        torch.export.export(decoder, inputs(2, 5), dynamic_shapes=(axes, axes), strict=strict), tmp_path / "decoder.pt2"
    )
    exported = torch.export.load(tmp_path / "decoder.pt2").module()
    for batch, length in [(3, 11), (1, 1), (4, 2)]:
        given = inputs(batch, length)
        assert torch.equal(exported(*given), decoder(*given))


def test_an_empty_row_ignores_a_weight_of_nan(engine):
    emissions, transitions = (
        torch.randn(shape, device=engine.device).requires_grad_() for shape in [(2, 3, 2), (2, 2)]
    )
    lengths = torch.tensor([3, 0], device=engine.device)
    chain = gd.LinearChain(emissions, transitions, lengths=lengths, backend=engine.backend)
    per_step = (chain.log_partition() / lengths).nanmean()
    found = torch.autograd.grad(per_step, [emissions, transitions])
    assert [part.sum().item() for part in found] == pytest.approx([1, 2 / 3])
