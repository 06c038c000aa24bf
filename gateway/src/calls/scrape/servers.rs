//! The servers' `nv_*` series, labelled by pool and backend.

use std::{collections::BTreeMap, fmt::Write, time::Duration};

use super::{labels::labels, sums::Sums};
use futures_util::future::join_all;
use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::{
    base::live::Live,
    services::catalog::{Catalog, View},
    upstream::{Backend, whole_response},
};

/// Well under Prometheus's usual scrape timeout of ten seconds.
const TIMEOUT: Duration = Duration::from_secs(2);
const LARGEST_PAGE: usize = 8 << 20;

#[derive(Default)]
pub struct Pages(Mutex<Collected>);

#[derive(Default)]
struct Collected {
    /// Scrapes that wait for the same collection share it.
    began: Option<Instant>,
    merged: Merged,
    sums: Sums,
}

impl Pages {
    /// With a view, also the plain sums over what it reaches.
    pub async fn read(&self, catalog: &Live<Catalog>, summed: Option<&View>) -> String {
        let asked = Some(Instant::now());
        let collected = &mut *self.0.lock().await;
        if collected.began <= asked {
            let (began, catalog) = (Instant::now(), catalog.load_full());
            // A linked gateway's servers are on its own page, and it may be reading ours.
            let up = catalog.backends.iter().filter(|it| it.is_up() && it.far_gateway().is_none());
            let pages = join_all(up.map(|backend| fetch(backend))).await;
            (collected.began, collected.merged) = (Some(began), Merged::default());
            collected.sums.make_room(&catalog);
            for (backend, page) in pages.into_iter().flatten() {
                let pool = backend.pool();
                collected.merged.add(&page, &pool.name, &backend.name);
                collected.sums.add(&backend.name, pool.index, &page);
            }
        }
        let mut merged = collected.merged.clone();
        if let Some(view) = summed {
            let counts = |model: &str, pool| {
                view.pools.contains(pool) && view.versions_of(model).next().is_some()
            };
            collected.sums.lines(counts).for_each(|(series, value)| merged.add_sum(series, value));
        }
        merged.into_text()
    }
}

async fn fetch(backend: &Backend) -> Option<(&Backend, String)> {
    let page = async { whole_response(backend.upstream.metrics().await?, LARGEST_PAGE).await };
    let response = tokio::time::timeout(TIMEOUT, page).await.ok()?.ok()?;
    let page = response.status().is_success().then(|| response.body().to_bytes())?;
    let (page, pool) = (String::from_utf8_lossy(&page), backend.pool());
    let admission = backend.upstream.node().and(pool.admission.as_ref());
    let Some(admission) = admission else { return Some((backend, page.into())) };
    let is_offered =
        |line: &&str| labels(line).all(|(key, it)| key != "model" || admission.allows_model(&it));
    Some((backend, page.split_inclusive('\n').filter(is_offered).collect()))
}

/// The format wants each family in one piece, under one header.
#[derive(Clone, Default)]
struct Merged(BTreeMap<String, Family>);

#[derive(Clone, Default)]
struct Family {
    help: Option<String>,
    kind: Option<String>,
    samples: String,
}

impl Merged {
    fn add(&mut self, page: &str, pool: &str, backend: &str) {
        let mut declared = "";
        for line in page.lines() {
            let mut words = line.split(' ');
            if let (Some("#"), Some(keyword), Some(name)) =
                (words.next(), words.next(), words.next())
            {
                if name.starts_with("nv_") && matches!(keyword, "HELP" | "TYPE") {
                    declared = name;
                    let family = self.0.entry(name.into()).or_default();
                    (if keyword == "HELP" { &mut family.help } else { &mut family.kind })
                        .get_or_insert_with(|| line.into());
                }
                continue;
            }
            let Some((name, rest)) = line
                .find(['{', ' '])
                .map(|end| line.split_at(end))
                .filter(|_| line.starts_with("nv_"))
            else {
                continue;
            };
            let is_part =
                matches!(name.strip_prefix(declared), Some("" | "_sum" | "_count" | "_bucket"));
            let samples = &mut self
                .0
                .entry(if is_part { declared } else { name }.into())
                .or_default()
                .samples;
            // As Prometheus does, a server's own label of the same name is kept under a prefix.
            let own = rest
                .strip_prefix('{')
                .map_or_else(|| format!("}}{rest}"), |labels| format!(",{labels}"));
            let own = own
                .replace(",pool=\"", ",exported_pool=\"")
                .replace(",backend=\"", ",exported_backend=\"");
            let _ = writeln!(samples, "{name}{{pool=\"{pool}\",backend=\"{backend}\"{own}");
        }
    }

    fn add_sum(&mut self, series: &str, value: u64) {
        let name = series.split('{').next().unwrap_or_default();
        let family = self.0.entry(name.into()).or_default();
        family.kind.get_or_insert_with(|| format!("# TYPE {name} counter"));
        let _ = writeln!(family.samples, "{series} {value}");
    }

    fn into_text(self) -> String {
        let families = self.0.into_values().filter(|family| !family.samples.is_empty());
        families
            .flat_map(|family| {
                family
                    .help
                    .into_iter()
                    .chain(family.kind)
                    .map(|line| line + "\n")
                    .chain([family.samples])
            })
            .collect()
    }
}

#[cfg(feature = "fuzzing")]
pub fn fuzz(page: &str) {
    let mut merged = Merged::default();
    merged.add(page, "p", "b");
    let mut sums = Sums::default();
    [page, page].iter().for_each(|page| sums.add("b", 0, page));
    sums.lines(|_, _| true).for_each(|(series, value)| merged.add_sum(series, value));
    assert!(
        merged.into_text().lines().all(|line| line.starts_with("nv_") || line.starts_with("# "))
    );
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn families_of_two_servers_are_joined_under_one_header() {
        let page = "# TYPE nv_a summary\nnv_a_sum{model=\"m\",pool=\"x\"} 1\n# TYPE nv_b gauge\nnv_b 2\nother 3\n";
        let mut merged = Merged::default();
        merged.add(page, "t4", "a:1");
        merged.add(page, "v100", "b:1");
        let expected = [
            "# TYPE nv_a summary",
            r#"nv_a_sum{pool="t4",backend="a:1",model="m",exported_pool="x"} 1"#,
            r#"nv_a_sum{pool="v100",backend="b:1",model="m",exported_pool="x"} 1"#,
            "# TYPE nv_b gauge",
            r#"nv_b{pool="t4",backend="a:1"} 2"#,
            r#"nv_b{pool="v100",backend="b:1"} 2"#,
        ];
        assert_eq!(merged.into_text().lines().collect::<Vec<_>>(), expected);
    }
}
