//! The tenants' series, and the part of a page that one tenant may see.

use std::collections::HashSet;

use super::scrape::flag;
use crate::{
    admin::status, base::metrics::Series, client::Client, gateway::Gateway, tenants::Usage,
};

type Counted = (&'static str, &'static str, fn(&Usage) -> f64);

const COUNTERS: [Counted; 5] = [
    ("tenant_gpu_seconds_total", "GPU execution time.", |usage| usage.gpu_seconds),
    ("tenant_requests_total", "Inference requests, however they ended.", |usage| {
        usage.requests as f64
    }),
    ("tenant_request_bytes_total", "Bytes of requests, inflated.", |usage| {
        usage.request_bytes as f64
    }),
    ("tenant_reply_bytes_total", "Bytes of replies.", |usage| usage.reply_bytes as f64),
    ("tenant_wait_seconds_total", "Time that requests waited in the gateway.", |usage| {
        usage.wait_seconds
    }),
];

pub fn add_tenants(series: &Series, gateway: &Gateway) {
    let rows = gateway.usage.rows();
    for (name, help, value) in COUNTERS {
        let counter = series.counter(name, help, &["tenant", "pool", "model"]);
        rows.iter()
            .for_each(|row| counter(&[&row.tenant, &row.pool, &row.model], value(&row.usage)));
    }
    let total = gateway.dispatcher.gpus();
    series.gauge("gpus", "GPUs of the servers that take work.", &[])(&[], total.into());

    let gauge = |name, help| series.gauge(name, help, &["tenant"]);
    let gpus = gauge("tenant_gpus", "GPUs in use over the last second.");
    let cap = gauge("tenant_cap_gpus", "The tenant's cap, if it has one.");
    let guarantee = gauge("tenant_guarantee_gpus", "The tenant's guarantee.");
    let weight = gauge("tenant_weight", "The tenant's weight.");
    let waiting = gauge("tenant_waiting", "Requests that wait in the gateway.");
    let delay = gauge("tenant_queue_delay_seconds", "How long its next requests have waited.");
    let capped = gauge("tenant_capped", "Whether its work waits on its cap.");
    for tenant in status::tenants(gateway).iter().filter(|tenant| !tenant.template) {
        let name = &[tenant.name.as_str()];
        gpus(name, tenant.gpus);
        tenant.cap.inspect(|&gpus| cap(name, gpus));
        guarantee(name, tenant.guarantee);
        weight(name, tenant.weight);
        waiting(name, tenant.waiting as f64);
        delay(name, tenant.queue_delay_seconds);
        capped(name, flag(tenant.waiting_for.as_deref() == Some("cap")));
    }
}

/// Leaves out the series of other tenants, and of models and pools that the client cannot reach.
pub fn visible_to(client: &Client, page: &str) -> String {
    let view = client.view();
    let pools: HashSet<_> =
        view.backends().map(|backend| backend.config.load().pool.name.clone()).collect();
    let is_visible = |(key, value): (&str, String)| match key {
        "tenant" => value == client.tenant.name,
        "model" => value.is_empty() || view.versions_of(&value).next().is_some(),
        "pool" => value.is_empty() || pools.contains(&value),
        _ => true,
    };
    page.split_inclusive('\n')
        .filter(|line| line.starts_with('#') || labels(line).all(is_visible))
        .collect()
}

fn labels(line: &str) -> impl Iterator<Item = (&str, String)> {
    let mut rest = line.split_once('{').map_or("", |(_, labels)| labels);
    std::iter::from_fn(move || {
        let (key, quoted) = rest.split_once("=\"")?;
        let (mut chars, mut value) = (quoted.chars(), String::new());
        while let Some(next) = chars.next().filter(|&next| next != '"') {
            value.push(match next {
                '\\' => chars.next().map(|escaped| if escaped == 'n' { '\n' } else { escaped })?,
                plain => plain,
            });
        }
        rest = chars.as_str();
        Some((key.trim_start_matches([',', ' ']), value))
    })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_name_cannot_pose_as_labels() {
        let found: Vec<_> =
            super::labels(r#"m{model="a,tenant=",tenant="b\",pool=\"c\\"} 1"#).collect();
        assert_eq!(found, [("model", "a,tenant=".into()), ("tenant", r#"b",pool="c\"#.into())]);
    }
}
