//! Tells which workers a launcher serves, so that an executor on threads can find its worker's plan.

use std::{collections::HashSet, sync::Arc};

use parking_lot::Mutex;
use whimbrel_worker::executor::{Executor, Host, Launcher, Setup};

pub(super) struct Tracked {
    launcher: Arc<dyn Launcher>,
    workers: Mutex<HashSet<String>>,
}

impl Tracked {
    pub(super) fn new(launcher: Arc<dyn Launcher>) -> Self {
        Self { launcher, workers: Mutex::default() }
    }

    /// Whether it has launched an executor for the worker of this id.
    pub(super) fn serves(&self, worker: &str) -> bool {
        self.workers.lock().contains(worker)
    }
}

impl Launcher for Tracked {
    fn launch(&self, setup: &Setup, host: Host) -> Box<dyn Executor> {
        self.workers.lock().insert(setup.worker.to_string());
        self.launcher.launch(setup, host)
    }

    fn can_kill(&self) -> bool {
        self.launcher.can_kill()
    }
}
