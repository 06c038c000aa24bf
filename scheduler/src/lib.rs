//! Every decision of the gateway: which request runs where and when, and what follows a failure.
//!
//! There is no I/O, clock or async runtime here, so a simulation runs the very code that serves.
//! Start at [`Scheduler`]. Not a stable API.

mod average;
mod lane;
mod meter;
mod model;
mod placement;
mod plan;
mod queue;
pub mod replicas;
mod scheduler;
mod shortlist;
mod speed;
mod tenant;
mod time;
mod traffic;
mod types;
mod window;

pub use scheduler::Scheduler;
pub use time::Time;
pub use types::*;
