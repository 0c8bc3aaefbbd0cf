//! A small process that ends a worker's commands once the worker is gone, however that went.
//!
//! It sleeps on a pipe that only the worker holds. Then it kills the process groups in a table that
//! the worker kept, and all that inherited a marker in its environment. So a command costs it
//! nothing, and needs no code of ours between fork and exec.

use std::{
    fs::File,
    io,
    os::unix::{fs::FileExt, process::CommandExt},
    process::{Child, Command, Stdio},
    sync::Arc,
    thread,
};

use parking_lot::Mutex;
use rustix::fs::{MemfdFlags, memfd_create};
use whimbrel_protocol::WorkerId;

/// The table comes as standard output, and the marker as `$1`.
const SCRIPT: &str = r#"trap '' HUP INT TERM
read -r _
while read -r group; do [ -z "$group" ] || kill -9 "-$group"; done <&1
round=0
while [ $((round += 1)) -le 100 ] && strays=$(grep -ls "$1=" /proc/[0-9]*/environ || :) && [ -n "$strays" ]; do
    for stray in $strays; do stray=${stray#/proc/}; kill -9 "${stray%/environ}"; done
done"#;
const ROW_BYTES: usize = 11;

/// It starts its process for the first command.
pub(crate) struct Keeper {
    marker: String,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    process: Option<(Child, Arc<File>)>,
    free_rows: Vec<u64>,
    rows: u64,
    commands: u64,
    dismissed: bool,
}

/// One command's row of the table.
pub(super) struct Watch<'a> {
    keeper: &'a Keeper,
    table: Arc<File>,
    row: u64,
    /// The value of the marker, which tells this command's processes from the others'.
    pub(super) serial: String,
}

impl Keeper {
    pub(crate) fn new() -> Self {
        Self {
            marker: format!("WHIMBREL_COMMAND_{}", WorkerId::random().0.simple()),
            state: Mutex::default(),
        }
    }

    /// The name of the variable that every command is to have.
    pub(super) fn marker(&self) -> &str {
        &self.marker
    }

    pub(super) fn watch(&self) -> io::Result<Watch<'_>> {
        let state = &mut *self.state.lock();
        if state.dismissed {
            return Err(io::Error::other("the worker is closing"));
        }
        let (_, table) = match &mut state.process {
            Some(process) => process,
            none => none.insert(self.start()?),
        };
        let table = table.clone();
        let row = match state.free_rows.pop() {
            Some(row) => row,
            None => {
                write_row(&table, state.rows, "")?;
                state.rows += 1;
                state.rows - 1
            }
        };
        state.commands += 1;
        Ok(Watch { keeper: self, table, row, serial: format!("{}.", state.commands) })
    }

    fn start(&self) -> io::Result<(Child, Arc<File>)> {
        let table = File::from(memfd_create("whimbrel-commands", MemfdFlags::CLOEXEC)?);
        let mut command = Command::new("/bin/sh");
        command.args(["-c", SCRIPT, "whimbrel-keeper", &self.marker]).current_dir("/").process_group(0);
        command.stdin(Stdio::piped()).stdout(table.try_clone()?).stderr(Stdio::null());
        let unable = |error: io::Error| match error.kind() {
            io::ErrorKind::NotFound => io::Error::other("a worker needs /bin/sh to watch over its commands"),
            _ => error,
        };
        Ok((command.spawn().map_err(unable)?, Arc::new(table)))
    }

    /// Has it kill all that is left of the commands, and end.
    pub(crate) fn dismiss(&self) {
        let mut state = self.state.lock();
        state.dismissed = true;
        if let Some((mut child, _)) = state.process.take() {
            drop(child.stdin.take());
            let _ = thread::Builder::new().name("whimbrel-keeper".into()).spawn(move || child.wait());
        }
    }
}

fn write_row(table: &File, row: u64, group: &str) -> io::Result<()> {
    table.write_all_at(format!("{group:>0$}\n", ROW_BYTES - 1).as_bytes(), row * ROW_BYTES as u64)
}

impl Watch<'_> {
    pub(super) fn set_group(&self, group: u32) {
        // The row exists, so this needs no room. The marker covers the time before it.
        let _ = write_row(&self.table, self.row, &group.to_string());
    }
}

/// To be dropped before the group's leader is reaped, when its number can go to another.
impl Drop for Watch<'_> {
    fn drop(&mut self) {
        let _ = write_row(&self.table, self.row, "");
        self.keeper.state.lock().free_rows.push(self.row);
    }
}
