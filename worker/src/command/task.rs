//! A task whose function is a command.

use std::{
    ffi::{OsStr, OsString},
    os::unix::ffi::{OsStrExt, OsStringExt},
    sync::Arc,
};

use rmpv::ValueRef;
use whimbrel_protocol::{
    Command,
    message::{Failure, FailureKind, Function, Stream},
    value::MESSAGE_PACK,
};

use super::Process;
use crate::TaskContext;

/// Runs it with `arguments`, a MessagePack array of its item or of nothing, and returns the result.
pub(crate) fn run(function: &Function, arguments: &[u8]) -> Result<Vec<u8>, Arc<Failure>> {
    let failed = |message: String| Failure::shared(FailureKind::Raised, message);
    let (Some(command), Some(task)) = (Command::of(function), TaskContext::current()) else {
        return Err(failed(format!("this worker cannot read the command {}", function.name)));
    };
    let item =
        item(arguments).map_err(|error| failed(format!("{} cannot be run: {error}", function.name)))?;
    let words: Option<Vec<_>> = command.words.iter().map(|word| fill(word, item.as_deref())).collect();
    let words =
        words.ok_or_else(|| failed(format!("{} has a {{}}, and was given no item", function.name)))?;
    let (program, words) = words.split_first().ok_or_else(|| failed("a command needs a program".into()))?;

    let mut process = Process::new(program);
    process.args(words).captures = command.captures;
    if let Some(directory) = &command.directory {
        process.directory(directory).env("PWD", directory);
    }
    if let Some(item) = &item {
        process.env("WHIMBREL_ITEM", OsStr::from_bytes(item));
    }
    for (name, value) in &command.environment {
        process.env(name, value);
    }
    let ended = process.run(&task).map_err(|error| failed(error.to_string()))?;
    if !ended.success() || ended.stopped {
        let failure = Failure::new(FailureKind::Raised, format!("{} {ended}", function.name));
        return Err(Arc::new(Failure { traceback: ended.stderr_tail, ..failure }));
    }
    // Whoever collects its output then knows which attempt counts, and that none of it is missing.
    task.write_now(Stream::Event, Vec::new());
    let mut result = vec![MESSAGE_PACK];
    rmp::encode::write_bin(&mut result, &ended.captured).map_err(|error| failed(error.to_string()))?;
    Ok(result)
}

fn item(mut arguments: &[u8]) -> Result<Option<Vec<u8>>, &'static str> {
    let Ok(ValueRef::Array(items)) = rmpv::decode::read_value_ref(&mut arguments) else {
        return Err("its arguments are malformed");
    };
    let item = match &items[..] {
        [] => return Ok(None),
        [ValueRef::String(text)] => text.as_bytes().into(),
        [ValueRef::Binary(bytes)] => bytes.to_vec(),
        [ValueRef::Integer(number)] => number.to_string().into_bytes(),
        [ValueRef::F64(number)] => format!("{number:?}").into_bytes(),
        [_] => return Err("an item must be text, bytes, a path or a number"),
        _ => return Err("a command takes one item"),
    };
    if item.contains(&0) { Err("its item holds a NUL byte, which no argument can") } else { Ok(Some(item)) }
}

/// Puts the item in place of each `{}`. `None` if there is one, and no item.
fn fill(word: &OsStr, item: Option<&[u8]>) -> Option<OsString> {
    let (mut rest, mut filled) = (word.as_bytes(), Vec::new());
    while let Some(at) = rest.windows(2).position(|pair| pair == b"{}") {
        filled.extend(&rest[..at]);
        filled.extend(item?);
        rest = &rest[at + 2..];
    }
    filled.extend(rest);
    Some(OsString::from_vec(filled))
}
