//! Adaptive scaling for a cluster whose workers Python starts.

use std::sync::Arc;

use pyo3::{IntoPyObjectExt, exceptions::PyConnectionError, prelude::*};
use tokio::sync::Mutex;
use whimbrel_cluster::managed;

use super::fleet::Sizing;
use crate::client::{Connection, Operation};

#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct Advisor {
    advisor: Arc<Mutex<managed::Advisor>>,
    sizing: managed::Sizing,
}

#[pymethods]
impl Advisor {
    #[new]
    fn new(sizing: &Sizing, slots: u32) -> Self {
        Self { advisor: Arc::new(Mutex::new(managed::Advisor::new(slots))), sizing: sizing.0.clone() }
    }

    /// After one interval: how many groups to grow to, and those of `names` that it has retired.
    fn advise(&self, connection: &Connection, names: Vec<String>) -> Operation {
        let (advisor, sizing, scheduler) =
            (Arc::clone(&self.advisor), self.sizing.clone(), connection.raw().clone());
        let advising = async move {
            tokio::time::sleep(sizing.interval).await;
            advisor.lock().await.advise(&scheduler, &sizing, &names).await
        };
        Operation::new(advising, |py, advice| {
            let advice = advice.map_err(|error| PyConnectionError::new_err(error.to_string()))?;
            (advice.wanted, advice.retired).into_py_any(py)
        })
    }
}
