//! `whimbrel why`: what a task waits for, or how it ended.

use serde_json::json;
use whimbrel_client::Key;
use whimbrel_protocol::message::{Reply, Request, Selection};

use crate::{error::Error, format::Format, target::Target};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The task's key, as the dashboard and "whimbrel jobs JOB" show it
    key: String,
    #[command(flatten)]
    target: Target,
    #[command(flatten)]
    format: Format,
}

impl Args {
    pub(crate) async fn run(self) -> Result<(), Error> {
        let answer = self.target.with(async |client| {
            // A key that is no text, such as a tuple, is typed as it is shown.
            let keys = vec![Key::Text(self.key.as_str().into()), Key::Literal(self.key.as_str().into())];
            let key = match client.raw().request(Request::Tasks(Selection::Keys(keys.clone()))).await? {
                Reply::Tasks(mut found) if !found.is_empty() => found.swap_remove(0).key,
                _ => keys[0].clone(),
            };
            Ok(client.raw().why(key).await?)
        });
        let why = answer.await?;
        self.format.print(&json!({"key": self.key, "why": why}), |_| why.clone())
    }
}
