//! Whether Triton has work, and whether it answers.

use std::{sync::Arc, time::Duration};

use tokio::{sync::watch, time::Instant};

#[derive(Clone)]
pub struct Activity(Arc<watch::Sender<State>>);

struct State {
    open: usize,
    /// Those of `open` that have had no reply yet.
    unanswered: usize,
    /// The last reply, or the first request after a pause.
    moved_at: Instant,
}

/// One inference.
pub struct Work {
    activity: Activity,
    is_answered: bool,
}

impl Default for Activity {
    fn default() -> Self {
        Activity(
            watch::Sender::new(State { open: 0, unanswered: 0, moved_at: Instant::now() }).into(),
        )
    }
}

impl Activity {
    pub fn begin(&self) -> Work {
        self.0.send_modify(|state| {
            if state.unanswered == 0 {
                state.moved_at = Instant::now();
            }
            (state.open, state.unanswered) = (state.open + 1, state.unanswered + 1);
        });
        Work { activity: self.clone(), is_answered: false }
    }

    /// Both times start again, as for a Triton that has just come up.
    pub fn reset(&self) {
        self.0.send_modify(|state| state.moved_at = Instant::now());
    }

    pub fn idle_for(&self) -> Duration {
        self.still_for(|state| state.open == 0)
    }

    pub fn stuck_for(&self) -> Duration {
        self.still_for(|state| state.unanswered > 0)
    }

    fn still_for(&self, applies: impl Fn(&State) -> bool) -> Duration {
        let state = self.0.borrow();
        if applies(&state) { state.moved_at.elapsed() } else { Duration::ZERO }
    }

    pub async fn settled(&self) {
        let _ = self.0.subscribe().wait_for(|state| state.open == 0).await;
    }
}

impl Work {
    pub fn note_reply(&mut self) {
        let is_first = !std::mem::replace(&mut self.is_answered, true);
        self.activity.0.send_modify(|state| {
            (state.unanswered, state.moved_at) =
                (state.unanswered - usize::from(is_first), Instant::now());
        });
    }
}

impl Drop for Work {
    fn drop(&mut self) {
        self.note_reply();
        self.activity.0.send_modify(|state| state.open -= 1);
    }
}

#[cfg(test)]
mod tests {
    use tokio::time::advance;

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn only_work_without_any_reply_is_stuck_and_an_open_stream_is_not_idle() {
        let activity = Activity::default();
        let times = || [activity.idle_for(), activity.stuck_for()].map(|it| it.as_secs());
        advance(Duration::from_secs(100)).await;
        assert_eq!(times(), [100, 0]);
        let mut first = activity.begin();
        advance(Duration::from_secs(5)).await;
        let second = activity.begin();
        advance(Duration::from_secs(5)).await;
        assert_eq!(times(), [0, 10]);
        first.note_reply();
        drop(second);
        advance(Duration::from_secs(7)).await;
        assert_eq!(times(), [0, 0]);
        drop(first);
        advance(Duration::from_secs(3)).await;
        assert_eq!(times(), [3, 0]);
    }
}
