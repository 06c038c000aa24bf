//! The files that a result is written to, and the thresholds that it is held to.

use std::path::{Path, PathBuf};

use anyhow::{bail, ensure};
use clap::Args;

use super::Exit;
use crate::{
    output::{csv, file, hdr, html, perf_csv, text::note},
    result::Results,
    verdict::Threshold,
};

#[derive(Args)]
#[command(next_help_heading = "Results")]
pub struct OutputFlags {
    /// The whole result, which `report`, `merge` and `compare` read
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// A self-contained page with charts
    #[arg(long, value_name = "FILE")]
    pub html: Option<PathBuf>,
    /// A row for each level, site and workload
    #[arg(long, value_name = "FILE")]
    pub csv: Option<PathBuf>,
    /// CSV with perf_analyzer's columns
    #[arg(short = 'f', long = "latency-report-file", value_name = "FILE")]
    pub perf_csv: Option<PathBuf>,
    /// More columns for -f
    #[arg(long)]
    pub verbose_csv: bool,
    /// An HdrHistogram interval log
    #[arg(long, value_name = "FILE")]
    pub hdr_log: Option<PathBuf>,
    /// Exit with 3 unless every level meets it, as in 'p99<50ms', 'errors<=0.1%' or 'NAME:items_per_second>900'
    #[arg(long, value_name = "RULE")]
    pub require: Vec<Threshold>,
}

impl OutputFlags {
    pub fn paths(&self) -> impl Iterator<Item = &Path> {
        [&self.json, &self.html, &self.csv, &self.perf_csv, &self.hdr_log]
            .into_iter()
            .flatten()
            .map(PathBuf::as_path)
    }

    /// No output may replace one of `others`, or another output.
    pub fn check<'a>(&self, others: impl IntoIterator<Item = &'a PathBuf>) -> anyhow::Result<()> {
        let place =
            |path: &Path| std::fs::canonicalize(path).or_else(|_| std::path::absolute(path)).ok();
        let mut taken: Vec<_> = others.into_iter().map(|path| place(path)).collect();
        for path in self.paths() {
            ensure!(
                !taken.contains(&place(path)),
                "{} is named twice, and would be overwritten",
                path.display()
            );
            taken.push(place(path));
            file::check(path)?;
        }
        Ok(())
    }

    /// Writes every file that it can.
    pub fn deliver(&self, results: &Results, percentile: Option<f64>) -> anyhow::Result<Exit> {
        let has_gpus = self.verbose_csv && !results.settings["gpu_metrics"].is_null();
        let layout = perf_csv::Layout { percentile, is_verbose: self.verbose_csv, has_gpus };
        let written = [
            self.json.as_deref().map(|path| write_json(results, path)),
            self.html.as_deref().map(|path| file::write(path, |out| html::write(results, out))),
            self.csv.as_deref().map(|path| file::write(path, |out| csv::write(results, out))),
            self.perf_csv.as_deref().map(|path| perf_csv::write(results, layout, path)),
            self.hdr_log.as_deref().map(|path| file::write(path, |out| hdr::write(results, out))),
        ];
        let failures: Vec<_> = written
            .into_iter()
            .flatten()
            .filter_map(Result::err)
            .map(|error| format!("{error:#}"))
            .collect();
        if !failures.is_empty() {
            let spare = tempfile::Builder::new().prefix("loadgen-").suffix(".json").tempfile();
            let spare = spare
                .ok()
                .map(|spare| spare.into_temp_path())
                .filter(|path| write_json(results, path).is_ok());
            let spare = spare
                .and_then(|path| path.keep().ok())
                .map(|path| format!("; the result is kept in {}", path.display()));
            bail!("{}{}", failures.join("; "), spare.unwrap_or_default());
        }
        let misses: Vec<_> =
            self.require.iter().flat_map(|threshold| threshold.misses(results)).collect();
        misses.iter().for_each(|miss| note(miss));
        Ok(if misses.is_empty() { Exit::Passed } else { Exit::Missed })
    }
}

fn write_json(results: &Results, path: &Path) -> anyhow::Result<()> {
    file::write(path, |out| {
        Ok(serde_json::to_writer(&mut *out, &results.file()).map(|()| out.write_all(b"\n"))??)
    })
}
