"""Sums one number from each process's device.

whimbrel launch -n 4 --mode jax -- python jax_sum.py
"""

import jax
import jax.numpy as jnp

jax.distributed.initialize()

own = jnp.full(jax.local_device_count(), jax.process_index() + 1)
total = jax.pmap(lambda x: jax.lax.psum(x, "devices"), axis_name="devices")(own)
devices = f"{jax.local_device_count()} of {jax.device_count()} devices"
print(f"rank {jax.process_index()} of {jax.process_count()}: {devices}, sum is {total[0]}")
