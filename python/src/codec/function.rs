//! Functions, pickled and loaded again only when they may have changed.
//!
//! A function's code is one byte that says whether a loaded copy may be shared, then the value.

use std::{
    hash::Hash,
    sync::{
        Arc, Mutex, PoisonError,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    thread::ThreadId,
};

use pyo3::{
    intern,
    prelude::*,
    sync::PyOnceLock,
    types::{PyBytes, PyType},
};
use rustc_hash::{FxBuildHasher, FxHashMap};
use whimbrel_protocol::{
    Digest,
    message::{Function, Runtime},
};

use super::{decode_value, read::malformed, value::pickle, witness::Witness};

const FUNCTIONS: &str = "whimbrel._codec.functions";

/// By the address of the function's code, so that a lambda made anew in a loop is found too.
static PICKLED: Cache<usize, Arc<Function>> = Cache::new();

/// Copies that a task could alter. Each thread has its own, and reuses it while none has. `None`
/// marks a function that alters itself or cannot be watched, which is loaded for each task.
static LOADED: Cache<(ThreadId, u64, Digest), Option<Py<PyAny>>> = Cache::new();

static CODE_VERSION: AtomicU64 = AtomicU64::new(0);

/// Counts the times that modules were replaced. A function that was loaded before is stale.
pub(crate) fn code_version() -> u64 {
    CODE_VERSION.load(Relaxed)
}

/// Has every function loaded anew, since modules were replaced.
#[pyfunction]
pub(super) fn forget_functions() {
    CODE_VERSION.fetch_add(1, Relaxed);
}

struct Entry<V> {
    witness: Witness,
    value: V,
}

/// Its lock is never held while Python runs, which dropping an entry may cause.
struct Cache<K, V>(Mutex<(Entries<K, V>, usize)>);

type Entries<K, V> = FxHashMap<K, Arc<Entry<V>>>;

impl<K: Hash + Eq, V> Cache<K, V> {
    const MAX_ENTRIES: usize = 1024;
    const MAX_BYTES: usize = 32 << 20;

    const fn new() -> Self {
        Self(Mutex::new((FxHashMap::with_hasher(FxBuildHasher), 0)))
    }

    fn get(&self, key: &K) -> Option<Arc<Entry<V>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).0.get(key).cloned()
    }

    fn insert(&self, key: K, entry: Entry<V>, size_bytes: usize) {
        if size_bytes > Self::MAX_BYTES {
            return;
        }
        let mut guard = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        let full = guard.0.len() >= Self::MAX_ENTRIES || guard.1 + size_bytes > Self::MAX_BYTES;
        let _evicted = full.then(|| std::mem::take(&mut *guard));
        guard.1 += size_bytes;
        let _replaced = guard.0.insert(key, Arc::new(entry));
        drop(guard);
    }
}

/// The same `Arc` for as long as the function is provably unchanged.
pub(crate) fn encode_function(function: &Bound<'_, PyAny>) -> PyResult<Arc<Function>> {
    static FUNCTION_TYPE: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    static DESCRIBE: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let py = function.py();
    let address = if function.is_exact_instance(FUNCTION_TYPE.import(py, "types", "FunctionType")?) {
        function.getattr(intern!(py, "__code__"))?.as_ptr().addr()
    } else {
        function.as_ptr().addr()
    };
    if let Some(entry) = PICKLED.get(&address).filter(|entry| entry.witness.holds(function)) {
        return Ok(entry.value.clone());
    }

    let (name, context, facts, shareable): (String, Vec<u8>, Bound<PyAny>, bool) =
        DESCRIBE.import(py, FUNCTIONS, "describe")?.call1((function,))?.extract()?;
    let code = code_of(function, shareable)?;
    let encoded = Arc::new(Function::new(Runtime::Python, name, code.into(), context.into()));
    // Another thread may have changed the function while it was pickled.
    if let Some(witness) = Witness::read(&facts)?.filter(|witness| witness.holds(function)) {
        PICKLED.insert(address, Entry { witness, value: encoded.clone() }, encoded.code.len());
    }
    Ok(encoded)
}

