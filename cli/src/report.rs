//! `whimbrel report`: what a scheduler's state directory remembers, as files that need no cluster.

use std::{fs, path::PathBuf};

use serde_json::json;
use whimbrel_scheduler::Report;

use crate::{error::Error, format::Format};

#[derive(Debug, clap::Args)]
pub(crate) struct Args {
    /// The --state-dir of a scheduler, which may still run
    state_dir: PathBuf,
    /// The page to write; the trace goes beside it, ending in .perfetto.json
    #[arg(short, long, value_name = "FILE", default_value = "whimbrel-report.html")]
    output: PathBuf,
    #[command(flatten)]
    format: Format,
}

impl Args {
    pub(crate) async fn run(self) -> Result<(), Error> {
        let report = Report::of_state_directory(&self.state_dir).map_err(|error| match error.hint() {
            Some(hint) => Error::hinted(error, hint),
            None => Error::new(error),
        })?;
        let page = self.output;
        let trace = match page.extension().is_some_and(|extension| extension == "html") {
            true => page.with_extension("perfetto.json"),
            false => page.with_added_extension("perfetto.json"),
        };
        for (path, text) in [(&page, report.html), (&trace, report.perfetto)] {
            fs::write(path, text)
                .map_err(|cause| Error::new(format!("cannot write {}: {cause}", path.display())))?;
        }
        let (page, trace) = (page.display().to_string(), trace.display().to_string());
        self.format.print(&json!({ "html": page, "perfetto": trace }), |_| {
            format!("Wrote {page} for a browser, and {trace} for Perfetto.")
        })
    }
}
