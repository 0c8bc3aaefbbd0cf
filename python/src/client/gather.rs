//! Waiting for futures, and turning their results into Python objects.

use std::sync::Arc;

use pyo3::{
    prelude::*,
    types::{PyList, PyTuple},
};
use whimbrel_client::raw::{self, Hold, Until, Value};
use whimbrel_protocol::message::Failure;

use super::{Connection, Future, Operation, errors};
use crate::codec;

/// The result of one future.
pub(super) fn value(future: Py<Future>, hold: Hold) -> Operation {
    Operation::new(values(vec![hold]), move |py, outcome| match outcome {
        Ok(mut values) => Ok(decode(py, values.pop().expect("each hold has a value"))?.unbind()),
        Err((_, failure)) => Err(errors::raise_failure(py, &failure, Some(future.bind(py)))),
    })
}

/// The list of the results of `items`, or `None` unless all of them are futures.
pub(super) fn list(connection: &Connection, items: Bound<'_, PyTuple>) -> PyResult<Option<Operation>> {
    let mut holds = Vec::with_capacity(items.len());
    for item in items.iter_borrowed() {
        let Ok(future) = item.cast::<Future>() else { return Ok(None) };
        holds.push(Future::hold_through(&future, Some(connection))?);
    }
    let futures = items.unbind();
    Ok(Some(Operation::new(values(holds), move |py, outcome| match outcome {
        Ok(values) => {
            let results = values.into_iter().map(|value| decode(py, value)).collect::<PyResult<Vec<_>>>()?;
            Ok(PyList::new(py, results)?.into_any().unbind())
        }
        Err((position, failure)) => {
            let future = futures.bind(py).get_item(position)?.cast_into::<Future>()?;
            Err(errors::raise_failure(py, &failure, Some(&future)))
        }
    })))
}

/// Ends when all of `futures` have ended, or with `any`, when one has.
#[pyfunction]
#[pyo3(signature = (futures, any=false))]
pub(super) fn ended(futures: Vec<Bound<'_, Future>>, any: bool) -> PyResult<Operation> {
    let holds = futures.iter().map(Future::hold).collect::<PyResult<Vec<_>>>()?;
    Ok(Operation::done(async move {
        if !holds.is_empty() {
            raw::wait(&holds, if any { Until::Any } else { Until::All }).await;
        }
        Ok(())
    }))
}

/// Wakes once for the tasks, and once more if some results have to be fetched. The first failure
/// ends the wait, and comes with its position.
async fn values(holds: Vec<Hold>) -> Result<Vec<Value>, (usize, Arc<Failure>)> {
    raw::wait(&holds, Until::FirstFailure).await;
    let mut values = Vec::with_capacity(holds.len());
    let mut absent = Vec::new();
    for (position, hold) in holds.iter().enumerate() {
        values.push(Value::Bytes(match hold.peek() {
            Some(outcome) => outcome.map_err(|failure| (position, failure))?,
            None => {
                absent.push(position);
                Default::default()
            }
        }));
    }
    if !absent.is_empty() {
        let fetched = raw::fetch(absent.iter().map(|&position| holds[position].clone()).collect()).await;
        for (position, outcome) in absent.into_iter().zip(fetched) {
            values[position] = outcome.map_err(|failure| (position, failure))?;
        }
    }
    Ok(values)
}

fn decode(py: Python<'_>, value: Value) -> PyResult<Bound<'_, PyAny>> {
    match value {
        Value::Bytes(bytes) => codec::decode_value(py, &bytes),
        Value::Mapped(mapping) => {
            let size_bytes = mapping.len() as u64;
            codec::decode_mapping(py, mapping, size_bytes)
        }
    }
}
