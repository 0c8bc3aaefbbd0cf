//! Submits a gang: a row for each rank, and one that lists their results.

use std::sync::Arc;

use smallvec::SmallVec;
use whimbrel_protocol::{
    Blob, ClientId, Key,
    message::{Booking, Failure, FailureKind, Function, GPU, MAX_GANG_SIZE, Options, Runtime},
};

use super::{Core, FunctionHandle, Hold, Naming, NewTask};

/// Says what is wrong with a gang of that size and those options, if anything.
pub fn check_gang(size: usize, options: &Options) -> Result<(), String> {
    if !(1..=MAX_GANG_SIZE as usize).contains(&size) {
        return Err(format!("a gang has from 1 to {MAX_GANG_SIZE} ranks, not {size}"));
    }
    if options.booking.slots == 0 {
        return Err("each rank of a gang needs at least one cpu".into());
    }
    match options.booking.resources.iter().find(|(name, amount)| name == GPU && amount.fract() != 0.0) {
        Some((_, amount)) => Err(format!(
            "a rank has its GPUs to itself, so it cannot book GPU={amount}\nhint: book a whole number"
        )),
        None => Ok(()),
    }
}

impl Core {
    /// The hold on the list of the ranks' results. `ranks` are the arguments and inputs of each.
    pub fn submit_gang(
        &self,
        function: &FunctionHandle,
        options: &Options,
        ranks: Vec<(Blob, SmallVec<[Hold; 2]>)>,
    ) -> Hold {
        if let Err(message) = check_gang(ranks.len(), options) {
            return self.failed(
                function.name(),
                Naming::Unique,
                Failure::shared(FailureKind::Refused, message),
            );
        }
        let gang = Some(options.gang.clone().unwrap_or_default());
        let key = format!("{}-{}", function.name(), ClientId::random().0.simple());
        let named = |key: String| Naming::Given(Key::Text(key.into()));
        let rank = |(number, (arguments, inputs))| NewTask {
            naming: named(format!("{key}-rank-{number}")),
            arguments,
            inputs,
            watched: false,
        };
        let ranks = ranks.into_iter().enumerate().map(rank).collect();
        let ranks =
            self.submit_many(function, &Arc::new(Options { gang: gang.clone(), ..options.clone() }), ranks);

        let list = self.define(Function::new(Runtime::List, "gang", Blob::default(), Blob::default()));
        let booking = Booking { slots: 0, ..Booking::default() };
        let options = Arc::new(Options { gang, booking, priority: options.priority, ..Options::default() });
        let task =
            NewTask { naming: named(key), arguments: Blob::default(), inputs: ranks.into(), watched: true };
        self.submit(&list, &options, task)
    }
}
