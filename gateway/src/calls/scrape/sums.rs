//! The servers' counters of each model, summed as if they were one Triton's. They are sums of
//! changes, so that they cannot fall when a server restarts or leaves.

use std::collections::{BTreeMap, HashMap, HashSet};

use super::labels::labels;
use crate::services::catalog::Catalog;

/// Of series, and of the values last seen of them on all servers.
const MAX_SERIES: usize = 1 << 16;
const MAX_READINGS: usize = 1 << 20;

#[derive(Default)]
pub struct Sums {
    /// By a series' name and labels, as Triton spells them.
    series: BTreeMap<String, Sum>,
    /// By the server's name, since it may leave and return with its counters as they were.
    last: HashMap<String, HashMap<String, u64>>,
}

struct Sum {
    model: String,
    by_pool: BTreeMap<u8, u64>,
}

/// Each of a page's counters that is about one model: the series, the model and the value.
fn model_counters(page: &str) -> Vec<(&str, String, u64)> {
    let declared =
        page.lines().filter_map(|line| line.strip_prefix("# TYPE ")?.strip_suffix(" counter"));
    let counters: HashSet<_> = declared.filter(|name| name.starts_with("nv_")).collect();
    let parse = |line| {
        let (series, value) = str::rsplit_once(line, ' ')?;
        // A page of another gateway has each server's series too.
        let is_plain = series.ends_with('}') && labels(series).all(|(key, _)| key != "backend");
        counters.get(series.split_once('{')?.0).filter(|_| is_plain)?;
        let (_, model) = labels(series).find(|(key, _)| *key == "model")?;
        Some((series, model, value.parse::<f64>().ok()? as u64))
    };
    page.lines().filter_map(parse).collect()
}

impl Sums {
    pub fn add(&mut self, server: &str, pool: u8, page: &str) {
        let (counters, before) =
            (model_counters(page), self.last.remove(server).unwrap_or_default());
        let fallen = counters
            .iter()
            .filter(|(series, _, value)| before.get(*series).is_some_and(|last| value < last));
        let restarted: HashSet<_> = fallen.map(|(_, model, _)| model).collect();
        let mut now = HashMap::new();
        for (series, model, value) in &counters {
            if self.series.len() >= MAX_SERIES && !self.series.contains_key(*series) {
                continue;
            }
            let last = before.get(*series).filter(|_| !restarted.contains(model)).unwrap_or(&0);
            let new = || Sum { model: model.clone(), by_pool: BTreeMap::new() };
            let sum = self
                .series
                .entry((*series).into())
                .or_insert_with(new)
                .by_pool
                .entry(pool)
                .or_default();
            *sum = sum.saturating_add(value - last);
            now.insert((*series).into(), *value);
        }
        self.last.insert(server.into(), now);
    }

    /// At the limits, models and servers that have gone make room.
    pub fn make_room(&mut self, catalog: &Catalog) {
        if self.series.len() >= MAX_SERIES {
            self.series.retain(|_, sum| catalog.models.contains_key(&sum.model));
        }
        if self.last.values().map(|server| server.len() + 1).sum::<usize>() >= MAX_READINGS {
            let present: HashSet<_> =
                catalog.backends.iter().map(|backend| &backend.name).collect();
            self.last.retain(|name, _| present.contains(name));
        }
    }

    /// The series that have a value in a pool that `counts` for their model.
    pub fn lines(&self, counts: impl Fn(&str, u8) -> bool) -> impl Iterator<Item = (&str, u64)> {
        self.series.iter().filter_map(move |(series, Sum { model, by_pool })| {
            let values =
                by_pool.iter().filter(|&(&pool, _)| counts(model, pool)).map(|(_, &value)| value);
            Some((series.as_str(), values.reduce(u64::saturating_add)?))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn page(executions: u64, rows: u64) -> String {
        let counter = |name, value| {
            format!("# TYPE {name} counter\n{name}{{model=\"m\",version=\"1\"}} {value}\n")
        };
        counter("nv_a", executions)
            + &counter("nv_b", rows)
            + "# TYPE nv_c gauge\nnv_c{model=\"m\"} 5\n"
    }

    #[test]
    fn sums_go_on_through_a_restart_and_keep_to_their_pools() {
        let mut sums = Sums::default();
        let values = |sums: &Sums, pools: &[u8]| -> Vec<_> {
            sums.lines(|_, pool| pools.contains(&pool)).map(|(_, value)| value).collect()
        };
        sums.add("a", 0, &page(10, 10));
        sums.add("b", 1, &page(1, 2));
        sums.add("a", 0, &page(12, 12));
        assert_eq!(values(&sums, &[0, 1]), [13, 14]);
        // One of its counters has already passed its old value.
        sums.add("a", 0, &page(3, 40));
        assert_eq!(
            (values(&sums, &[0]), values(&sums, &[1]), values(&sums, &[2])),
            (vec![15, 52], vec![1, 2], vec![])
        );
    }
}
