//! The bindings under locks, queues and all else that clients share through the scheduler.

mod call;
mod convert;

use pyo3::prelude::*;

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<call::Coordinator>()?;
    module.add_class::<call::Call>()
}
