"""What the scheduler has observed, as Dask's diagnostics give it: the task stream, stories and reports."""
