use serde_json::Value;

use super::plan_of;
use crate::{
    compare::{Tolerances, pair::compare},
    plan::{Length, Load, scenario::PRESETS},
    result::{Label, Results, WarningKind, merge::merge},
    verdict::Threshold,
};

fn error_of(flags: &str) -> String {
    format!("{:#}", plan_of(flags).unwrap_err())
}

fn with_scenario<T>(text: &str, check: impl FnOnce(&str) -> T) -> T {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, text).unwrap();
    check(&format!("--scenario {}", file.path().display()))
}

#[test]
fn the_defaults_are_perf_analyzers() {
    let (plan, sweep) = plan_of("-m m -a -v -v --service-kind triton --shared-memory none --percentile -1 --concurrency 2:8:2").unwrap();
    let Length::UntilStable(rule) = plan.length else { panic!("{plan:?}") };
    assert_eq!(
        (rule.window.as_secs(), rule.tolerance, rule.max_windows, rule.percentile),
        (5, 0.1, 10, None)
    );
    assert_eq!(
        (plan.label(sweep.range.end), plan.workloads[0].target.url.to_string()),
        (Label::Concurrency(8), "localhost:8000".into())
    );
}

#[test]
fn what_is_left_out_is_refused_by_name() {
    for flag in
        ["--shared-memory", "--output-shared-memory-size", "--service-kind", "--trace-level"]
    {
        assert!(error_of(&format!("-m m {flag} other")).contains(flag));
    }
}

#[test]
fn every_preset_is_a_plan_of_jobs() {
    for (name, _) in PRESETS {
        let (plan, sweep) = plan_of(&format!("--preset {name} --jobs 100")).unwrap();
        assert!(
            matches!(plan.workloads[0].load, Load::Jobs(_))
                && plan.label(sweep.range.start) == Label::Jobs(100)
        );
    }
}

#[test]
fn a_scenarios_mistakes_name_their_place_and_never_a_token() {
    for (rest, expected) in [
        ("", "workload 'm': give exactly one of"),
        ("rate = 5\nthreads = 2", "`threads` needs `jobs`"),
        ("concurency = 5", "line 3: unknown field `concurency`"),
        ("jobs = 5\ncompute = 1", "line 4: `1` is not a time with a unit"),
        ("rate = nan", "its rate must be above zero"),
        ("headers = [\"authorization: Bearer secret\"", "line 3"),
        ("concurrency = 200000", "the most is 100000"),
    ] {
        let message = with_scenario(&format!("[[workload]]\nmodel = \"m\"\n{rest}"), error_of);
        assert!(message.contains(expected) && !message.contains("secret"), "{message}");
    }
}

#[test]
fn settings_hold_no_credential() {
    let settings = plan_of("-m m -H authorization:secret --seed 7").unwrap().0.settings();
    assert!(!settings.to_string().contains("secret") && settings["seed"] == 7);
}

fn stored(site: &str, later: f64) -> (String, Results) {
    let mut results = Results::parse(include_str!("../../tests/result-v1.json")).unwrap();
    results.levels[0].parts[0].site = site.into();
    results.levels[0].parts[0].began += later;
    (site.into(), results)
}

/// Only keys may have been added.
fn assert_holds(new: &Value, old: &Value) {
    match (new, old) {
        (Value::Object(_), Value::Object(old)) => {
            old.iter().for_each(|(key, old)| assert_holds(new.get(key).expect(key), old))
        }
        (Value::Array(new), Value::Array(old)) if new.len() == old.len() => {
            new.iter().zip(old).for_each(|(new, old)| assert_holds(new, old))
        }
        _ => assert_eq!(new, old),
    }
}

#[test]
fn a_version_1_result_opens_whole() {
    let file: Value = serde_json::from_str(include_str!("../../tests/result-v1.json")).unwrap();
    assert_holds(&serde_json::json!(stored("local", 0.0).1.file()), &file);
    assert!(
        Results::parse(r#"{"format_version": 2}"#)
            .unwrap_err()
            .to_string()
            .contains("format_version 2")
    );
}

#[test]
fn rates_add_up_only_where_sites_ran_together() {
    let alone = stored("a", 0.0).1.levels[0].summary();
    let merged =
        |later| merge(vec![stored("a", 0.0), stored("b", later)]).unwrap().levels[0].summary();
    let (together, consecutive) = (merged(0.0), merged(alone.seconds));
    assert_eq!(
        (together.requests, together.requests_per_second),
        (2 * alone.requests, 2.0 * alone.requests_per_second)
    );
    assert!((consecutive.requests_per_second / alone.requests_per_second - 1.0).abs() < 1e-3);
    assert_eq!(
        [together, consecutive].map(|all| all.has_warning(WarningKind::NoOverlap)),
        [false, true]
    );
    assert!(merge(vec![stored("a", 0.0), stored("a", 0.0)]).is_err());
}

#[test]
fn thresholds_and_comparisons_can_fail() {
    let (old, mut new) = (stored("a", 0.0).1, stored("a", 0.0).1);
    let passes = |rule: &str| rule.parse::<Threshold>().unwrap().misses(&old).is_empty();
    assert!(
        ["p99.9<10s", "errors<=0", "a:items_per_second>1", "errors<1%"].map(passes) == [true; 4]
    );
    assert!(
        ["p50<1us", "errors<0", "nobody:p50<10s", "events_per_second>0"].map(passes) == [false; 4]
    );

    let tolerances = Tolerances { throughput: 5.0, latency: 10.0, errors: 0.1 };
    assert!(compare(&old, &new, tolerances).1);
    new.levels[0].parts[0].tally.histogram_us.extend([(9_000_000, 9)]);
    assert!(!compare(&old, &new, tolerances).1 && compare(&new, &old, tolerances).1);
    new.levels[0].parts.iter_mut().for_each(|part| part.tally = Default::default());
    assert!(!compare(&old, &new, tolerances).1 && compare(&new, &old, tolerances).1);
    new.levels.clear();
    assert!(!compare(&old, &new, tolerances).1);
}
