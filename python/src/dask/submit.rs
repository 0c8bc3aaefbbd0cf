//! Streams a graph to the scheduler. The client holds an inner task only until its last consumer is sent.

use std::{sync::Arc, time::Duration};

use pyo3::{
    exceptions::{PyException, PyKeyError},
    prelude::*,
    types::{PyDict, PyString, PyTuple},
};
use rustc_hash::FxHashMap;
use whimbrel_client::raw::{Core, FunctionHandle, Hold, Naming, NewTask};
use whimbrel_protocol::{
    Blob, Key,
    message::{self, Failure, FailureKind, Function, Runtime},
};

use super::{
    compile::{Compiled, Compiler, Input},
    graph::{Body, Graph},
    order::order,
    program::{Action, Program, Step},
    spec::{Object, Spec},
};
use crate::{
    client::{Connection, Future, Options},
    codec, runtime,
};

/// Rows are handed over in chunks that start small and double, so that workers start early and the
/// link is not woken for each row.
const FIRST_CHUNK_ROWS: usize = 64;
const MAX_CHUNK_ROWS: usize = 1024;
const MAX_CHUNK_BYTES: usize = 1 << 20;

const MAX_PROGRAMS: usize = 4096;

/// If the scheduler is away for longer, a key that it lacks fails its consumers instead.
const ABSENT_KEYS_TIMEOUT: Duration = Duration::from_secs(5);

/// Submits what `outputs` need, and returns their futures. `options` is for all tasks, or else it is
/// called with each key and whether that is an output.
#[pyfunction]
pub(super) fn submit_graph<'py>(
    connection: &Connection,
    tasks: &Bound<'py, PyDict>,
    outputs: Vec<Object<'py>>,
    options: &Object<'py>,
) -> PyResult<Vec<Bound<'py, Future>>> {
    let (py, core) = (tasks.py(), connection.raw());
    connection.ready(py)?;
    let mut spec = Spec::new(py)?;
    let mut graph = Graph::read(&mut spec, tasks, &outputs, |key| core.lookup(key))?;
    let mut stream = Stream::open(py, connection, &mut graph)?;
    let mut maker = RowMaker { core, compiler: Compiler::new(core, spec), programs: FxHashMap::default() };

    let (mut rows, mut chunk_rows, mut chunk_bytes) = (Vec::new(), FIRST_CHUNK_ROWS, 0);
    for number in order(&mut graph.shape) {
        if stream.holds[number as usize].is_some() {
            continue;
        }
        let node = &graph.nodes[number as usize];
        let options = match options.cast::<Options>() {
            Ok(options) => options.get().0.clone(),
            Err(_) => options
                .call1((graph.key_of(number), graph.is_output[number as usize]))?
                .cast::<Options>()?
                .get()
                .0
                .clone(),
        };
        let call = match maker.make(&graph, number) {
            Ok(call) => Ok(call),
            // Ctrl-C is the caller's, and never a task's failure.
            Err(error) if !error.is_instance_of::<PyException>(py) => return Err(error),
            Err(error) => Err(Arc::new(codec::encode_exception(py, &error))),
        };
        chunk_bytes += call.as_ref().map_or(0, |(_, compiled)| compiled.arguments.len());
        rows.push(Row { number, key: node.name.clone(), options, call });
        if rows.len() >= chunk_rows || chunk_bytes >= MAX_CHUNK_BYTES {
            stream.send(py, &graph, &mut rows)?;
            (chunk_rows, chunk_bytes) = (MAX_CHUNK_ROWS.min(2 * chunk_rows), 0);
        }
    }
    stream.send(py, &graph, &mut rows)?;

    let holds: Vec<_> = graph.shape.outputs.iter().map(|&output| held(&stream.holds, output)).collect();
    core.watch(&holds);
    let future = |((hold, key), &output): ((Hold, Object<'py>), &u32)| {
        let key = match &graph.nodes[output as usize].body {
            Body::Future(future) => future.getattr("key")?,
            _ => key,
        };
        connection.future(py, hold, Some(key))
    };
    holds.into_iter().zip(outputs).zip(&graph.shape.outputs).map(future).collect()
}

/// The keys in the order in which [`submit_graph`] would send them.
#[pyfunction]
pub(super) fn order_graph<'py>(
    tasks: &Bound<'py, PyDict>,
    outputs: Vec<Object<'py>>,
) -> PyResult<Vec<Object<'py>>> {
    let mut graph = Graph::read(&mut Spec::new(tasks.py())?, tasks, &outputs, |_| None)?;
    Ok(order(&mut graph.shape).into_iter().map(|number| graph.key_of(number).clone()).collect())
}

struct Row {
    number: u32,
    key: Key,
    options: Arc<message::Options>,
    call: Result<(FunctionHandle, Compiled), Arc<Failure>>,
}

struct RowMaker<'a, 'py> {
    core: &'a Core,
    compiler: Compiler<'a, 'py>,
    programs: FxHashMap<(String, Vec<Step>), FunctionHandle>,
}

