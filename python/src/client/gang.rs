//! Turns a function and the arguments of each rank into a gang.

use std::{collections::HashMap, sync::Arc};

use pyo3::{exceptions::PyValueError, prelude::*};
use whimbrel_client::raw::{Naming, check_gang};
use whimbrel_protocol::message::{self, GangShape};

use super::{
    Connection, Future, Options,
    submit::{Call, failure},
};

/// The future of the list of the ranks' results. What will not pickle ends that future.
#[pyfunction]
pub(super) fn submit_gang<'py>(
    connection: &Connection,
    function: &Bound<'py, PyAny>,
    ranks: Vec<Vec<Bound<'py, PyAny>>>,
    options: &Options,
    spread: bool,
    topology: &str,
    framework: Option<String>,
) -> PyResult<Bound<'py, Future>> {
    let py = function.py();
    let shape = GangShape { spread, topology: topology.parse().map_err(PyValueError::new_err)?, framework };
    check_gang(ranks.len(), &options.0).map_err(PyValueError::new_err)?;
    let client = connection.ready(py)?;
    let call = Call { connection, function, kwargs: None, options, pure: false };
    let encoded = call.prepare(None).and_then(|(function, mut encoder)| {
        let ranks = ranks.iter().map(|args| encoder.encode(args));
        Ok((function, ranks.collect::<PyResult<Vec<_>>>()?))
    });
    let hold = match encoded {
        Ok((function, ranks)) => {
            let mut constants = HashMap::new();
            let ranks = ranks.into_iter().map(|arguments| {
                call.task(Naming::Unique, arguments, &mut constants).map(|task| (task.arguments, task.inputs))
            });
            let options = message::Options { gang: Some(Arc::new(shape)), ..(*options.0).clone() };
            connection.raw().submit_gang(&function, &options, ranks.collect::<PyResult<_>>()?)
        }
        Err(error) => call.refuse(Naming::Unique, failure(py, error)?),
    };
    Future::create(&client, hold, None)
}
