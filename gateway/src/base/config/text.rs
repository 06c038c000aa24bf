//! Reads the file as people save it, and points at its lines.

use std::{
    ops::Range,
    path::{Path, PathBuf},
};

use serde::de::DeserializeOwned;

use super::{ConfigError, Origin};

#[derive(Debug, Default)]
pub struct Text {
    pub path: PathBuf,
    content: String,
}

impl Text {
    pub fn read(path: &Path) -> Result<Text, ConfigError> {
        let unreadable = |error| {
            Origin(path.display().to_string()).error(format_args!("cannot be read: {error}"))
        };
        Ok(Text::new(path, &std::fs::read(path).map_err(unreadable)?))
    }

    pub fn new(path: &Path, bytes: &[u8]) -> Text {
        Text { path: path.into(), content: tidegate_protos::text::decode(bytes) }
    }

    /// A path as the file means it.
    pub fn beside(&self, path: &Path) -> PathBuf {
        self.path.with_file_name("").join(path)
    }

    pub fn origin(&self, span: Range<usize>) -> Origin {
        Origin(format!("{}:{}", self.path.display(), self.line_index(span.start) + 1))
    }

    fn line_index(&self, offset: usize) -> usize {
        self.content.bytes().take(offset).filter(|&byte| byte == b'\n').count()
    }

    pub fn parse<T: DeserializeOwned>(&self) -> Result<T, ConfigError> {
        toml::from_str(&self.content).map_err(|error| self.explain(&error))
    }

    fn explain(&self, error: &toml::de::Error) -> ConfigError {
        let span = error.span().unwrap_or_default();
        let line = self.content.lines().nth(self.line_index(span.start)).unwrap_or_default();
        let (origin, message) = (self.origin(span), error.message());
        // serde puts the given name, and then the known ones, in backticks.
        let mut names = message.split('`').skip(1).step_by(2);
        for (prefix, noun) in [("unknown field", "key"), ("unknown variant", "value")] {
            if message.starts_with(prefix) {
                let given = names.next().unwrap_or_default();
                return origin
                    .error(format_args!("unknown {noun} `{given}`"))
                    .suggest(given, names);
            }
        }
        // Text that stands where a table or list belongs may be a token.
        let expected = message
            .strip_prefix("invalid type: string")
            .and_then(|rest| rest.rsplit_once(", expected "));
        let error = match expected.filter(|(_, kind)| {
            ["table", "struct", "map", "sequence"].iter().any(|word| kind.contains(word))
        }) {
            Some((_, kind)) => origin.error(format_args!("invalid type: string, expected {kind}")),
            None => origin.error(message),
        };
        if line.contains(['“', '”', '‘', '’']) {
            error.fix("replace the curly quotes with straight ones (\")")
        } else if line.starts_with("```") {
            error.fix("remove the Markdown fence")
        } else if line.contains('\u{a0}') {
            error.fix("replace the non-breaking spaces with plain ones")
        } else if message.contains("expected a sequence") {
            error.fix("write a list, in square brackets")
        } else if message.starts_with("invalid type: string")
            && ["expected f64", "expected u", "expected a nonzero", "expected a boolean"]
                .iter()
                .any(|kind| message.contains(kind))
        {
            error.fix("write it without quotes")
        } else if !line.contains(['"', '\''])
            && line.contains('=')
            && !message.contains("duplicate")
            && !message.starts_with("invalid value: integer")
        {
            error.fix("text, addresses, times and sizes go in double quotes")
        } else {
            error
        }
    }
}
