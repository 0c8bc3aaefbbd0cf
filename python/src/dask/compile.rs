//! Splits a Dask task into the steps that its layer shares and the arguments that are its own.
//!
//! Nested and fused tasks are walked with a stack of work, since a fused chain may be very long.

use pyo3::{
    exceptions::{PyKeyError, PyRuntimeError},
    intern,
    prelude::*,
    types::{PyDict, PyList, PyTuple},
};
use rustc_hash::FxHashMap;
use smallvec::SmallVec;
use whimbrel_client::raw::{Core, Hold};

use super::{
    graph::Graph,
    literals::{Literal, Literals},
    program::{Action, Step},
    spec::{Kind, Object, Spec},
};
use crate::codec::write::{Escape, Writer};

/// Larger plain data goes through [`Literals`], in case other tasks name it too.
const PLAIN_LIMIT_BYTES: usize = 512;

/// A task's input: a node of the graph, or a constant that was found among its arguments.
pub(super) enum Input {
    Node(u32),
    Constant(Hold),
}

pub(super) struct Compiled {
    /// `Shared` steps have the numbers that [`Literals`] gave.
    pub(super) steps: Vec<Step>,
    pub(super) arguments: Vec<u8>,
    pub(super) inputs: SmallVec<[Input; 2]>,
}

impl Compiled {
    /// The task whose result is that of `node`.
    pub(super) fn alias(node: u32) -> Self {
        let mut writer = Writer::new();
        writer.array(1);
        writer.input(0);
        let inputs = SmallVec::from_iter([Input::Node(node)]);
        Self { steps: vec![(Action::Argument, 0)], arguments: writer.finish(), inputs }
    }
}

/// Where keys are looked up: in the graph (`None`), or within a fused task.
type ScopeId = Option<usize>;

enum Work<'py> {
    Evaluate(Object<'py>, ScopeId),
    Lookup(Object<'py>, ScopeId),
    Literal(Object<'py>),
    Emit(Step),
}

struct Scope<'py> {
    tasks: Bound<'py, PyDict>,
    /// From a key to its local.
    names: Bound<'py, PyDict>,
}

/// A key within a fused task. It is evaluated where it is first used, so that the steps do not depend
/// on the order of Dask's sets.
enum Local<'py> {
    Unused(Object<'py>, ScopeId),
    Started,
    Stored,
}

pub(super) struct Compiler<'a, 'py> {
    core: &'a Core,
    spec: Spec<'py>,
    pub(super) literals: Literals<'py>,
    draft: Draft<'py>,
}

#[derive(Default)]
struct Draft<'py> {
    work: Vec<Work<'py>>,
    scopes: Vec<Scope<'py>>,
    locals: Vec<Local<'py>>,
    steps: Vec<Step>,
    arguments: Writer,
    argument_count: u32,
    inputs: SmallVec<[Input; 2]>,
    argument_of_node: FxHashMap<u32, u32>,
}

impl<'a, 'py> Compiler<'a, 'py> {
    pub(super) fn new(core: &'a Core, spec: Spec<'py>) -> Self {
        Self { core, spec, literals: Literals::default(), draft: Draft::default() }
    }

    pub(super) fn compile(
        &mut self,
        graph: &Graph<'py>,
        number: u32,
        task: &Object<'py>,
    ) -> PyResult<Compiled> {
        let mut declared = graph.shape.inputs[number as usize].clone();
        declared.sort_unstable();
        self.draft = Draft { steps: Vec::with_capacity(32), ..Draft::default() };
        self.draft.work.push(Work::Evaluate(task.clone(), None));
        while let Some(work) = self.draft.work.pop() {
            match work {
                Work::Evaluate(object, scope) => self.evaluate(object, scope)?,
                Work::Lookup(key, None) => self.input(graph, &declared, &key)?,
                Work::Lookup(key, Some(scope)) => self.local(&key, scope)?,
                Work::Literal(object) => self.literal(&object)?,
                Work::Emit(step) => {
                    if let (Action::Store, local) = step {
                        self.draft.locals[local as usize] = Local::Stored;
                    }
                    self.draft.steps.push(step);
                }
            }
        }
        let Draft { mut steps, locals, arguments, argument_count, inputs, .. } =
            std::mem::take(&mut self.draft);
        free_locals_early(&mut steps, locals.len());
        let mut writer = Writer::new();
        writer.array(argument_count as usize);
        writer.append(&arguments.finish());
        Ok(Compiled { steps, arguments: writer.finish(), inputs })
    }

