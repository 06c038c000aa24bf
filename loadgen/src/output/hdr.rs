//! `--hdr-log`: HdrHistogram's interval log, in microseconds.

use std::{
    io::Write,
    time::{Duration, UNIX_EPOCH},
};

use hdrhistogram::serialization::{
    V2DeflateSerializer,
    interval_log::{IntervalLogWriterBuilder, Tag},
};

use crate::result::{Results, latencies::Latencies, summary::Summary};

/// Untagged lines are of all requests. With several sites or workloads, each also has tagged lines.
pub fn write(results: &Results, mut out: &mut dyn Write) -> anyhow::Result<()> {
    let parts = results.levels.iter().flat_map(|level| &level.parts);
    let start = parts.map(|part| part.began).reduce(f64::min).unwrap_or(0.0);
    let (start_time, mut serializer) =
        (UNIX_EPOCH + Duration::from_secs_f64(start), V2DeflateSerializer::new());
    let mut log = IntervalLogWriterBuilder::new()
        .add_comment("loadgen latencies in microseconds; the maximum is in milliseconds")
        .with_start_time(start_time)
        .with_base_time(start_time)
        .with_max_value_divisor(1e3)
        .begin_log_with(&mut out, &mut serializer)?;
    for level in &results.levels {
        let mut groups = vec![(None, level.summary())];
        for (kind, named) in
            [("site", level.by(|part| &part.site)), ("workload", level.by(|part| &part.workload))]
        {
            let tag = |name: &str| {
                format!(
                    "{kind}:{}",
                    name.replace(|c: char| c == ',' || c.is_whitespace() || c.is_control(), "_")
                )
            };
            let count = named.len();
            groups.extend(
                named
                    .into_iter()
                    .filter(|_| count > 1)
                    .map(|(name, summary)| (Some(tag(name)), summary)),
            );
        }
        let mut lines: Vec<_> = groups
            .iter()
            .flat_map(|(tag, summary)| intervals(summary).into_iter().map(move |line| (line, tag)))
            .collect();
        lines.sort_by(|a, b| a.0.0.total_cmp(&b.0.0));
        log.write_comment(&level.load.to_string())?;
        for ((at, seconds, pairs), tag) in lines {
            let [at, length] =
                [at - start, seconds].map(|seconds| Duration::from_secs_f64(seconds.max(0.0)));
            let written = log.write_histogram(
                Latencies::from(pairs).as_hdr(),
                at,
                length,
                tag.as_deref().and_then(Tag::new),
            );
            written.map_err(|error| anyhow::anyhow!("{error}"))?;
        }
    }
    Ok(())
}

/// Unix seconds, the length, and the latencies.
type Line = (f64, f64, Vec<(u64, u64)>);

fn intervals(summary: &Summary) -> Vec<Line> {
    let (timeline, (began, from)) = (&summary.tally.timeline, summary.origin);
    let intervals = timeline.intervals.iter().map(|(&at, interval)| {
        (
            began + f64::from(at) * timeline.step_seconds,
            timeline.step_seconds,
            interval.histogram_us.pairs().collect(),
        )
    });
    let mut lines: Vec<Line> = intervals.collect();
    // A lost agent leaves totals and no timeline, so its requests form one interval.
    let mut rest: std::collections::BTreeMap<_, _> = summary.histogram_us.pairs().collect();
    for (micros, count) in lines.iter().flat_map(|line| &line.2) {
        rest.entry(*micros).and_modify(|left| *left = left.saturating_sub(*count));
    }
    lines.push((
        began + from,
        summary.seconds,
        rest.into_iter().filter(|pair| pair.1 > 0).collect(),
    ));
    lines.retain(|line| !line.2.is_empty());
    lines
}
