//! A request's parameters, paging, and refusals.

use axum::{extract::Query, http::StatusCode};
use serde::Deserialize;
use serde_json::json;
use whimbrel_protocol::message::TaskStatus;

use super::{Answer, unix_time};
use crate::history::Window;

const DEFAULT_LIMIT: usize = 100;
pub(super) const MAX_LIMIT: usize = 10_000;
const DEFAULT_BARS: usize = 2000;
pub(super) const MAX_BARS: usize = 20_000;
const LANES: usize = 256;

#[derive(Debug)]
pub(crate) struct Refusal(pub StatusCode, pub String);

impl Refusal {
    pub(crate) fn bad(cause: impl Into<String>) -> Self {
        Self(StatusCode::BAD_REQUEST, cause.into())
    }

    pub(crate) fn unknown(cause: impl Into<String>) -> Self {
        Self(StatusCode::NOT_FOUND, cause.into())
    }

    pub(crate) fn conflict(cause: impl Into<String>) -> Self {
        Self(StatusCode::CONFLICT, cause.into())
    }

    pub(crate) fn unavailable(cause: impl Into<String>) -> Self {
        Self(StatusCode::SERVICE_UNAVAILABLE, cause.into())
    }
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub(crate) struct Params {
    pub token: Option<String>,
    pub offset: usize,
    pub limit: Option<usize>,
    pub key: Option<String>,
    pub name: Option<String>,
    pub state: Option<TaskStatus>,
    pub function: Option<String>,
    pub worker: Option<String>,
    pub job: Option<String>,
    pub search: Option<String>,
    pub seconds: Option<f64>,
    pub since: Option<f64>,
    pub until: Option<f64>,
    pub bars: Option<usize>,
}

fn microseconds(name: &str, seconds: Option<f64>) -> Result<Option<u64>, Refusal> {
    match seconds {
        Some(seconds) if !(seconds >= 0.0 && seconds.is_finite()) => {
            Err(Refusal::bad(format!("{name} is {seconds}, and must be a number of seconds, 0 or more")))
        }
        _ => Ok(seconds.map(super::stream::microseconds)),
    }
}

fn at_most(name: &str, given: usize, most: usize) -> Result<usize, Refusal> {
    if given <= most {
        Ok(given)
    } else {
        Err(Refusal::bad(format!("{name} is {given}, and may be at most {most}")))
    }
}

impl Params {
    pub(crate) fn parse(query: &str) -> Result<Self, Refusal> {
        let uri =
            format!("/?{query}").parse().map_err(|error| Refusal::bad(format!("bad query: {error}")))?;
        Query::try_from_uri(&uri).map(|Query(params)| params).map_err(|error| Refusal::bad(error.body_text()))
    }

    pub(super) fn key(&self) -> Result<&str, Refusal> {
        self.key.as_deref().ok_or_else(|| Refusal::bad("the parameter key is missing"))
    }

    pub(super) fn name(&self) -> Result<&str, Refusal> {
        self.name.as_deref().ok_or_else(|| Refusal::bad("the parameter name is missing"))
    }

    pub(super) fn limit(&self) -> Result<usize, Refusal> {
        at_most("limit", self.limit.unwrap_or(DEFAULT_LIMIT), MAX_LIMIT)
    }

    pub(super) fn window(&self) -> Result<Window, Refusal> {
        let (mut since_us, mut until_us) =
            (microseconds("since", self.since)?, microseconds("until", self.until)?);
        if let Some(length_us) = microseconds("seconds", self.seconds)? {
            if since_us.is_some() {
                return Err(Refusal::bad("give seconds or since, not both"));
            }
            since_us = Some(until_us.get_or_insert(unix_time().as_micros() as u64).saturating_sub(length_us));
        }
        let most_bars = at_most("bars", self.bars.unwrap_or(DEFAULT_BARS), MAX_BARS)?;
        Ok(Window { since_us, until_us, worker: self.worker.clone(), most_bars, most_lanes: LANES })
    }

    /// Only the rows of the page are made.
    pub(super) fn page(&self, name: &str, rows: impl ExactSizeIterator<Item = impl Row>) -> Answer {
        let (total, offset, limit) = (rows.len(), self.offset, self.limit()?);
        let rows: Vec<_> = rows.skip(offset).take(limit).map(Row::render).collect();
        Ok(
            json!({ "total": total, "offset": offset, "more": offset.saturating_add(limit) < total, name: rows }),
        )
    }
}

/// What becomes JSON only if it is shown.
pub(super) trait Row {
    fn render(self) -> serde_json::Value;
}

impl Row for serde_json::Value {
    fn render(self) -> Self {
        self
    }
}

impl<F: FnOnce() -> serde_json::Value> Row for F {
    fn render(self) -> serde_json::Value {
        self()
    }
}
