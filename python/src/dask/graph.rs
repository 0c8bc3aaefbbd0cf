//! Reads the part of a graph that its outputs need, as numbered nodes. A cycle is refused.

use pyo3::{
    exceptions::PyRuntimeError,
    intern,
    prelude::*,
    types::{PyDict, PyInt, PyTuple},
};
use smallvec::SmallVec;
use whimbrel_client::raw::Hold;
use whimbrel_protocol::Key;

use super::{
    order::{Shape, post_order},
    spec::{Kind, Object, Spec},
};
use crate::client::{Future, key::to_key};

pub(super) struct Node<'py> {
    pub(super) key: Object<'py>,
    /// What the cluster calls it: its key, or that of an output that is its alias.
    pub(super) name: Key,
    pub(super) body: Body<'py>,
}

pub(super) enum Body<'py> {
    Task(Object<'py>),
    Data(Object<'py>),
    /// Another name for its one input.
    Alias,
    Future(Bound<'py, Future>),
    /// The client holds it already, so nothing behind it is read. Submitting takes the hold.
    Held(Option<Hold>),
    /// Not in the graph, so the cluster must have it.
    Absent,
}

pub(super) struct Graph<'py> {
    pub(super) nodes: Vec<Node<'py>>,
    pub(super) shape: Shape,
    /// From each key to its node.
    pub(super) numbers: Bound<'py, PyDict>,
    /// The node whose result each node has: itself, unless it is an alias.
    pub(super) sources: Vec<u32>,
    pub(super) is_output: Vec<bool>,
}

impl<'py> Graph<'py> {
    pub(super) fn read(
        spec: &mut Spec<'py>,
        tasks: &Bound<'py, PyDict>,
        outputs: &[Object<'py>],
        held: impl Fn(&Key) -> Option<Hold>,
    ) -> PyResult<Self> {
        let py = tasks.py();
        let mut graph = Self {
            nodes: Vec::new(),
            shape: Shape::default(),
            numbers: PyDict::new(py),
            sources: Vec::new(),
            is_output: Vec::new(),
        };
        graph.shape.outputs = outputs.iter().map(|key| graph.number(key)).collect::<PyResult<_>>()?;
        // Numbering an input appends its node, so this goes on until all that is needed has been read.
        while let Some(node) = graph.nodes.get(graph.shape.inputs.len()) {
            let (number, key) = (graph.shape.inputs.len(), node.key.clone());
            let (body, inputs) = match (tasks.get_item(&key)?, held(&node.name)) {
                (Some(task), _) if task.is_instance_of::<Future>() => (Body::Future(task.cast_into()?), None),
                (_, Some(hold)) => (Body::Held(Some(hold)), None),
                (Some(task), None) => read_task(spec, &key, task, tasks)?,
                (None, None) => (Body::Absent, None),
            };
            let inputs = match inputs {
                Some(keys) => keys.try_iter()?.map(|key| graph.number(&key?)).collect::<PyResult<_>>()?,
                None => SmallVec::new(),
            };
            graph.nodes[number].body = body;
            graph.shape.inputs.push(inputs);
            graph.shape.places.push(place(&key));
            if number.is_multiple_of(4096) {
                py.check_signals()?;
            }
        }
        graph.resolve_aliases()?;
        Ok(graph)
    }

    pub(super) fn key_of(&self, number: u32) -> &Object<'py> {
        &self.nodes[number as usize].key
    }

    fn number(&mut self, key: &Object<'py>) -> PyResult<u32> {
        if let Some(number) = self.numbers.get_item(key)? {
            return number.extract();
        }
        let number = self.nodes.len() as u32;
        self.nodes.push(Node { key: key.clone(), name: to_key(key)?, body: Body::Absent });
        self.numbers.set_item(key, number)?;
        Ok(number)
    }

    /// Leaves an alias to be a task only where an output could not have its key otherwise.
    fn resolve_aliases(&mut self) -> PyResult<()> {
        let sorted = post_order(&self.shape).map_err(|cycle| self.cycle_error(&cycle))?;
        let mut is_output = vec![false; self.nodes.len()];
        self.shape.outputs.iter().for_each(|&output| is_output[output as usize] = true);
        self.sources = (0..self.nodes.len() as u32).collect();
        for number in sorted.into_iter().map(|number| number as usize) {
            let inputs = &mut self.shape.inputs[number];
            inputs.iter_mut().for_each(|input| *input = self.sources[*input as usize]);
            inputs.sort_unstable();
            inputs.dedup();
            if !matches!(self.nodes[number].body, Body::Alias) {
                continue;
            }
            let source = inputs[0] as usize;
            if is_output[number] {
                if is_output[source] || !matches!(self.nodes[source].body, Body::Task(_) | Body::Data(_)) {
                    continue;
                }
                is_output[source] = true;
                self.nodes[source].name = self.nodes[number].name.clone();
            }
            self.sources[number] = source as u32;
            inputs.clear();
        }
        self.shape.outputs.iter_mut().for_each(|output| *output = self.sources[*output as usize]);
        self.is_output = is_output;
        Ok(())
    }

    fn cycle_error(&self, cycle: &[u32]) -> PyErr {
        const SHOWN: usize = 10;
        let name = |number: &u32| format!("{:?}", self.nodes[*number as usize].key);
        let mut names: Vec<_> = cycle.iter().take(SHOWN).map(name).collect();
        if cycle.len() > SHOWN {
            names.push(format!("({} more)", cycle.len() - SHOWN));
        }
        names.push(name(&cycle[0]));
        PyRuntimeError::new_err(format!("Cycle detected in the graph: {}", names.join(" needs ")))
    }
}

/// The body of a node, and the keys of its inputs.
fn read_task<'py>(
    spec: &mut Spec<'py>,
    key: &Object<'py>,
    mut task: Object<'py>,
    tasks: &Bound<'py, PyDict>,
) -> PyResult<(Body<'py>, Option<Object<'py>>)> {
    let py = key.py();
    if matches!(spec.kind(&task)?, Kind::Literal | Kind::Reference) {
        task = spec.convert(key, &task, tasks)?;
    }
    let inputs = task.getattr(intern!(py, "dependencies"))?;
    Ok(match spec.kind(&task)? {
        Kind::Data => (Body::Data(task.getattr(intern!(py, "value"))?), None),
        // This is how Dask writes a future once it has optimised a graph.
        Kind::Alias if inputs.contains(key)? => (Body::Absent, None),
        Kind::Alias => (Body::Alias, Some(inputs)),
        _ => (Body::Task(task), Some(inputs)),
    })
}

/// The first block indices of a key such as `("x", 0, 3)`.
fn place(key: &Object<'_>) -> [u32; 3] {
    let mut place = [0; 3];
    if let Ok(key) = key.cast::<PyTuple>() {
        let indices = key.iter_borrowed().filter(|part| part.is_exact_instance_of::<PyInt>());
        place.iter_mut().zip(indices).for_each(|(slot, index)| *slot = index.extract().unwrap_or(0));
    }
    place
}
