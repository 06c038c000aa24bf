//! Results for people and for programs.

use std::{
    fmt::Write as _,
    io::Write as _,
    path::{Path, PathBuf},
};

use anyhow::Context;
use serde_json::{Map, Value, json};

use crate::{
    client::Model,
    options::{Load, RunOptions},
    record::{Latencies, Level},
    workload::Workload,
};

const FORMAT_VERSION: u32 = 1;
const PERCENTILES: [(&str, f64); 5] =
    [("p50", 50.0), ("p90", 90.0), ("p95", 95.0), ("p99", 99.0), ("max", 100.0)];
const BAR_WIDTH: u64 = 40;

/// A closed pipe must not cost the result file.
pub fn print(text: &str) {
    let _ = std::io::stdout().write_all(text.as_bytes());
}

/// A server's text must not steer the terminal.
fn printable(text: &str) -> String {
    text.chars().take(200).map(|c| if c.is_control() { ' ' } else { c }).collect()
}

pub fn heading(options: &RunOptions, model: &Model, workload: &Workload) -> String {
    let (batch, server) =
        (options.batch, printable(&format!("{} {}", model.server.name, model.server.version)));
    let rows = if batch.start == batch.end {
        batch.end.to_string()
    } else {
        format!("{} to {}", batch.start, batch.end)
    };
    let emulated = if model.metadata.platform == "emulated" { ", emulated" } else { "" };
    format!(
        "{} at {} ({server}{emulated}): batches of {rows}, {} bytes a row\n",
        options.model,
        options.address(),
        workload.row_bytes()
    )
}

fn percentiles(latencies: &Latencies) -> String {
    PERCENTILES
        .map(|(name, percentile)| format!("{name} {:.2}", latencies.percentile_ms(percentile)))
        .join("  ")
}

pub fn summary(level: &Level) -> String {
    let mut text = match level.load {
        Load::Concurrency(count) => format!("\nConcurrency {count}"),
        Load::Rate(rate) => format!("\nRate {rate}/s (latency runs from the scheduled send)"),
    };
    let (served, failed) =
        (level.latencies.count(), level.errors.values().map(|(count, _)| count).sum::<u64>());
    let (requests, rows) = (level.per_second(level.finished.0), level.per_second(level.finished.1));
    let _ = writeln!(
        text,
        "\n  requests    {served} served, {failed} failed, in {:.1} s",
        level.seconds
    );
    let _ = writeln!(text, "  throughput  {requests:.1} requests/s, {rows:.1} inferences/s");
    if served > 0 {
        let _ = writeln!(
            text,
            "  latency ms  mean {:.2}  {}",
            level.latencies.0.mean() / 1e3,
            percentiles(&level.latencies)
        );
    }
    for (pool, (latencies, _)) in &level.pools {
        let share = 100.0 * latencies.count() as f64 / served as f64;
        let _ = writeln!(
            text,
            "  pool {:<6} {share:.0}% of requests  {}",
            printable(pool),
            percentiles(latencies)
        );
    }
    for (cause, (count, message)) in &level.errors {
        let _ = writeln!(text, "  error       {count} x {cause}: {}", printable(message));
    }
    let lag = level.lag.percentile_ms(99.0);
    if lag > (0.1 * level.latencies.percentile_ms(99.0)).max(1.0) {
        let _ = writeln!(
            text,
            "  warning     loadgen fell behind its schedule (p99 {lag:.1} ms), and the latencies include that"
        );
    }
    text + &histogram(&level.latencies)
}

/// Rows of equal width on a log scale.
pub fn histogram(latencies: &Latencies) -> String {
    const ROWS: f64 = 10.0;
    let (least, most) = (latencies.0.min().max(1) as f64, latencies.0.max().max(1) as f64);
    let edge = |row: usize| least * (most / least).powf((row + 1) as f64 / ROWS);
    let mut counts = [0; ROWS as usize];
    for value in latencies.0.iter_recorded() {
        let row = (0..counts.len()).find(|&row| value.value_iterated_to() as f64 <= edge(row));
        counts[row.unwrap_or(counts.len() - 1)] += value.count_at_value();
    }
    let Some(&tallest) = counts.iter().max().filter(|&&count| count > 0) else {
        return String::new();
    };
    let row = |(row, &count): (usize, &u64)| {
        format!(
            "  <= {:>9.2} ms {count:>8} {}\n",
            edge(row) / 1e3,
            "#".repeat((count * BAR_WIDTH).div_ceil(tallest) as usize)
        )
    };
    counts.iter().enumerate().map(row).collect()
}

/// Made before the run, so that a bad path is known at once. An earlier result is replaced only
/// by a whole new one.
pub struct ResultFile(tempfile::NamedTempFile, PathBuf);

impl ResultFile {
    pub fn create(path: &Path) -> anyhow::Result<ResultFile> {
        use std::os::unix::fs::PermissionsExt;
        anyhow::ensure!(
            !path.exists() || path.is_file(),
            "cannot write {}: it is not a plain file",
            path.display()
        );
        let folder =
            path.parent().filter(|folder| !folder.as_os_str().is_empty()).unwrap_or(Path::new("."));
        let file = tempfile::Builder::new()
            .permissions(std::fs::Permissions::from_mode(0o666))
            .tempfile_in(folder);
        Ok(ResultFile(
            file.with_context(|| format!("cannot write {}", path.display()))?,
            path.into(),
        ))
    }

    pub fn write(self, options: &RunOptions, levels: &[Level]) -> anyhow::Result<()> {
        let ResultFile(mut file, path) = self;
        let settings = json!({
            "model": options.model,
            "version": options.version,
            "url": options.address(),
            "protocol": options.protocol,
            "batch": [options.batch.start, options.batch.end],
            "distribution": options.request_distribution,
            "warmup_seconds": options.warmup().as_secs_f64(),
            "timeout_seconds": options.timeout.map(|timeout| timeout.as_secs_f64()),
            "seed": options.seed,
        });
        let result = json!({ "format_version": FORMAT_VERSION, "settings": settings, "levels": levels.iter().map(level_json).collect::<Value>() });
        let written = writeln!(file, "{result:#}").and_then(|()| file.as_file().sync_all());
        written
            .and_then(|()| Ok(file.persist(&path).map(drop)?))
            .with_context(|| format!("cannot write {}", path.display()))
    }
}

fn level_json(level: &Level) -> Value {
    let mut latency = Map::from_iter([("mean".into(), json!(level.latencies.0.mean() / 1e3))]);
    latency.extend(
        PERCENTILES.map(|(name, percentile)| {
            (name.into(), json!(level.latencies.percentile_ms(percentile)))
        }),
    );
    json!({
        "load": level.load,
        "requests": level.latencies.count(),
        "errors": level.errors.iter().map(|(cause, (count, _))| (cause.clone(), json!(count))).collect::<Map<_, _>>(),
        "seconds": level.seconds,
        "requests_per_second": level.per_second(level.finished.0),
        "items_per_second": level.per_second(level.finished.1),
        "latency_ms": latency,
        "histogram_us": level.latencies.0.iter_recorded().map(|value| json!([value.value_iterated_to(), value.count_at_value()])).collect::<Value>(),
    })
}
