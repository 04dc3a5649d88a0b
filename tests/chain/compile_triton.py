"""Compile the Triton kernels for a GPU that need not be present, and print what came out as JSON.

The launches come from the library's own calls, so argument binding and specialisation are the real ones.
This runs as a script because a process either interprets Triton or compiles it.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

import gendisc_torch as gd
from gendisc_torch.chain.backends import triton_cuda
from gendisc_torch.fitting.backends import triton_cuda as fitting
from gendisc_torch.matrices import Rows, Shares
from gendisc_torch.matrices.backends import triton_cuda as passes


class AbsentGPU:
    def __init__(self, capability):
        self.target = GPUTarget("cuda", capability, 32)

    def get_current_target(self):
        return self.target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def describe(compiled):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(compiled.asm["cubin"])
        file.flush()
        dump = [triton.knobs.nvidia.cuobjdump.path, "--dump-resource-usage", file.name]
        usage = subprocess.run(dump, capture_output=True, text=True, check=True).stdout
    orders = dict(re.findall(r"^(#\w+) = #ttg.blocked<.*order = \[(.*?)\]", compiled.asm["ttgir"], re.MULTILINE))
    reduced = re.findall(r"\}\) : \(tensor<\d+x\d+xf\d+, (#blocked\d*)>\)", compiled.asm["ttgir"])
    return {
        "kernel": compiled.name,
        "hash": compiled.hash,
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled_bytes": int(re.search(r"STACK:(\d+)", usage)[1]),
        "shared_bytes": compiled.metadata.shared,
        "reduced_orders": sorted({orders[layout] for layout in reduced}),
    }


def exercise(tags, dtype="float32", layout="masked", batch=3, length=5, extras=False):
    """Launch each kernel in every mode. Nothing runs, so the results are never read."""
    emissions = torch.zeros(batch, length, tags, dtype=getattr(torch, dtype), requires_grad=True)
    transitions = torch.zeros((1, length - 1, tags, tags) if layout == "per_step" else (tags, tags), requires_grad=True)
    gold, mask = torch.zeros(batch, length, dtype=torch.long), torch.ones(batch, length, dtype=torch.bool)
    if layout == "packed":
        emissions, gold = gd.Packed(emissions.flatten(0, 1), [length] * batch), gold.flatten()
    chain = gd.LinearChain(emissions, transitions, mask=mask if layout == "masked" else None, backend="triton")
    chain.loss(gold).backward()
    if extras:
        chain.marginals().sum().backward(), chain.entropy().sum().backward(), chain.pair_marginals().sum().backward()
        chunks = gd.LinearChain(gd.Packed(emissions[0], [length]), transitions)._scores
        triton_cuda.transfer(chunks, maximum=False), triton_cuda.transfer(chunks, maximum=True)
    with torch.no_grad():
        chain.marginals(), chain.decode(), chain.topk(3), chain.sample(2)


def exercise_matrices(features, classes, dtype="float32", index="int32", rows=50):
    x, table = torch.zeros(rows, features, dtype=getattr(torch, dtype)), torch.ones(classes, features).double()
    labels, weights = torch.zeros(rows).long(), torch.ones(rows).double()
    offsets, columns = (torch.zeros(size, dtype=getattr(torch, index)) for size in (rows + 1, x.numel()))
    sparse = Rows(offsets, columns, x.flatten())
    passes.normal_scores(x, table, table), passes.sparse_product(sparse, table.T.to(x.dtype).contiguous())
    fitting.softmax_errors(x.new_zeros(rows, classes), x.new_zeros(classes), labels, weights)
    for shares in [(labels, None), (labels, weights), (None, torch.ones(rows, classes).double())]:
        (
            passes.moments(x, Shares(*shares, classes), table),
            passes.sparse_totals(sparse, Shares(*shares, classes), features),
        )


def main(capability, cases):
    triton.runtime.driver.set_active(AbsentGPU(capability))
    reports = []

    def launch(kernel, grid, *arguments, **constants):
        reports[-1].append(describe(kernel.warmup(*arguments, grid=grid, **constants, enable_fp_fusion=True)))

    triton_cuda.launch = passes.launch = fitting.launch = launch
    for case in cases:
        reports.append([])
        (exercise if "tags" in case else exercise_matrices)(**case)
    print(json.dumps(reports))


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
