"""Each fast backend against the float64 reference, at awkward sizes."""

import subprocess
import sys
from math import inf, nan

import pytest
import torch

import gendisc_torch as gd
from gendisc_torch import kernels
from tests.chain.problems import KINDS, close, random_problem


def compare(engine, problem, dtype=torch.float32, tolerance=2e-5):
    ours = problem.with_rubbish().to(engine.device, dtype)
    chain, oracle = ours.chain(engine.backend), problem.chain("reference")
    tags = oracle.sample(1)[0].clamp(min=0)
    actual, expected = chain.log_prob(tags.to(engine.device)), oracle.log_prob(tags)
    assert actual.dtype == dtype
    close([actual, *ours.gradients(actual)], [expected, *problem.gradients(expected)], tolerance)
    with torch.no_grad():
        close([chain.log_partition(), chain.marginals()], [oracle.log_partition(), oracle.marginals()], tolerance)
        # In one precision, the backends do the same arithmetic on best paths, so even near ties agree.
        twin = ours.chain("reference")
        close([*chain.viterbi(), *chain.topk(3)], [*twin.viterbi(), *twin.topk(3)], tolerance)
        draws = [each.sample(2, generator=torch.Generator(engine.device).manual_seed(1)) for each in (chain, twin)]
        assert (draws[0] != draws[1]).sum() <= draws[0].numel() // 100


@pytest.mark.parametrize("tags", [1, 2, 5, 15, 16, 17, 33, 64, 65, 128, 129, 300])
def test_any_number_of_tags(fast, tags):
    compare(fast, random_problem(*(2, 5) if fast.interpreted else (7, 19), tags, banned=0.1 * (tags > 2)))


def test_4096_tags(fast):
    problem = random_problem(1, 2, 4096, holes=0)
    if not fast.interpreted:
        return compare(fast, problem)
    with torch.no_grad():  # interpreting the counts' 4,096 tiles would take minutes
        chain, oracle = problem.to(dtype=torch.float32).chain("triton"), problem.chain("reference")
        close([chain.log_partition(), *chain.viterbi()], [oracle.log_partition(), *oracle.viterbi()], 2e-5)


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 2e-5), (torch.float64, 1e-11)])
def test_every_kind_of_transitions(fast, kind, dtype, tolerance):
    compare(fast, random_problem(*(2, 19) if fast.interpreted else (37, 70), 18, kind, banned=0.1), dtype, tolerance)


@pytest.mark.parametrize("tags", [3, 20, 70])
@pytest.mark.parametrize(("dtype", "scale", "tolerance"), [(torch.float32, 60, 3e-4), (torch.float64, 600, 1e-10)])
def test_scores_that_underflow(fast, tags, dtype, scale, tolerance):
    problem = random_problem(*(2, 9) if fast.interpreted else (9, 70), tags, scale=scale)
    with torch.no_grad():  # left to right, so that a tag whose mass was lost could not be reached again
        problem.transitions.masked_fill_(torch.ones(tags, tags).tril(-1).bool(), -inf)
    compare(fast, problem, dtype, tolerance)


def test_a_path_that_both_directions_find_hopeless_can_still_win(engine):
    """Tag 1 falls 200 nats behind from either end, and is ahead in the whole."""
    emissions = torch.tensor([[0.0, -50]] * 4 + [[-50.0, 0]] * 9 + [[0.0, -50]] * 4, device=engine.device)
    transitions = torch.eye(2, device=engine.device).log().requires_grad_()
    chain = gd.LinearChain(emissions[None], transitions, backend=engine.backend)
    close(chain.log_partition(), torch.tensor([-400.0]), 1e-6)
    close(chain.marginals()[0, :, 1], torch.ones(17), 1e-6)
    close(torch.autograd.grad(chain.log_partition(), transitions)[0], torch.tensor([[0, 0], [0, 16]]), 1e-5)


def test_a_constant_added_to_the_emissions_costs_no_digits(engine):
    problem = random_problem(2, 12, 3, whole=True).to(engine.device, torch.float32)
    tags = problem.chain(engine.backend).decode()

    def results(offset):
        chain = gd.LinearChain(problem.emissions + offset, problem.transitions, backend=engine.backend)
        return [chain.log_prob(tags), chain.marginals(), chain.entropy(), *problem.gradients(chain.log_prob(tags))]

    close(results(1e6), results(0), 2e-6)


@pytest.mark.parametrize("low", [-1e4, -1e9, -1e30, torch.finfo(torch.float32).min])
def test_large_negative_numbers_work_as_bans(engine, low):
    problem = random_problem(2, 6, 5, banned=0.2).to(engine.device, torch.float32)
    stand_in = type(problem)(*(score.clamp(min=low) for score in problem.scores), problem.mask).to(engine.device)
    actual, expected = (each.chain(engine.backend).log_partition() for each in (stand_in, problem))
    close([actual, *stand_in.gradients(actual)], [expected, *problem.gradients(expected)], 1e-5)


