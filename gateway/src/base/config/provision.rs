//! The file of `tidegate provision`.

use std::{
    num::NonZeroU32,
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Deserialize;
use toml::Spanned;

use super::{ConfigError, parse_url, resolve::check_name, text::Text, units::Span};

const MOST_JOBS: u32 = 4096;

#[derive(Clone, Copy, Debug, Deserialize, PartialEq)]
#[serde(rename_all = "lowercase")]
pub enum BatchSystem {
    Slurm,
    HtCondor,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct File {
    admin: Option<Spanned<String>>,
    ca: Option<PathBuf>,
    pool: Spanned<String>,
    name: Option<Spanned<String>>,
    system: BatchSystem,
    script: Spanned<PathBuf>,
    #[serde(default)]
    arguments: Vec<String>,
    #[serde(default)]
    min: u32,
    max: Spanned<u32>,
    gpus_per_job: Option<NonZeroU32>,
    interval: Option<Span>,
    scale_down_after: Option<Span>,
    start_timeout: Option<Span>,
}

pub struct Provision {
    pub admin: String,
    pub ca: Option<PathBuf>,
    pub pool: String,
    /// The name of its jobs, by which it knows them.
    pub label: String,
    pub system: BatchSystem,
    pub script: PathBuf,
    pub arguments: Vec<String>,
    pub min: u32,
    pub max: u32,
    pub gpus_per_job: u32,
    pub interval: Duration,
    pub scale_down_after: Duration,
    pub start_timeout: Duration,
}

impl Provision {
    pub fn load(path: &Path) -> Result<Provision, ConfigError> {
        let text = Text::read(path)?;
        let file: File = text.parse()?;
        let name = file.name.as_ref().unwrap_or(&file.pool);
        check_name(name.get_ref(), &text.origin(name.span()))?;
        if let Some(admin) = &file.admin {
            parse_url(admin.get_ref(), &text.origin(admin.span()))?;
        }
        if !(file.min..=MOST_JOBS).contains(file.max.get_ref()) {
            let problem = format!("`max` must be from `min` to {MOST_JOBS}");
            return Err(text.origin(file.max.span()).error(problem));
        }
        let script = text.beside(file.script.get_ref());
        let script = script.canonicalize().map_err(|error| {
            let problem = format!("cannot find {}: {error}", script.display());
            text.origin(file.script.span()).error(problem)
        })?;
        if !script.is_file() {
            let problem = format!("{} is not a file", script.display());
            return Err(text.origin(file.script.span()).error(problem));
        }
        let or = |span: Option<Span>, seconds| span.map_or(Duration::from_secs(seconds), |it| it.0);
        Ok(Provision {
            admin: file.admin.map_or("http://127.0.0.1:8003".into(), Spanned::into_inner),
            ca: file.ca.map(|path| text.beside(&path)),
            label: format!("tidegate-{name}"),
            pool: file.pool.into_inner(),
            system: file.system,
            script,
            arguments: file.arguments,
            min: file.min,
            max: file.max.into_inner(),
            gpus_per_job: file.gpus_per_job.map_or(1, NonZeroU32::get),
            interval: or(file.interval, 15).max(Duration::from_millis(100)),
            scale_down_after: or(file.scale_down_after, 300),
            start_timeout: or(file.start_timeout, 900),
        })
    }
}
