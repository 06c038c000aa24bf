//! Slurm's and HTCondor's commands. They get their arguments as they are, through no shell.

use std::process::Command;

use anyhow::Context;

use super::plan::{Job, State};
use crate::{
    app::tool::{output_of, slurm},
    base::{
        config::{BatchSystem, Provision},
        secrets::{ADMIN_TOKEN_VARIABLE, READ_TOKEN_VARIABLE},
    },
};

pub struct Batch<'a> {
    config: &'a Provision,
    user: String,
}

impl<'a> Batch<'a> {
    pub fn new(config: &'a Provision) -> anyhow::Result<Batch<'a>> {
        Ok(Batch { config, user: output_of(Command::new("id").arg("-un"))?.trim().into() })
    }

    /// This user's jobs that have the label.
    pub fn list(&self) -> anyhow::Result<Vec<Job>> {
        let (label, user) = (&self.config.label, &self.user);
        let text = match self.config.system {
            BatchSystem::Slurm => output_of(
                slurm("squeue")
                    .args(["--noheader", "--all", "--format=%i %T %r"])
                    .args([format!("--user={user}"), format!("--name={label}")]),
            ),
            BatchSystem::HtCondor => output_of(
                Command::new("condor_q")
                    .args([
                        "-constraint",
                        &format!("JobBatchName =?= {label:?} && Owner =?= {user:?}"),
                    ])
                    .args(["-af:j", "JobStatus"]),
            ),
        };
        Ok(text?.lines().filter_map(parse_job).collect())
    }

    pub fn submit(&self) -> anyhow::Result<String> {
        let Provision { label, script, arguments, .. } = self.config;
        let (program, own) = match self.config.system {
            BatchSystem::Slurm => ("sbatch", ["--parsable", "--job-name", label]),
            BatchSystem::HtCondor => ("condor_submit", ["-terse", "-batch-name", label]),
        };
        let mut command = Command::new(program);
        command.args(arguments).args(own).arg(script).current_dir(script.with_file_name(""));
        // By default a job gets the whole environment.
        command.env_remove(ADMIN_TOKEN_VARIABLE).env_remove(READ_TOKEN_VARIABLE);
        let text = output_of(&mut command)?;
        let first_word = |line: &str| line.split([';', ' ']).next().map(String::from);
        text.lines()
            .filter_map(first_word)
            .rfind(|id| is_id(id))
            .with_context(|| format!("{program} names no job"))
    }

    /// Asks a running job to finish its work and end.
    pub fn drain(&self, job: &str) -> anyhow::Result<()> {
        match self.config.system {
            // Only the script, since Triton would stop at once.
            BatchSystem::Slurm => {
                output_of(slurm("scancel").args(["--batch", "--signal=TERM", job])).map(drop)
            }
            BatchSystem::HtCondor => self.cancel(job),
        }
    }

    pub fn cancel(&self, job: &str) -> anyhow::Result<()> {
        let mut command = match self.config.system {
            BatchSystem::Slurm => slurm("scancel"),
            BatchSystem::HtCondor => Command::new("condor_rm"),
        };
        output_of(command.arg(job)).map(drop)
    }
}

/// Anything else could pass for a flag, or for a user with all their jobs.
fn is_id(text: &str) -> bool {
    text.starts_with(|c: char| c.is_ascii_digit())
        && text.chars().all(|c| c.is_ascii_digit() || "._".contains(c))
}

fn parse_job(line: &str) -> Option<Job> {
    let mut words = line.split_whitespace();
    let id = words.next().filter(|id| is_id(id))?.into();
    let state = match words.next()? {
        "PENDING" if words.any(|word| word.starts_with("JobHeld") || word == "held") => State::Held,
        "PENDING" | "CONFIGURING" | "REQUEUED" | "1" => State::Pending,
        "RUNNING" | "SUSPENDED" | "2" | "7" => State::Starting,
        "5" => State::Held,
        _ => State::Ending,
    };
    Some(Job { id, state, load: 0 })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn both_queues_are_read_and_other_lines_are_not() {
        for (line, expected) in [
            ("17 PENDING Resources", Some(State::Pending)),
            ("17 PENDING launch failed requeued held", Some(State::Held)),
            ("17 RUNNING None", Some(State::Starting)),
            ("17 COMPLETING None", Some(State::Ending)),
            ("4.0 2", Some(State::Starting)),
            ("4.0 5", Some(State::Held)),
            ("CLUSTER: gpu", None),
            ("-all 1", None),
        ] {
            assert_eq!(parse_job(line).map(|job| job.state), expected, "{line}");
        }
    }
}
