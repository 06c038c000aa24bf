//! `--metrics-listen`: the run so far, for Prometheus.

use std::{
    collections::BTreeMap, convert::Infallible, fmt::Write, net::SocketAddr, sync::Arc,
    time::Duration,
};

use anyhow::Context;
use bytes::Bytes;
use http::{Response, StatusCode, header};
use http_body_util::Full;
use hyper::{server::conn::http1, service::service_fn};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{net::TcpListener, task::JoinSet};
use tokio_util::task::AbortOnDropHandle;

use crate::result::{Label, Part, tally::Tally};

const MAX_SCRAPES: usize = 16;
const SCRAPE_TIMEOUT: Duration = Duration::from_secs(10);
const BUCKETS: [f64; 20] = [
    0.001, 0.002, 0.005, 0.01, 0.015, 0.02, 0.03, 0.05, 0.075, 0.1, 0.15, 0.2, 0.3, 0.5, 1.0, 2.0,
    5.0, 10.0, 60.0, 300.0,
];

/// A suffix to the name, further labels, and the value.
type Sample = (&'static str, String, f64);
type Counter = (&'static str, &'static str, fn(&Tally) -> u64);

const COUNTERS: [Counter; 5] = [
    ("requests_total", "Requests that were served.", |tally| tally.histogram_us.count()),
    ("items_total", "Rows that were served.", |tally| tally.finished.items.0),
    ("events_total", "Events that jobs completed.", |tally| tally.finished.events.0),
    ("sent_bytes_total", "Bytes of served requests.", |tally| tally.finished.sent_bytes.0),
    ("received_bytes_total", "Bytes of their replies.", |tally| tally.finished.received_bytes.0),
];

/// By the labels of a site and a workload.
#[derive(Default)]
pub struct Live(Mutex<BTreeMap<String, Series>>);

#[derive(Default)]
struct Series {
    earlier_levels: Tally,
    total: Tally,
    load: f64,
    round_trip_ms: Option<f64>,
}

fn quoted(text: &str) -> String {
    format!("\"{}\"", text.replace('\\', "\\\\").replace('"', "\\\"").replace('\n', "\\n"))
}

impl Live {
    /// `parts` hold all of the level so far.
    pub fn update<'a>(&self, load: Label, parts: impl Iterator<Item = &'a Part>, is_final: bool) {
        let mut all = self.0.lock();
        all.values_mut().for_each(|series| series.total = series.earlier_levels.clone());
        for part in parts {
            let labels = format!("site={},workload={}", quoted(&part.site), quoted(&part.workload));
            if all.len() < 4096 || all.contains_key(&labels) {
                let series = all.entry(labels).or_default();
                series.total.merge(&part.tally);
                (series.load, series.round_trip_ms) = (load.value(), part.round_trip_ms);
            }
        }
        all.values_mut()
            .filter(|_| is_final)
            .for_each(|series| series.earlier_levels = series.total.clone());
    }

    fn page(&self) -> String {
        let (all, mut page) = (self.0.lock(), String::new());
        let mut family =
            |name: &str, kind: &str, help: &str, samples: &dyn Fn(&Series) -> Vec<Sample>| {
                let _ =
                    writeln!(page, "# HELP loadgen_{name} {help}\n# TYPE loadgen_{name} {kind}");
                for (labels, series) in all.iter() {
                    for (suffix, more, value) in samples(series) {
                        let _ = writeln!(page, "loadgen_{name}{suffix}{{{labels}{more}}} {value}");
                    }
                }
            };
        let plain = |value: Option<f64>| {
            value.into_iter().map(|value| ("", String::new(), value)).collect()
        };
        for (name, help, count) in COUNTERS {
            family(name, "counter", help, &|series| plain(Some(count(&series.total) as f64)));
        }
        family("load", "gauge", "The level's concurrency, rate, jobs or scale.", &|series| {
            plain(Some(series.load))
        });
        family("round_trip_seconds", "gauge", "To the target, without load.", &|series| {
            plain(series.round_trip_ms.map(|ms| ms / 1e3))
        });
        family("errors_total", "counter", "Requests that failed.", &|series| {
            let errors = series.total.errors.iter();
            errors
                .map(|(cause, errors)| {
                    ("", format!(",cause={}", quoted(cause)), errors.histogram_us.count() as f64)
                })
                .collect()
        });
        family("latency_seconds", "histogram", "From when a served request was due.", &|series| {
            let (latencies, pairs) =
                (&series.total.histogram_us, series.total.histogram_us.pairs().collect::<Vec<_>>());
            let below = |edge: f64| {
                pairs
                    .iter()
                    .take_while(|pair| pair.0 as f64 <= edge * 1e6)
                    .map(|pair| pair.1)
                    .sum::<u64>()
            };
            let count = latencies.count() as f64;
            let buckets = BUCKETS
                .iter()
                .map(|&edge| ("_bucket", format!(",le=\"{edge}\""), below(edge) as f64));
            let sum = count * latencies.mean_ms() / 1e3;
            buckets
                .chain([
                    ("_bucket", ",le=\"+Inf\"".into(), count),
                    ("_sum", String::new(), sum),
                    ("_count", String::new(), count),
                ])
                .collect()
        });
        page
    }

    /// Serves until the handle is dropped.
    pub async fn serve(
        self: Arc<Self>,
        address: SocketAddr,
    ) -> anyhow::Result<AbortOnDropHandle<()>> {
        let listener = TcpListener::bind(address)
            .await
            .with_context(|| format!("cannot listen on {address}"))?;
        super::text::print(&format!("listening metrics={}\n", listener.local_addr()?));
        Ok(AbortOnDropHandle::new(tokio::spawn(async move {
            let mut scrapes = JoinSet::new();
            loop {
                while scrapes.try_join_next().is_some() {}
                let Some((stream, _)) =
                    listener.accept().await.ok().filter(|_| scrapes.len() < MAX_SCRAPES)
                else {
                    tokio::time::sleep(Duration::from_millis(10)).await;
                    continue;
                };
                let live = self.clone();
                let answer = service_fn(move |request| {
                    std::future::ready(Ok::<_, Infallible>(live.answer(request.uri().path())))
                });
                let connection = http1::Builder::new()
                    .keep_alive(false)
                    .serve_connection(TokioIo::new(stream), answer);
                scrapes.spawn(tokio::time::timeout(SCRAPE_TIMEOUT, connection));
            }
        })))
    }

    fn answer(&self, path: &str) -> Response<Full<Bytes>> {
        let (status, page) = if path == "/metrics" {
            (StatusCode::OK, self.page())
        } else {
            (StatusCode::NOT_FOUND, String::new())
        };
        let response = Response::builder()
            .status(status)
            .header(header::CONTENT_TYPE, "text/plain; version=0.0.4");
        response.body(page.into()).unwrap_or_default()
    }
}
