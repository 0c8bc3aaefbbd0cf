//! What subcommands print: tables for people, or JSON for programs.

use std::io::{self, Write};

use comfy_table::{Table, presets};
use serde::Serialize;

use crate::error::Error;

#[derive(Clone, Copy, Debug, clap::Args)]
#[group(skip)]
pub(crate) struct Format {
    /// Print JSON, for programs
    #[arg(long)]
    pub(crate) json: bool,
}

impl Format {
    /// Prints the value as one line of JSON, or else the text that is made of it.
    pub(crate) fn print<T: Serialize>(self, value: &T, text: impl FnOnce(&T) -> String) -> Result<(), Error> {
        let printed = match self.json {
            true => serde_json::to_string(value).map_err(Error::new)?,
            false => harmless(&text(value)),
        };
        Ok(writeln!(io::stdout(), "{printed}")?)
    }
}

/// Aligned columns under a header, with no borders, and one line to a row.
pub(crate) fn table<const N: usize>(
    header: [&str; N],
    rows: impl IntoIterator<Item = [String; N]>,
) -> String {
    let mut table = Table::new();
    table.load_style(presets::NOTHING).set_header(header);
    table.add_rows(rows.into_iter().map(|row| row.map(|cell| harmless(&cell.replace(['\n', '\t'], " ")))));
    table.column_iter_mut().for_each(|column| _ = column.set_padding((0, 2)));
    table.trim_fmt()
}

/// Spells out control characters, so that a task's name or error cannot steer the terminal.
fn harmless(text: &str) -> String {
    let mut shown = String::with_capacity(text.len());
    for letter in text.chars() {
        match letter.is_control() && !matches!(letter, '\n' | '\t') {
            true => shown.extend(letter.escape_default()),
            false => shown.push(letter),
        }
    }
    shown
}
