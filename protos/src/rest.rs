//! The routes of Triton's HTTP API.

use http::{HeaderName, Method};

/// The length of a body's JSON part. Zero means that the body is one raw tensor.
pub const JSON_LENGTH: HeaderName = HeaderName::from_static("inference-header-content-length");

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Route {
    Live,
    Ready,
    ServerMetadata,
    AllStatistics,
    Index,
    Load(String),
    Unload(String),
    /// `kind` is "system" or "cuda"; an empty `region` means all.
    SharedMemory {
        kind: &'static str,
        region: String,
        action: SharedMemoryAction,
    },
    /// The trace settings of one model, or of the server.
    Trace(Option<String>),
    Logging,
    Model {
        name: String,
        version: String,
        action: ModelAction,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ModelAction {
    Metadata,
    Ready,
    Config,
    Statistics,
    Infer,
    Generate,
    GenerateStream,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum SharedMemoryAction {
    Status,
    Register,
    Unregister,
}

impl ModelAction {
    const ALL: [(ModelAction, &str); 7] = [
        (ModelAction::Metadata, ""),
        (ModelAction::Ready, "ready"),
        (ModelAction::Config, "config"),
        (ModelAction::Statistics, "stats"),
        (ModelAction::Infer, "infer"),
        (ModelAction::Generate, "generate"),
        (ModelAction::GenerateStream, "generate_stream"),
    ];

    /// The path of this action on a model. An empty version leaves the choice to the server.
    pub fn path(self, name: &str, version: &str) -> String {
        let mut path = String::with_capacity(48 + name.len());
        path.push_str("/v2/models/");
        path.push_str(name);
        if !version.is_empty() {
            path.push_str("/versions/");
            path.push_str(version);
        }
        if self != ModelAction::Metadata {
            path.push('/');
            path.extend(
                Self::ALL.iter().find(|(action, _)| *action == self).map(|(_, word)| *word),
            );
        }
        path
    }
}

impl Route {
    /// Like Triton, takes names as they are spelt, without percent-decoding.
    pub fn parse(path: &str) -> Option<Route> {
        let segments: Vec<&str> = path.strip_prefix('/')?.splitn(8, '/').collect();
        if segments.contains(&"") {
            return None;
        }
        Some(match *segments.strip_prefix(&["v2"])? {
            [] => Route::ServerMetadata,
            ["health", "live"] => Route::Live,
            ["health", "ready"] => Route::Ready,
            ["logging"] => Route::Logging,
            ["trace", "setting"] => Route::Trace(None),
            ["repository", "index"] => Route::Index,
            ["repository", "models", name, "load"] => Route::Load(name.into()),
            ["repository", "models", name, "unload"] => Route::Unload(name.into()),
            ["systemsharedmemory", ref rest @ ..] => Route::shared_memory("system", rest)?,
            ["cudasharedmemory", ref rest @ ..] => Route::shared_memory("cuda", rest)?,
            ["models", "stats"] => Route::AllStatistics,
            ["models", name, "trace", "setting"] => Route::Trace(Some(name.into())),
            ["models", name, "versions", version, ref rest @ ..] => {
                Route::model(name, version, rest)?
            }
            ["models", name, ref rest @ ..] => Route::model(name, "", rest)?,
            _ => return None,
        })
    }

    fn shared_memory(kind: &'static str, rest: &[&str]) -> Option<Route> {
        let (region, word) = match *rest {
            [word] => ("", word),
            ["region", region, word] => (region, word),
            _ => return None,
        };
        let action = match word {
            "status" => SharedMemoryAction::Status,
            "register" => SharedMemoryAction::Register,
            "unregister" => SharedMemoryAction::Unregister,
            _ => return None,
        };
        Some(Route::SharedMemory { kind, region: region.into(), action })
    }

    fn model(name: &str, version: &str, rest: &[&str]) -> Option<Route> {
        let word = rest.first().copied().unwrap_or_default();
        let &(action, _) = ModelAction::ALL.iter().find(|(_, known)| *known == word)?;
        (rest.len() <= 1).then(|| Route::Model {
            name: name.into(),
            version: version.into(),
            action,
        })
    }

    pub fn allows(&self, method: &Method) -> bool {
        use ModelAction::{Generate, GenerateStream, Infer};
        match self {
            Route::Trace(_) | Route::Logging => method == Method::GET || method == Method::POST,
            Route::Index
            | Route::Load(_)
            | Route::Unload(_)
            | Route::SharedMemory {
                action: SharedMemoryAction::Register | SharedMemoryAction::Unregister,
                ..
            }
            | Route::Model { action: Infer | Generate | GenerateStream, .. } => {
                method == Method::POST
            }
            _ => method == Method::GET,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_model_path_parses_back() {
        for (action, _) in ModelAction::ALL {
            for (name, version) in [("deepmet", ""), ("a%2Fb", "12"), ("infer", "1")] {
                let route = Route::Model { name: name.into(), version: version.into(), action };
                assert_eq!(Route::parse(&action.path(name, version)), Some(route));
            }
        }
    }

    #[test]
    fn near_misses_are_no_routes() {
        for path in
            ["", "/v2/", "/v2/models", "/v2/models//infer", "/v2/models/m/infer/more", "//v2"]
        {
            assert_eq!(Route::parse(path), None, "{path}");
        }
    }
}
