//! What is particular to running a rank, in its executor.

use std::sync::Arc;

use pyo3::{prelude::*, types::PyTuple};
use whimbrel_protocol::message::RankSpec;

use super::PyRankSpec;

/// How far back an exception's causes are followed.
const MOST_CAUSES: usize = 16;

/// Calls the function with its communicator, inside its framework.
pub(crate) fn call<'py>(
    spec: &Arc<RankSpec>,
    function: &Bound<'py, PyAny>,
    args: Bound<'py, PyTuple>,
) -> PyResult<Bound<'py, PyAny>> {
    let run_rank = function.py().import("whimbrel._gang.communicator")?.getattr("run_rank")?;
    run_rank.call1((PyRankSpec(spec.clone()), function, args))
}

/// Whether the rank raised this only because a peer had ended.
pub(crate) fn is_echo(py: Python<'_>, error: &PyErr) -> bool {
    let causes = std::iter::successors(Some(error.clone_ref(py)), |error| error.cause(py));
    causes.take(MOST_CAUSES).any(|error| error.value(py).hasattr("_whimbrel_echo").unwrap_or(false))
}
