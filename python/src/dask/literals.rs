//! The objects in a graph that need pickling. Each is pickled once, however many tasks name it.

use std::sync::Arc;

use pyo3::prelude::*;
use rustc_hash::FxHashMap;
use whimbrel_client::raw::{Core, Hold};
use whimbrel_protocol::{Blob, Digest};

use super::spec::Object;
use crate::codec::{self, CONSTANT_FROM_BYTES};

/// A smaller object that is not callable is cheaper to repeat than to make a program's own.
const SHARE_FROM_BYTES: usize = 512;

const MAX_REMEMBERED: usize = 1 << 16;
const MAX_REMEMBERED_BYTES: usize = 64 << 20;

/// How an object reaches a task.
#[derive(Clone)]
pub(super) enum Literal {
    /// Within its arguments.
    Inline(Arc<[u8]>),
    /// As part of its program, under this number.
    Shared(u32),
    /// As an input.
    Constant(Hold),
}

#[derive(Default)]
pub(super) struct Literals<'py> {
    /// By address. Holding each object keeps its address from being used again.
    seen: FxHashMap<usize, (Object<'py>, Literal)>,
    seen_bytes: usize,
    shared: Vec<Blob>,
    numbers: FxHashMap<Digest, u32>,
}

impl<'py> Literals<'py> {
    /// An object becomes shared on second sight, so that one made for a single task does not give
    /// that task a program of its own.
    pub(super) fn encode(&mut self, core: &Core, object: &Object<'py>) -> PyResult<Literal> {
        let address = object.as_ptr().addr();
        if let Some((_, literal)) = self.seen.get_mut(&address) {
            if matches!(literal, Literal::Inline(bytes) if bytes.len() >= SHARE_FROM_BYTES || object.is_callable())
            {
                let code = codec::encode_shared(object)?;
                let number = *self.numbers.entry(Digest::of(&code)).or_insert_with(|| {
                    self.shared.push(code.into());
                    self.shared.len() as u32 - 1
                });
                *literal = Literal::Shared(number);
            }
            return Ok(literal.clone());
        }

        let bytes = codec::encode_value(object)?.into_vec();
        if self.seen.len() >= MAX_REMEMBERED || self.seen_bytes >= MAX_REMEMBERED_BYTES {
            self.seen.retain(|_, (_, literal)| !matches!(literal, Literal::Inline(_)));
            if self.seen.len() >= MAX_REMEMBERED / 2 {
                self.seen.clear();
            }
            self.seen_bytes = 0;
        }
        let literal = if bytes.len() < CONSTANT_FROM_BYTES {
            self.seen_bytes += bytes.len();
            Literal::Inline(bytes.into())
        } else {
            Literal::Constant(core.constant(bytes.into()))
        };
        self.seen.insert(address, (object.clone(), literal.clone()));
        Ok(literal)
    }

    pub(super) fn code(&self, number: u32) -> Blob {
        self.shared[number as usize].clone()
    }
}
