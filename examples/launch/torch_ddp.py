"""Fits a line with data-parallel PyTorch. Rank r's data has the slope r + 1, so all end with the mean.

whimbrel launch -n 2 --mode torch -- python torch_ddp.py
"""

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
rank, size = dist.get_rank(), dist.get_world_size()

x = torch.linspace(-1, 1, 64).unsqueeze(1)
line = torch.nn.Linear(1, 1, bias=False)
model = torch.nn.parallel.DistributedDataParallel(line)
optimiser = torch.optim.SGD(model.parameters(), lr=0.5)
for _ in range(50):
    optimiser.zero_grad()
    (model(x) - (rank + 1) * x).square().mean().backward()
    optimiser.step()

print(f"rank {rank} of {size}: slope is {line.weight.item():.3f}")
dist.destroy_process_group()
