//! The process that a node's command starts, with all that it starts in turn.

use std::{
    ffi::OsString,
    io,
    net::{Ipv4Addr, SocketAddr, TcpListener},
    os::unix::process::CommandExt,
    process::{self, Command, ExitStatus, Stdio},
    time::Duration,
};

use anyhow::Context;
use rustix::process::{Pid, Signal, kill_process_group};
use tokio::time::{Instant, sleep};

use crate::base::config::HostPort;

/// It has no work by then, so little is lost by killing it.
const EXIT_TIME: Duration = Duration::from_secs(5);
/// Kills its process group when its input ends, and so also if the node itself is killed.
const GUARD: &str = "trap '' TERM INT HUP; read -r _; kill -s KILL 0";

pub struct Child {
    process: process::Child,
    guard: process::Child,
}

/// The middle one of three, below those that the kernel gives to outgoing connections.
pub fn free_ports() -> anyhow::Result<HostPort> {
    let at = |port| SocketAddr::from((Ipv4Addr::LOCALHOST, port));
    let is_free = |&port: &u16| (port - 1..=port + 1).all(|it| TcpListener::bind(at(it)).is_ok());
    let port = (0..1000).map(|_| rand::random_range(20_000..32_000)).find(is_free);
    Ok(at(port.context("there are no three free ports in a row; give --triton")?).into())
}

impl Child {
    pub fn start(
        program: &OsString,
        arguments: &[OsString],
        grpc: &HostPort,
    ) -> anyhow::Result<Child> {
        let mut guard = Command::new("/bin/sh");
        let guard = guard.args(["-c", GUARD]).stdin(Stdio::piped()).process_group(0).spawn()?;
        let flags =
            [("http", -1), ("grpc", 0), ("metrics", 1)].into_iter().flat_map(|(name, step)| {
                let port = grpc.neighbour(step).port();
                [format!("--{name}-address={}", grpc.host()), format!("--{name}-port={port}")]
            });
        let mut command = Command::new(program);
        command.args(arguments).args(flags).stdin(Stdio::null()).process_group(guard.id() as i32);
        let process =
            command.spawn().with_context(|| format!("cannot run {}", program.display()))?;
        Ok(Child { process, guard })
    }

    pub fn exit(&mut self) -> io::Result<Option<ExitStatus>> {
        self.process.try_wait()
    }

    pub async fn stop(mut self) {
        let group = Pid::from_child(&self.guard);
        for signal in [Signal::TERM, Signal::KILL] {
            let (_, began) = (kill_process_group(group, signal), Instant::now());
            while matches!(self.exit(), Ok(None)) && began.elapsed() < EXIT_TIME {
                sleep(Duration::from_millis(20)).await;
            }
        }
        let _ = self.guard.wait();
    }
}