@pytest.mark.parametrize("kind", ["shared", "row", "row start"])
def test_packed_equals_padded(engine, kind):
    lengths = torch.tensor([3, 0, 18, 1, 0] if engine.interpreted else [3, 0, 18, 1, 0] * 9)
    problem = random_problem(len(lengths), 18, 4, kind)
    problem.mask = torch.arange(18) < lengths[:, None]
    problem = problem.to(engine.device)
    emissions, mask = gd.Packed(problem.emissions[problem.mask], lengths), problem.mask
    packed = gd.LinearChain(
        emissions, problem.transitions, start=problem.start, end=problem.end, backend=engine.backend
    )
    padded, tags = problem.chain("reference"), torch.randint(4, mask.shape, device=engine.device)
    tags[2, 5] = -100
    actual, expected = packed.log_prob(gd.Packed(tags[mask], lengths)), padded.log_prob(tags)
    close([actual, *problem.gradients(actual)], [expected, *problem.gradients(expected)])
    for method in ("marginals", "pair_marginals", "filtered"):
        close(getattr(packed, method)().padded(), getattr(padded, method)())
    close([packed.decode().padded(-100), packed.entropy()], [padded.decode(), padded.entropy()])
    close(packed.topk(3)[0].padded(-100).movedim(-1, 0), padded.topk(3)[0])
    assert packed.sample(2).values.shape == (lengths.sum(), 2)


@pytest.mark.parametrize("place", range(4))
@pytest.mark.parametrize("bad", [nan, inf])
@pytest.mark.parametrize("kind", ["row", "step"])
def test_a_bad_score_spoils_its_own_row_visibly(engine, place, bad, kind):
    problem = random_problem(2, 3, 3, kind, holes=0)
    problem.start, problem.end = torch.zeros(2, 2, 3)
    problem = problem.to(engine.device, torch.float32)
    with torch.no_grad():
        problem.scores[place][0].view(-1)[1] = bad
    chain = problem.chain(engine.backend)
    (tags, score), loss = chain.viterbi(), chain.log_prob(torch.zeros_like(problem.mask).long())
    totals = chain.log_partition(), score, loss, chain.entropy(), chain.kl(chain), chain.topk(2)[1].T
    for result in (*totals, chain.marginals(), chain.pair_marginals(), chain.filtered()):
        assert result.isnan().reshape(2, -1).any(1).tolist() == [True, False]
    assert (tags[0] == -100).all()
    assert problem.gradients(loss)[0].isnan().any(2).any(1).tolist() == [True, False]  # a gradient scaler must see it


def test_a_long_sequence_keeps_its_precision(fast):
    if fast.interpreted:
        pytest.skip("too long for the interpreter")
    problem = random_problem(1, 300_000, 3, holes=0)
    single, double = (problem.to(fast.device, dtype) for dtype in (torch.float32, torch.float64))
    close(single.chain(fast.backend).marginals(), double.chain(fast.backend).marginals(), 2e-6)
    moves = single.gradients(single.chain(fast.backend).log_partition())[1]
    close(moves.sum(), 299_999, 1e-6)


def test_inputs_need_not_be_contiguous(fast):
    emissions, transitions = (
        torch.randn(4, 3, 2, device=fast.device).permute(2, 1, 0),
        torch.randn(4, 4, device=fast.device).T,
    )
    mask, tags = torch.rand(3, 2, device=fast.device).T > 0.3, torch.randint(4, (3, 2), device=fast.device).int().T
    close(
        *(
            gd.LinearChain(emissions, transitions, mask=mask, backend=name).log_prob(tags)
            for name in (fast.backend, "reference")
        ),
        1e-5,
    )


def test_the_device_picks_the_backend(device):
    chain = gd.LinearChain(torch.zeros(1, 1, 1, device=device), torch.zeros(1, 1, device=device))
    assert chain.backend == {"cpu": "numba", "cuda": "triton"}[device]
    assert kernels.choose(None, torch.device("mps")) == "reference"
    with pytest.raises(ValueError, match="numba backend runs on the CPU"):
        kernels.choose("numba", torch.device("cuda"))


def test_without_triton_cuda_uses_the_reference_and_warns_once(monkeypatch):
    monkeypatch.setattr(kernels, "_HAS_TRITON", False)
    kernels._warn_no_triton.cache_clear()
    with pytest.warns(UserWarning, match="Triton is not installed") as caught:
        assert [kernels.choose(None, torch.device("cuda")) for _ in range(3)] == ["reference"] * 3
    assert len(caught) == 1


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_never_waits_for_the_host():
    crf = gd.CRF(3, constraints=gd.TagConstraints.from_labels(["O", "B", "I"])).cuda()
    emissions, tags = torch.randn(4, 9, 3, device="cuda", requires_grad=True), torch.zeros(4, 9, device="cuda").long()
    mask = torch.ones_like(tags)
    crf(emissions)  # the first call copies the constraints to the device
    torch.cuda.set_sync_debug_mode("error")
    try:
        crf.loss(emissions, tags, mask=mask, reduction="token_mean").backward()
        paths = crf.decode(emissions, lengths=mask.sum(1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert (paths >= 0).all()


def test_importing_the_package_loads_nothing_heavy():
    heavy = "{'numba', 'triton', 'lightning', 'sklearn', 'scipy', 'torch._dynamo'}"
    code = "import sys, torch; before = set(sys.modules); import gendisc_torch; "
    code += f"print(sorted({heavy} & set(sys.modules) - before))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
