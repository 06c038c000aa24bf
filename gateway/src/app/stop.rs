//! The signals that ask the process to end.

use std::io;

use tokio::signal::unix::{Signal, SignalKind, signal};

pub struct Stop([Signal; 2]);

impl Stop {
    pub fn listen() -> io::Result<Stop> {
        Ok(Stop([signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?]))
    }

    pub async fn asked(&mut self) {
        let [terminate, interrupt] = &mut self.0;
        tokio::select! {
            _ = terminate.recv() => {}
            _ = interrupt.recv() => {}
        }
    }
}
