"""Median time of a step of torch.optim.Muon on ResNet-18's matrices: muon_time.py [--threads N] [--steps N]

Prints one JSON line. PyTorch's Muon takes only matrices, so each convolution is its outputs by the rest.
"""

import argparse
import json
import statistics
import time

import torch

from common import resnet18_shapes

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--steps", type=int, default=5)
    arguments = parser.parse_args()
    torch.set_num_threads(arguments.threads)
    weights = [torch.zeros(shape).flatten(1).requires_grad_() for shape in resnet18_shapes() if len(shape) > 1]
    optimizer = torch.optim.Muon(weights)
    times = []
    for _ in range(2 + arguments.steps):
        for weight in weights:
            weight.grad = 0.01 * torch.randn_like(weight)
        start = time.perf_counter()
        optimizer.step()
        times.append(time.perf_counter() - start)
    print(json.dumps({"optimizer_ms": round(1e3 * statistics.median(times[2:]), 2)}))
