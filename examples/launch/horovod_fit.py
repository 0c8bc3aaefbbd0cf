"""Fits a line with Horovod. Rank r's data has the slope r + 1, so all end with the mean.

whimbrel launch -n 2 --mode mpi -- python horovod_fit.py
"""

import horovod.torch as hvd
import torch

hvd.init()

x = torch.linspace(-1, 1, 64).unsqueeze(1)
line = torch.nn.Linear(1, 1, bias=False)
hvd.broadcast_parameters(line.state_dict(), root_rank=0)
optimiser = hvd.DistributedOptimizer(torch.optim.SGD(line.parameters(), lr=0.5), line.named_parameters())
for _ in range(50):
    optimiser.zero_grad()
    (line(x) - (hvd.rank() + 1) * x).square().mean().backward()
    optimiser.step()

print(f"rank {hvd.rank()} of {hvd.size()}: slope is {line.weight.item():.3f}")
