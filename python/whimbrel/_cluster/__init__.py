"""Schedulers, workers and whole clusters that run in the calling process."""
