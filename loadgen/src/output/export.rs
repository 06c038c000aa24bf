//! `--profile-export-file`: every request's times, written as it ends so that memory stays flat.

use std::{
    fmt,
    io::{self, Write},
    path::Path,
    time::{Instant, SystemTime, UNIX_EPOCH},
};

use anyhow::Context;
use parking_lot::Mutex;
use serde_json::json;

use super::file::Draft;
use crate::{
    client::{Answer, Failure},
    result::Label,
};

pub struct Export {
    /// The same moment on both clocks. Times are taken on the one that cannot jump.
    origin: (Instant, u64),
    state: Mutex<Option<State>>,
}

struct State {
    draft: Draft,
    failure: Option<io::Error>,
    has_levels: bool,
    /// In a level: whether it has any request yet.
    has_requests: Option<bool>,
}

/// What only the making of a request knows.
#[derive(Default)]
pub struct Exported {
    pub sequence_id: Option<u64>,
}

impl State {
    fn put(&mut self, text: fmt::Arguments) {
        if self.failure.is_none() {
            self.failure = self.draft.writer.write_fmt(text).err();
        }
    }
}

impl Export {
    pub fn create(path: &Path) -> anyhow::Result<Export> {
        let mut state = State {
            draft: Draft::create(path)?,
            failure: None,
            has_levels: false,
            has_requests: None,
        };
        let version = env!("CARGO_PKG_VERSION");
        state.put(format_args!(r#"{{"format_version":1,"version":"{version}","service_kind":"triton","endpoint":"","experiments":["#));
        let origin =
            (Instant::now(), SystemTime::now().duration_since(UNIX_EPOCH)?.as_nanos() as u64);
        Ok(Export { origin, state: Some(state).into() })
    }

    fn nanos(&self, at: Instant) -> u64 {
        self.origin.1 + (at - self.origin.0).as_nanos() as u64
    }

    pub fn begin_level(&self, load: Label) {
        let Some(state) = &mut *self.state.lock() else { return };
        let experiment = match load {
            Label::Concurrency(count) | Label::Jobs(count) => {
                json!({ "mode": load.unit(), "value": count })
            }
            Label::Rate(rate) => json!({ "mode": "request_rate", "value": rate }),
            Label::Scale(scale) => json!({ "mode": "scale", "value": scale }),
        };
        let comma = if std::mem::replace(&mut state.has_levels, true) { "," } else { "" };
        state.put(format_args!(r#"{comma}{{"experiment":{experiment},"requests":["#));
        state.has_requests = Some(false);
    }

    pub fn add(
        &self,
        workload: &str,
        due: Instant,
        ended: Instant,
        result: Result<&Answer, &Failure>,
        known: Exported,
    ) {
        let mut request = json!({ "timestamp": self.nanos(due), "end_timestamp": self.nanos(ended), "workload": workload });
        request["response_timestamps"] = match result {
            Ok(answer) if answer.response_times.is_empty() => json!([self.nanos(answer.received)]),
            Ok(answer) => answer.response_times.iter().map(|&at| self.nanos(at)).collect(),
            Err(failure) => {
                request["error"] = failure.cause.as_str().into();
                json!([])
            }
        };
        if let Some(id) = known.sequence_id {
            request["sequence_id"] = id.into();
        }
        let Some(state) = &mut *self.state.lock() else { return };
        if let Some(has_requests) = &mut state.has_requests {
            let comma = if std::mem::replace(has_requests, true) { "," } else { "" };
            state.put(format_args!("{comma}\n{request}"));
        }
    }

    pub fn end_level(&self, measured: [Instant; 2]) {
        let Some(state) = &mut *self.state.lock() else { return };
        state.has_requests = None;
        state.put(format_args!(
            r#"],"window_boundaries":{:?}}}"#,
            measured.map(|at| self.nanos(at))
        ));
    }

    /// An earlier file stays if nothing was measured.
    pub fn finish(&self) -> anyhow::Result<()> {
        let Some(mut state) = self.state.lock().take().filter(|state| state.has_levels) else {
            return Ok(());
        };
        let open_level =
            if state.has_requests.is_some() { r#"],"window_boundaries":[]}"# } else { "" };
        state.put(format_args!("{open_level}]}}\n"));
        state.failure.map_or(Ok(()), Err).context("cannot write the profile export")?;
        state.draft.finish()
    }
}
