//! The Python executor: runs a worker's jobs and calls in this interpreter.
//!
//! `whimbrel._executor` makes the threads. Each slot thread stays in [`Link::run_slot`] for life, and
//! one more thread takes the orders.

mod c_streams;
mod child_pipes;
mod dump;
mod frames;
mod held;
mod interrupt;
mod job;
mod link;
mod linux;
mod output;
mod sampler;
mod scheduler;
mod slot;

use std::{
    os::fd::{IntoRawFd, OwnedFd},
    path::PathBuf,
    sync::Arc,
    thread,
};

use pyo3::{exceptions::PyRuntimeError, prelude::*};
use whimbrel_worker::{
    executor::Launcher,
    process::{InProcess, PythonProcess},
};

pub(crate) use self::interrupt::Interruption;
use self::link::Link;

const PACKAGE: &str = "whimbrel._executor";

/// Starts executors as processes of this interpreter with this `whimbrel`, or else as threads here.
pub(crate) fn launcher(py: Python<'_>, processes: bool) -> PyResult<Arc<dyn Launcher>> {
    if !processes {
        // Imported now, so that no other thread races the caller's own imports.
        py.import(PACKAGE)?;
        return Ok(Arc::new(InProcess(start_threads)));
    }
    let (python, package_folder) = interpreter(py)?;
    let python = python.ok_or_else(|| {
        PyRuntimeError::new_err("sys.executable names no interpreter\nhint: pass processes=False")
    })?;
    let launcher = PythonProcess::new(python);
    Ok(Arc::new(match package_folder {
        Some(folder) => launcher.package_folder(folder),
        None => launcher,
    }))
}

/// This interpreter, if it knows its path, and the folder that it found `whimbrel` in.
pub(crate) fn interpreter(py: Python<'_>) -> PyResult<(Option<PathBuf>, Option<PathBuf>)> {
    let python: Option<PathBuf> = py.import("sys")?.getattr("executable")?.extract()?;
    let package = std::path::absolute(py.import("whimbrel")?.getattr("__file__")?.extract::<PathBuf>()?)?;
    Ok((python.filter(|path| !path.as_os_str().is_empty()), package.ancestors().nth(2).map(Into::into)))
}

/// Runs on the runtime, which never takes the interpreter lock. A failure closes the socket, and the
/// worker hears of it as the executor's end.
fn start_threads(control: OwnedFd) {
    let _ = thread::Builder::new().name("whimbrel-start".into()).spawn(move || {
        Python::try_attach(|py| {
            let start = py.import(PACKAGE).and_then(|package| package.getattr("start_threads"));
            if let Err(error) = start.and_then(|start| start.call1((control.into_raw_fd(),))) {
                error.write_unraisable(py, None);
            }
        });
    });
}

pub(crate) fn register(module: &Bound<'_, PyModule>) -> PyResult<()> {
    module.add_class::<Link>()?;
    module.add_class::<scheduler::SchedulerLink>()?;
    module.add("Reschedule", module.py().get_type::<slot::Reschedule>())?;
    module.add("Interrupted", module.py().get_type::<interrupt::Interrupted>())?;
    module.add_function(wrap_pyfunction!(interrupt::make_sleep_interruptible, module)?)?;
    module.add_function(wrap_pyfunction!(link::exit_executor, module)?)?;
    module.add_function(wrap_pyfunction!(linux::run_past_exit, module)?)?;
    module.add_function(wrap_pyfunction!(output::attribute_output, module)?)?;
    module.add_function(wrap_pyfunction!(output::captures_output, module)?)?;
    module.add_function(wrap_pyfunction!(output::descriptor_for_child, module)?)?;
    module.add_function(wrap_pyfunction!(output::tell_clients, module)?)?;
    module.add_function(wrap_pyfunction!(output::write_as_task, module)?)?;
    module.add_function(wrap_pyfunction!(output::write_as_worker, module)?)?;
    module.add_function(wrap_pyfunction!(output::write_output, module)?)?;
    module.add_function(wrap_pyfunction!(sampler::sample_stacks, module)?)?;
    module.add_function(wrap_pyfunction!(slot::current_task_key, module)?)?;
    module.add_function(wrap_pyfunction!(slot::holds_slot, module)?)?;
    module.add_function(wrap_pyfunction!(slot::secede, module)?)?;
    module.add_function(wrap_pyfunction!(slot::rejoin, module)?)
}
