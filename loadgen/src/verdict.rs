//! Pass or fail: thresholds on one result, and the comparison of two.

use std::str::FromStr;

use tidegate_protos::text::{printable, table};

use crate::{
    plan::values::Span,
    result::{Level, Results, summary::Summary},
};

/// `[NAME:]FIGURE<VALUE` or `>`, which every level must meet.
#[derive(Clone, Debug)]
pub struct Threshold {
    text: String,
    /// A workload or a site.
    group: Option<String>,
    figure: Figure,
    allowed: [bool; 3],
    limit: f64,
}

#[derive(Clone, Copy, Debug)]
enum Figure {
    Latency(Option<f64>),
    Errors,
    ErrorPercent,
    Number(fn(&Summary) -> Option<f64>),
}

impl FromStr for Threshold {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let at =
            text.rfind(['<', '>']).ok_or("write it as 'p99<50ms' or 'items_per_second>=1000'")?;
        let (subject, value) = (&text[..at], &text[at + 1..]);
        let is_upper = text[at..].starts_with('<');
        let allowed = [is_upper, value.starts_with('='), !is_upper];
        let value = value.trim_start_matches('=').trim();
        let (group, name) = subject
            .rsplit_once(':')
            .map_or((None, subject), |(group, name)| (Some(group.trim().into()), name));
        let percentile =
            |name: &str| name.strip_prefix('p')?.parse().ok().filter(|p| (0.0..=100.0).contains(p));
        let figure = match name.trim() {
            "mean" => Figure::Latency(None),
            "max" => Figure::Latency(Some(100.0)),
            "errors" if value.ends_with('%') => Figure::ErrorPercent,
            "errors" => Figure::Errors,
            "requests_per_second" => Figure::Number(|summary| Some(summary.requests_per_second)),
            "items_per_second" => Figure::Number(|summary| Some(summary.items_per_second)),
            "events_per_second" => Figure::Number(|summary| summary.events_per_second),
            "jobs_finished" if value.ends_with('%') => Figure::Number(|summary| {
                Some(100.0 * summary.job_count(|jobs| jobs.finished)? / summary.jobs.started.0 as f64)
            }),
            "jobs_finished" => Figure::Number(|summary| summary.job_count(|jobs| jobs.finished)),
            "jobs_died" => Figure::Number(|summary| summary.job_count(|jobs| jobs.died)),
            name => Figure::Latency(Some(percentile(name).ok_or_else(|| {
                format!("`{name}` is none of mean, pN, max, errors, requests_per_second, items_per_second, events_per_second, jobs_finished and jobs_died")
            })?)),
        };
        let number = |text: &str| {
            text.trim()
                .parse()
                .ok()
                .filter(|n: &f64| n.is_finite())
                .ok_or_else(|| format!("`{value}` is not a number"))
        };
        let limit = match figure {
            Figure::Latency(_) => 1e3 * value.parse::<Span>()?.as_secs_f64(),
            Figure::ErrorPercent => number(value.trim_end_matches('%'))?,
            _ if name.trim() == "jobs_finished" => number(value.trim_end_matches('%'))?,
            _ => number(value)?,
        };
        Ok(Threshold { text: text.into(), group, figure, allowed, limit })
    }
}

impl Threshold {
    /// A line for each level that misses it. A figure that was not measured is a miss.
    pub fn misses(&self, results: &Results) -> Vec<String> {
        let misses = results.levels.iter().filter_map(|level| {
            let summary = match self.group.as_deref() {
                None => Some(level.summary()),
                Some(name) => level
                    .by(|part| &part.workload)
                    .remove(name)
                    .or_else(|| level.by(|part| &part.site).remove(name)),
            };
            let value = summary.and_then(|summary| match self.figure {
                Figure::Latency(percentile) => {
                    (summary.requests > 0).then(|| summary.histogram_us.statistic_ms(percentile))
                }
                Figure::Errors => Some(summary.tally.failed() as f64),
                Figure::ErrorPercent => Some(100.0 * summary.error_share()),
                Figure::Number(number) => number(&summary),
            });
            let found = match value {
                Some(value) if self.allowed[(value.total_cmp(&self.limit) as i8 + 1) as usize] => {
                    return None;
                }
                Some(value) => format!("it is {value:.3}"),
                None => "it was not measured".into(),
            };
            Some(format!("'{}' fails at {}: {found}", self.text, level.load))
        });
        misses.collect()
    }
}

