//! The report: one page that holds its data, its style and the script that draws it.

use std::io::Write;

use serde_json::{Value, json};

use crate::result::{
    Results,
    latencies::Latencies,
    summary::{Percentiles, Summary},
};

const PAGE: &str = include_str!("../../report/page.html");
const STYLE: &str = include_str!("../../report/style.css");
const SCRIPTS: [&str; 2] =
    [include_str!("../../report/charts.js"), include_str!("../../report/report.js")];

pub fn write(results: &Results, out: &mut dyn Write) -> anyhow::Result<()> {
    let levels = results.levels.iter().map(|level| {
        let views = |groups: std::collections::BTreeMap<&str, Summary>| -> Value {
            groups.iter().map(|(name, summary)| view(name, summary)).collect()
        };
        json!({
            "unit": level.load.unit(),
            "load": level.load.value(),
            "all": view("all", &level.summary()),
            "sites": views(level.by(|part| &part.site)),
            "workloads": views(level.by(|part| &part.workload)),
        })
    });
    let parts = || results.levels.iter().flat_map(|level| &level.parts);
    let data = json!({
        "loadgen_version": results.loadgen_version,
        "began": parts().map(|part| part.began).reduce(f64::min),
        "models": parts().map(|part| &part.model).collect::<std::collections::BTreeSet<_>>(),
        "servers": parts().map(|part| &part.server).collect::<std::collections::BTreeSet<_>>(),
        "is_emulated": parts().any(|part| part.is_emulated),
        "settings": results.settings,
        "machines": results.machines,
        "notes": results.notes,
        "search": results.search,
        "levels": levels.collect::<Value>(),
    });
    // The data goes in last, so that no name in it is taken for a placeholder or for markup.
    let page = PAGE.replacen("/*STYLE*/", STYLE, 1).replacen("/*SCRIPT*/", &SCRIPTS.concat(), 1);
    let page = page.replacen("/*DATA*/", &data.to_string().replace('<', "\\u003c"), 1);
    Ok(out.write_all(page.as_bytes())?)
}

fn view(name: &str, summary: &Summary) -> Value {
    let (tally, width) = (&summary.tally, summary.tally.timeline.step_seconds);
    let points = tally.timeline.intervals.iter().map(|(&at, interval)| {
        let latencies = Latencies::from(interval.histogram_us.clone());
        json!({
            "at": f64::from(at) * width - summary.origin.1,
            "requests_per_second": interval.finished as f64 / width,
            "errors_per_second": interval.errors as f64 / width,
            "latency_ms": (latencies.count() > 0).then(|| Percentiles::from(&latencies)),
        })
    });
    let pools = tally.pools.iter().map(|(name, pool)| {
        json!({ "name": name, "requests": pool.histogram_us.count(), "latency_ms": Percentiles::from(&pool.histogram_us) })
    });
    let errors = tally.errors.iter().map(|(cause, errors)| {
        let (count, latency) =
            (errors.histogram_us.count(), Percentiles::from(&errors.histogram_us));
        json!({ "cause": cause, "count": count, "example": errors.example, "latency_ms": latency })
    });
    let mut view = json!(summary);
    view["name"] = name.into();
    view["errors"] = errors.collect();
    view["unmeasured"] = json!(summary.unmeasured);
    view["pools"] = pools.collect();
    view["service_histogram_us"] = json!(tally.service_us);
    view["timeline"] = json!({ "step_seconds": width, "points": points.collect::<Value>() });
    view
}
