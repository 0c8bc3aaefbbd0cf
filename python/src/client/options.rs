//! How tasks are to be run, made once and shared, and durations and sizes as people type them.

use std::{sync::Arc, time::Duration};

use pyo3::{exceptions::PyValueError, prelude::*};
use whimbrel_protocol::message::{self, Booking};

#[pyclass(frozen, module = "whimbrel._core")]
pub(crate) struct Options(pub(crate) Arc<message::Options>);

#[pymethods]
impl Options {
    #[new]
    #[pyo3(signature = (
        *, priority, retries, workers, allow_other_workers, resources, actor, cpus, memory, time_limit, time_request
    ))]
    #[expect(clippy::too_many_arguments, reason = "they are Python's keywords")]
    fn new(
        priority: i32,
        retries: u32,
        workers: Vec<String>,
        allow_other_workers: bool,
        resources: Vec<(String, f64)>,
        actor: bool,
        cpus: Option<u32>,
        memory: Option<u64>,
        time_limit: Option<f64>,
        time_request: Option<f64>,
    ) -> PyResult<Self> {
        Ok(Self(Arc::new(message::Options {
            priority,
            retries,
            workers,
            allow_other_workers,
            booking: Booking { slots: cpus.unwrap_or(1), memory_bytes: memory.unwrap_or(0), resources },
            time_limit: time_limit.map(duration).transpose()?,
            time_request: time_request.map(duration).transpose()?,
            actor,
            gang: None,
        })))
    }
}

pub(super) fn duration(seconds: f64) -> PyResult<Duration> {
    Duration::try_from_secs_f64(seconds)
        .map_err(|_| PyValueError::new_err(format!("{seconds} seconds is not a usable duration")))
}

/// The seconds in text such as "30s", "1.5 hours" or "2m 10s".
#[pyfunction]
pub(super) fn parse_duration(text: &str) -> PyResult<f64> {
    let duration =
        humantime::parse_duration(text.trim()).map_err(|error| PyValueError::new_err(error.to_string()))?;
    Ok(duration.as_secs_f64())
}

/// The bytes in text such as "8GB" or "1.5 GiB".
#[pyfunction]
pub(super) fn parse_size(text: &str) -> PyResult<u64> {
    let size = text
        .trim()
        .parse::<bytesize::ByteSize>()
        .map_err(|error| PyValueError::new_err(error.to_string()))?;
    Ok(size.as_u64())
}
