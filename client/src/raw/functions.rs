//! The functions that the scheduler knows by a short name, so that each crosses the link once.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use whimbrel_protocol::{
    Digest, FunctionId,
    message::{Failure, Function, Op},
};

use super::{
    hold::Origin,
    outbox::Outbox,
    shared::Shared,
    submit::{MAX_PAYLOAD_BYTES, too_large},
};

/// Functions without a handle stay defined until this many more, or this many more bytes, are.
const SPARE_FUNCTIONS: usize = 1024;
const SPARE_BYTES: usize = 64 << 20;

/// A function that stays defined at least as long as its handle lives.
#[derive(Clone)]
pub struct FunctionHandle(pub(super) Arc<Defined>);

pub(super) struct Defined {
    pub(super) id: Result<FunctionId, Arc<Failure>>,
    pub(super) function: Arc<Function>,
    pub(super) origin: Arc<Origin>,
}

impl FunctionHandle {
    pub fn name(&self) -> &str {
        &self.0.function.name
    }

    pub fn digest(&self) -> Digest {
        self.0.function.digest
    }
}

#[derive(Default)]
pub(super) struct Functions {
    defined: FxHashMap<Digest, FunctionHandle>,
    next_id: u32,
    added: usize,
    added_bytes: usize,
}

impl Functions {
    /// Undefines the functions that nobody uses, once enough have been added to pay for the walk.
    fn sweep(&mut self, outbox: &mut Outbox) -> Vec<FunctionHandle> {
        if self.added < SPARE_FUNCTIONS.max(self.defined.len() / 2) && self.added_bytes < SPARE_BYTES {
            return Vec::new();
        }
        (self.added, self.added_bytes) = (0, 0);
        let unused = self.defined.extract_if(|_, handle| Arc::strong_count(&handle.0) == 1);
        let unused: Vec<_> = unused.map(|(_, handle)| handle).collect();
        for id in unused.iter().filter_map(|handle| handle.0.id.as_ref().ok()) {
            outbox.push(Op::Undefine(*id), 0);
        }
        unused
    }
}

impl Shared {
    pub(super) fn define(self: &Arc<Self>, function: Arc<Function>) -> FunctionHandle {
        let bytes = function.name.len() + function.code.len() + function.context.len();
        // The same code with another context has the same keys, but is loaded differently.
        let entry = function.digest.then(Digest::of(&function.context));
        let handle = |id| {
            let origin = Arc::new(Origin { shared: self.clone(), name: function.name.as_str().into() });
            FunctionHandle(Arc::new(Defined { id, function: function.clone(), origin }))
        };
        if bytes > MAX_PAYLOAD_BYTES {
            return handle(Err(too_large("the function", &function.name, bytes)));
        }
        let mut guard = match self.open() {
            Ok(guard) => guard,
            Err(refusal) => return handle(Err(refusal)),
        };
        let state = &mut *guard;
        if let Some(known) = state.functions.defined.get(&entry) {
            return known.clone();
        }
        let unused = state.functions.sweep(&mut state.outbox);
        let functions = &mut state.functions;
        let id = FunctionId(functions.next_id);
        functions.next_id = functions.next_id.wrapping_add(1);
        functions.added += 1;
        functions.added_bytes += bytes;
        let handle = handle(Ok(id));
        functions.defined.insert(entry, handle.clone());
        // It leaves with the first row that uses it.
        state.outbox.push(Op::Define { id, function }, bytes);
        drop(guard);
        drop(unused);
        handle
    }
}
