//! What a model's requests have been like of late.

use crate::average::Rate;

/// Replies that the means remember. They must outlast a burst, whatever the model's speed.
const MEMORY: f64 = 2000.0;

#[derive(Clone, Copy, Debug, Default)]
pub struct Traffic {
    /// The size that is sent in a second. Kept only in a small pool.
    pub flow: Rate,
    replies: f64,
    pub mean_size: f64,
    pub mean_latency: f64,
}

impl Traffic {
    pub fn add_reply(&mut self, latency: f64, size: f64) {
        self.replies = (self.replies + 1.0).min(MEMORY);
        self.mean_size += (size - self.mean_size) / self.replies;
        self.mean_latency += (latency - self.mean_latency) / self.replies;
    }
}
