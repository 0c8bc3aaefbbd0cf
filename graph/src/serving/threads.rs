//! The threads that answer a part's readers. Each takes some megabytes, so they are few however many read.

use std::io;

use parking_lot::Mutex;
use tokio::runtime::{Builder, Handle, Runtime};
use whimbrel_worker::available_slots;

const MOST: u32 = 16;

/// They start with the first reader, and end when this is dropped.
#[derive(Default)]
pub(super) struct Threads(Mutex<Option<Runtime>>);

impl Threads {
    pub(super) fn handle(&self) -> io::Result<Handle> {
        let mut started = self.0.lock();
        let runtime = match &mut *started {
            Some(runtime) => runtime,
            None => started.insert(
                Builder::new_multi_thread()
                    .worker_threads(available_slots().min(MOST) as usize)
                    .thread_name("whimbrel-graph")
                    .enable_time()
                    .build()?,
            ),
        };
        Ok(runtime.handle().clone())
    }
}

impl Drop for Threads {
    fn drop(&mut self) {
        self.0.get_mut().take().into_iter().for_each(Runtime::shutdown_background);
    }
}
