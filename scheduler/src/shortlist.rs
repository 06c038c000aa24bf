//! The few lanes of a large pool that placement looks at first, so that a decision need not
//! compare hundreds of servers while the pool is nearly idle or nearly full.

use std::hash::BuildHasher;

use foldhash::quality::FixedState;

use crate::{ServerId, lane::Lane, model::Model, placement::LOOKAHEAD, queue::LONG_LINE};

/// Pools up to this size are looked at whole.
const SMALL_POOL: usize = 32;
/// A sample would miss a few fast lanes among many slow ones, so these are always on the list.
const FASTEST: usize = 8;
/// The rest is a sample of the open lanes, which moves on with each dispatch.
const OPEN: usize = 16;
/// What a request may lose by this, beside the fastest idle lane. Forecasts err by more.
const SLACK_SHARE: f64 = 0.1;
const SLACK_SECONDS: f64 = 0.001;

/// The servers that would be quickest with a request of `size`, if they were idle.
pub fn fastest(lanes: &[Lane], size: f64) -> Vec<ServerId> {
    if lanes.len() <= SMALL_POOL {
        return Vec::new();
    }
    let in_use = lanes.iter().filter(|lane| lane.available && !lane.ejected);
    let mut times: Vec<_> = in_use.map(|lane| (lane.alone().seconds(size), lane.server)).collect();
    if times.len() > FASTEST {
        times.select_nth_unstable_by(FASTEST, |a, b| a.0.total_cmp(&b.0));
    }
    times.into_iter().take(FASTEST).map(|(_, server)| server).collect()
}

/// Positions in `model.lanes`, or `None` for a small pool.
pub fn of(model: &Model) -> Option<impl Iterator<Item = usize>> {
    let stride = model.open.len().div_ceil(OPEN).max(1);
    // Hashed, so that what is done on every nth dispatch does not always meet the same lanes.
    let offset = FixedState::default().hash_one(model.dispatches) as usize % stride;
    let open = model.open.iter().skip(offset).step_by(stride);
    let servers = model.fastest_servers.iter().chain(open);
    (model.lanes.len() > SMALL_POOL).then(|| servers.filter_map(|&server| model.position(server)))
}

pub fn has_all_open(model: &Model) -> bool {
    model.open.len() <= OPEN
}

/// Seconds to a reply that no other lane could improve on by much.
pub fn good_enough(model: &Model, size: f64) -> f64 {
    let lanes = model.fastest_servers.iter().filter_map(|&server| model.position(server));
    let least = lanes.map(|lane| model.lanes[lane].alone().seconds(size)).reduce(f64::min);
    least.map_or(0.0, |least| least * (1.0 + SLACK_SHARE) + SLACK_SECONDS)
}

/// The open lanes that no waiting request wanted, when they were last offered.
#[derive(Clone, Copy, Debug, Default)]
pub struct Declined {
    count: usize,
    newest: Option<ServerId>,
    dispatches: usize,
}

impl Declined {
    pub fn all_open(model: &Model) -> Declined {
        Declined {
            count: model.open.len(),
            newest: model.open.last().copied(),
            dispatches: model.dispatches,
        }
    }

    /// Whether a large pool has just these open, and they have seen the front of its long line.
    pub fn still_holds(self, model: &Model) -> bool {
        model.lanes.len() > SMALL_POOL
            && (self.count, self.newest) == (model.open.len(), model.open.last().copied())
            && model.dispatches - self.dispatches < LOOKAHEAD
            && model.waiting() > LONG_LINE
    }
}
