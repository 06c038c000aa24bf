//! How each run differs from the baseline, and whether that is more than chance.

use serde::Serialize;
use tidegate_protos::text::table;

use super::{
    By, Run,
    measures::{Measure, Tolerances, change_percent},
};
use crate::{
    figure::course::{Reading, Spread},
    result::timeline::t_95,
};

#[derive(Serialize)]
pub struct Difference {
    /// Of all sites, or "search".
    pub load: String,
    /// A site or workload, or empty.
    pub group: String,
    pub figure: &'static str,
    pub run: String,
    /// `None` if it was not measured.
    pub value: Option<Spread>,
    /// Against the baseline.
    pub change_percent: Option<f64>,
    pub is_worse: bool,
}

/// Half the width of the 95% confidence interval of the difference of two means, by their repeats.
fn chance(old: Spread, new: Spread) -> Option<f64> {
    let freedom = (old.repeats + new.repeats).checked_sub(2).filter(|&it| it > 0)?;
    let squares = |it: Spread| it.deviation.unwrap_or(0.0).powi(2) * (it.repeats - 1) as f64;
    let variance = (squares(old) + squares(new)) / freedom as f64;
    Some(t_95(freedom) * (variance * (1.0 / old.repeats as f64 + 1.0 / new.repeats as f64)).sqrt())
}

impl Difference {
    /// Without repeats, `noise` stands for chance.
    fn against(
        mut self,
        old: Option<Spread>,
        measure: Measure,
        may: Tolerances,
        noise: f64,
    ) -> Difference {
        let Some(old) = old else { return self };
        self.change_percent = self.value.and_then(|new| change_percent(old.mean, new.mean));
        self.is_worse = self.value.is_none_or(|new| {
            measure.is_worse(may, old.mean, new.mean, chance(old, new).unwrap_or(noise))
        });
        self
    }
}

pub fn differences(runs: &[Run], by: By, tolerances: Tolerances) -> Vec<Difference> {
    let row = |load: String, group: &str, figure, run: &Run, value| {
        let (group, run) = (group.into(), run.name.clone());
        Difference { load, group, figure, run, value, change_percent: None, is_worse: false }
    };
    let answer =
        |run: &Run| Spread::of(run.repeats.iter().filter_map(|it| it.search.as_ref()?.answer()));
    let (Some(baseline), mut rows) = (runs.first(), Vec::new()) else { return Vec::new() };
    let is_search = baseline.repeats.iter().any(|it| it.search.is_some());
    for (index, run) in runs.iter().enumerate().filter(|_| is_search) {
        let own = row("search".into(), "", "highest load", run, answer(run));
        rows.push(own.against(
            answer(baseline).filter(|_| index > 0),
            Measure::Throughput,
            tolerances,
            0.0,
        ));
    }
    let curves: Vec<_> = runs.iter().map(|run| run.curves(by)).collect();
    for (group, curve) in &curves[0] {
        for (load, before) in &curve.points {
            let each: Vec<_> =
                curves.iter().map(|own| own.get(group).and_then(|it| it.at(*load))).collect();
            // Two searches need not try the same loads.
            let is_compared =
                |(_, (_, readings)): &(_, (_, &Option<_>))| !is_search || readings.is_some();
            for measure in Measure::ALL {
                let spread = |readings: &[Reading]| {
                    Spread::of(readings.iter().filter_map(|it| measure.of(&it.summary)))
                };
                for (index, (run, after)) in runs.iter().zip(&each).enumerate().filter(is_compared)
                {
                    let own =
                        row(load.to_string(), group, measure.name(), run, after.and_then(spread));
                    let halves =
                        before.iter().chain(after.unwrap_or_default()).map(Reading::items_ci95);
                    let noise = if measure == Measure::Throughput {
                        halves.flatten().fold(0.0, f64::hypot)
                    } else {
                        0.0
                    };
                    rows.push(own.against(
                        spread(before).filter(|_| index > 0),
                        measure,
                        tolerances,
                        noise,
                    ));
                }
            }
        }
    }
    rows
}

pub fn to_table(differences: &[Difference]) -> String {
    let rows = differences.iter().map(|it| {
        [
            it.load.clone(),
            it.group.clone(),
            it.figure.into(),
            it.run.clone(),
            it.value.map_or("none".into(), |value| format!("{:.2}", value.mean)),
            it.value
                .and_then(|it| Some(format!("± {:.2} (n={})", it.deviation?, it.repeats)))
                .unwrap_or_default(),
            it.change_percent.map(|change| format!("{change:+.1}%")).unwrap_or_default(),
            if it.is_worse { "WORSE" } else { "" }.into(),
        ]
    });
    table(["load", "", "figure", "run", "mean", "spread", "change", ""], rows)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_fall_is_worse_only_beyond_both_the_tolerance_and_the_spread() {
        let is_worse = |old: &[f64], new: &[f64]| {
            let [old, value] = [old, new].map(|values| Spread::of(values.iter().copied()));
            let (load, group, run, change_percent) = Default::default();
            let row =
                Difference { load, group, figure: "", run, value, change_percent, is_worse: false };
            let may = Tolerances { throughput: 5.0, latency: 0.0, errors: 0.0 };
            row.against(old, Measure::Throughput, may, 0.0).is_worse
        };
        assert!(is_worse(&[100.0, 101.0, 99.0], &[90.0, 91.0, 89.0]) && is_worse(&[100.0], &[]));
        assert!(!is_worse(&[100.0, 120.0, 80.0], &[90.0, 110.0, 70.0]));
        assert!(!is_worse(&[100.0], &[96.0]) && !is_worse(&[100.0], &[200.0]));
    }
}
