//! A gateway process in front of emulators.

use std::{fmt::Write, net::SocketAddr, path::Path, process::Stdio, time::Duration};

use anyhow::Context;
use tidegate_emulator::Emulator;
use tidegate_protos::tls::{Alpn, Authorities, Connector};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
};

/// Killed on drop.
pub struct Gateway {
    process: Child,
    pub http: SocketAddr,
    pub grpc: SocketAddr,
    pub metrics: SocketAddr,
    _folder: tempfile::TempDir,
}

impl Gateway {
    /// `program` is the testbed's binary. `settings` is TOML beyond the endpoints and pools.
    pub async fn start(
        program: &Path,
        pools: &[(&str, &[Emulator])],
        settings: &str,
    ) -> anyhow::Result<Gateway> {
        let mut config = format!("{settings}\n");
        for (name, emulators) in pools {
            let backends = emulators.iter().map(|emulator| {
                let [http, grpc, metrics] = emulator.addresses();
                format!("{{ grpc = \"{grpc}\", http = \"{http}\", metrics = \"{metrics}\" }}")
            });
            writeln!(
                config,
                "[pools.{name}]\nbackends = [{}]",
                backends.collect::<Vec<_>>().join(", ")
            )?;
        }
        Gateway::with_config(program, &config).await
    }

    pub async fn with_config(program: &Path, config: &str) -> anyhow::Result<Gateway> {
        let folder = tempfile::tempdir()?;
        let path = folder.path().join("tidegate.toml");
        std::fs::write(&path, config)?;

        let mut command = Command::new(program);
        command.args(["tidegate", "serve", "--log-level=error", "--config"]).arg(&path);
        command.args([
            "--http=127.0.0.1:0",
            "--grpc=127.0.0.1:0",
            "--metrics=127.0.0.1:0",
            "--admin=127.0.0.1:0",
        ]);
        let mut process = command.stdout(Stdio::piped()).kill_on_drop(true).spawn()?;
        let mut lines = BufReader::new(process.stdout.take().context("no output")?).lines();
        let line = tokio::time::timeout(Duration::from_secs(60), lines.next_line())
            .await??
            .context("the gateway did not start")?;
        let address = |key: &str| -> anyhow::Result<SocketAddr> {
            Ok(line
                .split(' ')
                .find_map(|word| word.strip_prefix(key))
                .with_context(|| format!("no {key} in {line}"))?
                .parse()?)
        };
        Ok(Gateway {
            http: address("http=")?,
            grpc: address("grpc=")?,
            metrics: address("metrics=")?,
            process,
            _folder: folder,
        })
    }

    /// The sum of the series that start with `prefix`.
    pub async fn metric(&self, prefix: &str) -> anyhow::Result<f64> {
        let client = reqwest::Client::builder()
            .tls_backend_preconfigured(
                Connector::new(&Authorities::default(), None)?.settings(Alpn::Http1),
            )
            .no_proxy()
            .build()?;
        let page =
            client.get(format!("http://{}/metrics", self.metrics)).send().await?.text().await?;
        let values = page
            .lines()
            .filter(|line| line.starts_with(prefix))
            .filter_map(|line| line.rsplit(' ').next()?.parse::<f64>().ok());
        values.reduce(|a, b| a + b).with_context(|| format!("there is no metric {prefix}"))
    }

    /// Resident bytes and open descriptors, where there is a `/proc` to say.
    pub fn footprint(&self) -> Option<(u64, usize)> {
        let folder = Path::new("/proc").join(self.process.id()?.to_string());
        let status = std::fs::read_to_string(folder.join("status")).ok()?;
        let kilobytes: u64 = status
            .lines()
            .find_map(|line| line.strip_prefix("VmRSS:"))?
            .trim()
            .strip_suffix(" kB")?
            .parse()
            .ok()?;
        Some((kilobytes * 1024, std::fs::read_dir(folder.join("fd")).ok()?.count()))
    }
}

/// Polls until `condition` holds. The limit only guards against a hang.
pub async fn eventually(
    what: &str,
    mut condition: impl AsyncFnMut() -> anyhow::Result<bool>,
) -> anyhow::Result<()> {
    let poll = async {
        while !condition().await? {
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    };
    tokio::time::timeout(Duration::from_secs(90), poll)
        .await
        .with_context(|| format!("waited in vain for {what}"))?
}
