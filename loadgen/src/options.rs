use std::{path::PathBuf, str::FromStr, time::Duration};

use clap::{Parser, ValueEnum};
use humantime::parse_duration;
use serde::Serialize;

/// Bounds the tasks and sockets of one process.
pub const MAX_IN_FLIGHT: usize = 100_000;

/// Measures the throughput and latency of Triton and other KServe v2 servers.
#[derive(Parser)]
#[command(name = "loadgen", version)]
pub enum Command {
    /// Send load to one model, and report what came back
    Run(RunOptions),
}

#[derive(Parser)]
pub struct RunOptions {
    /// The model
    #[arg(short, long = "model-name", value_name = "NAME")]
    pub model: String,
    /// Its version [default: the highest]
    #[arg(short = 'x', long = "model-version", default_value = "", hide_default_value = true)]
    pub version: String,
    /// The server [default: localhost:8000, or localhost:8001 for gRPC]
    #[arg(short, long, value_name = "HOST:PORT")]
    pub url: Option<String>,
    #[arg(short = 'i', long, default_value = "http", ignore_case = true)]
    pub protocol: Protocol,
    /// Rows per request, or a range to draw them from
    #[arg(short, long = "batch-size", value_name = "N|MIN:MAX", default_value = "1")]
    pub batch: Range<u32>,
    /// The shape of an input with variable dimensions, without the batch dimension
    #[arg(long = "shape", value_name = "NAME:D1,D2")]
    pub shapes: Vec<Shape>,
    /// Closed loop: keep this many requests in flight [default: 1]
    #[arg(long, value_name = "START[:END[:STEP]]")]
    pub concurrency_range: Option<Range<u32>>,
    /// Open loop: send this many requests a second, whatever comes back
    #[arg(long, value_name = "START[:END[:STEP]]", conflicts_with = "concurrency_range")]
    pub request_rate_range: Option<Range<f64>>,
    /// The gaps between open-loop requests
    #[arg(long, default_value = "constant")]
    pub request_distribution: Distribution,
    /// How long each level is measured
    #[arg(long, default_value = "10s", value_parser = parse_span)]
    pub duration: Duration,
    /// Load before that, which is not counted [default: 1s, or none with --request-count]
    #[arg(long, value_parser = parse_span)]
    pub warmup: Option<Duration>,
    /// Measure this many requests in place of a duration
    #[arg(long, value_name = "N", conflicts_with = "duration", value_parser = clap::value_parser!(u64).range(1..))]
    pub request_count: Option<u64>,
    /// Count a request as failed after this long. gRPC also tells the server
    #[arg(long, value_parser = parse_span)]
    pub timeout: Option<Duration>,
    /// gRPC connections. HTTP takes one per request in flight
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = clap::value_parser!(u16).range(1..))]
    pub connections: u16,
    /// The length of random BYTES elements
    #[arg(long, value_name = "N", default_value_t = 128)]
    pub string_length: u32,
    /// The value of every BYTES element, in place of random text
    #[arg(long, value_name = "TEXT")]
    pub string_data: Option<String>,
    /// Fixes the data, batch sizes and arrival times
    #[arg(long, default_value_t = 0)]
    pub seed: u64,
    /// Also write the result to this file
    #[arg(long, value_name = "FILE")]
    pub json: Option<PathBuf>,
    /// Give each request an id: this text and a number
    #[arg(long, value_name = "TEXT")]
    pub id_prefix: Option<String>,
    /// Show no progress bar
    #[arg(long)]
    pub no_progress: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Protocol {
    Grpc,
    Http,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Distribution {
    Constant,
    Poisson,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Load {
    Concurrency(u32),
    Rate(f64),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Range<T> {
    pub start: T,
    pub end: T,
    step: T,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Shape {
    pub input: String,
    pub dims: Vec<i64>,
}

impl RunOptions {
    pub fn address(&self) -> &str {
        let url = self.url.as_deref().unwrap_or(if self.protocol == Protocol::Grpc {
            "localhost:8001"
        } else {
            "localhost:8000"
        });
        let url = url.trim().trim_end_matches('/');
        url.strip_prefix("http://").or(url.strip_prefix("grpc://")).unwrap_or(url)
    }

    pub fn warmup(&self) -> Duration {
        self.warmup.unwrap_or(Duration::from_secs(self.request_count.is_none().into()))
    }

    pub fn loads(&self) -> Box<dyn Iterator<Item = Load> + Send> {
        match (self.request_rate_range, self.concurrency_range) {
            (Some(rates), _) => Box::new(rates.values().map(Load::Rate)),
            (None, Some(counts)) => {
                Box::new(counts.values().map(|count| Load::Concurrency(count as u32)))
            }
            (None, None) => Box::new(std::iter::once(Load::Concurrency(1))),
        }
    }
}

impl<T: Copy + Into<f64>> Range<T> {
    fn values(self) -> impl Iterator<Item = f64> {
        let (start, end, step) = (self.start.into(), self.end.into(), self.step.into());
        (0..)
            .map(move |index| start + f64::from(index) * step)
            .take_while(move |value| *value <= end + step * 1e-9)
    }
}

impl<T: Copy + FromStr + Into<f64> + From<u8>> FromStr for Range<T> {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let number = |part: &str| {
            let number = part
                .trim()
                .parse()
                .ok()
                .filter(|number: &T| (1e-6..=1e9).contains(&(*number).into()));
            number.ok_or_else(|| format!("`{part}` is not a positive number of the right kind"))
        };
        let range = match text.split(':').map(number).collect::<Result<Vec<T>, _>>()?[..] {
            [start] => Range { start, end: start, step: 1.into() },
            [start, end] => Range { start, end, step: 1.into() },
            [start, end, step] => Range { start, end, step },
            _ => return Err("write START, START:END or START:END:STEP".into()),
        };
        if range.end.into() < range.start.into() {
            Err("the end is below the start".into())
        } else {
            Ok(range)
        }
    }
}

impl FromStr for Shape {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        // TensorFlow's names contain colons.
        let (input, dims) = text.rsplit_once(':').ok_or("write NAME:D1,D2")?;
        let dim = |dim: &str| {
            dim.trim()
                .parse::<u32>()
                .map(i64::from)
                .map_err(|_| format!("`{dim}` is not a dimension"))
        };
        Ok(Shape { input: input.into(), dims: dims.split(',').map(dim).collect::<Result<_, _>>()? })
    }
}

fn parse_span(text: &str) -> Result<Duration, String> {
    let span =
        parse_duration(text).map_err(|error| format!("{error}; write it as 10s or 500ms"))?;
    if span.as_secs() > 366 * 24 * 3600 { Err("that is more than a year".into()) } else { Ok(span) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn ranges_include_their_end() {
        let values = |text: &str| text.parse::<Range<f64>>().map(|range| range.values().count());
        assert_eq!((values("4"), values("1:4"), values("0.1:0.3:0.1")), (Ok(1), Ok(4), Ok(3)));
        assert!(
            ["0", "4:1", "1:2:0", "nan", "1:2:3:4", ""].iter().all(|text| values(text).is_err())
        );
    }

    #[test]
    fn an_input_name_may_hold_colons() {
        assert_eq!("x:0:2,50".parse(), Ok(Shape { input: "x:0".into(), dims: vec![2, 50] }));
    }
}
