//! Reading what tasks write, and where they stand.

use whimbrel_protocol::message::{AttemptLog, Frame, LogSubject};

use crate::{Client, Error, Output, TaskFuture};

impl Client {
    /// What this client's tasks write from now on. Take it before submitting them.
    pub fn output(&self) -> Output {
        self.raw().output()
    }

    /// What is kept of the task's output: a log for each attempt that wrote, oldest first.
    pub async fn logs<T>(&self, future: &TaskFuture<T>) -> Result<Vec<AttemptLog>, Error> {
        Ok(self.raw().logs(LogSubject::Task(future.key()), false).await?.attempts)
    }

    /// The frames of a Python task that is running, outermost first. Any other task has none.
    pub async fn call_stack<T>(&self, future: &TaskFuture<T>) -> Result<Vec<Frame>, Error> {
        let stack = self.raw().stacks(Some(vec![future.key()])).await?.pop();
        Ok(stack.map(|(_, _, frames)| frames).unwrap_or_default())
    }
}
