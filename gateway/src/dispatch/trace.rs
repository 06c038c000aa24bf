//! One line of JSON per request, written off the serving threads.

use std::{
    fs::File,
    io::{self, BufWriter, Write},
    path::Path,
    sync::{Arc, mpsc},
    thread::JoinHandle,
    time::SystemTime,
};

use arc_swap::ArcSwapOption;
use parking_lot::Mutex;
use serde_json::json;
use tokio::time::Instant;

use super::Report;
use crate::base::{
    metrics::Metrics,
    names::{Fate, Transport, wait_name},
};

const FORMAT_VERSION: u32 = 1;
/// Lines that may wait for the disk. Beyond that they are counted and dropped.
const BACKLOG: usize = 16_384;
/// Characters kept of each text that a client or server chose.
const LONGEST_TEXT: usize = 256;

#[derive(Default)]
pub struct Tracer {
    lines: ArcSwapOption<mpsc::SyncSender<String>>,
    writer: Mutex<Option<JoinHandle<()>>>,
}

impl Tracer {
    pub fn open(path: &Path) -> io::Result<File> {
        File::options().create(true).append(true).open(path)
    }

    /// Switches to `file`, once the lines for the previous one are written.
    pub fn write_to(&self, file: Option<File>) {
        let (sender, lines) = mpsc::sync_channel(BACKLOG);
        self.lines.store(file.is_some().then(|| Arc::new(sender)));
        let mut writer = self.writer.lock();
        if let Some(previous) = writer.take() {
            let _ = previous.join();
        }
        *writer = file.map(|file| {
            std::thread::spawn(move || {
                if let Err(error) = write(file, &lines) {
                    tracing::error!(%error, "cannot write the trace; it resumes at the next reload");
                }
            })
        });
    }

    pub(super) fn record(&self, report: &Report, now: Instant, metrics: &Metrics) {
        let lines = self.lines.load();
        let Some(lines) = &*lines else { return };
        let wall = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        let unix = |at: Instant| wall.saturating_sub(now - at).as_micros() as f64 / 1e6;
        let cut = |text: &str| text.chars().take(LONGEST_TEXT).collect::<String>();
        let (head, attempt) = (&report.job.head, report.attempt.as_ref());
        let line = json!({
            "format_version": FORMAT_VERSION,
            "id": cut(&head.id),
            "tenant": report.tenant.name,
            "protocol": Transport::NAMES[report.job.transport as usize],
            "model": cut(&head.model),
            "version": report.model.as_ref().map(|model| model.version.as_str()),
            "rows": head.rows.filter(|_| report.model.as_ref().is_some_and(|model| model.has_batch_dimension)).unwrap_or(1),
            "arrival": unix(report.arrived),
            "dispatch": attempt.map(|&(_, sent)| unix(sent)),
            "finish": unix(now),
            "pool": attempt.map(|(holder, _)| &holder.pool.name),
            "server": attempt.map(|(holder, _)| &holder.backend.name),
            "tries": report.tries,
            "waited_for": report.waited_for.map(wait_name),
            "outcome": Fate::NAMES[report.fate as usize],
            "error": report.error.as_ref().map(|status| cut(&status.message)),
        });
        if lines.try_send(line.to_string()).is_err() {
            metrics.trace_dropped.inc();
        }
    }
}

fn write(file: File, lines: &mpsc::Receiver<String>) -> io::Result<()> {
    let mut file = BufWriter::new(file);
    while let Ok(first) = lines.recv() {
        std::iter::once(first)
            .chain(lines.try_iter())
            .try_for_each(|line| writeln!(file, "{line}"))?;
        file.flush()?;
    }
    Ok(())
}
