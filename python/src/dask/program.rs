//! What the tasks of one layer have in common: their calls, as steps on a stack.
//!
//! A program is a task's function, so it crosses each link and is loaded once. It runs a fused task
//! with none of Dask's own interpreter, which would sort the inner graph again for every block.

use pyo3::{
    exceptions::PyValueError,
    prelude::*,
    sync::PyOnceLock,
    types::{PyBytes, PyDict, PyList, PyTuple},
};
use whimbrel_protocol::{
    Blob,
    message::{Function, Runtime},
};

use super::spec::Object;
use crate::codec;

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Action {
    /// Pushes that argument of the task.
    Argument,
    /// Pushes that one of the program's own objects.
    Shared,
    /// Copies the top into that local.
    Store,
    Load,
    /// Loads a local for the last time, so that it is freed as soon as it can be.
    Take,
    /// Calls what lies below that many positional arguments.
    Call,
    /// The same, with a dict of keyword arguments on top.
    CallWithKeywords,
    List,
    Tuple,
    /// Of that many keys and values, counted together.
    Dict,
}

pub(super) type Step = (Action, u32);

impl Action {
    const ALL: [Self; 10] = [
        Self::Argument,
        Self::Shared,
        Self::Store,
        Self::Load,
        Self::Take,
        Self::Call,
        Self::CallWithKeywords,
        Self::List,
        Self::Tuple,
        Self::Dict,
    ];
}

/// An object that many tasks name. As in Dask, none of them sees what another did to it.
struct Shared {
    code: Function,
    /// Only for one that no task can alter.
    loaded: PyOnceLock<Py<PyAny>>,
}

impl Shared {
    fn load<'py>(&self, py: Python<'py>) -> PyResult<Object<'py>> {
        if !codec::is_reusable(&self.code) {
            return codec::load_function(py, &self.code);
        }
        if let Some(loaded) = self.loaded.get(py) {
            return Ok(loaded.bind(py).clone());
        }
        let loaded = codec::load_function(py, &self.code)?;
        let _raced = self.loaded.set(py, loaded.clone().unbind());
        Ok(loaded)
    }
}

#[pyclass(frozen, module = "whimbrel._core")]
pub(super) struct Program {
    steps: Vec<Step>,
    shared: Vec<Shared>,
}

fn malformed() -> PyErr {
    PyValueError::new_err("the program of a Dask task is malformed")
}

impl Program {
    /// `shared` holds the code of functions, as the codec makes it.
    pub(super) fn new(steps: Vec<Step>, shared: impl IntoIterator<Item = Blob>) -> Self {
        let shared = shared.into_iter().map(|code| Shared {
            code: Function::new(Runtime::Python, "", code, Blob::default()),
            loaded: PyOnceLock::new(),
        });
        Self { steps, shared: shared.collect() }
    }
}

#[pymethods]
impl Program {
    #[new]
    fn unpickle(steps: &[u8], shared: Vec<Vec<u8>>) -> PyResult<Self> {
        let step = |&[action, ref number @ ..]: &[u8; 5]| {
            Some((*Action::ALL.get(usize::from(action))?, u32::from_le_bytes(*number)))
        };
        let steps = steps.as_chunks().0.iter().map(step).collect::<Option<_>>().ok_or_else(malformed)?;
        Ok(Self::new(steps, shared.into_iter().map(Blob::from)))
    }

    fn __reduce__<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        let steps = self
            .steps
            .iter()
            .flat_map(|&(action, number)| [action as u8].into_iter().chain(number.to_le_bytes()));
        let shared = self.shared.iter().map(|shared| PyBytes::new(py, &shared.code.code));
        (py.get_type::<Self>(), (steps.collect::<Vec<_>>(), shared.collect::<Vec<_>>())).into_pyobject(py)
    }

    #[pyo3(signature = (*arguments))]
    fn __call__<'py>(&self, arguments: &Bound<'py, PyTuple>) -> PyResult<Object<'py>> {
        let py = arguments.py();
        let mut stack = Vec::<Object>::with_capacity(16);
        let mut locals = Vec::<Option<Object>>::new();
        for &(action, number) in &self.steps {
            let number = number as usize;
            let value = match action {
                Action::Argument => arguments.get_item(number)?,
                Action::Shared => self.shared.get(number).ok_or_else(malformed)?.load(py)?,
                Action::Store => {
                    locals.resize(locals.len().max(number.min(self.steps.len()) + 1), None);
                    *locals.get_mut(number).ok_or_else(malformed)? = stack.last().cloned();
                    continue;
                }
                Action::Load => locals.get(number).cloned().flatten().ok_or_else(malformed)?,
                Action::Take => locals.get_mut(number).and_then(Option::take).ok_or_else(malformed)?,
                Action::Call | Action::CallWithKeywords => {
                    let keywords = stack.pop_if(|_| action == Action::CallWithKeywords);
                    let keywords = keywords.map(Bound::cast_into::<PyDict>).transpose()?;
                    let positional = PyTuple::new(py, top(&mut stack, number)?)?;
                    stack.pop().ok_or_else(malformed)?.call(positional, keywords.as_ref())?
                }
                Action::List => PyList::new(py, top(&mut stack, number)?)?.into_any(),
                Action::Tuple => PyTuple::new(py, top(&mut stack, number)?)?.into_any(),
                Action::Dict => {
                    let (dict, mut items) = (PyDict::new(py), top(&mut stack, number)?);
                    while let (Some(key), Some(value)) = (items.next(), items.next()) {
                        dict.set_item(key, value)?;
                    }
                    dict.into_any()
                }
            };
            stack.push(value);
        }
        stack.pop().ok_or_else(malformed)
    }
}

fn top<'a, 'py>(stack: &'a mut Vec<Object<'py>>, count: usize) -> PyResult<std::vec::Drain<'a, Object<'py>>> {
    let start = stack.len().checked_sub(count).ok_or_else(malformed)?;
    Ok(stack.drain(start..))
}
