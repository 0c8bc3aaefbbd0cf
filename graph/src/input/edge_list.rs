//! Edges as text, one to a line. What could be read in two ways is refused, with its line.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, Read},
    path::Path,
};

use encoding_rs_io::DecodeReaderBytesBuilder;
use flate2::bufread::MultiGzDecoder;

use crate::Error;

const SOURCE_NAMES: [&str; 3] = ["src", "source", "from"];
const DESTINATION_NAMES: [&str; 5] = ["dst", "dest", "destination", "target", "to"];
const GZIP_MAGIC: [u8; 2] = [0x1f, 0x8b];
/// Above this, a number with a point or an exponent may have lost digits.
const EXACT_FLOATS: f64 = (1_u64 << 53) as f64;

/// Reads sources and destinations, separated by tabs, semicolons, commas or spaces. The file may be gzipped.
///
/// Blank lines, comments after `#`, `%` or `//`, a title and one header line are skipped. `columns` are
/// those of the source and the destination, counted from 0. Without it they are those that the
/// header names so, or else the only two.
pub fn read_edge_list(
    path: impl AsRef<Path>,
    columns: Option<[usize; 2]>,
) -> Result<(Vec<i64>, Vec<i64>), Error> {
    let path = path.as_ref();
    let file = open(path).map_err(Error::file(path))?;
    let mut text = BufReader::new(DecodeReaderBytesBuilder::new().strip_bom(true).build(file));
    let mut edges = Edges { asked: columns, ..Edges::default() };
    let (mut bytes, mut number) = (Vec::new(), 0);
    while text.read_until(b'\n', &mut bytes).map_err(Error::file(path))? > 0 {
        for line in String::from_utf8_lossy(&bytes).trim_end_matches(['\r', '\n']).split('\r') {
            number += 1;
            edges.read(line).map_err(|(cause, hint)| {
                Error::input(format!("line {number} of {}: {cause}", path.display()), hint)
            })?;
        }
        bytes.clear();
    }
    if edges.src.is_empty() {
        return Err(Error::input(format!("{} has no edges", path.display()), TWO_IDS));
    }
    Ok((edges.src, edges.dst))
}

fn open(path: &Path) -> io::Result<Box<dyn Read>> {
    let mut file = BufReader::new(File::open(path)?);
    let is_gzip = file.fill_buf()?.starts_with(&GZIP_MAGIC);
    Ok(if is_gzip { Box::new(MultiGzDecoder::new(file)) } else { Box::new(file) })
}

const TWO_IDS: &str = "give two integer ids on each line, and begin a title or a comment with #";

