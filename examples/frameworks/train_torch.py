"""Fits a line with PyTorch's DistributedDataParallel on two ranks, each with rows of its own."""

from whimbrel import Client, Communicator


def fit(comm: Communicator) -> str:
    import torch

    torch.manual_seed(comm.rank)
    x = torch.randn(512, 2)
    y = x @ torch.tensor([[2.0], [-3.0]])
    line = torch.nn.Linear(2, 1, bias=False)
    model = torch.nn.parallel.DistributedDataParallel(line)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.25)
    for _ in range(30):
        optimiser.zero_grad()
        torch.nn.functional.mse_loss(model(x), y).backward()
        optimiser.step()
    weights = [round(weight, 3) for weight in line.weight[0].tolist()]
    return f"rank {torch.distributed.get_rank()} of {torch.distributed.get_world_size()} found {weights}"


with Client(n_workers=1, threads_per_worker=2, dashboard_address=None) as client:
    print(*client.gang(fit, size=2, framework="torch").result(), sep="\n")
