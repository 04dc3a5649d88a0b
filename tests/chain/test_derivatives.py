"""What the kernels do not differentiate themselves must still be right."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import gendisc_torch as gd
from tests.chain.problems import Problem, close, random_problem

TAGS = torch.tensor([[0, 1, 1], [1, -100, 0]])
METHODS = {
    "log_prob": lambda chain: chain.log_prob(TAGS),
    "marginals": lambda chain: chain.marginals(),
    "entropy": lambda chain: chain.entropy(),
    "pair_marginals": lambda chain: chain.pair_marginals(),
    "kl": lambda chain: chain.kl(gd.LinearChain(2 * chain.emissions, chain.transitions, mask=chain.mask)),
    "viterbi": lambda chain: chain.viterbi()[1],
}


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("kind", ["shared", "step"])
def test_forward_mode_and_second_order(method, kind):
    problem = random_problem(2, 3, 2, kind)

    def function(*scores):
        return METHODS[method](Problem(*scores, problem.mask).chain("numba"))

    assert torch.autograd.gradcheck(function, problem.scores, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(function, problem.scores, fast_mode=True)


def test_hessian_is_the_covariance_even_if_start_is_end(fast):
    def hessian(backend):
        def log_partition(boundary):
            return (
                gd.LinearChain(problem.emissions, problem.transitions, start=boundary, end=boundary, backend=backend)
                .log_partition()
                .sum()
            )

        return torch.autograd.functional.hessian(log_partition, problem.start)

    problem = random_problem(1, 3, 2).to(fast.device)
    assert hessian("reference").abs().min() > 0.01
    close(hessian(fast.backend), hessian("reference"))


def test_tangents_are_not_dropped(fast):
    emissions, transitions, *_ = random_problem(2, 3, 2).to(fast.device).scores
    tangent = torch.randn_like(emissions)

    def log_partition(emissions):
        return gd.LinearChain(emissions, transitions, backend=fast.backend).log_partition()

    expected = (gd.LinearChain(emissions, transitions, backend="reference").marginals() * tangent).sum((1, 2))
    close(torch.func.jvp(log_partition, (emissions,), (tangent,))[1], expected)
    with forward_ad.dual_level():
        close(forward_ad.unpack_dual(log_partition(forward_ad.make_dual(emissions, tangent))).tangent, expected)


def test_gradients_for_each_example_by_vmap():
    problem = random_problem(2, 3, 2)

    def loss(transitions, emissions, tags, mask):
        return gd.LinearChain(emissions[None], transitions, mask=mask[None]).loss(tags[None])

    rows = problem.emissions, TAGS, problem.mask.long()
    each = torch.func.vmap(torch.func.grad(loss), (None, 0, 0, 0))(problem.transitions, *rows)
    expected = [
        torch.autograd.grad(loss(problem.transitions, *row), problem.transitions)[0] for row in zip(*rows, strict=True)
    ]
    close(list(each), expected)


def test_compiles_to_one_graph_for_any_size(fast):
    crf = gd.CRF(3, constraints=gd.TagConstraints.from_labels(["O", "B", "I"]), backend=fast.backend).to(fast.device)

    def step(emissions, tags, mask):
        return crf.loss(emissions, tags, mask=mask), crf.decode(emissions, mask=mask)

    torch.compiler.reset()
    crf(torch.zeros(1, 1, 3, device=fast.device))
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, batch, length in [("default", 2, 5), ("fail_on_recompile", 4, 7)]:
        emissions = torch.randn(batch, length, 3, device=fast.device, requires_grad=True)
        tags, mask = (torch.randint(2, (batch, length), device=fast.device) for _ in range(2))
        results = []
        for function in (compiled, step):
            with torch.compiler.set_stance(stance):
                loss, paths = function(emissions, tags, mask)
            results.append([loss, paths, *torch.autograd.grad(loss, [emissions, *crf.parameters()])])
        close(*results, 1e-6)


def test_marginals_entropy_and_kl_compile_with_their_gradients(fast):
    def step(emissions, transitions):
        chain, other = (gd.LinearChain(own, transitions, backend=fast.backend) for own in (emissions, 2 * emissions))
        return chain.marginals().square().sum((1, 2)) + chain.entropy() + chain.kl(other)

    torch.compiler.reset()
    compiled = torch.compile(step, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, batch, length in [("default", 2, 4), ("fail_on_recompile", 4, 5)]:
        problem = random_problem(batch, length, 3).to(fast.device)
        with torch.compiler.set_stance(stance):
            actual, expected = compiled(*problem.scores[:2]), step(*problem.scores[:2])
        close([actual, *problem.gradients(actual)], [expected, *problem.gradients(expected)])


def test_registered_operators_describe_their_outputs():
    problem = random_problem(2, 3, 2)
    scores = (*problem.scores, problem.mask, None)
    constants = [score if score is None else score.detach() for score in scores]
    messages = [part.nan_to_num() for part in torch.ops.gendisc.scan(*constants, None, True, False, "numba")]
    calls = {
        "scan": (*scores, TAGS, True, False),
        "expect": (*constants, *messages, None, None, "row"),
        "elbo": (*scores, *constants[:4], True),
        "tangent_scan": (*constants, *constants[:4], None),
        "trace": (*constants, *messages, None),
        "trace_best": (*constants, *messages, 2),
    }
    for name, arguments in calls.items():
        checks = "test_faketensor", "test_autograd_registration"
        report = torch.library.opcheck(getattr(torch.ops.gendisc, name), (*arguments, "numba"), test_utils=checks)
        assert set(report.values()) == {"SUCCESS"}


def test_activation_checkpointing_and_a_second_backward():
    problem = random_problem(2, 3, 2)
    loss = problem.chain("numba").loss(TAGS)
    first = list(torch.autograd.grad(loss, problem.scores, retain_graph=True))
    close(problem.gradients(loss), first)
    close(problem.gradients(checkpoint(lambda: problem.chain("numba").loss(TAGS), use_reentrant=False)), first)


def test_results_may_be_changed_in_place():
    problem = random_problem(2, 3, 2)
    chain = problem.chain("numba")
    for method in (chain.log_partition, chain.marginals, lambda: chain.loss(TAGS, reduction="none")):
        close(problem.gradients(method().mul_(2)), problem.gradients(2 * method()))
