//! The servers' `nv_*` series, labelled by pool and backend.

use std::{collections::BTreeMap, fmt::Write, sync::Arc, time::Duration};

use tokio::sync::Mutex;
use tokio::time::Instant;

use crate::{
    base::live::Live,
    services::catalog::Catalog,
    upstream::{Backend, whole_response},
};

/// Well under Prometheus's usual scrape timeout of ten seconds.
const TIMEOUT: Duration = Duration::from_secs(2);
const LARGEST_PAGE: usize = 8 << 20;

/// Scrapes that wait for the same collection share it.
#[derive(Default)]
pub struct Pages(Mutex<Option<(Instant, Arc<str>)>>);

impl Pages {
    pub async fn read(&self, catalog: &Live<Catalog>) -> Arc<str> {
        let asked = Instant::now();
        let mut cached = self.0.lock().await;
        if let Some((_, text)) = cached.as_ref().filter(|(began, _)| *began >= asked) {
            return text.clone();
        }
        let (began, catalog) = (Instant::now(), catalog.load_full());
        let up = catalog.backends.iter().filter(|backend| backend.is_up());
        let mut merged = Merged::default();
        for (backend, page) in futures_util::future::join_all(up.map(|backend| fetch(backend)))
            .await
            .into_iter()
            .flatten()
        {
            merged.add(&page, &backend.config.load().pool.name, &backend.name);
        }
        cached.insert((began, merged.into_text().into())).1.clone()
    }
}

async fn fetch(backend: &Backend) -> Option<(&Backend, String)> {
    let page = async { whole_response(backend.upstream.metrics().await?, LARGEST_PAGE).await };
    let response = tokio::time::timeout(TIMEOUT, page).await.ok()?.ok()?;
    response
        .status()
        .is_success()
        .then(|| (backend, String::from_utf8_lossy(&response.body().to_bytes()).into()))
}

/// The format wants each family in one piece, under one header.
#[derive(Default)]
struct Merged(BTreeMap<String, Family>);

#[derive(Default)]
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
