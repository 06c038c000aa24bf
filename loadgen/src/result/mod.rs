//! The result file: what was measured, from which every summary is derived anew.

pub mod latencies;
pub mod merge;
pub mod summary;
pub mod tally;
pub mod timeline;

use std::{
    collections::BTreeMap,
    path::Path,
    time::{SystemTime, UNIX_EPOCH},
};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::{summary::Summary, tally::Tally};

const FORMAT_VERSION: u64 = 1;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Results {
    pub loadgen_version: String,
    /// The plan, with its seed.
    pub settings: Value,
    pub machines: BTreeMap<String, Machine>,
    /// What happened to the run as a whole, such as a lost agent.
    pub notes: Vec<String>,
    pub search: Option<Found>,
    pub levels: Vec<Level>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Machine {
    pub host: String,
    pub system: String,
    pub processor: String,
    pub cores: usize,
}

/// The outcome of a search.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Found {
    pub goal: String,
    /// The highest load that met it, and the lowest that did not.
    pub passed: Option<Label>,
    pub failed: Option<Label>,
}

/// Stored as `{"concurrency": 4}`.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Label {
    Concurrency(u64),
    Rate(f64),
    Jobs(u64),
    Scale(f64),
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Level {
    pub load: Label,
    pub parts: Vec<Part>,
}

/// One workload at one site, in one level.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Part {
    pub site: String,
    pub workload: String,
    pub model: String,
    pub server: String,
    pub is_emulated: bool,
    pub is_decoupled: bool,
    pub has_cache: bool,
    /// Unix seconds at which the level began. The measured time is `seconds` long, `from` later.
    pub began: f64,
    pub from: f64,
    pub seconds: f64,
    pub round_trip_ms: Option<f64>,
    /// What its jobs would do if every call were as quick as the quickest of the run.
    pub unloaded_events_per_second: Option<f64>,
    /// The model's, and then those of an ensemble's components.
    pub statistics: Vec<ServerTimes>,
    pub gpus: BTreeMap<String, Gpu>,
    pub warnings: Vec<Warning>,
    pub tally: Tally,
}

/// The change of a model's statistics over the measured time, from all of its clients.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ServerTimes {
    pub model: String,
    pub version: String,
    pub requests: f64,
    pub items: f64,
    /// How many more times an ensemble calls it, after the first.
    #[serde(default)]
    pub repeats: u32,
    /// Seconds, summed over the requests.
    pub total: f64,
    pub queue: f64,
    pub compute_input: f64,
    pub compute_infer: f64,
    pub compute_output: f64,
    pub cache_hit: f64,
    pub cache_miss: f64,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Gpu {
    pub utilization: Option<f64>,
    pub watts: Option<f64>,
    pub most_memory_bytes: Option<f64>,
    pub total_memory_bytes: Option<f64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Warning {
    pub kind: WarningKind,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum WarningKind {
    GeneratorLimited,
    QueueGrowing,
    Unstable,
    Partial,
    NoOverlap,
    NoMetrics,
}

impl Results {
    pub fn new(settings: Value) -> Results {
        Results {
            loadgen_version: env!("CARGO_PKG_VERSION").into(),
            settings,
            ..Results::default()
        }
    }

    /// A site may have several.
    pub fn add_machine(&mut self, site: &str, machine: Machine) {
        let numbered = (2..).map(|number| format!("{site} #{number}"));
        let mut keys = std::iter::once(site.to_owned()).chain(numbered);
        let key = keys.find(|key| self.machines.get(key).is_none_or(|known| *known == machine));
        self.machines.insert(key.unwrap_or_default(), machine);
    }

    pub fn read(path: &Path) -> anyhow::Result<Results> {
        let text = tidegate_protos::text::read(path);
        let results = text.map_err(Into::into).and_then(|text| Results::parse(&text));
        results.with_context(|| format!("cannot read the result {}", path.display()))
    }

    pub fn parse(text: &str) -> anyhow::Result<Results> {
        #[derive(Deserialize)]
        struct Head {
            format_version: u64,
        }
        let version = serde_json::from_str::<Head>(text)?.format_version;
        ensure!(
            version == FORMAT_VERSION,
            "it has format_version {version}, and this loadgen reads {FORMAT_VERSION}"
        );
        let results: Results = serde_json::from_str(text)?;
        results.levels.iter().flat_map(|level| &level.parts).try_for_each(Part::check)?;
        Ok(results)
    }

    /// With each level's summaries, for programs that would rather not merge histograms.
    pub fn file(&self) -> impl Serialize {
        #[derive(Serialize)]
        struct File<'a> {
            format_version: u64,
            #[serde(flatten)]
            results: Head<'a>,
            levels: Vec<FileLevel<'a>>,
        }
        #[derive(Serialize)]
        struct Head<'a> {
            loadgen_version: &'a str,
            settings: &'a Value,
            machines: &'a BTreeMap<String, Machine>,
            notes: &'a [String],
            search: &'a Option<Found>,
        }
        #[derive(Serialize)]
        struct FileLevel<'a> {
            load: Label,
            #[serde(flatten)]
            all: Summary,
            sites: BTreeMap<&'a str, Summary>,
            workloads: BTreeMap<&'a str, Summary>,
            parts: &'a [Part],
        }
        let levels = self.levels.iter().map(|level| FileLevel {
            load: level.load,
            all: level.summary(),
            sites: level.by(|part| &part.site),
            workloads: level.by(|part| &part.workload),
            parts: &level.parts,
        });
        let Results { loadgen_version, settings, machines, notes, search, .. } = self;
        let results = Head { loadgen_version, settings, machines, notes, search };
        File { format_version: FORMAT_VERSION, results, levels: levels.collect() }
    }
}

