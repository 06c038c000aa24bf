//! One result against its baseline, workload by workload.

use tidegate_protos::text::{printable, table};

use super::measures::{Measure, Tolerances, change_percent};
use crate::result::{Found, Level, Results};

/// Returns the table, and whether every workload of every level of `old` is as good in `new`.
pub fn compare(old: &Results, new: &Results, tolerances: Tolerances) -> (String, bool) {
    let (mut rows, mut passes) = (Vec::new(), true);
    let searches = old.search.as_ref().zip(new.search.as_ref());
    if let Some((before, after)) = searches {
        let [old, new] = [before, after].map(Found::answer);
        let is_worse = |new| Measure::Throughput.is_worse(tolerances, old.unwrap_or(0.0), new, 0.0);
        passes = new.is_some_and(|new| !is_worse(new));
        let [old, new] = [old, new].map(|answer| answer.map_or("none".into(), |it| it.to_string()));
        let verdict = if passes { "" } else { "WORSE" }.into();
        rows.push([
            "search".into(),
            String::new(),
            "highest load".into(),
            old,
            new,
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
            let [noise_before, noise_after] = [&before, &after].map(|it| {
                it.requests_per_second_ci95.unwrap_or(0.0) / it.requests_per_second.max(1e-9)
            });
            let noise = noise_before.hypot(noise_after) * before.items_per_second;
            for measure in Measure::ALL {
                // A baseline that served nothing has no latency.
                let Some((old, new)) = measure.of(&before).zip(measure.of(&after)) else {
                    continue;
                };
                let change = change_percent(old, new).map(|it| format!("{it:+.1}%"));
                let cells = [format!("{old:.2}"), format!("{new:.2}"), change.unwrap_or_default()];
                let chance = if measure == Measure::Throughput { noise } else { 0.0 };
                row(measure.name(), cells, measure.is_worse(tolerances, old, new, chance));
            }
        }
    }
    (
        table(["load", "workload", "figure", "before", "after", "change", ""], rows.into_iter()),
        passes,
    )
}