/// Percentages by which a result may be worse than its baseline.
#[derive(Clone, Copy)]
pub struct Tolerances {
    pub throughput: f64,
    pub latency: f64,
    pub errors: f64,
}

/// Returns the table, and whether every workload of every level of `old` is as good in `new`.
pub fn compare(old: &Results, new: &Results, tolerances: Tolerances) -> (String, bool) {
    let (mut rows, mut passes) = (Vec::new(), true);
    let searches = old.search.as_ref().zip(new.search.as_ref());
    if let Some((before, after)) = searches {
        let [old, new] = [before, after].map(|found| found.passed.map_or(0.0, |load| load.value()));
        passes = new >= old * (1.0 - tolerances.throughput / 100.0);
        let verdict = if passes { "" } else { "WORSE" }.into();
        rows.push([
            "search".into(),
            String::new(),
            "highest load".into(),
            old.to_string(),
            new.to_string(),
            String::new(),
            verdict,
        ]);
    }
    // Two searches need not try the same loads.
    let is_compared = |level: &&Level| {
        searches.is_none() || new.levels.iter().any(|other| other.load == level.load)
    };
    for level in old.levels.iter().filter(is_compared) {
        let mut others = new
            .levels
            .iter()
            .find(|other| other.load == level.load)
            .map(|other| other.by(|part| &part.workload))
            .unwrap_or_default();
        let own = level.by(|part| &part.workload);
        let is_single = own.len() == 1 && others.len() == 1;
        for (name, before) in own {
            let after =
                if is_single { others.pop_first().map(|only| only.1) } else { others.remove(name) };
            let mut row = |figure: &str, values: [String; 3], is_worse: bool| {
                let ([before, after, change], verdict) =
                    (values, if is_worse { "WORSE" } else { "" });
                rows.push([
                    level.load.to_string(),
                    printable(name),
                    figure.into(),
                    before,
                    after,
                    change,
                    verdict.into(),
                ]);
                passes &= !is_worse;
            };
            let Some(after) = after.filter(|after| after.requests > 0) else {
                row("served", [before.requests.to_string(), "none".into(), String::new()], true);
                continue;
            };
            let cells = |old: f64, new: f64| {
                let change = if old > 0.0 {
                    format!("{:+.1}%", 100.0 * (new / old - 1.0))
                } else {
                    String::new()
                };
                [format!("{old:.2}"), format!("{new:.2}"), change]
            };
            // A fall that chance could explain is no evidence.
            let [noise_before, noise_after] = [&before, &after].map(|s| {
                s.requests_per_second_ci95.unwrap_or(0.0) / s.requests_per_second.max(1e-9)
            });
            let (allowed, old, new) = (
                (tolerances.throughput / 100.0).max(noise_before.hypot(noise_after)),
                before.items_per_second,
                after.items_per_second,
            );
            row("inferences/s", cells(old, new), new < old * (1.0 - allowed));
            for (figure, percentile) in [("p50 ms", 50.0), ("p99 ms", 99.0)] {
                let [old, new] =
                    [&before, &after].map(|summary| summary.histogram_us.percentile_ms(percentile));
                row(figure, cells(old, new), new > old * (1.0 + tolerances.latency / 100.0));
            }
            let [old, new] = [&before, &after].map(|summary| 100.0 * summary.error_share());
            row("errors %", cells(old, new), new > old + tolerances.errors);
        }
    }
    (
        table(["load", "workload", "figure", "before", "after", "change", ""], rows.into_iter()),
        passes,
    )
}
