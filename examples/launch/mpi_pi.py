"""Integrates 4 / (1 + x^2) from 0 to 1, with a share of the steps on each rank.

whimbrel launch -n 4 --mode mpi -- python mpi_pi.py          # MPICH
whimbrel launch -n 4 --mode openmpi -- python mpi_pi.py      # Open MPI
"""

from mpi4py import MPI

STEPS = 100_000

world = MPI.COMM_WORLD
middles = ((step + 0.5) / STEPS for step in range(world.rank, STEPS, world.size))
pi = world.allreduce(sum(4 / (1 + x * x) for x in middles) / STEPS)
print(f"rank {world.rank} of {world.size}: pi is {pi:.6f}")
