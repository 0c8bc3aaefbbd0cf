//! Bars of the task stream, and folding many short ones into few.

use std::sync::Arc;

use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::machine::observe::{TaskLabel, WorkerLabel};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum BarState {
    Running,
    Finished,
    Failed,
    Stopped,
}

/// One attempt, or `count` neighbours in a lane. Then `task` stands only for its function.
#[derive(Clone, Debug)]
pub struct Bar {
    pub task: TaskLabel,
    pub worker: Arc<WorkerLabel>,
    pub lane: u32,
    pub start_us: u64,
    pub end_us: u64,
    pub busy_us: u64,
    pub size_bytes: u64,
    pub count: u32,
    pub failed: u32,
    pub state: BarState,
    pub error: Option<Arc<String>>,
}

impl Bar {
    pub fn span_us(&self) -> u64 {
        self.end_us.saturating_sub(self.start_us)
    }
}

/// The bar of a lane that short attempts may still join.
#[derive(Clone, Copy)]
struct Open {
    position: usize,
    /// By how much its function's time exceeds that of the others in it.
    lead_us: u64,
}

/// At most about `limit` bars. Short ones that start in the same cell of a grid become one, and the
/// cell doubles whenever there are too many. The grid is fixed in time, so a picture that is drawn
/// again a second later does not flicker.
pub(super) struct Fold {
    pub bars: Vec<Bar>,
    pub cell_us: u64,
    limit: usize,
    /// The cell grows no further. The oldest bars are dropped instead.
    widest_us: u64,
    rows: FxHashMap<String, usize>,
    open: Vec<Vec<Option<Open>>>,
    /// Attempts come in runs from one worker.
    last_row: Option<(Arc<WorkerLabel>, usize)>,
}

impl Fold {
    pub(super) fn new(limit: usize, widest_us: u64) -> Self {
        let (bars, rows, open) = Default::default();
        Self { bars, cell_us: 0, limit, widest_us, rows, open, last_row: None }
    }

    /// Bars of one lane must come in order.
    pub(super) fn add(&mut self, bar: &Bar) {
        self.place(bar);
        while self.bars.len() > self.limit {
            let mut bars = std::mem::take(&mut self.bars);
            if self.cell_us < self.widest_us {
                self.cell_us = (2 * self.cell_us).max(16);
            } else {
                bars.drain(..bars.len().div_ceil(2));
            }
            (self.rows, self.open, self.last_row) = Default::default();
            bars.iter().for_each(|bar| self.place(bar));
        }
    }

    fn place(&mut self, bar: &Bar) {
        let (row, lane) = (self.row(&bar.worker), bar.lane as usize);
        let lanes = &mut self.open[row];
        lanes.resize(lanes.len().max(lane + 1), None);
        let short = bar.span_us() < self.cell_us;
        if short
            && let Some(Open { position, lead_us }) = &mut lanes[lane]
            && let into = &mut self.bars[*position]
            && (into.start_us ^ bar.start_us) < self.cell_us
        {
            if Arc::ptr_eq(&into.task.function, &bar.task.function) || into.task.function == bar.task.function
            {
                *lead_us += bar.busy_us;
            } else {
                if bar.busy_us > *lead_us {
                    into.task = bar.task.clone();
                }
                *lead_us = lead_us.abs_diff(bar.busy_us);
            }
            into.end_us = into.end_us.max(bar.end_us);
            into.busy_us = into.busy_us.saturating_add(bar.busy_us);
            into.count = into.count.saturating_add(bar.count);
            into.failed = into.failed.saturating_add(bar.failed);
            into.state = if into.failed > 0 { BarState::Failed } else { BarState::Finished };
            return;
        }
        lanes[lane] = short.then_some(Open { position: self.bars.len(), lead_us: bar.busy_us });
        self.bars.push(bar.clone());
    }

    fn row(&mut self, worker: &Arc<WorkerLabel>) -> usize {
        if let Some((last, row)) = &self.last_row
            && Arc::ptr_eq(last, worker)
        {
            return *row;
        }
        let row = self.rows.get(&worker.name).copied().unwrap_or_else(|| {
            self.rows.insert(worker.name.clone(), self.open.len());
            self.open.push(Vec::new());
            self.open.len() - 1
        });
        self.last_row = Some((worker.clone(), row));
        row
    }
}
