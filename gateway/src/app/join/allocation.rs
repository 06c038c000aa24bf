//! What the batch system has given this node, and for how long.

use std::{
    env::var,
    process::Command,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use crate::app::tool::{output_of, slurm};

#[derive(Default)]
pub struct Allocation {
    pub batch_system: &'static str,
    pub job: String,
    pub end: Option<SystemTime>,
}

fn unix_time(seconds: u64) -> Option<SystemTime> {
    UNIX_EPOCH.checked_add(Duration::from_secs(seconds))
}

pub fn parse_end(text: &str) -> Result<SystemTime, &'static str> {
    let (text, now) = (text.trim(), SystemTime::now());
    let end = match (text.parse(), humantime::parse_duration(text)) {
        (Ok(seconds), _) => unix_time(seconds),
        (_, Ok(from_now)) => now.checked_add(from_now),
        _ => text.parse::<jiff::Timestamp>().ok().map(SystemTime::from),
    };
    let end =
        end.ok_or("write 4h, or Unix seconds, or a date with its zone: 2030-01-31T18:00:00Z")?;
    (end > now).then_some(end).ok_or("that is in the past; a time from now needs a unit, as in 4h")
}

impl Allocation {
    /// A pilot's HTCondor may run inside a Slurm job. Then the inner job counts, and the earlier end.
    pub fn find() -> Allocation {
        let found = [Allocation::of_htcondor(), Allocation::of_slurm()];
        let end = found.iter().flatten().filter_map(|allocation| allocation.end).min();
        Allocation { end, ..found.into_iter().flatten().next().unwrap_or_default() }
    }

    fn of_slurm() -> Option<Allocation> {
        let job = var("SLURM_JOB_ID").ok()?;
        // Slurm sets this since 23.02.
        let end = var("SLURM_JOB_END_TIME").ok().or_else(|| {
            let arguments = ["--noheader", "--format=%e", &format!("--jobs={job}")];
            output_of(slurm("squeue").args(arguments).env("SLURM_TIME_FORMAT", "%s")).ok()
        });
        let end = end.and_then(|text| unix_time(text.trim().parse().ok()?));
        Some(Allocation { batch_system: "slurm", job, end })
    }

    fn of_htcondor() -> Option<Allocation> {
        let read = |name| tidegate_protos::text::read(var(name).ok()?.as_ref()).ok();
        let machine = read("_CONDOR_MACHINE_AD").unwrap_or_default();
        Allocation::of_ads(&read("_CONDOR_JOB_AD")?, &machine)
    }

    fn of_ads(job: &str, machine: &str) -> Option<Allocation> {
        let began = number_in(job, "JobCurrentStartDate");
        let limits = ["AllowedExecuteDuration", "AllowedJobDuration", "MaxRuntime"];
        let ends = limits.into_iter().filter_map(|name| began?.checked_add(number_in(job, name)?));
        let end = ends.chain(number_in(machine, "GLIDEIN_ToDie")).min().and_then(unix_time);
        let job = format!("{}.{}", number_in(job, "ClusterId")?, number_in(job, "ProcId")?);
        Some(Allocation { batch_system: "htcondor", job, end })
    }
}

fn number_in(ad: &str, name: &str) -> Option<u64> {
    let mut attributes = ad.lines().filter_map(|line| line.split_once('='));
    attributes.find(|(key, _)| key.trim().eq_ignore_ascii_case(name))?.1.trim().parse().ok()
}

/// Empty if the driver's tool is not there.
pub fn gpu_type() -> String {
    let arguments = ["--query-gpu=name", "--format=csv,noheader"];
    let output = output_of(Command::new("nvidia-smi").args(arguments)).unwrap_or_default();
    let mut names: Vec<_> = output.lines().map(str::trim).collect();
    names.dedup();
    names.join(", ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_end_is_a_span_or_a_moment_that_is_not_ambiguous() {
        let moment = unix_time(4_102_444_800);
        for text in ["4102444800", "2100-01-01T00:00:00Z", " 2100-01-01 01:00+01:00"] {
            assert_eq!(parse_end(text).ok(), moment, "{text}");
        }
        assert!(parse_end("1h 30m").unwrap() > SystemTime::now() + Duration::from_secs(5000));
        for text in ["2100-01-01T00:00:00", "3600", "04:00:00", "", "99999999999999999999"] {
            assert!(parse_end(text).is_err(), "{text}");
        }
    }

    #[test]
    fn htcondors_earliest_limit_counts() {
        let job = "ClusterId = 12\nProcId = 3\nJobCurrentStartDate = 1000\nMAXRUNTIME = 500\nAllowedJobDuration = a * 2";
        let found = |machine| Allocation::of_ads(job, machine).map(|it| (it.job, it.end));
        assert_eq!(found(""), Some(("12.3".into(), unix_time(1500))));
        assert_eq!(found("GLIDEIN_ToDie = 1200"), Some(("12.3".into(), unix_time(1200))));
    }
}
