//! The `loadgen` program. Its interface is its command line; this library serves the
//! workspace's demo, and is not a stable API.

mod client;
mod driver;
mod options;
mod record;
mod report;
mod workload;

use std::{ffi::OsString, process::ExitCode, sync::Arc};

use anyhow::ensure;
use clap::Parser;
use options::Command;
use tokio_util::sync::CancellationToken;
#[doc(hidden)]
pub use {
    options::RunOptions,
    record::{Latencies, Level},
    report::histogram,
};

#[doc(hidden)]
pub fn main(arguments: impl IntoIterator<Item = OsString>) -> ExitCode {
    let Command::Run(options) = Command::parse_from(arguments);
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
    match runtime.map_err(Into::into).and_then(|runtime| runtime.block_on(run(&options))) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            eprintln!("error: {error:#}");
            ExitCode::FAILURE
        }
    }
}

async fn run(options: &RunOptions) -> anyhow::Result<()> {
    let result_file = options.json.as_deref().map(report::ResultFile::create).transpose()?;
    let stop = CancellationToken::new();
    let interrupted = stop.clone();
    tokio::spawn(async move { tokio::signal::ctrl_c().await.map(|()| interrupted.cancel()) });

    let levels = measure(options, &stop, |text| report::print(&text)).await?;
    if let Some(file) = result_file {
        file.write(options, &levels)?;
    }
    ensure!(levels.iter().any(|level| level.latencies.count() > 0), "no request succeeded");
    Ok(())
}

/// Runs every load level, and gives `show` the text for people as it goes.
#[doc(hidden)]
pub async fn measure(
    options: &RunOptions,
    stop: &CancellationToken,
    show: impl Fn(String),
) -> anyhow::Result<Vec<Level>> {
    let client = Arc::new(client::Client::connect(options).await?);
    let model = client.describe(&options.model, &options.version).await?;
    let workload = Arc::new(workload::Workload::new(options, &model)?);
    show(report::heading(options, &model, &workload));
    let mut levels = Vec::new();
    for load in options.loads().take_while(|_| !stop.is_cancelled()) {
        let level = driver::run(&client, &workload, options, load, stop).await;
        show(report::summary(&level));
        levels.push(level);
    }
    Ok(levels)
}
