//! Reads what routing needs from an inference request, and skips its tensors.

mod cursor;
mod json;
mod protobuf;
#[cfg(test)]
mod tests;

use std::{fmt, ops::Range};

pub use json::scan_json;
pub use protobuf::scan_protobuf;

/// A parameter of the wrong type reads as absent. The server then refuses it in its own words.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RequestHead {
    /// Empty in JSON, where the path names the model and version.
    pub model: String,
    pub version: String,
    pub id: String,
    /// The first dimension of the first input: the batch size, if the model has one.
    pub rows: Option<u64>,
    /// The elements of all inputs together.
    pub elements: u64,
    pub sequence_id: Option<SequenceId>,
    /// Where the value of `sequence_id` stands, in JSON.
    pub sequence_id_at: Option<Range<usize>>,
    pub sequence_start: bool,
    pub sequence_end: bool,
    /// 1 is the most urgent; 0 means the model's default.
    pub priority: u64,
    /// Microseconds that the request may wait in a queue; 0 means no limit.
    pub timeout: u64,
    /// Where the digits of `timeout` stand, in JSON.
    pub timeout_at: Option<Range<usize>>,
    pub uses_shared_memory: bool,
}

/// The number 7 and the text "7" are different sequences.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum SequenceId {
    Number(u64),
    Text(String),
}

impl SequenceId {
    /// Zero and the empty text mean no sequence.
    fn if_set(self) -> Option<Self> {
        match &self {
            SequenceId::Number(0) => None,
            SequenceId::Text(text) if text.is_empty() => None,
            _ => Some(self),
        }
    }
}

impl fmt::Display for SequenceId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            SequenceId::Number(number) => number.fmt(f),
            SequenceId::Text(text) => text.fmt(f),
        }
    }
}

/// The longest name, id or sequence id that is read.
pub const MAX_TEXT: usize = 16 * 1024;

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ScanError {
    #[error("{what} at byte {at}")]
    Malformed { what: &'static str, at: usize },
    #[error("a name or id is longer than the limit of {MAX_TEXT} bytes")]
    TextTooLong,
    #[error("the request nests deeper than the limit of {0} levels")]
    TooDeep(usize),
}

/// Folds one input's dimensions into the head.
struct Shape {
    first: Option<u64>,
    elements: u64,
}

impl Shape {
    const SCALAR: Shape = Shape { first: None, elements: 1 };

    fn push(&mut self, dim: u64) {
        self.first.get_or_insert(dim);
        self.elements = self.elements.saturating_mul(dim);
    }

    fn add_to(self, head: &mut RequestHead) {
        head.rows = head.rows.or(self.first);
        head.elements = head.elements.saturating_add(self.elements);
    }
}
