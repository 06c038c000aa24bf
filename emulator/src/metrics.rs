//! Triton's `nv_*` series, with emulated values.

use std::fmt::Write;

use tidegate_protos::inference::{InferStatistics, ModelStatistics, StatisticDuration};

use crate::{Profile, server::Server};

pub fn render(server: &Server) -> String {
    let mut page = String::new();
    let mut family = |name: &str, kind: &str, help: &str, samples: Vec<(String, f64)>| {
        let _ = writeln!(page, "# HELP {name} {help} (emulated)\n# TYPE {name} {kind}");
        samples
            .iter()
            .for_each(|(labels, value)| writeln!(page, "{name}{{{labels}}} {value}").unwrap_or(()));
    };

    let statistics: Vec<_> = server.models.iter().map(|model| model.statistics()).collect();
    let labels =
        |model: &ModelStatistics| format!("model=\"{}\",version=\"{}\"", model.name, model.version);
    let each = |value: &dyn Fn(&ModelStatistics) -> u64| {
        statistics.iter().map(|model| (labels(model), value(model) as f64)).collect()
    };
    type Pick = fn(InferStatistics) -> Option<StatisticDuration>;
    let total = |model: &ModelStatistics, pick: Pick| {
        pick(model.inference_stats.unwrap_or_default()).unwrap_or_default()
    };
    family(
        "nv_inference_request_success",
        "counter",
        "Requests served",
        each(&|model| total(model, |all| all.success).count),
    );
    family("nv_inference_count", "counter", "Rows served", each(&|model| model.inference_count));
    family(
        "nv_inference_exec_count",
        "counter",
        "Batches run",
        each(&|model| model.execution_count),
    );
    let stages: [(&str, Pick); 5] = [
        ("request", |all| all.success),
        ("queue", |all| all.queue),
        ("compute_input", |all| all.compute_input),
        ("compute_infer", |all| all.compute_infer),
        ("compute_output", |all| all.compute_output),
    ];
    for (stage, pick) in stages {
        family(
            &format!("nv_inference_{stage}_duration_us"),
            "counter",
            "Time summed over requests",
            each(&|model| total(model, pick).ns / 1000),
        );
    }
    let pending = statistics
        .iter()
        .zip(&server.models)
        .map(|(totals, model)| (labels(totals), server.devices.pending(model) as f64));
    family(
        "nv_inference_pending_request_count",
        "gauge",
        "Requests that wait for a batch",
        pending.collect(),
    );

    if server.profile != Profile::Cpu {
        let shares = server.devices.utilisation();
        // Power and memory are made up, so that dashboards have something to show.
        let mut series = |name, help, value: &dyn Fn(f64) -> f64| {
            let each = shares.iter().enumerate().map(|(index, &share)| {
                (format!("gpu_uuid=\"GPU-emulated-{index}\""), value(share))
            });
            family(name, "gauge", help, each.collect());
        };
        series("nv_gpu_utilization", "Busy share, 0 to 1", &|share| share);
        series("nv_gpu_power_usage", "Watts, made up from the busy share", &|share| {
            15.0 + 55.0 * share
        });
        series("nv_gpu_memory_used_bytes", "A made-up constant", &|_| 2e9);
        series("nv_gpu_memory_total_bytes", "A made-up constant", &|_| 16e9);
    }
    page
}
