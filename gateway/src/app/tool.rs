//! Runs other people's programs, such as a batch system's.

use std::{
    process::{Command, Stdio},
    sync::mpsc,
    time::Duration,
};

use anyhow::{Context, bail, ensure};
use rustix::process::{Pid, Signal, kill_process};
use tidegate_protos::text::{decode, printable};

/// A batch system's tools hang while its controller is away, and `nvidia-smi` on a broken GPU.
const PATIENCE: Duration = Duration::from_secs(60);

/// Slurm's tools take filters from the variables that people set for themselves.
pub fn slurm(program: &str) -> Command {
    let (mut command, prefix) = (Command::new(program), format!("{}_", program.to_uppercase()));
    let names = std::env::vars_os().map(|(name, _)| name);
    names
        .filter(|name| name.to_string_lossy().starts_with(&prefix))
        .for_each(|name| _ = command.env_remove(name));
    command
}

pub fn output_of(command: &mut Command) -> anyhow::Result<String> {
    let name = command.get_program().to_string_lossy().into_owned();
    let command = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let child = command.spawn().with_context(|| format!("cannot run {name}"))?;
    let (pid, (done, output)) = (Pid::from_child(&child), mpsc::channel());
    std::thread::spawn(move || done.send(child.wait_with_output()));
    let Ok(output) = output.recv_timeout(PATIENCE) else {
        let _ = kill_process(pid, Signal::KILL);
        bail!("{name} does not answer");
    };
    let output = output?;
    ensure!(output.status.success(), "{name} failed: {}", printable(decode(&output.stderr).trim()));
    Ok(decode(&output.stdout))
}
