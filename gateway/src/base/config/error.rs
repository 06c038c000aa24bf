use std::fmt;

/// Where a setting was made: `file:line`, a flag, or a default.
#[derive(Clone, Debug, PartialEq)]
pub struct Origin(pub String);

#[derive(Debug, PartialEq, thiserror::Error)]
pub struct ConfigError {
    origin: Origin,
    problem: String,
    fix: Option<String>,
}

impl Origin {
    pub const DEFAULTS: &str = "the defaults";

    pub fn error(&self, problem: impl fmt::Display) -> ConfigError {
        ConfigError { origin: self.clone(), problem: problem.to_string(), fix: None }
    }
}

impl ConfigError {
    pub fn fix(self, fix: impl fmt::Display) -> ConfigError {
        ConfigError { fix: Some(fix.to_string()), ..self }
    }

    /// Suggests the nearest of `known` if `given` looks like a slip, and else lists them.
    pub fn suggest<'a>(self, given: &str, known: impl IntoIterator<Item = &'a str>) -> ConfigError {
        let known: Vec<&str> = known.into_iter().collect();
        let likeness =
            |name: &str| strsim::jaro_winkler(&given.to_lowercase(), &name.to_lowercase());
        match known.iter().max_by(|a, b| likeness(a).total_cmp(&likeness(b))) {
            Some(nearest) if likeness(nearest) > 0.8 => {
                self.fix(format_args!("did you mean `{nearest}`?"))
            }
            Some(_) => self.fix(format_args!("use one of: {}", known.join(", "))),
            None => self,
        }
    }
}

impl fmt::Display for ConfigError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.origin.0, self.problem)?;
        self.fix.iter().try_for_each(|fix| write!(f, "; {fix}"))
    }
}