impl Level {
    pub fn summary(&self) -> Summary {
        Summary::of(&self.parts.iter().collect::<Vec<_>>())
    }

    pub fn by<'a>(&'a self, key: impl Fn(&'a Part) -> &'a String) -> BTreeMap<&'a str, Summary> {
        let mut groups = BTreeMap::<_, Vec<_>>::new();
        self.parts.iter().for_each(|part| groups.entry(key(part).as_str()).or_default().push(part));
        groups.into_iter().map(|(name, parts)| (name, Summary::of(&parts))).collect()
    }
}

impl Part {
    /// For one that came from a file or an agent.
    pub fn check(&self) -> anyhow::Result<()> {
        let has_sane_times =
            [self.began, self.from, self.seconds].iter().all(|time| (0.0..1e11).contains(time));
        ensure!(
            has_sane_times && self.tally.timeline.is_valid(),
            "site '{}' has impossible times",
            self.site
        );
        Ok(())
    }
}

impl Label {
    pub fn unit(self) -> &'static str {
        match self {
            Label::Concurrency(_) => "concurrency",
            Label::Rate(_) => "rate",
            Label::Jobs(_) => "jobs",
            Label::Scale(_) => "scale",
        }
    }

    pub fn value(self) -> f64 {
        match self {
            Label::Concurrency(count) | Label::Jobs(count) => count as f64,
            Label::Rate(value) | Label::Scale(value) => (value * 1e6).round() / 1e6,
        }
    }
}

impl std::fmt::Display for Label {
    fn fmt(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        write!(f, "{} {}", self.unit(), self.value())
    }
}

impl Machine {
    pub fn here() -> Machine {
        let (system, cpus) =
            (rustix::system::uname(), std::fs::read_to_string("/proc/cpuinfo").unwrap_or_default());
        let processor =
            cpus.lines().find_map(|line| Some(line.strip_prefix("model name")?.split_once(':')?.1));
        let words = [system.sysname(), system.release(), system.machine()]
            .map(|word| word.to_string_lossy());
        Machine {
            host: system.nodename().to_string_lossy().into(),
            system: words.join(" "),
            processor: processor.unwrap_or_default().trim().into(),
            cores: std::thread::available_parallelism().map_or(1, Into::into),
        }
    }
}

pub fn unix_seconds(time: SystemTime) -> f64 {
    time.duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}