impl<'py> RowMaker<'_, 'py> {
    fn make(&mut self, graph: &Graph<'py>, number: u32) -> PyResult<(FunctionHandle, Compiled)> {
        let key = graph.key_of(number);
        let mut compiled = match &graph.nodes[number as usize].body {
            Body::Task(task) => self.compiler.compile(graph, number, task)?,
            Body::Data(value) => {
                let function =
                    Function::new(Runtime::Constant, prefix(key), Blob::default(), Blob::default());
                let (steps, inputs) = Default::default();
                let arguments = codec::encode_value(value)?.into_vec();
                return Ok((self.core.define(function), Compiled { steps, arguments, inputs }));
            }
            _ => Compiled::alias(graph.shape.inputs[number as usize][0]),
        };
        let identity = (prefix(key), std::mem::take(&mut compiled.steps));
        if let Some(function) = self.programs.get(&identity) {
            return Ok((function.clone(), compiled));
        }
        let program = Bound::new(key.py(), self.program(identity.1.clone()))?;
        let function = self.core.define(codec::encode_stateless(&program, &identity.0)?);
        if self.programs.len() == MAX_PROGRAMS {
            self.programs.clear();
        }
        self.programs.insert(identity, function.clone());
        Ok((function, compiled))
    }

    fn program(&self, mut steps: Vec<Step>) -> Program {
        let (mut shared, mut numbers) = (Vec::new(), FxHashMap::default());
        for (_, number) in steps.iter_mut().filter(|step| step.0 == Action::Shared) {
            *number = *numbers.entry(*number).or_insert_with(|| {
                shared.push(self.compiler.literals.code(*number));
                shared.len() as u32 - 1
            });
        }
        Program::new(steps, shared)
    }
}

/// The words that a layer's keys start with. Durations are measured for each function, and so for each layer.
fn prefix(key: &Object<'_>) -> String {
    let name = key.cast::<PyTuple>().ok().and_then(|key| key.get_item(0).ok()).unwrap_or_else(|| key.clone());
    let name = name.cast::<PyString>().ok().and_then(|name| name.to_str().ok()).unwrap_or_default();
    let is_token = |word: &str| word.len() >= 8 && word.bytes().all(|byte| byte.is_ascii_hexdigit());
    let mut words = name.split('-').take_while(|word| !is_token(word));
    let first = words.next().unwrap_or_default();
    let rest = words.take_while(|word| word.starts_with(|first: char| !first.is_ascii_digit()));
    let len = rest.fold(first.len(), |len, word| len + 1 + word.len());
    match name[..len].trim_end_matches(|last: char| last.is_ascii_digit() || matches!(last, '_' | '-')) {
        "" => "task".to_owned(),
        prefix => prefix.to_owned(),
    }
}

struct Stream<'a> {
    connection: &'a Connection,
    holds: Vec<Option<Hold>>,
    /// How many consumers of each node are not sent yet. An output has one more, which never is.
    waiting: Vec<u32>,
}

impl<'a> Stream<'a> {
    /// Takes holds on all that the cluster is to have already, and refuses the graph if it has not.
    fn open(py: Python<'_>, connection: &'a Connection, graph: &mut Graph<'_>) -> PyResult<Self> {
        let core = connection.raw();
        let mut holds = Vec::with_capacity(graph.nodes.len());
        let mut attached = Vec::new();
        for node in &mut graph.nodes {
            holds.push(match &mut node.body {
                Body::Future(future) => Some(Future::hold_through(future, Some(connection))?),
                Body::Held(hold) => hold.take(),
                Body::Absent => {
                    attached.push(holds.len() as u32);
                    Some(core.attach(node.name.clone()))
                }
                _ => None,
            });
        }
        if !attached.is_empty() {
            runtime::block_on_for(py, Some(ABSENT_KEYS_TIMEOUT), core.sync())?;
        }
        let is_unknown = |hold: Hold| {
            hold.failure().is_some_and(|failure| {
                failure.kind == FailureKind::UnknownKey
                    && failure.origin.as_ref().is_none_or(|origin| *origin == hold.key())
            })
        };
        if let Some(number) = attached.into_iter().find(|&number| is_unknown(held(&holds, number))) {
            return Err(missing_key(graph, number));
        }
        let mut waiting = vec![0; holds.len()];
        graph
            .shape
            .inputs
            .iter()
            .flatten()
            .chain(&graph.shape.outputs)
            .for_each(|&node| waiting[node as usize] += 1);
        Ok(Self { connection, holds, waiting })
    }

    fn send(&mut self, py: Python<'_>, graph: &Graph<'_>, rows: &mut Vec<Row>) -> PyResult<()> {
        self.connection.ready(py)?;
        let (core, shape, holds, waiting) =
            (self.connection.raw(), &graph.shape, &mut self.holds, &mut self.waiting);
        py.detach(|| {
            // Released together, so that the rows stay one run.
            let mut unneeded = Vec::new();
            for Row { number, key, options, call } in rows.drain(..) {
                let naming = Naming::Given(key);
                holds[number as usize] = Some(match call {
                    Ok((function, Compiled { arguments, inputs, .. })) => {
                        let inputs = inputs.into_iter().map(|input| match input {
                            Input::Node(node) => held(holds, node),
                            Input::Constant(hold) => hold,
                        });
                        let (arguments, inputs) = (arguments.into(), inputs.collect());
                        core.submit(
                            &function,
                            &options,
                            NewTask { naming, arguments, inputs, watched: false },
                        )
                    }
                    Err(failure) => core.failed("task", naming, failure),
                });
                for input in shape.inputs[number as usize].iter().map(|&input| input as usize) {
                    waiting[input] -= 1;
                    if waiting[input] == 0 {
                        unneeded.push(holds[input].take());
                    }
                }
            }
        });
        py.check_signals()
    }
}

fn held(holds: &[Option<Hold>], node: u32) -> Hold {
    holds[node as usize].clone().expect("a node is held from when it is sent until its consumers are")
}

fn missing_key(graph: &Graph<'_>, number: u32) -> PyErr {
    let consumer = graph.shape.inputs.iter().position(|inputs| inputs.contains(&number));
    let needed_by = consumer.map(|consumer| format!(", which {:?} needs,", graph.key_of(consumer as u32)));
    PyKeyError::new_err(format!(
        "{:?}{} is neither in the graph nor held by the cluster. If it is the key of a future, that \
         was cancelled or released, or belongs to another cluster.",
        graph.key_of(number),
        needed_by.unwrap_or_default(),
    ))
}
