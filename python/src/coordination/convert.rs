//! Calls from Python's arguments, and answers as plain Python data.

use pyo3::{
    IntoPyObjectExt,
    exceptions::PyValueError,
    prelude::*,
    pybacked::PyBackedBytes,
    types::{PyBytes, PyTuple},
};
use whimbrel_client::Error;
use whimbrel_protocol::{
    Blob,
    message::{Answer, Ask, Offer, Resource, Shelf, Ticket},
};

use crate::client::{errors, key::to_key};

fn shelf(name: &Bound<'_, PyAny>) -> PyResult<Shelf> {
    Ok(match name.extract::<String>()?.as_str() {
        "variable" => Shelf::Variable,
        "dataset" => Shelf::Dataset,
        "event" => Shelf::Event,
        "metadata" => Shelf::Metadata,
        other => return Err(PyValueError::new_err(format!("there is no shelf {other:?}"))),
    })
}

fn blob(bytes: &Bound<'_, PyAny>) -> PyResult<Blob> {
    Ok(bytes.extract::<PyBackedBytes>()?[..].into())
}

/// From a payload and a list of keys.
fn offer(pair: &Bound<'_, PyAny>) -> PyResult<Offer> {
    let keys = pair.get_item(1)?.try_iter()?.map(|key| to_key(&key?)).collect::<PyResult<_>>()?;
    Ok(Offer { payload: blob(&pair.get_item(0)?)?, keys })
}

/// `verb` is a variant's name in lower case, and `args` are its fields in order.
pub(super) fn ask(verb: &str, args: &Bound<'_, PyTuple>) -> PyResult<Ask> {
    let arg = |position| args.get_item(position);
    let name = || arg(0)?.extract::<String>();
    Ok(match verb {
        "store" => {
            let entry =
                |pair: Bound<'_, PyAny>| Ok((pair.get_item(0)?.extract()?, offer(&pair.get_item(1)?)?));
            let entries = arg(1)?.try_iter()?.map(|pair| entry(pair?)).collect::<PyResult<_>>()?;
            Ask::Store { shelf: shelf(&arg(0)?)?, entries, replace: arg(2)?.is_truthy()? }
        }
        "remove" => Ask::Remove { shelf: shelf(&arg(0)?)?, names: arg(1)?.extract()? },
        "read" => Ask::Read { shelf: shelf(&arg(0)?)?, paths: arg(1)?.extract()? },
        "await" => Ask::Await { shelf: shelf(&arg(0)?)?, name: arg(1)?.extract()? },
        "list" => Ask::List(shelf(&arg(0)?)?),
        "open" => Ask::Open { queue: name()?, capacity: arg(1)?.extract()? },
        "close" => Ask::Close { queue: name()? },
        "put" => Ask::Put { queue: name()?, item: offer(&arg(1)?)? },
        "take" => Ask::Take { queue: name()?, count: arg(1)?.extract()? },
        "length" => Ask::Length { queue: name()? },
        "limit" => Ask::Limit { semaphore: name()?, leases: arg(1)?.extract()? },
        "acquire" => Ask::Acquire {
            resources: vec![Resource::Semaphore(name()?)],
            count: 1,
            leases: arg(1)?.extract()?,
        },
        "acquire_parts" => {
            let resources = arg(0)?.extract::<Vec<String>>()?.into_iter().map(Resource::Part).collect();
            Ask::Acquire { resources, count: arg(1)?.extract()?, leases: 1 }
        }
        "release" => Ask::Release(Ticket(arg(0)?.extract()?)),
        "leases" => Ask::Leases { semaphore: name()? },
        "dissolve" => Ask::Dissolve { semaphore: name()? },
        "log" => Ask::Log { topics: arg(0)?.extract()?, payload: blob(&arg(1)?)? },
        "history" => Ask::History(arg(0)?.extract()?),
        "listen" => Ask::Listen { topic: name()?, after: arg(1)?.extract()? },
        "prepare" => {
            let undo = Some(arg(2)?).filter(|undo| !undo.is_none()).as_ref().map(blob).transpose()?;
            Ask::Prepare { name: name()?, call: blob(&arg(1)?)?, undo }
        }
        "unprepare" => Ask::Unprepare { name: name()? },
        "preparations" => Ask::Preparations,
        "prepared" => Ask::Prepared { name: name()? },
        _ => return Err(PyValueError::new_err(format!("there is no call {verb:?}"))),
    })
}

/// A call that was withdrawn gives `None`, and a conflict raises `ValueError`.
pub(super) fn answer(py: Python<'_>, answer: Answer) -> PyResult<Py<PyAny>> {
    match answer {
        Answer::Done => true.into_py_any(py),
        Answer::Withdrawn => Ok(py.None()),
        Answer::Conflict(reason) => Err(PyValueError::new_err(reason)),
        Answer::Count(count) => count.into_py_any(py),
        Answer::Names(names) => names.into_py_any(py),
        Answer::Entries(entries) => (entries.into_iter())
            .map(|entry| (entry.path, PyBytes::new(py, &entry.payload), !entry.tasks.is_empty()))
            .collect::<Vec<_>>()
            .into_py_any(py),
        Answer::Events(events) => (events.into_iter())
            .map(|(number, topic, payload)| (number, topic, PyBytes::new(py, &payload)))
            .collect::<Vec<_>>()
            .into_py_any(py),
        Answer::Prepared(outcomes) => {
            let error = |failure| errors::raise(py, Error::Task(failure)).into_value(py);
            let pairs = outcomes.into_iter().map(|(worker, failure)| (worker, failure.map(error)));
            pairs.collect::<Vec<_>>().into_py_any(py)
        }
    }
}