type Refusal = (String, &'static str);

#[derive(Default)]
struct Edges {
    asked: Option<[usize; 2]>,
    /// The columns to read and how many there are, as the first line has settled them.
    table: Option<([usize; 2], usize)>,
    src: Vec<i64>,
    dst: Vec<i64>,
}

impl Edges {
    fn read(&mut self, line: &str) -> Result<(), Refusal> {
        let mut fields = fields(without_remarks(line));
        // A title, or the `sep=,` that spreadsheets write.
        let is_title = self.table.is_none()
            && matches!(fields[..], [title] if !title.contains(char::is_numeric) && !is_failed_cell(title));
        if fields.is_empty() || is_title {
            return Ok(());
        }
        // Two columns may be indented, or lined up with any number of tabs.
        let may_be_two = self.table.is_none_or(|(_, width)| width == 2) && self.asked.is_none();
        if may_be_two && line.contains('\t') && fields.iter().filter(|field| !field.is_empty()).count() == 2 {
            fields.retain(|field| !field.is_empty());
        }
        let Some((columns, width)) = self.table else {
            // A table that pandas wrote begins with an empty name, and its other names may be numbers.
            let is_header = (fields[0].is_empty() && fields.len() > 2)
                || fields.iter().all(|field| field.parse::<f64>().is_err() && !is_failed_cell(field));
            let named = if is_header { named_columns(&fields) } else { None };
            let columns = self.asked.or(named).or((fields.len() == 2).then_some([0, 1])).ok_or_else(|| {
                let hint = match fields.len() > 2 {
                    true => "choose those of the source and the destination, as with --columns 1,2; begin a title with #",
                    false => TWO_IDS,
                };
                (wrong_width(line, fields.len()), hint)
            })?;
            self.table = Some((columns, fields.len()));
            return if is_header { Ok(()) } else { self.read(line) };
        };
        if width == 2 && fields.len() > 2 && self.asked.is_none() {
            return Err((wrong_width(line, fields.len()), TWO_IDS));
        }
        let [src, dst] = columns.map(|column| match fields.get(column) {
            None => Err((format!("{} has no column {}", excerpt(line), column + 1), TWO_IDS)),
            Some(field) => id(field).ok_or_else(|| (format!("{} is no node id", excerpt(field)), TWO_IDS)),
        });
        self.src.push(src?);
        self.dst.push(dst?);
        Ok(())
    }
}

/// Without a comment, or the dictionary of attributes that NetworkX writes after an edge.
fn without_remarks(line: &str) -> &str {
    let start = line.trim_start().trim_start_matches('"');
    if (start.starts_with(['#', '%']) && !is_failed_cell(start)) || start.starts_with("//") {
        return "";
    }
    let data = line.split_once(" #").or(line.split_once("\t#")).map_or(line, |(data, _)| data);
    match data.split_once('{') {
        Some((edge, rest)) if rest.trim_end().ends_with('}') && !edge.trim().is_empty() => edge,
        _ => data,
    }
}

/// A spreadsheet writes `#N/A` or `#REF!` for an id that it could not work out. Skipping that would lose an edge.
fn is_failed_cell(line: &str) -> bool {
    const FAILURES: [&str; 9] =
        ["#N/A", "#REF!", "#VALUE!", "#DIV/0!", "#NAME?", "#NUM!", "#NULL!", "#SPILL!", "#ERROR!"];
    FAILURES.iter().any(|failure| line.starts_with(failure))
}

/// Without the empty fields that spreadsheets leave at the end of a line.
fn fields(line: &str) -> Vec<&str> {
    let mut fields: Vec<_> = match [';', ','].into_iter().find(|&mark| line.contains(mark)) {
        _ if line.trim().contains('\t') && !line.contains(",\t") => line.split('\t').collect(),
        Some(mark) => split_outside_quotes(line, mark),
        None => line.split_whitespace().collect(),
    };
    fields.iter_mut().for_each(|field| *field = field.trim().trim_matches('"').trim());
    while fields.pop_if(|field| field.is_empty()).is_some() {}
    fields
}

fn split_outside_quotes(line: &str, mark: char) -> Vec<&str> {
    let mut is_quoted = false;
    let ends_field = |letter: char| {
        is_quoted ^= letter == '"';
        letter == mark && !is_quoted
    };
    line.split(ends_field).collect()
}

fn named_columns(header: &[&str]) -> Option<[usize; 2]> {
    let find = |names: &[&str]| {
        header.iter().position(|name| {
            let letters = name.to_lowercase().replace(|letter: char| !letter.is_alphanumeric(), "");
            names.contains(&letters.trim_end_matches("id").trim_end_matches("node"))
        })
    };
    Some([find(&SOURCE_NAMES)?, find(&DESTINATION_NAMES)?])
}

/// NumPy and pandas often write whole numbers as `3.0` or `3.000e+00`.
fn id(field: &str) -> Option<i64> {
    field.parse().ok().or_else(|| {
        let number: f64 = field.parse().ok()?;
        // `1.000` may be a thousand, and `1.23457E+11` is how a spreadsheet rounds a long id.
        let (digits, exponent) = field.split_once(['e', 'E']).unwrap_or((field, ""));
        let decimals = digits.split_once('.').map_or(0, |(_, decimals)| decimals.len());
        let is_sure = exponent.parse::<i32>().map_or(decimals != 3, |exponent| exponent <= decimals as i32);
        (is_sure && number.fract() == 0.0 && number.abs() < EXACT_FLOATS).then_some(number as i64)
    })
}

fn wrong_width(line: &str, columns: usize) -> String {
    format!("{} has {columns} column{}, not 2", excerpt(line), if columns == 1 { "" } else { "s" })
}

fn excerpt(text: &str) -> String {
    format!("{:?}", text.chars().take(60).collect::<String>())
}
