//! Sizes one connection's HTTP/2 windows.
//!
//! A client may fill whatever window it was given, so the connection starts at the protocol's
//! 64 KiB and grows with its traffic, on credit from the budget. A call that waits for memory
//! keeps its unread bytes in that window. So that it cannot stall its neighbours, stream windows
//! then narrow, and the connection's is extended by enough for each.

use std::{
    sync::Arc,
    task::{Context, Waker},
    time::Duration,
};

use parking_lot::Mutex;
use tokio::time::Instant;

use crate::{
    base::memory::{Account, Lease, Outgoing, Share},
    front::api::Io,
};

const BASE: usize = 65_535;
/// Enough for 10 Gbit/s over a 50 ms path.
const MAX_CREDIT: usize = 64 << 20;
pub const WIDE_STREAM: u32 = 16 << 20;
const NARROW_STREAM: u32 = 32 << 10;
/// The window follows the bytes of one epoch, times `GROWTH`. A sender that the window limits
/// delivers all of it in a burst, so it reaches the maximum in three round trips.
const EPOCH: Duration = Duration::from_millis(100);
const GROWTH: usize = 8;
/// Between messages the window follows the previous epoch, if that began within `STEADY_GAP`.
const STEADY_GROWTH: usize = 4;
const STEADY_GAP: Duration = Duration::from_secs(1);

pub struct Flow(Mutex<State>);

struct State {
    credit: Lease,
    extension: usize,
    /// The extension that was outstanding when the pause began, which paused calls may hold too.
    extension_floor: usize,
    readers: usize,
    paused: usize,
    /// The last time that a reader is known to have been paused.
    paused_at: Option<Instant>,
    /// Readers that are being read and have memory waiting for their bytes.
    funded: usize,
    /// When the current epoch began, and its bytes so far.
    epoch: (Instant, usize),
    previous_epoch: usize,
    /// The connection's and the streams' windows, as last set.
    applied: (usize, u32),
    connection: Option<Waker>,
}

/// What one call's reader is doing.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Activity {
    Closed,
    Open,
    Funded,
    /// Waiting for memory.
    Paused,
    /// A stream with enough messages in progress. Its neighbours' memory is not in question.
    Resting,
}

impl Flow {
    pub fn new(account: &Arc<Account>) -> Arc<Flow> {
        let (extension, extension_floor, readers, paused, paused_at, funded, connection) =
            Default::default();
        let (credit, epoch, applied) =
            (account.for_credit(), (Instant::now(), 0), (BASE, WIDE_STREAM));
        Arc::new(Flow(Mutex::new(State {
            credit,
            extension,
            extension_floor,
            readers,
            paused,
            paused_at,
            funded,
            epoch,
            previous_epoch: 0,
            applied,
            connection,
        })))
    }

    /// The connection's credit counts toward the tenant that used it last.
    pub fn charge_to(&self, share: &Option<Arc<Share>>) {
        self.0.lock().credit.charge_to(share);
    }

    pub fn change(&self, from: Activity, to: Activity) {
        let state = &mut *self.0.lock();
        if state.paused == 0 {
            state.extension_floor = state.extension;
        } else {
            state.paused_at = Some(Instant::now());
        }
        let recount = |count: &mut usize, counts: fn(Activity) -> bool| {
            *count = *count + usize::from(counts(to)) - usize::from(counts(from))
        };
        recount(&mut state.readers, |activity| activity != Activity::Closed);
        recount(&mut state.paused, |activity| {
            matches!(activity, Activity::Paused | Activity::Resting)
        });
        recount(&mut state.funded, |activity| {
            matches!(activity, Activity::Funded | Activity::Resting)
        });
        if state.paused > 0 && state.funded > 0 {
            state.extension = state
                .extension
                .max(state.extension_floor + (state.readers + 1) * NARROW_STREAM as usize);
        }
        state.wake_if_changed();
    }

    /// `bytes` were read of a message of which `remaining` are still to come.
    pub fn received(&self, bytes: usize, remaining: usize) {
        let state = &mut *self.0.lock();
        let age = state.epoch.0.elapsed();
        if age > EPOCH {
            state.previous_epoch = if age < STEADY_GAP { state.epoch.1 } else { 0 };
            state.epoch = (Instant::now(), 0);
        }
        state.epoch.1 += bytes;
        if state.paused > 0 {
            return;
        }
        // A window cannot be taken back. It shrinks by not renewing what has been used.
        let mut unrenewed = bytes;
        let shrink = state.extension.min(unrenewed);
        (state.extension, unrenewed) = (state.extension - shrink, unrenewed - shrink);

        let held = state.credit.bytes();
        let window_for = |bytes: usize| bytes.saturating_sub(BASE).min(MAX_CREDIT);
        // Credit for one message is used up by it. Only steady traffic earns credit that outlasts
        // its messages, since a connection that falls silent keeps what it has.
        let steady = window_for(STEADY_GROWTH * state.previous_epoch);
        let steady = if steady > 0 { steady.min(state.credit.standing_allowance()) } else { 0 };
        let wanted = window_for(GROWTH * state.epoch.1).max(held).min(remaining).max(steady);
        if wanted < held {
            state.credit.shrink((held - wanted).min(unrenewed));
        } else if wanted > held + held / 2 {
            state.credit.try_grow(wanted - held);
        }
        state.wake_if_changed();
    }

    /// Sets the connection's windows. Returns false if that must be tried again after a poll.
    pub fn apply(
        &self,
        connection: &mut h2::server::Connection<impl Io, Outgoing>,
        cx: &Context,
    ) -> bool {
        let mut state = self.0.lock();
        if !state.connection.as_ref().is_some_and(|waker| waker.will_wake(cx.waker())) {
            state.connection = Some(cx.waker().clone());
        }
        let (window, stream_window) = state.wanted();
        if stream_window != state.applied.1 {
            // Streams must narrow before the extension is granted. While earlier settings await
            // their acknowledgement this fails, and is tried again when that comes.
            if connection.set_initial_window_size(stream_window).is_err() {
                return false;
            }
            state.applied.1 = stream_window;
        }
        if std::mem::replace(&mut state.applied.0, window) != window {
            connection.set_target_window_size(window.min(i32::MAX as usize) as u32);
        }
        true
    }

    pub fn was_throttled_within(&self, span: Duration) -> bool {
        let state = self.0.lock();
        state.paused > 0 || state.paused_at.is_some_and(|at| at.elapsed() < span)
    }
}

impl State {
    fn wanted(&self) -> (usize, u32) {
        (
            BASE + self.credit.bytes() + self.extension,
            if self.paused > 0 { NARROW_STREAM } else { WIDE_STREAM },
        )
    }

    fn wake_if_changed(&self) {
        if self.wanted() != self.applied {
            self.connection.iter().for_each(Waker::wake_by_ref);
        }
    }
}