    fn evaluate(&mut self, object: Object<'py>, scope: ScopeId) -> PyResult<()> {
        let py = object.py();
        let start = self.draft.work.len();
        match self.spec.kind(&object)? {
            Kind::Literal => self.literal(&object)?,
            Kind::Data => self.literal(&object.getattr(intern!(py, "value"))?)?,
            Kind::Reference => self.draft.work.push(Work::Lookup(object.getattr(intern!(py, "key"))?, scope)),
            Kind::Alias => self.draft.work.push(Work::Lookup(object.getattr(intern!(py, "target"))?, scope)),
            Kind::Task => self.task(&object, scope)?,
            Kind::Opaque => {
                let keys = object.getattr(intern!(py, "dependencies"))?;
                let work = &mut self.draft.work;
                work.push(Work::Literal(object));
                for key in keys.try_iter()? {
                    let key = key?;
                    work.extend([Work::Literal(key.clone()), Work::Lookup(key, scope)]);
                }
                work.extend([(Action::Dict, 2 * keys.len()? as u32), (Action::Call, 1)].map(Work::Emit));
            }
        }
        // It was listed in the order in which it is to be done.
        self.draft.work[start..].reverse();
        Ok(())
    }

    fn task(&mut self, task: &Object<'py>, scope: ScopeId) -> PyResult<()> {
        let py = task.py();
        let function = task.getattr(intern!(py, "func"))?;
        let args = task.getattr(intern!(py, "args"))?.cast_into::<PyTuple>()?;
        let kwargs = task.getattr(intern!(py, "kwargs"))?.cast_into::<PyDict>()?;
        if function.is(&self.spec.execute_subgraph) && kwargs.is_empty() && self.fused(&args, scope)? {
            return Ok(());
        }
        let container = self.container(&function, &kwargs);
        let (work, count) = (&mut self.draft.work, args.len() as u32);
        if container.is_none() {
            work.push(Work::Literal(function));
        }
        work.extend(args.iter().map(|arg| Work::Evaluate(arg, scope)));
        if let Some(container) = container {
            work.push(Work::Emit((container, count)));
        } else if kwargs.is_empty() {
            work.push(Work::Emit((Action::Call, count)));
        } else {
            work.extend(
                kwargs.iter().flat_map(|(name, value)| [Work::Literal(name), Work::Evaluate(value, scope)]),
            );
            work.extend(
                [(Action::Dict, 2 * kwargs.len() as u32), (Action::CallWithKeywords, count)].map(Work::Emit),
            );
        }
        Ok(())
    }

    /// The one step that does all that this call would, if it only builds a container.
    fn container(&self, function: &Object<'py>, kwargs: &Bound<'py, PyDict>) -> Option<Action> {
        let py = function.py();
        if kwargs.len() != 1
            || !(function.is(&self.spec.to_container) || function.is(&self.spec.identity_cast))
        {
            return None;
        }
        match kwargs.iter().next()? {
            (_, class) if class.is(py.get_type::<PyList>()) => Some(Action::List),
            (_, class) if class.is(py.get_type::<PyTuple>()) => Some(Action::Tuple),
            (_, class) => class.is(&self.spec.dict_constructor).then_some(Action::Dict),
        }
    }

