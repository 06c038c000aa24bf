//! Arithmetic on Triton's statistics.

use tidegate_protos::inference::{
    InferBatchStatistics, InferResponseStatistics, InferStatistics, ModelStatistics,
    StatisticDuration,
};
use tidegate_scheduler::{Batches, Statistics};

/// Applies `operation` to each pair of counters. Entries that `into` lacks start from zero.
fn combine(
    into: &mut ModelStatistics,
    other: &ModelStatistics,
    mut operation: impl FnMut(&mut u64, u64),
) {
    operation(&mut into.inference_count, other.inference_count);
    operation(&mut into.execution_count, other.execution_count);
    let mut durations = |into: &mut Option<StatisticDuration>, other: Option<StatisticDuration>| {
        let (into, other) = (into.get_or_insert_default(), other.unwrap_or_default());
        operation(&mut into.count, other.count);
        operation(&mut into.ns, other.ns);
    };
    macro_rules! fields {
        ($into:expr, $other:expr; $($field:ident),*) => {{
            let (into, other) = ($into, $other);
            $(durations(&mut into.$field, other.$field);)*
        }};
    }
    fields!(into.inference_stats.get_or_insert_default(), other.inference_stats.unwrap_or_default();
        success, fail, queue, compute_input, compute_infer, compute_output, cache_hit, cache_miss);
    for batch in &other.batch_stats {
        let position = into
            .batch_stats
            .binary_search_by_key(&batch.batch_size, |known| known.batch_size)
            .unwrap_or_else(|position| {
                into.batch_stats.insert(
                    position,
                    InferBatchStatistics { batch_size: batch.batch_size, ..Default::default() },
                );
                position
            });
        fields!(&mut into.batch_stats[position], batch; compute_input, compute_infer, compute_output);
    }
    for (key, response) in &other.response_stats {
        let known: &mut InferResponseStatistics =
            into.response_stats.entry(key.clone()).or_default();
        fields!(known, response; compute_infer, compute_output, success, fail, empty_response, cancel);
    }
}

pub fn add(total: &mut ModelStatistics, change: &ModelStatistics) {
    combine(total, change, |total, change| *total = total.saturating_add(change));
    total.last_inference = total.last_inference.max(change.last_inference);
    if !change.memory_usage.is_empty() {
        total.memory_usage = change.memory_usage.clone();
    }
}

/// What was added between two readings, or `None` if a counter fell, as after a restart.
pub fn since(before: &ModelStatistics, now: &ModelStatistics) -> Option<ModelStatistics> {
    let (mut change, mut fell) = (now.clone(), false);
    change.batch_stats.sort_by_key(|batch| batch.batch_size);
    combine(&mut change, before, |now, before| {
        fell |= *now < before;
        *now = now.saturating_sub(before);
    });
    (!fell).then_some(change)
}

/// Batch times come from `batch_stats`, which counts each execution once.
pub fn for_scheduler(change: &ModelStatistics) -> Statistics {
    let seconds =
        |duration: Option<StatisticDuration>| duration.unwrap_or_default().ns as f64 * 1e-9;
    let batches = change.batch_stats.iter().map(|batch| Batches {
        rows: batch.batch_size,
        count: batch.compute_infer.unwrap_or_default().count,
        seconds: seconds(batch.compute_input)
            + seconds(batch.compute_infer)
            + seconds(batch.compute_output),
    });
    let InferStatistics { success, fail, .. } = change.inference_stats.unwrap_or_default();
    // They also count batches that failed, which may have taken no time.
    let is_sound = fail.unwrap_or_default().count == 0;
    Statistics {
        batches: batches.filter(|batches| is_sound && batches.count > 0).collect(),
        requests: success.unwrap_or_default().count,
        request_seconds: seconds(success),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reading(batches: &[(u64, u64)]) -> ModelStatistics {
        let batch = |&(batch_size, count)| InferBatchStatistics {
            batch_size,
            compute_infer: Some(StatisticDuration { count, ns: count * 1000 }),
            ..Default::default()
        };
        let inference_count = batches.iter().map(|(size, count)| size * count).sum();
        ModelStatistics {
            inference_count,
            batch_stats: batches.iter().map(batch).collect(),
            ..Default::default()
        }
    }

    #[test]
    fn a_change_holds_only_what_is_new() {
        let change = since(&reading(&[(4, 10)]), &reading(&[(2, 1), (4, 13)])).unwrap();
        assert_eq!(change.inference_count, 14);
        let batches: Vec<_> =
            for_scheduler(&change).batches.iter().map(|b| (b.rows, b.count)).collect();
        assert_eq!(batches, [(2, 1), (4, 3)]);
    }

    #[test]
    fn a_reading_with_a_failure_says_nothing_about_speed() {
        let fail = Some(StatisticDuration { count: 1, ns: 0 });
        let inference_stats = Some(InferStatistics { fail, ..Default::default() });
        assert!(
            for_scheduler(&ModelStatistics { inference_stats, ..reading(&[(4, 10)]) })
                .batches
                .is_empty()
        );
    }

    #[test]
    fn a_restart_shows_even_when_the_totals_have_caught_up() {
        assert_eq!(since(&reading(&[(4, 10)]), &reading(&[(8, 100)])), None);
    }
}
