"""One rank of an ordinary PyTorch job on Gloo. It knows nothing of any proxy.

Started as torchrun would start it, with RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT set. It
prints a line of JSON at the end of the warm-up, at the end of each step, and with its result.
"""

import argparse
import hashlib
import json
import time
from datetime import timedelta

import torch
import torch.distributed as dist

_WARMUP_BYTES = 4_000_000
_WIDTH = 512
_BATCH = 16


def report(**fields: object) -> None:
    print(json.dumps(fields), flush=True)


def all_reduce(size_bytes: int, steps: int, seconds: float, pause_s: float) -> str:
    """At least `steps` sums, and more until `seconds` have passed. Each sum is checked."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    pattern = (torch.arange(size_bytes // 4) % 1009).float()
    expected = pattern * (ranks * (ranks + 1) // 2)
    tensor = torch.zeros_like(pattern)
    dist.all_reduce(tensor[: _WARMUP_BYTES // 4])
    started_s = ended_s = time.monotonic()
    report(time_s=started_s)
    while True:
        steps -= 1
        torch.mul(pattern, rank + 1, out=tensor)
        # The first element counts the ranks that want to stop, so that all stop together.
        tensor[0] = float(steps <= 0 and time.monotonic() - started_s >= seconds)
        time.sleep(max(ended_s + pause_s - time.monotonic(), 0))
        dist.all_reduce(tensor)
        report(time_s=(ended_s := time.monotonic()))
        if not torch.equal(tensor[1:], expected[1:]):
            raise SystemExit("the all-reduce gave a wrong sum")
        if tensor[0]:
            return "sums checked"


def train(size_bytes: int, steps: int, pause_s: float) -> str:
    """Fits a perceptron of about that size to seeded data. Returns its parameters' SHA-256."""
    torch.manual_seed(0)
    hidden = max(size_bytes // (4 * 2 * _WIDTH), 1)
    layers = torch.nn.Linear(_WIDTH, hidden), torch.nn.ReLU(), torch.nn.Linear(hidden, _WIDTH)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Sequential(*layers))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    torch.manual_seed(1 + dist.get_rank())
    for _ in range(1 + steps):
        time.sleep(pause_s)
        inputs = torch.randn(_BATCH, _WIDTH)
        optimizer.zero_grad()
        torch.nn.functional.mse_loss(model(inputs), inputs.sin()).backward()
        optimizer.step()
        report(time_s=time.monotonic())
    parameters = torch.nn.utils.parameters_to_vector(model.parameters()).detach()
    return hashlib.sha256(bytes(parameters.view(torch.uint8).tolist())).hexdigest()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("job", choices=["allreduce", "ddp"])
    parser.add_argument("--bytes", type=int, default=16_000_000)
    parser.add_argument("--steps", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=0)
    parser.add_argument("--pause", type=float, default=0)
    options = parser.parse_args(arguments)
    torch.set_num_threads(1)
    dist.init_process_group("gloo", timeout=timedelta(minutes=5))
    if options.job == "ddp":
        report(result=train(options.bytes, options.steps, options.pause))
    else:
        report(result=all_reduce(options.bytes, options.steps, options.seconds, options.pause))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
