//! Several results side by side. Results with one label are repeats of one run, and the first run
//! is the baseline.

mod differences;
mod doubts;
mod measures;
pub mod pair;

use std::collections::BTreeMap;

pub use differences::{Difference, differences, to_table};
pub use doubts::doubts;
pub use measures::Tolerances;

use crate::{
    figure::{
        Figure,
        course::{Curve, Reading, load_figures},
        level::percentiles,
        report::mark,
    },
    result::{Level, Part, Results, latencies::Latencies, summary::Summary},
};

/// Latency distributions are drawn at this many loads, the highest that all runs share.
const MOST_DISTRIBUTIONS: usize = 8;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum By {
    Run,
    Site,
    Workload,
}

pub struct Run {
    pub name: String,
    pub repeats: Vec<Results>,
}

/// Each comes with its file's name. Two files are never taken for repeats.
pub fn runs(files: Vec<(String, Results)>) -> Vec<Run> {
    let label = |results: &Results| results.label.clone().filter(|it| !it.trim().is_empty());
    let usual = |(file, results): &(String, Results)| {
        label(results).or(results.gpu_types()).unwrap_or(file.clone())
    };
    let (names, mut runs): (Vec<_>, Vec<Run>) = (files.iter().map(usual).collect(), Vec::new());
    for (index, file) in files.into_iter().enumerate() {
        let is_shared = names.iter().filter(|other| **other == names[index]).count() > 1;
        let name = match &names[index] {
            own if !is_shared || names.len() > 2 && label(&file.1).is_some() => own.clone(),
            own if *own == file.0 => format!("{own} #{}", index + 1),
            own => format!("{own} ({})", file.0),
        };
        match runs.iter_mut().find(|run| run.name == name) {
            Some(run) => run.repeats.push(file.1),
            None => runs.push(Run { name, repeats: vec![file.1] }),
        }
    }
    runs
}

impl By {
    fn key(self, part: &Part) -> &str {
        match self {
            By::Run => "",
            By::Site => &part.site,
            By::Workload => &part.workload,
        }
    }
}

impl Run {
    /// By site or workload, or one under an empty name. Loads are those of all sites.
    pub fn curves(&self, by: By) -> BTreeMap<&str, Curve<'_>> {
        let mut curves = BTreeMap::<_, Curve>::new();
        let levels = self
            .repeats
            .iter()
            .enumerate()
            .flat_map(|(file, it)| it.levels.iter().map(move |level| (file, level)));
        for (file, level) in levels {
            for (key, parts) in level.groups(|part| by.key(part)) {
                let name = if key.is_empty() {
                    self.name.clone()
                } else {
                    format!("{}: {key}", self.name)
                };
                let curve = curves.entry(key).or_insert_with(|| Curve { name, ..Curve::default() });
                curve
                    .add(level.total_load(), Reading { summary: Summary::of(&parts), parts, file });
            }
        }
        curves
    }

    pub fn levels(&self) -> impl Iterator<Item = &Level> + Clone {
        self.repeats.iter().flat_map(|results| &results.levels)
    }
}

pub fn figures(runs: &[Run], by: By) -> Vec<Figure> {
    let curves: Vec<_> = runs.iter().flat_map(|run| run.curves(by).into_values()).collect();
    let pooled = |curve: &Curve, readings: &[Reading]| {
        let mut all = Latencies::default();
        readings.iter().for_each(|reading| all.extend(reading.summary.histogram_us.pairs()));
        (curve.name.clone(), all)
    };
    let loads =
        curves.iter().take(1).flat_map(|first| first.points.iter().rev().map(|point| point.0));
    let shared = loads.filter_map(|load| {
        let all: Option<Vec<_>> =
            curves.iter().map(|curve| Some(pooled(curve, curve.at(load)?))).collect();
        Some(percentiles(
            &format!("percentiles-{}", load.value()),
            &format!("Latency at {load}"),
            &all?,
        ))
    });
    let mut distributions: Vec<_> = shared.take(MOST_DISTRIBUTIONS).collect();
    distributions.reverse();
    if distributions.is_empty() {
        let highest = curves.iter().filter_map(|curve| {
            let (load, readings) = curve.points.last()?;
            Some((format!("{}, at {load}", curve.name), pooled(curve, readings).1))
        });
        distributions.push(percentiles(
            "percentiles",
            "Latency at each run's highest load",
            &Vec::from_iter(highest),
        ));
    }
    let all = load_figures(&curves, false).into_iter().chain(distributions);
    mark(all.collect(), runs.iter().flat_map(Run::levels).flat_map(|level| &level.parts))
}
