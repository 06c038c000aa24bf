//! The bounds of a plan, whether it came from flags, a file or a coordinator.

use anyhow::{Context, ensure};

use super::{Length, Load, MAX_IN_FLIGHT, Plan, Protocol, Workload};

const MAX_WORKLOADS: usize = 64;
const MAX_VARIANTS: usize = 256;
const MAX_RATE: f64 = 1e7;

impl Plan {
    pub fn check(&self) -> anyhow::Result<()> {
        let count = self.workloads.len();
        ensure!((1..=MAX_WORKLOADS).contains(&count), "give 1 to {MAX_WORKLOADS} workloads");
        match self.length {
            Length::Duration(span) => ensure!(!span.is_zero(), "the duration must be above zero"),
            Length::Requests(count) => {
                ensure!(count > 0, "the request count must be above zero");
                let has_stages =
                    self.workloads.iter().any(|workload| !workload.stages.list.is_empty());
                ensure!(!has_stages, "stages need a duration, and not a request count");
            }
            Length::UntilJobsEnd => {
                ensure!(self.workloads.iter().all(Workload::is_finite), "give a duration");
            }
            Length::UntilStable(rule) => {
                ensure!(!rule.window.is_zero(), "the measurement interval must be above zero");
            }
        }
        ensure!(
            self.warmup_requests == 0 || !self.workloads.iter().any(|it| it.load.counts_jobs()),
            "jobs that end or die would do so in the warm-up; leave out --warmup-request-count"
        );
        if let Some(metrics) = &self.gpu_metrics {
            ensure!(!metrics.interval.is_zero(), "the metrics interval must be above zero");
        }
        for (index, workload) in self.workloads.iter().enumerate() {
            let name = &workload.name;
            let is_new = self.workloads[..index].iter().all(|other| other.name != *name);
            ensure!(is_new, "two workloads are named '{name}'; give each a `name`");
            workload.check().with_context(|| format!("workload '{name}'"))?;
        }
        Ok(())
    }

    pub fn check_level(&self, level: f64) -> anyhow::Result<()> {
        ensure!(level > 0.0, "the load must be above zero");
        for workload in &self.workloads {
            let (most, what) = match workload.load {
                Load::Rate(_) => (MAX_RATE, "requests a second"),
                _ => (MAX_IN_FLIGHT as f64, "requests in flight"),
            };
            let (name, peak) = (&workload.name, workload.peak_at(level));
            ensure!(peak <= most, "workload '{name}' asks for {peak} {what}; the most is {most}");
        }
        Ok(())
    }
}

impl Workload {
    fn check(&self) -> anyhow::Result<()> {
        ensure!(!self.model.is_empty(), "the model's name is empty");
        ensure!((1..=256).contains(&self.name.len()), "a name is 1 to 256 bytes");
        if self.target.protocol == Protocol::Http {
            // Otherwise the name could spell another route of the server.
            let fits = |c: char| c.is_ascii_graphic() && !"/\\?#%".contains(c);
            for part in [&self.model, &self.version] {
                ensure!(
                    part.chars().all(fits) && part != ".." && part != ".",
                    "'{part}' cannot stand in a URL; use gRPC"
                );
            }
            ensure!(!self.target.streaming, "streaming needs gRPC");
        }
        let connections = self.target.connections.unwrap_or(1) as usize;
        ensure!(
            (1..=MAX_IN_FLIGHT).contains(&connections),
            "give 1 to {MAX_IN_FLIGHT} connections"
        );
        ensure!(
            self.target.timeout.is_none_or(|timeout| !timeout.is_zero()),
            "the timeout must be above zero"
        );
        ensure!(self.amount > 0.0, "its {} must be above zero", self.load.unit());
        match &self.load {
            Load::Concurrency => {}
            Load::Rate(arrivals) => {
                let burst = arrivals.burst as usize;
                ensure!(
                    (1..=MAX_IN_FLIGHT).contains(&burst),
                    "a burst is 1 to {MAX_IN_FLIGHT} requests"
                );
                ensure!(arrivals.max_in_flight != Some(0), "the most in flight must be above zero");
                let intervals = &arrivals.intervals;
                ensure!(
                    intervals.is_empty() || intervals.iter().any(|&gap| gap > 0),
                    "some interval must be above zero"
                );
            }
            Load::Jobs(job) => {
                ensure!(job.threads > 0, "a job needs a thread");
                ensure!(job.events != Some(0), "`events` must be above zero");
                ensure!(job.calls_per_event > 0, "an event needs a call");
                ensure!(
                    (0.0..=1.0).contains(&job.compute_variation),
                    "compute_variation is 0 to 1"
                );
            }
        }
        self.stages.check()?;
        ensure!(
            (1..=MAX_VARIANTS).contains(&self.mix.len()),
            "a mix has 1 to {MAX_VARIANTS} entries"
        );
        for variant in &self.mix {
            ensure!((1e-9..=1e9).contains(&variant.weight), "a weight must be above zero");
            let batch = variant.batch;
            ensure!((1..=batch.end).contains(&batch.start), "a batch is N or MIN:MAX, from 1 up");
        }
        ensure!(self.data.tolerance >= 0.0, "the tolerance cannot be negative");
        let sequences = self.sequences;
        ensure!(sequences.length != Some(0), "a sequence needs a step");
        ensure!(
            (0.0..=1.0).contains(&sequences.variation),
            "a sequence's length varies by 0 to 100%"
        );
        ensure!(
            (1..=MAX_IN_FLIGHT).contains(&(sequences.live as usize)),
            "give 1 to {MAX_IN_FLIGHT} sequences"
        );
        ensure!(
            (1..sequences.ids.1).contains(&sequences.ids.0),
            "sequence ids start above zero, and end above their start"
        );
        Ok(())
    }
}
