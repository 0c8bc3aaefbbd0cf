"""Fits a line through MXNet's parameter servers. Rank r's data has the slope r + 1, so all end with the mean.

whimbrel launch -n 2 --mode parameter-server -- python mxnet_fit.py
"""

import mxnet as mx

store = mx.kv.create("dist_sync")

x = mx.nd.linspace(-1, 1, 64).reshape((64, 1))
line = mx.gluon.nn.Dense(1, use_bias=False, in_units=1)
line.initialize()
trainer = mx.gluon.Trainer(line.collect_params(), "sgd", {"learning_rate": 0.5}, kvstore=store)
for _ in range(50):
    with mx.autograd.record():
        loss = (line(x) - (store.rank + 1) * x).square().mean()
    loss.backward()
    trainer.step(store.num_workers)

print(f"rank {store.rank} of {store.num_workers}: slope is {line.weight.data().asnumpy().item():.3f}")
