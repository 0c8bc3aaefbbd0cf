//! Tells apart the nodes of Dask's task specification, with `whimbrel._dask.spec` naming its classes.

use pyo3::{intern, prelude::*, types::PyType};
use rustc_hash::FxHashMap;

pub(super) type Object<'py> = Bound<'py, PyAny>;

/// In the order of `whimbrel._dask.spec.Kind`.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Kind {
    Literal,
    Reference,
    Alias,
    Data,
    Task,
    /// A node that only its own `__call__` can evaluate.
    Opaque,
}

pub(super) struct Spec<'py> {
    module: Bound<'py, PyModule>,
    /// By address. Holding each class keeps its address from being used again.
    kinds: FxHashMap<usize, (Bound<'py, PyType>, Kind)>,
    pub(super) execute_subgraph: Object<'py>,
    pub(super) identity_cast: Object<'py>,
    pub(super) to_container: Object<'py>,
    pub(super) dict_constructor: Object<'py>,
}

impl<'py> Spec<'py> {
    pub(super) fn new(py: Python<'py>) -> PyResult<Self> {
        let module = py.import("whimbrel._dask.spec")?;
        Ok(Self {
            kinds: FxHashMap::default(),
            execute_subgraph: module.getattr("execute_subgraph")?,
            identity_cast: module.getattr("identity_cast")?,
            to_container: module.getattr("to_container")?,
            dict_constructor: module.getattr("dict_constructor")?,
            module,
        })
    }

    pub(super) fn kind(&mut self, object: &Object<'py>) -> PyResult<Kind> {
        let address = object.get_type_ptr().addr();
        if let Some((_, kind)) = self.kinds.get(&address) {
            return Ok(*kind);
        }
        let kinds = [Kind::Literal, Kind::Reference, Kind::Alias, Kind::Data, Kind::Task, Kind::Opaque];
        let kind = kinds[self.module.call_method1("kind_of", (object.get_type(),))?.extract::<usize>()?];
        self.kinds.insert(address, (object.get_type(), kind));
        Ok(kind)
    }

    /// The node that an entry in the older form, of tuples and plain keys, stands for.
    pub(super) fn convert(
        &self,
        key: &Object<'py>,
        task: &Object<'py>,
        graph: &Object<'py>,
    ) -> PyResult<Object<'py>> {
        self.module.call_method1(intern!(key.py(), "convert"), (key, task, graph))
    }
}
