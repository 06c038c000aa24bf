//! What an operator has changed, over what the file says.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize};
use tidegate_scheduler::TenantSpec;

use crate::base::config::{Amount, TenantRules};

/// By the name of a tenant, template or group.
#[derive(Clone, Debug, Default, Deserialize, PartialEq, Serialize)]
pub struct Overrides(pub BTreeMap<String, Override>);

#[derive(Clone, Copy, Debug, Default, Deserialize, PartialEq, Serialize)]
#[serde(default, deny_unknown_fields)]
pub struct Override {
    /// `Some(None)` lifts the file's cap.
    #[serde(deserialize_with = "present", skip_serializing_if = "Option::is_none")]
    pub cap: Option<Option<f64>>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub guarantee: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub weight: Option<f64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub opportunistic: Option<bool>,
}

fn present<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<Option<f64>>, D::Error> {
    Deserialize::deserialize(deserializer).map(Some)
}

impl Override {
    pub fn check(&self) -> Result<(), String> {
        [
            (Amount::Cap, self.cap.flatten()),
            (Amount::Guarantee, self.guarantee),
            (Amount::Weight, self.weight),
        ]
        .into_iter()
        .try_for_each(|(amount, value)| value.map_or(Ok(()), |value| amount.check(value).map(drop)))
    }

    pub fn over(self, under: Override) -> Override {
        Override {
            cap: self.cap.or(under.cap),
            guarantee: self.guarantee.or(under.guarantee),
            weight: self.weight.or(under.weight),
            opportunistic: self.opportunistic.or(under.opportunistic),
        }
    }

    /// A cap, or being opportunistic, wins over a guarantee.
    pub fn apply(self, file: TenantSpec) -> TenantSpec {
        let (cap, opportunistic) =
            (self.cap.unwrap_or(file.cap), self.opportunistic.unwrap_or(file.opportunistic));
        let most = if opportunistic { 0.0 } else { cap.unwrap_or(f64::MAX) };
        let guarantee = self.guarantee.unwrap_or(file.guarantee).min(most);
        TenantSpec { weight: self.weight.unwrap_or(file.weight), guarantee, cap, opportunistic }
    }

    pub fn keys(&self) -> Vec<String> {
        let keys = [
            ("cap", self.cap.is_some()),
            ("guarantee", self.guarantee.is_some()),
            ("weight", self.weight.is_some()),
            ("opportunistic", self.opportunistic.is_some()),
        ];
        keys.into_iter().filter(|(_, is_set)| *is_set).map(|(key, _)| key.into()).collect()
    }
}

impl Overrides {
    pub fn named(&self, name: &str) -> Override {
        self.0.get(name).copied().unwrap_or_default()
    }

    pub fn of(&self, name: &str, rules: &TenantRules) -> Override {
        self.named(name).over(self.named(&rules.name))
    }

    pub fn spec(&self, name: &str, rules: &TenantRules) -> TenantSpec {
        self.of(name, rules).apply(rules.spec)
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `None` resets it.
    pub fn change(&mut self, name: &str, changed: Option<Override>) {
        let before = self.0.remove(name).unwrap_or_default();
        self.0.extend(changed.map(|changed| (name.into(), changed.over(before))));
    }
}
