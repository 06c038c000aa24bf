//! Runs `loadgen` as a process of its own, from the testbed's one binary.

use std::{net::SocketAddr, path::Path, process::Stdio};

use anyhow::{Context, ensure};
use serde_json::Value;
use tokio::{
    io::{AsyncBufReadExt, AsyncReadExt, BufReader},
    process::Command,
};

pub struct Measured {
    pub text: String,
    /// The first level of the result file.
    pub level: Value,
}

/// With no `sites` it is `loadgen run`. Each site is an agent that reaches `target` at an address of its own.
pub async fn measure(
    program: &Path,
    target: &str,
    scenario: &str,
    sites: &[(&str, SocketAddr)],
) -> anyhow::Result<Measured> {
    let folder = tempfile::tempdir()?;
    std::fs::write(folder.path().join("scenario.toml"), scenario)?;
    // The folder's name is random, and the link stays on loopback.
    let loadgen = |arguments: String| {
        let mut command = Command::new(program);
        command
            .arg("loadgen")
            .args(arguments.split(' '))
            .current_dir(&folder)
            .env("LOADGEN_TOKEN", folder.path());
        command.stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true).spawn()
    };
    let command = match sites.len() {
        0 => "run".into(),
        agents => format!("coordinate --listen 127.0.0.1:0 --wait 1m --agents {agents}"),
    };
    let mut leader = loadgen(format!(
        "{command} -i grpc -u {target} --scenario scenario.toml --json result.json"
    ))?;
    let (mut output, mut text) =
        (BufReader::new(leader.stdout.take().context("its output is piped")?), String::new());
    let mut agents = Vec::new();
    if !sites.is_empty() {
        output.read_line(&mut text).await?;
        let address = std::mem::take(&mut text).trim().replace("listening coordinator=", "");
        for (site, address_there) in sites {
            agents.push(loadgen(format!(
                "agent --no-tls --coordinator {address} --site {site} --allow {target}={address_there}"
            ))?);
        }
    }
    output.read_to_string(&mut text).await?;
    let ended = leader.wait_with_output().await?;
    ensure!(
        ended.status.success(),
        "loadgen failed: {text}{}",
        String::from_utf8_lossy(&ended.stderr)
    );
    let mut result: Value =
        serde_json::from_slice(&std::fs::read(folder.path().join("result.json"))?)?;
    let level = result["levels"][0].take();
    ensure!(level["errors"] == serde_json::json!({}), "requests failed: {text}");
    Ok(Measured { text, level })
}
