//! Gangs, as Python submits them and as their ranks see them.

pub(crate) mod rank;
mod spec;

use pyo3::prelude::*;

pub(crate) use self::spec::PyRankSpec;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<PyRankSpec>()
}