    /// Opens a fused task: its inner tasks, its output's key, its inputs' keys, then its inputs. If it
    /// has another form this returns false, and Dask's own function runs it.
    fn fused(&mut self, args: &Bound<'py, PyTuple>, scope: ScopeId) -> PyResult<bool> {
        let mut args = args.iter();
        let (Some(tasks), Some(output), Some(keys)) = (args.next(), args.next(), args.next()) else {
            return Ok(false);
        };
        let (Ok(tasks), Ok(keys)) = (tasks.cast_into_exact::<PyDict>(), keys.cast_into_exact::<PyTuple>())
        else {
            return Ok(false);
        };
        let (names, draft) = (PyDict::new(tasks.py()), &mut self.draft);
        for (key, input) in keys.iter().zip(args) {
            names.set_item(key, draft.locals.len())?;
            draft.locals.push(Local::Unused(input, scope));
        }
        draft.work.push(Work::Lookup(output, Some(draft.scopes.len())));
        draft.scopes.push(Scope { tasks, names });
        Ok(true)
    }

    fn local(&mut self, key: &Object<'py>, scope: usize) -> PyResult<()> {
        let Draft { scopes, locals, work, steps, .. } = &mut self.draft;
        let Scope { tasks, names } = &scopes[scope];
        let number = if let Some(number) = names.get_item(key)? {
            number.extract()?
        } else {
            locals.push(Local::Unused(tasks.get_item(key)?.ok_or_else(|| missing(key))?, Some(scope)));
            names.set_item(key, locals.len() - 1)?;
            locals.len() - 1
        };
        match std::mem::replace(&mut locals[number], Local::Started) {
            Local::Unused(task, scope) => {
                work.extend([Work::Emit((Action::Store, number as u32)), Work::Evaluate(task, scope)]);
            }
            Local::Started => {
                return Err(PyRuntimeError::new_err(format!(
                    "Cycle detected in the graph: {key:?} needs itself"
                )));
            }
            Local::Stored => {
                locals[number] = Local::Stored;
                steps.push((Action::Load, number as u32));
            }
        }
        Ok(())
    }

    fn input(&mut self, graph: &Graph<'py>, declared: &[u32], key: &Object<'py>) -> PyResult<()> {
        let number: usize = graph.numbers.get_item(key)?.ok_or_else(|| missing(key))?.extract()?;
        let (node, draft) = (graph.sources[number], &mut self.draft);
        if declared.binary_search(&node).is_err() {
            return Err(missing(key));
        }
        if let Some(&argument) = draft.argument_of_node.get(&node) {
            draft.steps.push((Action::Argument, argument));
        } else {
            draft.argument_of_node.insert(node, draft.argument_count);
            draft.input(Input::Node(node));
        }
        Ok(())
    }

    fn literal(&mut self, object: &Object<'py>) -> PyResult<()> {
        let draft = &mut self.draft;
        if draft.arguments.plain(object, PLAIN_LIMIT_BYTES) {
            draft.argument_written();
            return Ok(());
        }
        match self.literals.encode(self.core, object)? {
            Literal::Shared(number) => draft.steps.push((Action::Shared, number)),
            Literal::Constant(hold) => draft.input(Input::Constant(hold)),
            Literal::Inline(bytes) => {
                draft.arguments.escape(Escape::Value);
                draft.arguments.binary(&bytes);
                draft.argument_written();
            }
        }
        Ok(())
    }
}

impl Draft<'_> {
    fn input(&mut self, input: Input) {
        self.arguments.input(self.inputs.len());
        self.inputs.push(input);
        self.argument_written();
    }

    fn argument_written(&mut self) {
        self.steps.push((Action::Argument, self.argument_count));
        self.argument_count += 1;
    }
}

fn missing(key: &Object<'_>) -> PyErr {
    PyKeyError::new_err(format!("{key:?} is used by a task that does not have it among its inputs"))
}

/// Makes the last load of each local take it, drops the stores that nothing loads, and numbers the
/// rest by their order alone.
fn free_locals_early(steps: &mut Vec<Step>, local_count: usize) {
    let mut numbers = vec![None; local_count];
    let mut unused_numbers = 0..;
    steps.reverse();
    steps.retain_mut(|(action, local)| {
        if !matches!(action, Action::Load | Action::Store) {
            return true;
        }
        let number = &mut numbers[*local as usize];
        if *action == Action::Load && number.is_none() {
            (*action, *number) = (Action::Take, unused_numbers.next());
        }
        number.map(|number| *local = number).is_some()
    });
    steps.reverse();
}
