//! An ensemble's own statistics credit each request with the whole of every batch that it was in.
//! Its true time is its share of what its parts have executed.

use std::collections::BTreeMap;

use tidegate_scheduler::{Batches, Statistics};

use crate::{
    base::names::ModelKey,
    upstream::{Inventory, MAX_NESTING},
};

type Changes = BTreeMap<ModelKey, Statistics>;

fn rows(statistics: &Statistics) -> u64 {
    statistics
        .batches
        .iter()
        .fold(0, |sum, batches| sum.saturating_add(batches.rows.saturating_mul(batches.count)))
}

/// What one model has executed, out of the `changes` in one reading of its server.
pub fn executed(inventory: &Inventory, changes: &Changes, key: &ModelKey) -> Option<Statistics> {
    let (description, own) = (inventory.ready.get(key)?, changes.get(key)?);
    if description.parts().is_empty() {
        return Some(own.clone());
    }
    // Parts keep the ensemble's batch dimension. Without one, only requests compare.
    let is_batched = description.config.as_ref()?.max_batch_size > 0;
    let units = |statistics: &Statistics| if is_batched { rows(statistics) } else { statistics.requests } as f64;
    let seconds = units(own) * price(inventory, changes, key, &units, MAX_NESTING)?;
    Some(Statistics { batches: vec![Batches { rows: rows(own), count: 1, seconds }], ..*own })
}

/// GPU-seconds per unit.
fn price(
    inventory: &Inventory,
    changes: &Changes,
    key: &ModelKey,
    units: &impl Fn(&Statistics) -> f64,
    depth: u32,
) -> Option<f64> {
    let model = inventory.ready.get(key)?;
    match model.parts() {
        [] if inventory.is_beside_gpus(model) => Some(0.0),
        [] => {
            let change = changes.get(key).filter(|change| units(change) > 0.0)?;
            Some(change.batches.iter().map(|batches| batches.seconds).sum::<f64>() / units(change))
        }
        parts => {
            let depth = depth.checked_sub(1)?;
            parts
                .iter()
                .map(|part| price(inventory, changes, inventory.part(part)?.0, units, depth))
                .sum()
        }
    }
}
