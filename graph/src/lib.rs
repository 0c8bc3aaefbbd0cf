//! Graph partitioning, serving and sampling.
