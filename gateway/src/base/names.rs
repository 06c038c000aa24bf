//! The names by which layers speak of models and requests.

use std::fmt;

use tidegate_protos::Status;
use tidegate_scheduler::{Wait, Way};

pub type ModelKey = (String, Version);

/// A version as its server spells it: a number for Triton, anything or nothing for others.
/// Versions are ordered by the numbers in them, so 10 is above 9 and v0.10 above v0.9.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Version {
    numbers: Vec<u64>,
    text: String,
}

impl Version {
    pub fn new(text: String) -> Version {
        let numbers = text
            .split(|c: char| !c.is_ascii_digit())
            .filter_map(|digits| digits.parse().ok())
            .collect();
        Version { numbers, text }
    }

    pub fn as_str(&self) -> &str {
        &self.text
    }

    /// Reads a requested version as Triton does: the leading number counts, so "01" is 1.
    pub fn requested(text: &str) -> Result<Option<Version>, Status> {
        const RULE: &str = "version should be an integral value > 0";
        match leading_integer(text) {
            _ if text.is_empty() => Ok(None),
            Some(number @ 0..) => Ok(Some(Version::new(number.to_string()))),
            Some(number) => {
                Err(Status::invalid(format!("invalid model version specified '{number}' , {RULE}")))
            }
            None => Err(Status::invalid(format!(
                "failed to get model version from specified version string '{text}' (details: stol), {RULE}"
            ))),
        }
    }
}

/// The number at the start of `text`, as C reads it.
pub fn leading_integer(text: &str) -> Option<i64> {
    let text = text.trim_ascii_start();
    let sign = usize::from(text.starts_with(['+', '-']));
    text[..sign + text[sign..].bytes().take_while(u8::is_ascii_digit).count()].parse().ok()
}

impl fmt::Display for Version {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.text.fmt(f)
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Transport {
    Grpc,
    Stream,
    Http,
}

impl Transport {
    pub const NAMES: [&str; 3] = ["grpc", "stream", "http"];
}

/// How a request ended.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Fate {
    Ok,
    /// With a server's error.
    Error,
    /// With the gateway's.
    Refused,
    Cancelled,
}

impl Fate {
    pub const NAMES: [&str; 4] = ["ok", "error", "refused", "cancelled"];
}

pub fn wait_name(wait: Wait) -> &'static str {
    match wait {
        Wait::FullWindows => "full_windows",
        Wait::FasterServer => "faster_server",
        Wait::PreferredPool => "preferred_pool",
        Wait::NoServer => "no_server",
        Wait::Deadline => "deadline",
        Wait::SequenceSlot => "sequence_slot",
        Wait::PreviousStep => "previous_step",
        Wait::Retry => "retry",
        Wait::Quarantine => "quarantine",
        Wait::Cap => "cap",
        Wait::GroupCap => "group_cap",
        Wait::Bandwidth => "bandwidth",
        Wait::NewJob => "new_jobs",
        Wait::Share => "share",
        Wait::SpareCapacity => "spare_capacity",
    }
}

pub fn way_name(way: Way) -> &'static str {
    match way {
        Way::Best => "policy",
        Way::Run => "run",
        Way::Fill => "fill",
        Way::Migration => "migration",
        Way::Recheck => "recheck",
        Way::Probation => "probation",
        Way::Trial => "trial",
        Way::Step => "sequence",
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn versions_are_ordered_by_value() {
        for pair in [["9", "10"], ["", "1"], ["v0.9.1", "v0.10.0"]] {
            let [lower, higher] = pair.map(|text| Version::new(text.into()));
            assert!(lower < higher, "{pair:?}");
        }
    }
}
