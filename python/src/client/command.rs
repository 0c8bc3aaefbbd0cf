//! `whimbrel.command`: a program as the function of tasks.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc};

use pyo3::{
    exceptions::{PyTypeError, PyValueError},
    prelude::*,
    types::{PyBytes, PyDict, PyString},
};

use super::submit::Native;

/// A program to run as a task, for `submit`, `map` and `job`. Each `{}` in `args` stands for the
/// task's one argument. No shell reads them.
///
/// It runs in `cwd`, by default this process's directory, with the worker's environment and `env`.
/// A task fails unless it exits with 0. With `capture` its result is its standard output, as bytes.
///
/// >>> from whimbrel import Client, command
/// >>> with Client(n_workers=1) as client:
/// ...     client.submit(command(["echo", "<{}>"], capture=True), "a; b").result()
/// b'<a; b>\n'
#[pyclass(frozen, extends = Native, name = "command", module = "whimbrel")]
pub(super) struct Command(whimbrel_protocol::Command);

#[pymethods]
impl Command {
    #[new]
    #[pyo3(signature = (args, *, cwd=None, env=None, capture=false))]
    fn new(
        args: &Bound<'_, PyAny>,
        cwd: Option<PathBuf>,
        env: Option<&Bound<'_, PyAny>>,
        capture: bool,
    ) -> PyResult<PyClassInitializer<Self>> {
        if args.is_instance_of::<PyString>() || args.is_instance_of::<PyBytes>() {
            return Err(PyTypeError::new_err(
                "a command is a list of a program and its arguments\n\
                 hint: split it with shlex.split, or for a shell give [\"sh\", \"-c\", text]",
            ));
        }
        let words = args.try_iter()?.map(|word| word?.extract()).collect::<PyResult<Vec<PathBuf>>>()?;
        if words.is_empty() {
            return Err(PyValueError::new_err("a command needs a program"));
        }
        let mut command = whimbrel_protocol::Command::new(words);
        if let Some(cwd) = cwd {
            command = command.directory(cwd);
        }
        if let Some(env) = env {
            let variables: BTreeMap<String, PathBuf> =
                args.py().get_type::<PyDict>().call1((env,))?.extract()?;
            command = variables.into_iter().fold(command, |command, (name, value)| command.env(name, value));
        }
        if capture {
            command = command.capture();
        }
        Ok(PyClassInitializer::from(Native(Arc::new(command.function()))).add_subclass(Self(command)))
    }

    fn __getnewargs_ex__<'py>(
        &self,
        py: Python<'py>,
    ) -> PyResult<((Bound<'py, PyAny>,), Bound<'py, PyDict>)> {
        let keywords = PyDict::new(py);
        keywords.set_item("cwd", &self.0.directory)?;
        keywords.set_item("env", &self.0.environment)?;
        keywords.set_item("capture", self.0.captures)?;
        Ok((((&self.0.words).into_pyobject(py)?,), keywords))
    }

    fn __repr__(&self) -> String {
        format!("command({:?})", self.0.words)
    }
}