pub(crate) fn encode_function_as(function: &Bound<'_, PyAny>, name: &str) -> PyResult<Arc<Function>> {
    let Function { code, context, .. } = &*encode_function(function)?;
    Ok(Arc::new(Function::new(Runtime::Python, name, code.clone(), context.clone())))
}

/// For a callable that sees to it itself that no call leaves state for the next.
pub(crate) fn encode_stateless(function: &Bound<'_, PyAny>, name: &str) -> PyResult<Function> {
    let context: Vec<u8> = function.py().import(FUNCTIONS)?.call_method0("search_path")?.extract()?;
    Ok(Function::new(Runtime::Python, name, code_of(function, true)?.into(), context.into()))
}

/// The code of any object, callable or not, for [`load_function`] to give each task an unaltered copy.
pub(crate) fn encode_shared(object: &Bound<'_, PyAny>) -> PyResult<Vec<u8>> {
    code_of(object, object.py().import(FUNCTIONS)?.call_method1("is_shareable", (object,))?.extract()?)
}

fn code_of(function: &Bound<'_, PyAny>, shareable: bool) -> PyResult<Vec<u8>> {
    let value = pickle(function)?;
    let mut code = Vec::with_capacity(1 + value.size_bytes() as usize);
    code.push(shareable.into());
    value.parts().for_each(|(_, part)| code.extend_from_slice(part));
    Ok(code)
}

/// Whether an executor may keep what [`load_function`] returns, for all tasks and threads. If not,
/// a task could leave state in it, and it must be loaded for each.
pub(crate) fn is_reusable(function: &Function) -> bool {
    function.code.first() == Some(&1)
}

/// Lets this process import what the function's client can.
pub(crate) fn extend_path(py: Python<'_>, function: &Function) -> PyResult<()> {
    static EXTEND_PATH: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    if !function.context.is_empty() {
        EXTEND_PATH.import(py, FUNCTIONS, "extend_path")?.call1((PyBytes::new(py, &function.context),))?;
    }
    Ok(())
}

pub(crate) fn load_function<'py>(py: Python<'py>, function: &Function) -> PyResult<Bound<'py, PyAny>> {
    static WITNESS: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let key = (std::thread::current().id(), code_version(), function.digest);
    let known = LOADED.get(&key);
    if let Some(entry) = &known
        && let Some(copy) = &entry.value
        && entry.witness.holds(copy.bind(py))
    {
        return Ok(copy.bind(py).clone());
    }

    extend_path(py, function)?;
    let loaded =
        decode_value(py, function.code.get(1..).ok_or_else(|| malformed("a function has no code"))?)?;
    if !is_reusable(function) && known.is_none() {
        let witness = Witness::read(&WITNESS.import(py, FUNCTIONS, "witness_of_copy")?.call1((&loaded,))?)?;
        let (value, size_bytes) =
            witness.as_ref().map(|_| (loaded.clone().unbind(), function.code.len())).unzip();
        LOADED.insert(key, Entry { witness: witness.unwrap_or_default(), value }, size_bytes.unwrap_or(0));
    } else if known.is_some_and(|entry| entry.value.is_some()) {
        LOADED.insert(key, Entry { witness: Witness::default(), value: None }, 0);
    }
    Ok(loaded)
}

/// A function's name, code and context.
#[pyfunction]
pub(super) fn dump_function(function: &Bound<'_, PyAny>) -> PyResult<(String, Vec<u8>, Vec<u8>)> {
    let function = encode_function(function)?;
    Ok((function.name.clone(), function.code.to_vec(), function.context.to_vec()))
}

/// The function that [`dump_function`] described, and whether all tasks may share it.
#[pyfunction]
#[pyo3(name = "load_function")]
pub(super) fn load_code<'py>(
    py: Python<'py>,
    name: &str,
    code: &[u8],
    context: &[u8],
) -> PyResult<(Bound<'py, PyAny>, bool)> {
    let function = Function::new(Runtime::Python, name, code.into(), context.into());
    Ok((load_function(py, &function)?, is_reusable(&function)))
}
