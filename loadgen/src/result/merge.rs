//! Joins the result files of jobs that ran the same plan without a link.

use anyhow::{Context, ensure};
use serde_json::Value;

use super::{Level, Results};

/// Jobs of one plan may differ in addresses, credentials and seeds.
fn essence(settings: &Value) -> Vec<&Value> {
    let workloads = settings["workloads"].as_array().into_iter().flatten();
    let keys = ["model", "version", "load", "amount", "stages", "mix"];
    workloads
        .flat_map(|workload| keys.map(|key| &workload[key]))
        .chain([&settings["length"]])
        .collect()
}

/// Each result comes with its file's name. Levels are matched by their load.
pub fn merge(files: Vec<(String, Results)>) -> anyhow::Result<Results> {
    let (first_name, first) = files.first().context("give the files to merge")?;
    let (first_name, unit) =
        (first_name.clone(), first.levels.first().map(|level| level.load.unit()));
    let mut merged = Results::new(first.settings.clone());
    for (name, results) in files {
        for level in &results.levels {
            let own = level.load.unit();
            ensure!(
                unit.is_none_or(|unit| unit == own),
                "{name} varies {own}, and {first_name} does not"
            );
        }
        if essence(&results.settings) != essence(&merged.settings) {
            merged.notes.push(format!(
                "the settings of {name} differ from those of {first_name}, which are the ones kept"
            ));
        }
        results.machines.into_iter().for_each(|(site, machine)| merged.add_machine(&site, machine));
        merged.notes.extend(results.notes.iter().map(|note| format!("{name}: {note}")));
        for Level { load, parts } in results.levels {
            let place =
                merged.levels.iter().position(|level| level.load == load).unwrap_or_else(|| {
                    merged.levels.push(Level { load, parts: Vec::new() });
                    merged.levels.len() - 1
                });
            let known = &mut merged.levels[place].parts;
            for part in parts {
                let is_new = known.iter().all(|other| {
                    (&other.site, &other.workload, other.began, &other.tally.histogram_us)
                        != (&part.site, &part.workload, part.began, &part.tally.histogram_us)
                });
                ensure!(
                    is_new,
                    "{name} repeats a measurement of site '{}' that another file has",
                    part.site
                );
                known.push(part);
            }
        }
    }
    Ok(merged)
}
