//! Several sites under one coordinator. Agents dial out to it, and it says when each level starts.

pub mod agent;
pub mod coordinator;
mod link;

use serde::{Deserialize, Serialize};

use crate::{
    engine::Site,
    plan::Plan,
    result::{Machine, Part},
};

/// Raised whenever a message changes in a way that an older peer would misread.
const LINK_VERSION: u32 = 1;

#[derive(Serialize, Deserialize)]
struct Hello {
    link_version: u32,
    token: String,
    site: String,
    machine: Machine,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Order {
    Refused(String),
    Open(Box<Plan>, Site),
    Prepare(f64),
    TellTime,
    /// At this many microseconds on the agent's own steady clock.
    Start(u64),
    Stop,
    Finish,
}

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Answer {
    Ready,
    Time(u64),
    /// All of the level so far, without timelines.
    Progress(Vec<Part>),
    Done(Vec<Part>),
    Failed(String),
}
