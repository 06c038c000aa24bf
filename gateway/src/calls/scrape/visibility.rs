//! The part of a page that one tenant may see.

use std::collections::HashSet;

use super::labels::labels;
use crate::services::catalog::View;

pub fn filter(page: &str, tenant: &str, view: &View) -> String {
    let pools: HashSet<_> =
        view.backends().map(|backend| backend.config.load().pool.name.clone()).collect();
    let is_visible = |(key, value): (&str, String)| match key {
        "tenant" => value == tenant,
        "group" => view.rules.group.as_ref() == Some(&value),
        "model" => value.is_empty() || view.versions_of(&value).next().is_some(),
        "pool" => value.is_empty() || pools.contains(&value),
        _ => true,
    };
    page.split_inclusive('\n')
        .filter(|line| line.starts_with('#') || labels(line).all(is_visible))
        .collect()
}
