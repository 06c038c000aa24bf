//! What a whole experiment's jobs ask of a pool, in the simulator.

use std::str::FromStr;

use clap::value_parser;
use serde_json::json;

use crate::{
    sample,
    sim::{self, Arrivals, Clients, Model, Scenario, Server},
};

const THREADS_PER_JOB: u32 = 4;
const GPUS_PER_SERVER: u32 = 4;
/// Every thread starts at once, so the first seconds are left out.
const MEASURED: std::ops::Range<f64> = 4.0..7.0;

#[derive(clap::Args)]
pub struct Options {
    /// Of four threads each
    #[arg(long, value_parser = value_parser!(u32).range(1..=100_000))]
    jobs: u32,
    /// Of four GPUs each
    #[arg(long, value_parser = value_parser!(u32).range(1..=1000))]
    servers: u32,
    /// How long a thread computes between two calls to one model, on average
    #[arg(long, default_value_t = 1000, value_parser = value_parser!(u32).range(100..))]
    think_ms: u32,
    /// A model's batch time, and the rows of each call to it; may be repeated
    #[arg(long = "model", required = true, value_name = "NAME,FIXED_MS,ROW_MS,MAX_BATCH,ROWS")]
    calls: Vec<Call>,
    #[arg(long, default_value_t = 1)]
    seed: u64,
    /// Print each model's figures as a line of JSON
    #[arg(long)]
    json: bool,
}

#[derive(Clone)]
struct Call {
    name: String,
    model: Model,
    rows: u32,
}

impl FromStr for Call {
    type Err = String;

    fn from_str(text: &str) -> Result<Call, String> {
        let [name, fixed_ms, row_ms, max_batch, rows] = text.split(',').collect::<Vec<_>>()[..]
        else {
            return Err("expected NAME,FIXED_MS,ROW_MS,MAX_BATCH,ROWS".into());
        };
        let time = |ms: &str| {
            let parsed = ms.parse().ok().filter(|ms| (0.0..=1000.0).contains(ms));
            parsed.ok_or(format!("{ms} is not a time from 0 to 1000 ms"))
        };
        let count = |rows: &str, most: u32| {
            let parsed = rows.parse().ok().filter(|rows| (1..=most).contains(rows));
            parsed.ok_or(format!("{rows} is not a number of rows from 1 to {most}"))
        };
        let model = Model::batched(time(fixed_ms)?, time(row_ms)?, count(max_batch, 1 << 20)?);
        Ok(Call { name: name.into(), model, rows: count(rows, model.max_batch)? })
    }
}

pub fn run(options: &Options) {
    let Options { jobs, servers, think_ms, seed, .. } = *options;
    let threads = Arrivals::Closed(jobs * THREADS_PER_JOB, f64::from(think_ms) / 1e3);
    let callers = |(model, call): (usize, &Call)| Clients {
        model,
        ..Clients::new(threads, call.rows..=call.rows)
    };
    let outcome = sim::run(&Scenario {
        models: options.calls.iter().map(|call| call.model).collect(),
        servers: vec![Server { gpus: GPUS_PER_SERVER, ..Server::new(1.0) }; servers as usize],
        clients: options.calls.iter().enumerate().map(callers).collect(),
        seconds: MEASURED.end,
        seed,
        ..Scenario::default()
    });
    let case = format!("{jobs} jobs, {} GPUs", servers * GPUS_PER_SERVER);
    for (index, Call { name, .. }) in options.calls.iter().enumerate() {
        let own = || outcome.served(MEASURED).filter(|record| record.clients == index);
        let rate = own().count() as f64 / (MEASURED.end - MEASURED.start);
        let (p99, gpus) = (sim::latency_ms(own(), 99.0), outcome.gpus(index, MEASURED));
        match options.json {
            true => sample::print(&case, name, json!({ "rate": rate, "p99": p99, "gpus": gpus })),
            false => println!(
                "Simulated, {case}, {name}: {rate:.0} requests/s, p99 {p99:.1} ms, {gpus:.1} GPUs busy"
            ),
        }
    }
}
