//! The Rust API, on graphs that the tests make. `python/tests/test_graph_*.py` has the rest.

mod edge_lists;
mod folders;
mod serving;

/// Sources and destinations among `0..nodes`, with self-loops and repeats.
fn random_edges(nodes: i64, edges: usize) -> (Vec<i64>, Vec<i64>) {
    let mut rng = fastrand::Rng::with_seed(7);
    (0..edges).map(|_| (rng.i64(0..nodes), rng.i64(0..nodes))).unzip()
}
