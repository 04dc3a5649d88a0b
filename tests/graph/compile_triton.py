"""Compile the graph's Triton kernels for a GPU that need not be present, and print what came out as JSON."""

import json
import sys

import torch
import triton

import gendisc_torch as gd
from gendisc_torch.graph.backends import triton_cuda
from tests.chain.compile_triton import AbsentGPU, describe


def main(capability, cases):
    triton.runtime.driver.set_active(AbsentGPU(capability))
    reports = []

    def launch(kernel, grid, *arguments, **constants):
        reports[-1].append(describe(kernel.warmup(*arguments, grid=grid, **constants, enable_fp_fusion=True)))

    triton_cuda.launch, triton_cuda._count_programs = launch, lambda _: 528
    for batch, side, states, dtype, masked in cases:
        reports.append([])
        unary = torch.zeros(batch, side * side, states, dtype=getattr(torch, dtype), requires_grad=True)
        factors = [(scopes, torch.zeros(states, states)) for scopes in gd.graph.grid(side, side)]
        mask = torch.ones(unary.shape[:2]) if masked else None
        graph = gd.FactorGraph(unary, factors, mask=mask, method="loopy", backend="triton", tol=0)
        graph.marginals().sum().backward(), graph.decode()
        graph = gd.FactorGraph(unary[:, :2], [([[0, 1]], factors[0][1])], backend="triton")
        graph.marginals().sum().backward(), graph.decode(), graph.sample(2)
    print(json.dumps(reports))


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
