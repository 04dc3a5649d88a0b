"""Each compiled pass over a matrix against the reference, at awkward sizes."""

from math import inf, nan

import pytest
import torch

from gendisc_torch import kernels
from gendisc_torch.matrices import Rows, Shares, multiply
from gendisc_torch.matrices.backends import reference

SIZES = [(0, 3, 2), (1, 1, 1), (7, 17, 3), (131, 5, 17), (70, 140, 33)]


@pytest.fixture
def passes(fast):
    return kernels.load("gendisc_torch.matrices.backends", fast.backend)


def every_kind_of_shares(rows, classes, device):
    labels, weights = torch.randint(classes, (rows,), device=device), torch.rand(rows, device=device).double()
    labels[::5], weights[1::4] = -100, 0
    soft = torch.rand(rows, classes, device=device).double() * (torch.rand(rows, classes, device=device) > 0.3)
    return [Shares(labels, None, classes), Shares(labels, weights, classes), Shares(None, soft, classes)]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(("rows", "width", "classes"), SIZES)
def test_dense(passes, fast, rows, width, classes, dtype):
    x = (1e5 + torch.randn(rows, width, dtype=dtype)).where(torch.rand(rows, width) > 0.2, nan).to(fast.device)
    means, roots = 1e5 + torch.randn(classes, width).double(), torch.rand(classes, width).double()
    means, roots = means.to(fast.device), roots.where(roots > 0.2, 0).to(fast.device)
    for shares in every_kind_of_shares(rows, classes, fast.device):
        torch.testing.assert_close(passes.moments(x, shares, means), reference.moments(x, shares, means))
    x[2:3, 0] = inf
    torch.testing.assert_close(
        passes.normal_scores(x, means, roots), reference.normal_scores(x, means, roots), equal_nan=True
    )


@pytest.mark.parametrize(("dtype", "index"), [(torch.float32, torch.int32), (torch.int64, torch.int64)])
@pytest.mark.parametrize(("rows", "width", "classes"), SIZES)
def test_sparse(passes, fast, rows, width, classes, dtype, index):
    offsets, columns, values = Rows.of(torch.poisson(torch.rand(rows, 1).expand(-1, width)).to(dtype).to_sparse_csr())
    values[::3] = 0
    if dtype.is_floating_point:
        values[::7] = nan
    x = Rows(*(part.to(fast.device) for part in (offsets.to(index), columns.to(index), values)))
    table = torch.randn(width, classes).where(torch.rand(width, classes) > 0.05, -inf).to(fast.device)
    torch.testing.assert_close(
        passes.sparse_product(x, table), reference.sparse_product(x, table), atol=1e-4, rtol=1e-5
    )
    for shares in every_kind_of_shares(rows, classes, fast.device):
        torch.testing.assert_close(passes.sparse_totals(x, shares, width), reference.sparse_totals(x, shares, width))


def test_threads_share_the_work_without_loss():
    cpu, before = kernels.load("gendisc_torch.matrices.backends", "numba"), torch.get_num_threads()
    x, table = torch.poisson(torch.rand(9001, 40)), torch.rand(5, 40).double()
    sparse = Rows.of(x.to_sparse_csr())
    torch.set_num_threads(3)
    try:
        torch.testing.assert_close(cpu.normal_scores(x, table, table), reference.normal_scores(x, table, table))
        torch.testing.assert_close(cpu.sparse_product(sparse, table.T.contiguous()), x.double() @ table.T)
        for shares in every_kind_of_shares(9001, 5, "cpu"):
            torch.testing.assert_close(cpu.moments(x, shares, table), reference.moments(x, shares, table))
            torch.testing.assert_close(cpu.sparse_totals(sparse, shares, 40), shares.table().T @ x.double())
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize(
    ("rows", "width", "count"), [(1025, 1024, 32), (10_623, 99, 1), (10_623, 99, 17), (350_002, 3, 2)]
)
def test_a_product_with_few_columns(rows, width, count, dtype):
    x, table = (torch.randint(-3, 4, shape).to(dtype).requires_grad_() for shape in ((rows, width), (count, width)))
    weights = torch.randint(-1, 2, (rows, count)).to(dtype)  # whole numbers, so that every sum is exact

    def results(product):
        first = torch.autograd.grad(product, (x, table), weights, create_graph=True)
        return product, first, torch.autograd.grad(first[1].sum(), x)

    found = multiply(x, table.T)
    assert "Narrow" in found.grad_fn.name()
    torch.testing.assert_close(results(found), results(x @ table.T), rtol=0, atol=0)
